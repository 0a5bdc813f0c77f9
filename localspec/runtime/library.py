"""The llama.cpp shared library: initialization, log capture, ggml symbols and backend devices."""

import ctypes
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from localspec.system.ggml import bind_symbol

VERSION = llama_cpp.__version__
GPU_INSTALL = (
    'CMAKE_ARGS="-DGGML_CUDA=ON" pip install --force-reinstall --no-deps --no-cache-dir '
    f"llama-cpp-python=={VERSION} (for Metal, -DGGML_METAL=ON)"
)

_ERROR_LEVEL = 4
_DEVICE_KINDS = {0: "CPU", 1: "GPU", 2: "integrated GPU", 3: "accelerator"}

_logger = logging.getLogger("localspec.llama")
_log_listeners: list[Callable[[int, str], None]] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _dispatch_log_line(level: int, text: bytes, user_data: int) -> None:
    line = text.decode(errors="replace").strip()
    _logger.debug("%s", line)
    for listener in _log_listeners:
        listener(level, line)


llama_cpp.llama_log_set(_dispatch_log_line, c_void_p())
llama_cpp.llama_backend_init()


@contextmanager
def capture_log(on_line: Callable[[str], None] = lambda line: None) -> Iterator[Callable[[], str]]:
    """Yield a getter for the first error that llama.cpp logs, since its calls return no message."""
    errors: list[str] = []

    def record_line(level: int, line: str) -> None:
        on_line(line)
        if level == _ERROR_LEVEL and (text := line.strip("= \n")):
            errors.append(text.partition("\n")[0].split(": ", 1)[-1].strip())

    _log_listeners.append(record_line)
    try:
        yield lambda: errors[0] if errors else "llama.cpp logged no error"
    finally:
        _log_listeners.remove(record_line)


@cache
def load_ggml_library(library_name: str = "ggml-base") -> CDLL:
    """A handle that resolves the symbols of one of ggml's shared libraries.

    The wheel holds several copies of each library, and opening one by name could load a second
    ggml. Except on Windows, llama.cpp's own handle resolves the symbols of the copies that it uses.
    """
    bindings = llama_cpp.llama_cpp
    library: CDLL
    if sys.platform == "win32":
        library = load_shared_library(library_name, bindings._base_path)
    else:
        library = bindings._lib
    return library


def bind_function(
    name: str, result_type: Any, *argument_types: Any, library_name: str = "ggml-base"
) -> Callable[..., Any]:
    """Bind a ggml function that llama-cpp-python has no binding for."""
    return bind_symbol(load_ggml_library(library_name), name, result_type, *argument_types)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    kind: str
    free: int
    """Free memory, in bytes."""
    total: int


def list_devices() -> list[Device]:
    """The ggml backend devices in this build of llama.cpp."""
    count_devices = bind_function("ggml_backend_dev_count", c_size_t, library_name="ggml")
    get_device = bind_function("ggml_backend_dev_get", c_void_p, c_size_t, library_name="ggml")
    return [_describe_device(get_device(index)) for index in range(count_devices())]


def _describe_device(handle: int) -> Device:
    free_bytes, total_bytes = c_size_t(), c_size_t()
    get_memory = bind_function("ggml_backend_dev_memory", None, *[c_void_p] * 3)
    get_memory(handle, byref(free_bytes), byref(total_bytes))
    name = bind_function("ggml_backend_dev_name", c_char_p, c_void_p)(handle)
    description = bind_function("ggml_backend_dev_description", c_char_p, c_void_p)(handle)
    device_type = bind_function("ggml_backend_dev_type", c_int, c_void_p)(handle)
    kind = _DEVICE_KINDS.get(device_type, "other")
    return Device(
        name.decode(), description.decode().strip(), kind, free_bytes.value, total_bytes.value
    )


def list_gpus() -> list[Device]:
    return [device for device in list_devices() if "GPU" in device.kind]


def list_cpu_features() -> list[str]:
    """The instruction sets and options that ggml's CPU backend was built with."""
    info: str = llama_cpp.llama_print_system_info().decode().rpartition("CPU :")[2]
    return [part.split("=")[0].strip() for part in info.split("|") if "= 1" in part]


@ctypes.CFUNCTYPE(None, c_char_p)  # type: ignore[untyped-decorator]
def _exit_on_abort(message: bytes) -> None:
    """Exit with a one-line error, since ggml would otherwise print a backtrace and abort."""
    cause = " ".join(message.decode(errors="replace").split()).rpartition("/src/")[2]
    os.write(2, f"localspec: error: llama.cpp gave up, maybe on a damaged file: {cause}\n".encode())
    os._exit(1)


bind_function("ggml_set_abort_callback", c_void_p, c_void_p)(_exit_on_abort)
