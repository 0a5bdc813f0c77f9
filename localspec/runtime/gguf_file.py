"""One GGUF file's keys and tensors, through ggml's own reader."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from ctypes import string_at as read_memory
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import ModelError
from localspec.runtime.library import bind_function, capture_log


class _InitParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


_init_from_file = bind_function("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
_gguf_free = bind_function("gguf_free", None, c_void_p)
_get_data_offset = bind_function("gguf_get_data_offset", c_size_t, c_void_p)
_gguf_find_key = bind_function("gguf_find_key", c_int64, c_void_p, c_char_p)
_get_kv_type = bind_function("gguf_get_kv_type", c_int, c_void_p, c_int64)
_get_val_data = bind_function("gguf_get_val_data", c_void_p, c_void_p, c_int64)
_get_val_str = bind_function("gguf_get_val_str", c_char_p, c_void_p, c_int64)
_get_arr_type = bind_function("gguf_get_arr_type", c_int, c_void_p, c_int64)
_get_arr_n = bind_function("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
_get_arr_data = bind_function("gguf_get_arr_data", c_void_p, c_void_p, c_int64)
_get_arr_str = bind_function("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
_get_n_tensors = bind_function("gguf_get_n_tensors", c_int64, c_void_p)
_find_tensor = bind_function("gguf_find_tensor", c_int64, c_void_p, c_char_p)
_get_tensor_offset = bind_function("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
_get_tensor_size = bind_function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_get_tensor_type = bind_function("gguf_get_tensor_type", c_int, c_void_p, c_int64)
_get_type_name = bind_function("ggml_type_name", c_char_p, c_int)

_STRING_TYPE = 8
_ARRAY_TYPE = 9
_DTYPES = dict(enumerate(["u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "", "", "u8", "i8", "f8"]))
"""The NumPy dtype of each `gguf_type`, or "" if it is not numeric."""


@contextmanager
def open_gguf(path: Path) -> Iterator[GGUFFile]:
    try:
        with path.open("rb") as stream:
            magic = stream.read(32)
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from error
    if magic.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if not magic.startswith(b"GGUF"):
        raise ModelError(f"{path} is not a GGUF file")
    with capture_log() as get_error:
        if not (handle := _init_from_file(os.fsencode(path), _InitParams(no_alloc=True))):
            raise ModelError(f"{path} is truncated or corrupt: {get_error()}")
    try:
        yield GGUFFile(path, handle)
    finally:
        _gguf_free(handle)


@dataclass(frozen=True)
class GGUFFile:
    """ggml's getters abort on a type mismatch, so each method checks the value's type first.

    In a `key`, `{}` is replaced by the value of `general.architecture`.
    """

    path: Path
    _handle: int

    def get_string(self, key: str) -> str:
        index, value_type = self._find_key(key)
        value = _get_val_str(self._handle, index) if value_type == _STRING_TYPE else b""
        return value.decode(errors="replace")

    def get_number(self, key: str, default: float = 0) -> float:
        """A scalar, or the maximum of an array, such as one with a value for each layer."""
        return float(values.max()) if len(values := self.get_numbers(key)) else default

    def get_numbers(self, key: str, minimum: int = 0) -> NDArray[Any]:
        """A scalar or an array, clipped to [minimum, 2**32]. Empty if `key` has no numbers."""
        index, value_type = self._find_key(key)
        count = 1
        get_data = _get_val_data
        if value_type == _ARRAY_TYPE:
            value_type = _get_arr_type(self._handle, index)
            count = _get_arr_n(self._handle, index)
            get_data = _get_arr_data
        if value_type is None or not _DTYPES[value_type] or not count:
            return np.empty(0)
        dtype = np.dtype(_DTYPES[value_type])
        data = read_memory(get_data(self._handle, index), count * dtype.itemsize)
        return np.nan_to_num(np.frombuffer(data, dtype).astype(np.float64)).clip(minimum, 2**32)

    def count_strings(self, key: str) -> int:
        index, value_type = self._find_key(key)
        if value_type == _ARRAY_TYPE and _get_arr_type(self._handle, index) == _STRING_TYPE:
            return int(_get_arr_n(self._handle, index))
        return 0

    def get_strings(self, key: str, indices: Iterable[int]) -> dict[int, bytes]:
        """Elements of a string array. Each of `indices` must be below `count_strings(key)`."""
        key_index, _ = self._find_key(key)
        return {index: _get_arr_str(self._handle, key_index, index) for index in indices}

    def map_tensor(self, name: str) -> tuple[int, NDArray[np.uint8]] | None:
        """A tensor's ggml type and its memory-mapped data, or None if the file lacks it."""
        if (index := _find_tensor(self._handle, name.encode())) < 0:
            return None
        data = np.memmap(self.path, np.uint8, "r", *self._get_tensor_extent(index))
        return _get_tensor_type(self._handle, index), data

    def count_weight_bytes(self) -> Counter[str]:
        """The total tensor size by ggml type name. Raises ModelError if the file is truncated."""
        sizes: Counter[str] = Counter()
        end = 0
        for index in range(_get_n_tensors(self._handle)):
            start, size = self._get_tensor_extent(index)
            sizes[_get_type_name(_get_tensor_type(self._handle, index)).decode().upper()] += size
            end = max(end, start + size)
        if (file_size := self.path.stat().st_size) < end:
            raise ModelError(f"{self.path} is truncated: it has {file_size:,} of {end:,} bytes")
        return sizes

    def _get_tensor_extent(self, index: int) -> tuple[int, int]:
        """The file offset and the size, in bytes."""
        start = _get_data_offset(self._handle) + _get_tensor_offset(self._handle, index)
        return start, _get_tensor_size(self._handle, index)

    def _find_key(self, key: str) -> tuple[int, int | None]:
        """The key's index and its `gguf_type`, or (-1, None)."""
        if "{}" in key:
            key = key.replace("{}", self.get_string("general.architecture"))
        index = _gguf_find_key(self._handle, key.encode())
        return index, _get_kv_type(self._handle, index) if index >= 0 else None
