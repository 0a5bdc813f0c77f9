"""A loaded `llama_model`: its weights on the CPU or GPU, its kernels and its tokenizer."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import llama_cpp

from localspec.errors import ModelError, ResourceError
from localspec.plugin import Host, Kernels, Unavailable, find_kernels
from localspec.runtime.library import capture_log, list_devices, load_ggml_library
from localspec.runtime.metadata import GGUFMetadata, list_shards
from localspec.runtime.vocabulary import Vocabulary
from localspec.system.paths import compute_file_stamp, get_cache_directory

_NO_DEVICES = (ctypes.c_void_p * 1)()


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    chat_template: str | None
    tool_use_template: str | None


def choose_kernels(
    threads: int, files: Sequence[Path] = (), **host_options: bool
) -> Kernels | Unavailable:
    """A plugin's kernels for the CPU model in `files`. `host_options` are fields of `Host`."""
    if accelerators := [device.name for device in list_devices() if device.kind == "accelerator"]:
        return Unavailable(f"this build of llama.cpp runs matmuls on {accelerators[0]}")
    return find_kernels(
        Host(
            load_ggml_library("ggml-base"),
            load_ggml_library("ggml-cpu"),
            threads,
            get_cache_directory(),
            compute_file_stamp(files),
            **host_options,
        )
    )


class Model:
    def __init__(
        self,
        metadata: GGUFMetadata,
        threads: int,
        gpu_layers: int,
        *,
        tuned: bool,
        **host_options: bool,
    ) -> None:
        """`gpu_layers` is -1 for all. With `tuned`, a kernel plugin may replace ggml's.

        `host_options` are the optional fields of that plugin's `Host`.
        """
        self.metadata = metadata
        self.max_threads = threads
        self.offloaded = gpu_layers != 0
        self.kernels: Kernels | Unavailable
        if self.offloaded:
            self.kernels = Unavailable("the model runs on the GPU")
        elif tuned:
            self.kernels = choose_kernels(threads, list_shards(metadata.path), **host_options)
        else:
            self.kernels = Unavailable("--kernels ggml")

        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        if not self.offloaded:
            params.devices = ctypes.addressof(_NO_DEVICES)
        # A plugin's kernels can't read weights that ggml has repacked for its own.
        main_type = max(metadata.weight_bytes, key=metadata.weight_bytes.__getitem__)
        if not isinstance(self.kernels, Unavailable) and self.kernels.handles(main_type):
            params.use_extra_bufts = False
        self.handle = _load_model(metadata.path, params)
        self._files = [path.open("rb") for path in list_shards(metadata.path)]
        self._versions = list(map(_get_file_version, self._files))

        has_encoder = llama_cpp.llama_model_has_encoder(self.handle)
        if has_encoder or llama_cpp.llama_model_is_diffusion(self.handle):
            self.close()
            raise ModelError(
                f"{metadata.path} is a {metadata.architecture} model, not an autoregressive decoder"
            )
        self.parameter_count: int = llama_cpp.llama_model_n_params(self.handle)
        self.recurrent = bool(
            llama_cpp.llama_model_is_recurrent(self.handle)
            or llama_cpp.llama_model_is_hybrid(self.handle)
        )
        self.tokenizer = _read_tokenizer(self.handle)
        self.vocabulary = self.tokenizer.vocabulary

    def require_unmodified(self) -> None:
        """The weights are memory-mapped, so a write to their file would change them in place.

        A file that was renamed, replaced or deleted is no problem: the mapping keeps the old one.
        """
        for file, version in zip(self._files, self._versions, strict=True):
            if _get_file_version(file) != version:
                raise ResourceError(f"{file.name} was modified while in use; load the model again")

    def close(self) -> None:
        for file in self._files:
            file.close()
        if self.handle:
            llama_cpp.llama_model_free(self.handle)
        if not isinstance(self.kernels, Unavailable):
            self.kernels.close()
        self.handle = None
        self.kernels = Unavailable("the model is closed")


@contextmanager
def load_tokenizer(path: Path) -> Iterator[Tokenizer]:
    """A model's vocabulary and chat templates, with none of its weights loaded."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only, params.devices = True, ctypes.addressof(_NO_DEVICES)
    handle = _load_model(path, params)
    try:
        yield _read_tokenizer(handle)
    finally:
        llama_cpp.llama_model_free(handle)


def _get_file_version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _load_model(path: Path, params: Any) -> Any:
    with capture_log() as get_error:
        if not (handle := llama_cpp.llama_model_load_from_file(os.fsencode(path), params)):
            raise ModelError(f"can't load {path}: {get_error()}")
    return handle


def _read_tokenizer(handle: Any) -> Tokenizer:
    vocabulary = Vocabulary(llama_cpp.llama_model_get_vocab(handle))
    sources = (llama_cpp.llama_model_chat_template(handle, name) for name in (None, b"tool_use"))
    templates = (source and source.decode(errors="replace") for source in sources)
    return Tokenizer(vocabulary, *templates)
