"""The structs that Python, ggml and the kernels share. Each layout is declared once, in ctypes."""

from ctypes import POINTER, Structure, c_char, c_float, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from localspec_cpu.codegen.language import FunctionBuilder, Operand, Type, Value, i32, i64, ptr

CUSTOM_OP_PARAMETERS = (ptr, i32, i32, ptr)
"""The parameter types of a `ggml_custom_op_t`."""

SCRATCH_HEADER_BYTES = 256
"""Each thread's scratch memory starts with job counters, in separate cache lines."""


class DispatchEntry(Structure):
    """The kernels and buffers for the nodes that use one weight matrix or one KV cache tensor."""

    _fields_ = (
        ("compute_kernel", c_void_p),  # matmul or attention
        ("store_kernel", c_void_p),  # writes to the KV cache
        ("packed_weights", c_void_p),
        ("scratch", c_void_p),
        ("scratch_size", c_int64),  # per thread
    )


class CustomOpParams(Structure):
    """The `op_params` of a rewritten node: `ggml_custom_op_params`, then attention's parameters."""

    _fields_ = (
        ("function", c_void_p),
        ("task_count", c_int32),
        ("dispatch_entry", c_void_p),  # ggml's userdata
        ("scale", c_float),
        ("soft_cap", c_float),
    )


class Tensor(Structure):
    """`struct ggml_tensor`. `dispatch_entry` is its padding, which ggml zeroes and never reads."""

    @property
    def has_experts(self) -> bool:
        """Whether these weights hold one matrix per expert."""
        return bool(self.ne[2] > 1)


Tensor._fields_ = (
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_int64 * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(Tensor) * 10),
    ("view_src", POINTER(Tensor)),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
    ("extra", c_void_p),
    ("dispatch_entry", c_void_p),
)


@dataclass(frozen=True)
class StructPointer:
    """A pointer to a ctypes `struct` in generated code."""

    struct: Any
    address: Value

    def get_field_address(self, name: str) -> Value:
        return self.address + int(getattr(self.struct, name).offset)

    def load_field(self, name: str, type: Type = ptr) -> Value:
        return self.get_field_address(name).load_as(type)


class TensorPointer(StructPointer):
    """A `ggml_tensor *` in generated code. In ggml, `ne` is the shape and `nb` the byte strides."""

    def __init__(self, address: Value) -> None:
        super().__init__(Tensor, address)

    def load_ne(self, dimension: int) -> Value:
        return (self.get_field_address("ne") + 8 * dimension).load_as(i64)

    def load_nb(self, dimension: int) -> Value:
        return (self.get_field_address("nb") + 8 * dimension).load_as(i64)

    def load_src(self, index: int) -> TensorPointer:
        return TensorPointer((self.get_field_address("src") + 8 * index).load_as(ptr))

    @property
    def data(self) -> Value:
        return self.load_field("data")

    @property
    def view_src(self) -> TensorPointer:
        return TensorPointer(self.load_field("view_src"))

    @property
    def custom_params(self) -> StructPointer:
        return StructPointer(CustomOpParams, self.get_field_address("op_params"))


@dataclass(frozen=True)
class KernelThread:
    """One of the `count` threads that compute a node."""

    index: Value
    count: Value
    dispatch_entry: StructPointer

    def get_scratch_header(self, thread_index: Operand) -> Value:
        entry = self.dispatch_entry
        return entry.load_field("scratch") + entry.load_field("scratch_size", i64) * thread_index

    @property
    def scratch(self) -> Value:
        return self.get_scratch_header(self.index) + SCRATCH_HEADER_BYTES

    @property
    def scratch_size(self) -> Value:
        return self.dispatch_entry.load_field("scratch_size", i64) - SCRATCH_HEADER_BYTES


def unpack_custom_op_arguments(fn: FunctionBuilder) -> tuple[TensorPointer, KernelThread]:
    node, thread_index, thread_count, userdata = fn.arguments
    entry = StructPointer(DispatchEntry, userdata)
    thread = KernelThread(thread_index.convert_to(i64), thread_count.convert_to(i64), entry)
    return TensorPointer(node), thread
