"""Demand paging for ggml's large CPU buffers, so that unused cache cells take no memory.

llama.cpp zero-fills a new cache, which for a few thousand tokens takes most of a second and of a
gigabyte. On Linux, `madvise(MADV_DONTNEED)` zeroes the pages without making them resident.
"""

import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, CFUNCTYPE, c_size_t, c_uint8, c_void_p, cast, memset

from localspec.runtime.library import bind_function

# Field indices in `ggml_backend_buffer_type` and `ggml_backend_buffer`, viewed as pointer arrays.
_ALLOC_BUFFER_FIELD = 1
_CLEAR_FIELD = 9
_BUFFER_TYPE_FIELD = 14

_MIN_BUFFER_BYTES = 16 << 20
_MADV_DONTNEED: int = getattr(mmap, "MADV_DONTNEED", 0)

_cpu_buffer_type = bind_function("ggml_backend_cpu_buffer_type", c_void_p)()
_buffer_type_fields = (c_void_p * (_ALLOC_BUFFER_FIELD + 1)).from_address(_cpu_buffer_type)
_AllocBuffer = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_original_alloc_buffer = _AllocBuffer(_buffer_type_fields[_ALLOC_BUFFER_FIELD] or 0)
_get_buffer_base = bind_function("ggml_backend_buffer_get_base", c_void_p, c_void_p)
_get_buffer_size = bind_function("ggml_backend_buffer_get_size", c_size_t, c_void_p)
_lock = threading.Lock()


@contextmanager
def enable_demand_paging() -> Iterator[None]:
    """Large CPU buffers that are allocated in this block are zeroed without a write."""
    with _lock:
        if sys.platform == "linux":
            _buffer_type_fields[_ALLOC_BUFFER_FIELD] = cast(_allocate_callback, c_void_p)
        try:
            yield
        finally:
            _buffer_type_fields[_ALLOC_BUFFER_FIELD] = cast(_original_alloc_buffer, c_void_p)


def _allocate_buffer(buffer_type: int, size: int) -> int | None:
    buffer: int | None = _original_alloc_buffer(buffer_type, size)
    if buffer and size >= _MIN_BUFFER_BYTES:
        fields = (c_void_p * (_BUFFER_TYPE_FIELD + 1)).from_address(buffer)
        if fields[_BUFFER_TYPE_FIELD] == buffer_type:  # otherwise the struct has another layout
            fields[_CLEAR_FIELD] = cast(_clear_callback, c_void_p)
    return buffer


def _clear_buffer(buffer: int, value: int) -> None:
    """Fill `buffer` with `value`: whole pages by `madvise` if it is 0, and the rest by `memset`."""
    start = _get_buffer_base(buffer)
    end = start + _get_buffer_size(buffer)
    aligned_start = start + -start % mmap.PAGESIZE
    aligned_end = end - end % mmap.PAGESIZE
    aligned_size = c_size_t(aligned_end - aligned_start)
    if value or CDLL(None).madvise(c_void_p(aligned_start), aligned_size, _MADV_DONTNEED):
        aligned_start = aligned_end
    memset(start, value, aligned_start - start)
    memset(aligned_end, value, end - aligned_end)


_allocate_callback = _AllocBuffer(_allocate_buffer)
_clear_callback = CFUNCTYPE(None, c_void_p, c_uint8)(_clear_buffer)
