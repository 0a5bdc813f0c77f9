"""ggml's API with typed tensors, a check of the struct layouts, and a builder of small graphs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, addressof, c_char, c_int64, sizeof
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.plugin import GgmlBindings
from localspec_cpu.kernels.structs import CustomOpParams, Tensor

_GGML_OBJECT_SIZE = 32
"""The bytes that `ggml_tensor_overhead` adds to the size of the struct."""


@dataclass(frozen=True)
class OpCodes:
    """The values of `enum ggml_op` that the hook uses."""

    mul_mat: int
    mul_mat_id: int
    flash_attn_ext: int
    set_rows: int
    custom: int


class Ggml(GgmlBindings):
    tensor_pointer_type = POINTER(Tensor)

    def get_type_name(self, tensor: Tensor) -> str:
        return str(self.type_name(tensor.type).decode().upper())

    def get_op_name(self, tensor: Tensor) -> str:
        return str(self.op_name(tensor.op).decode())

    @cached_property
    def op_codes(self) -> OpCodes:
        names = "MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "SET_ROWS", "CUSTOM"
        return OpCodes(*(_find_enum_value(self.op_name, name) for name in names))

    def check_struct_layouts(self) -> bool:
        """Whether the ctypes structs read the expected values from tensors that ggml creates."""
        if self.tensor_overhead() != _GGML_OBJECT_SIZE + sizeof(Tensor):
            return False
        with self.open_graph(1 << 16) as graph:
            a = graph.add_tensor("Q8_0", 64, 3)
            b = graph.add_tensor("F32", 64, 5)
            product = graph.add_node("mul_mat", a, b)
            view = graph.add_node("view_3d", b, 8, 2, 1, 32, 64, 16)
            custom = graph.add_node("custom_4d", 0, 1, 1, 1, 1, None, 0, 0x1234, 7, 0x5678)
            params = CustomOpParams.from_buffer(custom.op_params)
            return (
                (self.get_type_name(a), a.ne[:2], a.nb[:2]) == ("Q8_0", [64, 3], [34, 68])
                and (product.op, custom.op) == (self.op_codes.mul_mat, self.op_codes.custom)
                and (a.data, a.dispatch_entry, view.view_offs) == (self.get_data(a), None, 16)
                and addressof(product.src[1].contents) == addressof(b)
                and addressof(view.view_src.contents) == addressof(b)
                and (params.function, params.task_count) == (0x1234, 7)
                and params.dispatch_entry == 0x5678
            )

    @contextmanager
    def open_graph(self, context_size: int) -> Iterator[GraphBuilder]:
        with self.open_context(context_size) as context:
            yield GraphBuilder(self, context)


@dataclass(frozen=True)
class GraphBuilder:
    """Creates and computes tensors in one ggml context."""

    ggml: Ggml
    context: int

    def add_node(self, function_name: str, *arguments: object) -> Tensor:
        node: Tensor = getattr(self.ggml, function_name)(self.context, *arguments).contents
        return node

    def add_tensor(self, type_name: str, *ne: int) -> Tensor:
        type = _find_enum_value(self.ggml.type_name, type_name)
        return self.add_node("new_tensor", type, len(ne), (c_int64 * len(ne))(*ne))

    def add_constant(self, type_name: str, values: NDArray[Any]) -> Tensor:
        """A tensor that holds `values`. ggml converts float32 values to `type_name`."""
        tensor = self.add_tensor(type_name, *values.shape[::-1])
        values = np.ascontiguousarray(values)
        if values.dtype == np.float32 and type_name != "F32":
            shape = values.size // values.shape[-1], values.shape[-1]
            self.ggml.quantize_chunk(tensor.type, values.ctypes.data, tensor.data, 0, *shape, None)
        else:
            self.view_bytes(tensor)[:] = values.view(np.uint8).ravel()
        return tensor

    def view_bytes(self, tensor: Tensor) -> NDArray[np.uint8]:
        buffer = (c_char * self.ggml.nbytes(tensor)).from_address(tensor.data)
        return np.frombuffer(buffer, np.uint8)

    def compute_nodes(self, nodes: list[Tensor], thread_count: int) -> NDArray[np.float32]:
        """Compute `nodes` in order, and return a copy of the last one's result."""
        graph = self.ggml.new_graph(self.context)
        for node in nodes:
            self.ggml.build_forward_expand(graph, node)
        self.ggml.graph_compute_with_ctx(self.context, graph, thread_count)
        return self.view_bytes(nodes[-1]).view(np.float32).reshape(nodes[-1].ne[2::-1]).copy()


def _find_enum_value(get_name: Callable[[int], bytes | None], name: str) -> int:
    """The value of the type or op `name`, which must exist. Values change between releases."""
    return next(
        value for value in itertools.count() if (get_name(value) or b"").decode().upper() == name
    )
