"""Returns a model's stored file, or downloads, converts and quantizes it first."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from localspec.errors import ModelError, UsageError
from localspec.runtime.metadata import read_metadata
from localspec.runtime.quantize import QUANTS, quantize_model, require_known_quant
from localspec.store import tags
from localspec.store.directory import ModelDirectory
from localspec.store.reference import DEFAULT_QUANT, ModelReference
from localspec.store.tags import UNQUANTIZED
from localspec.system.progress import Progress, ignore_progress

CONVERTED_MARKER = "converted"
"""Marks the quantization that was converted from safetensors, which is the source of all others."""

FALLBACK_MARKER = "chosen"
"""Marks the quantization that replaces DEFAULT_QUANT, if the repository can't provide that."""

_NEEDS_IMATRIX = re.compile(r"IQ[12]_\w+|IQ3_XX?S|Q2_K_S")


def locate_model(model: ModelReference) -> Path | None:
    """The path of `model`'s file, or None if it is not on disk. It makes no network request."""
    if isinstance(model.source, Path) and model.source.is_file() and not model.quant:
        return model.source
    directory = ModelDirectory.for_source(model.source)
    quant = model.quant or directory.find_marked_quant(FALLBACK_MARKER) or DEFAULT_QUANT
    return next(filter(None, map(directory.find_quant_file, _list_aliases(quant))), None)


def fetch_model(model: ModelReference, progress: Progress = ignore_progress) -> Path:
    """The path of `model`'s file, after any download, conversion and quantization that it needs."""
    if path := locate_model(model):
        return path
    directory = ModelDirectory.for_source(model.source)
    with directory.acquire_lock(progress) as work_directory:
        # Another process may have stored it while this one waited for the lock.
        path = locate_model(model) or _ModelBuilder(model, directory, progress).build_model()
        shutil.rmtree(work_directory)
        return path


def _list_aliases(quant: str) -> list[str]:
    """Q4_K_XL is short for UD-Q4_K_XL, but UD-Q4_K_M differs from llama.cpp's Q4_K_M."""
    return [quant] if quant in QUANTS else [quant, f"UD-{quant}"]


def _require_quantizable(quant: str) -> None:
    """Reject `quant` before any weights are downloaded or converted for it."""
    require_known_quant(quant)
    if _NEEDS_IMATRIX.fullmatch(quant):
        raise ModelError(f"can't quantize to {quant}: it needs an importance matrix")


class _ModelBuilder:
    """Adds one quantization to a ModelDirectory, whose lock the caller holds."""

    def __init__(
        self, model: ModelReference, directory: ModelDirectory, progress: Progress
    ) -> None:
        self._source = model.source
        self._name = Path(model.source).name.removesuffix(".gguf")
        self._quant = model.quant or DEFAULT_QUANT
        self._is_quant_explicit = bool(model.quant)
        self._directory = directory
        self._work_directory = directory.work_directory
        self._download_directory = directory.work_directory / "download"
        self._progress = progress

    def build_model(self) -> Path:
        source_file = self._fetch_source_file()
        if stored_file := self._directory.find_quant_file(self._quant):
            if not self._is_quant_explicit and self._quant != DEFAULT_QUANT:
                stored_file.with_name(FALLBACK_MARKER).touch()
            return stored_file
        output_file = self._work_directory / f"{self._name}-{self._quant}.gguf"
        try:
            quant = tags.find_quant(self._quant) or self._quant
            quantize_model(source_file, output_file, quant, self._progress)
            return self._directory.add_quant(self._quant, [output_file])
        finally:
            output_file.unlink(missing_ok=True)

    def _fetch_source_file(self) -> Path:
        """The requested file if the source has it, or else the unquantized file to quantize."""
        if isinstance(self._source, Path) and self._source.is_file():
            return read_metadata(self._source).path
        if converted_quant := self._directory.find_marked_quant(CONVERTED_MARKER):
            require_known_quant(self._quant)
            if converted_file := self._directory.find_quant_file(converted_quant):
                return converted_file
        if isinstance(self._source, str):
            return self._download_model(self._source)
        _require_quantizable(self._quant)
        return self._convert_checkpoint(self._source, lambda: None)

    def _download_model(self, name: str) -> Path:
        from localspec.store.hub import Repository

        repository = Repository(name)
        models = repository.models
        checkpoint_files = repository.list_checkpoint_files()
        download_files = partial(
            repository.download_files,
            output_directory=self._download_directory,
            progress=self._progress,
        )
        quants = {model.quant for model in models}
        candidates = _list_aliases(self._quant)
        if not (self._is_quant_explicit or checkpoint_files or quants.intersection(UNQUANTIZED)):
            candidates += quants if len(quants) == 1 else ["Q8_0"]
        tag = self._quant = next(filter(quants.__contains__, candidates), self._quant)
        model = tags.select_model(models, tag, name)
        quant = tags.find_quant(tag) or tag
        if not model and quant in QUANTS and (model := tags.select_unquantized(models, tag, name)):
            _require_quantizable(quant)
            tag = model.quant if tag == quant else model.name.upper()
        if model:
            if stored_file := self._directory.find_quant_file(tag):
                return stored_file
            files = download_files(model.files)
            with self._discard_on_model_error():
                read_metadata(files[0])
            return self._directory.add_quant(tag, files)
        if repository.has_split_file(self._quant):
            raise ModelError(
                f"{name} has {self._quant} only in parts; concatenate them, and pass the file"
            )
        if not checkpoint_files and not models:
            raise ModelError(f"{name} has neither GGUF nor safetensors weights")
        if not checkpoint_files:
            choices = ", ".join(tags.list_tags(models))
            raise UsageError(f"{name} has no {self._quant}; choose {choices}")
        _require_quantizable(self._quant)
        config_files = [file for file in checkpoint_files if not file.endswith(".safetensors")]
        weight_files = checkpoint_files[len(config_files) :]
        download_files(config_files)
        return self._convert_checkpoint(
            self._download_directory, lambda: download_files(weight_files)
        )

    def _convert_checkpoint(self, directory: Path, download_weights: Callable[[], object]) -> Path:
        from localspec.store.convert import Checkpoint

        checkpoint = Checkpoint.from_directory(directory, str(self._source))
        download_weights()
        with self._discard_on_model_error():
            quant, path = checkpoint.write_gguf(self._name, self._work_directory, self._progress)
        marker = self._work_directory / CONVERTED_MARKER
        marker.touch()
        converted_file = self._directory.add_quant(quant, [path, marker])
        shutil.rmtree(self._download_directory, ignore_errors=True)
        return converted_file

    @contextmanager
    def _discard_on_model_error(self) -> Iterator[None]:
        """Delete downloaded weights that are invalid, because a retry can't use them."""
        try:
            yield
        except ModelError:
            shutil.rmtree(self._work_directory)
            raise
