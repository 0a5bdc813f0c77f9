"""The `cb_eval` callback, which llama.cpp calls for every node of a graph before computing any.

It rewrites a node as a custom op if the node's weights or KV cache have a dispatch entry. ggml
then calls the kernel on its own threads. `dispatch.py` assigns the entries, once per context.
"""

from typing import Any

from localspec_cpu.codegen.language import FunctionBuilder, f32, i8, i32, i64, ptr
from localspec_cpu.ggml.bindings import OpCodes
from localspec_cpu.kernels.structs import DispatchEntry, StructPointer, TensorPointer

GGML_N_TASKS_MAX = -1


def emit_hook(module: Any, op_codes: OpCodes) -> None:
    """Emit `hook(node, ask, observer) -> false`. If `*observer` is set, it only calls that."""
    with FunctionBuilder(module, "hook", ptr, i8, ptr, result_type=i8) as fn:
        node = TensorPointer(fn.arguments[0])
        observer = fn.arguments[2].load_as(i64)
        with fn.emit_if(observer.is_unequal(0)):
            fn.emit_indirect_call(observer, node.address)
        op = node.load_field("op", i32).select_if(observer.is_equal(0), op_codes.custom)
        is_2d_matmul = op.is_equal(op_codes.mul_mat) & (node.load_ne(2) * node.load_ne(3)).is_equal(
            1
        )
        with fn.emit_if(is_2d_matmul | op.is_equal(op_codes.mul_mat_id)):
            _rewrite_node(node, node.load_src(0), "compute_kernel", op_codes)
        with fn.emit_if(op.is_equal(op_codes.flash_attn_ext)):
            _rewrite_node(node, node.load_src(1).view_src, "compute_kernel", op_codes)
        with fn.emit_if(op.is_equal(op_codes.set_rows)):
            _rewrite_node(node, node.view_src, "store_kernel", op_codes)


def _rewrite_node(
    node: TensorPointer, entry_owner: TensorPointer, kernel_field: str, op_codes: OpCodes
) -> None:
    fn = node.address.fn
    with (
        fn.emit_if(entry_owner.address.is_unequal(0)),
        fn.emit_if((entry := entry_owner.load_field("dispatch_entry")).is_unequal(0)),
    ):
        locate_param = node.custom_params.get_field_address
        # Attention's scale and soft cap are copied first, since the other fields overwrite them.
        locate_param("scale").store_value(node.load_field("op_params", f32))
        locate_param("soft_cap").store_value((node.get_field_address("op_params") + 8).load_as(f32))
        locate_param("function").store_value(
            StructPointer(DispatchEntry, entry).load_field(kernel_field)
        )
        locate_param("task_count").store_value(fn.make_value(GGML_N_TASKS_MAX, i32))
        locate_param("dispatch_entry").store_value(entry)
        node.get_field_address("op").store_value(fn.make_value(op_codes.custom, i32))
