"""Quantizing a GGUF file with llama.cpp's own quantizer."""

import locale
import os
import re
import sys
from ctypes import byref
from pathlib import Path

import llama_cpp

from localspec.errors import ModelError, UsageError
from localspec.runtime.library import capture_log
from localspec.system.hardware import count_usable_cores
from localspec.system.progress import Progress

QUANTS: dict[str, int] = {
    match[1]: value
    for name, value in vars(llama_cpp).items()
    if (match := re.fullmatch(r"LLAMA_FTYPE_(?:MOSTLY|ALL)_(\w+)", name))
    and match[1] != "NVFP4"  # a type that llama.cpp reads, but can't write
}


def require_known_quant(quant: str) -> None:
    if quant not in QUANTS:
        raise UsageError(f"unknown quantization {quant!r}; choose {', '.join(sorted(QUANTS))}")


def quantize_model(source: Path, destination: Path, quant: str, progress: Progress) -> None:
    def report_progress(line: str) -> None:
        if match := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
            progress(f"Quantizing {destination.name}", int(match[1]) / int(match[2]))

    require_known_quant(quant)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = QUANTS[quant]
    params.nthread = count_usable_cores()
    if sys.platform == "win32":  # otherwise C++ decodes `destination` in the ANSI code page
        locale.setlocale(locale.LC_CTYPE, ".UTF8")
    paths = os.fsencode(source), os.fsencode(destination)
    with capture_log(report_progress) as get_error:
        if llama_cpp.llama_model_quantize(*paths, byref(params)):
            cause = get_error()
            if "iostream" in cause:
                cause = f"writing failed; check the free space in {destination.parent}"
            raise ModelError(f"can't quantize {source.name} to {quant}: {cause}")
