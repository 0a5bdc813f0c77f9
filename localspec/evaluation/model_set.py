"""Resolves model names to files: the quants, their draft models and the reference."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from localspec.config.setup import Setup
from localspec.engine.loading import require_same_vocabulary
from localspec.engine.memory import get_free_memory
from localspec.errors import ModelError, UsageError
from localspec.evaluation.fingerprint import compute_model_digest
from localspec.evaluation.redaction import shorten_paths
from localspec.runtime.metadata import GGUFMetadata, read_metadata
from localspec.runtime.quantize import require_known_quant
from localspec.store.fetch import fetch_model, locate_model
from localspec.store.reference import ModelReference, parse_reference
from localspec.store.tags import UNQUANTIZED, find_quant
from localspec.system.progress import Progress

DEFAULT_QUANTS = ("Q8_0", "Q4_K_M", "Q4_0")


@dataclass(frozen=True)
class ModelFile:
    """A GGUF file. Its repr, which is part of cache keys, contains only its digest."""

    sha256: str
    label: str = field(repr=False)
    name: str = field(repr=False)
    """A valid argument of `-m`."""
    metadata: GGUFMetadata = field(repr=False, compare=False)


class ModelSet:
    def __init__(
        self,
        setup: Setup,
        progress: Progress,
        *,
        quants: Sequence[str] = (),
        drafts: Sequence[str] = ("none",),
        reference: str | None = None,
        prefer_original: bool = True,
    ) -> None:
        """`prefer_original` lets a file outside `quants` be the default reference."""
        self.notices: list[str] = []
        self._setup = setup
        self._progress = progress
        self._prefer_original = prefer_original
        self._base_model = parse_reference(os.fspath(setup.model))
        # Parse every name before fetching any file.
        requested_quants = [self._parse_quant(text) for text in quants]
        requested_drafts = [
            name.lower() if name.lower() in ("auto", "none") else parse_reference(name)
            for name in drafts
        ]
        reference_model = None if reference is None else self._parse_quant(reference)

        files = {
            model: self._fetch_file(model) for model in requested_quants
        } or self._fetch_default_quants()
        reference_model = reference_model or self._select_reference(files)
        reference_file = self._fetch_file(reference_model)
        duplicates = (model for model in files if files[model].sha256 == reference_file.sha256)
        reference_model = next(duplicates, reference_model)
        labelled_files = _assign_labels({reference_model: reference_file, **files})
        self.drafts = {
            labelled_files[model]: self._fetch_drafts(model, requested_drafts) for model in files
        }
        self.quants = list(self.drafts)
        self.reference = labelled_files[reference_model]
        uses_base_model = any(model.source == self._base_model.source for model in files)
        self.display_name = (
            os.fspath(setup.model) if uses_base_model else ", ".join(map(str, files))
        )

        for quant, quant_drafts in self.drafts.items():
            if not self.reference.metadata.tokenizer.is_compatible(quant.metadata.tokenizer):
                raise ModelError(
                    f"{quant.name} has {quant.metadata.tokenizer}, so it can't be compared with "
                    f"{self.reference.name}, which has {self.reference.metadata.tokenizer}"
                )
            for draft in filter(None, quant_drafts):
                require_same_vocabulary(quant.metadata, draft.metadata)

    def _parse_quant(self, text: str) -> ModelReference:
        """`text` is a quantization of the base model, or a separate model reference."""
        if re.search(r"[:/\\]|\.gguf$", text, re.IGNORECASE):
            return parse_reference(text)
        quant = text.upper()
        local_metadata = self._read_local_metadata()
        names_file = find_quant(quant) not in (None, quant)
        if isinstance(self._base_model.source, Path) or (self._base_model.entry and not names_file):
            require_known_quant(quant)
        return replace(
            self._base_model,
            quant=None if local_metadata and local_metadata.quant == quant else quant,
        )

    def _read_local_metadata(self) -> GGUFMetadata | None:
        source = self._base_model.source
        return read_metadata(source) if isinstance(source, Path) and source.is_file() else None

    def _list_specified_model(self) -> list[ModelReference]:
        """The base model, if the user specified one file by its path or its quantization."""
        has_quant_suffix = (
            os.fspath(self._setup.model).upper().endswith(f":{self._base_model.quant}")
        )
        return [self._base_model] if has_quant_suffix or self._read_local_metadata() else []

    def _fetch_default_quants(self) -> dict[ModelReference, ModelFile]:
        """The available DEFAULT_QUANTS. A quantized file is never requantized."""
        files = {model: self._fetch_file(model) for model in self._list_specified_model()}
        if (local_metadata := self._read_local_metadata()) and not self._base_model.quant:
            if local_metadata.quant not in UNQUANTIZED:
                return files
            files.clear()
        for model in map(self._parse_quant, DEFAULT_QUANTS):
            try:
                files[model] = self._fetch_file(model)
            except UsageError as error:  # the repository lacks this quant
                if not files and model.quant == DEFAULT_QUANTS[-1]:
                    raise
                self.notices.append(str(error).partition(";")[0])
        return dict(sorted(files.items(), key=lambda item: -item[1].metadata.size))

    def _fetch_drafts(
        self, model: ModelReference, requested_drafts: list[ModelReference | str]
    ) -> list[ModelFile | None]:
        resolved_drafts = (model.draft if draft == "auto" else draft for draft in requested_drafts)
        draft_files = (
            self._fetch_file(draft) if isinstance(draft, ModelReference) else None
            for draft in resolved_drafts
        )
        return list(dict.fromkeys(draft_files))

    def _select_reference(self, files: dict[ModelReference, ModelFile]) -> ModelReference:
        """The largest of the quants, the specified file and any stored unquantized original."""
        best = max(files, key=lambda model: files[model].metadata.size)
        if files[best].metadata.quant in UNQUANTIZED or not self._prefer_original:
            return best
        originals = filter(locate_model, (replace(best, quant=quant) for quant in UNQUANTIZED))
        free_memory = get_free_memory(with_gpus=any(self._setup.gpu_layer_counts))
        for model in sorted(
            (*self._list_specified_model(), *originals), key=lambda model: -self._fetch_size(model)
        ):
            if files[best].metadata.size < self._fetch_size(model) < 0.9 * free_memory:
                return model
        return best

    def _fetch_size(self, model: ModelReference) -> int:
        return read_metadata(fetch_model(model, self._progress)).size

    def _fetch_file(self, model: ModelReference) -> ModelFile:
        metadata = read_metadata(fetch_model(model, self._progress))
        label = model.quant or metadata.quant
        return ModelFile(
            compute_model_digest(metadata.path, self._progress),
            label,
            _get_absolute_name(model),
            metadata,
        )


def _assign_labels(files: dict[ModelReference, ModelFile]) -> dict[ModelReference, ModelFile]:
    """Label each file by its quantization, or else by its first unambiguous name."""
    has_several_sources = (
        len({model.source for model in files if isinstance(model.source, str)}) > 1
    )
    names = shorten_paths(model_file.name for model_file in files.values())
    candidate_labels = {
        model: [
            names[file.name] if has_several_sources else file.label,
            file.metadata.path.stem,
            names[file.name],
        ]
        for model, file in files.items()
    }
    counts = Counter(label for labels in candidate_labels.values() for label in set(labels))
    return {
        model: replace(files[model], label=min(labels, key=counts.__getitem__))
        for model, labels in candidate_labels.items()
    }


def _get_absolute_name(model: ModelReference) -> str:
    """A name that is independent of the working directory."""
    local = isinstance(model.source, Path) and not model.entry
    return str(replace(model, name=str(model.source)) if local else model)
