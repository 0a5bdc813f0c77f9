"""ctypes bindings of the ggml functions that allocate tensors and build and compute graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import (
    CDLL,
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import Any, ClassVar

_TENSOR = object()
"""The placeholder for `GgmlBindings.tensor_pointer_type` in a signature."""


class _GgmlInitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# A signature is the result type, then the argument types.
_BASE_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _GgmlInitParams),
    "free": (None, c_void_p),
    "tensor_overhead": (c_size_t,),
    "type_name": (c_char_p, c_int),
    "op_name": (c_char_p, c_int),
    "blck_size": (c_int64, c_int),
    "row_size": (c_size_t, c_int, c_int64),
    "get_data": (c_void_p, _TENSOR),
    "nbytes": (c_size_t, _TENSOR),
    "new_tensor": (_TENSOR, c_void_p, c_int, c_int, POINTER(c_int64)),
    "new_tensor_2d": (_TENSOR, c_void_p, c_int, c_int64, c_int64),
    "view_3d": (_TENSOR, c_void_p, _TENSOR, *[c_int64] * 3, *[c_size_t] * 3),
    "mul_mat": (_TENSOR, c_void_p, *[_TENSOR] * 2),
    "mul_mat_id": (_TENSOR, c_void_p, *[_TENSOR] * 3),
    "set_rows": (_TENSOR, c_void_p, *[_TENSOR] * 3),
    "flash_attn_ext_rows": (_TENSOR, c_void_p, *[_TENSOR] * 5, *[c_float] * 3),
    "flash_attn_ext_add_sinks": (None, _TENSOR, _TENSOR),
    "custom_4d": (_TENSOR, c_void_p, c_int, *[c_int64] * 4, *[c_void_p, c_int] * 2, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, _TENSOR),
    "backend_free": (None, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_tensor_alloc": (c_int, c_void_p, _TENSOR, c_void_p),
    "backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "backend_buffer_free": (None, c_void_p),
    "backend_buffer_name": (c_char_p, c_void_p),
    "backend_buffer_get_usage": (c_int, c_void_p),
}
_CPU_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
}


def bind_symbol(
    library: CDLL, name: str, result_type: Any, *argument_types: Any
) -> Callable[..., Any]:
    """Bind the C function `name`, leaving the prototypes that `library` caches unmodified."""
    return CFUNCTYPE(result_type, *argument_types)((name, library))


class GgmlBindings:
    """ggml's functions as attributes, without the `ggml_` prefix. Each is bound on first use."""

    tensor_pointer_type: ClassVar[Any] = c_void_p
    """The ctypes type of `ggml_tensor *`. A subclass that declares the struct overrides it."""

    def __init__(self, base_library: CDLL, cpu_library: CDLL) -> None:
        self._base_library = base_library
        self._cpu_library = cpu_library

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _BASE_SIGNATURES:
            library, signature = self._base_library, _BASE_SIGNATURES[name]
        elif name in _CPU_SIGNATURES:
            library, signature = self._cpu_library, _CPU_SIGNATURES[name]
        else:
            raise AttributeError(f"no signature is declared for ggml_{name}")
        types = (self.tensor_pointer_type if type is _TENSOR else type for type in signature)
        function = bind_symbol(library, f"ggml_{name}", *types)
        setattr(self, name, function)
        return function

    @contextmanager
    def open_context(self, size: int, *, no_alloc: bool = False) -> Iterator[int]:
        """A `ggml_context` of `size` bytes. With `no_alloc`, it holds no tensor data."""
        context = self.init(_GgmlInitParams(size, None, no_alloc))
        try:
            yield context
        finally:
            self.free(context)
