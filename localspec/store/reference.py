"""Parses a model reference: a path, `owner/repo:QUANT` or `name:QUANT`."""

import difflib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import ModelError, UsageError
from localspec.runtime.quantize import require_known_quant
from localspec.store.catalog import NAME_PATTERN, CatalogEntry, read_catalog, split_quant
from localspec.store.tags import find_quant

DEFAULT_QUANT = "Q4_K_M"
"""The quantization for a reference that specifies none, as in llama.cpp."""

_REPOSITORY_PATTERN = re.compile(f"{NAME_PATTERN.pattern}/{NAME_PATTERN.pattern}", re.ASCII)


@dataclass(frozen=True)
class ModelReference:
    name: str
    """As the user wrote it, without the quantization."""
    source: str | Path
    """A hub repository, or a local file or directory."""
    quant: str | None
    """None if neither the reference nor its catalog entry specifies one."""
    entry: CatalogEntry | None = None

    @property
    def draft(self) -> ModelReference | None:
        """The catalog's draft for this model."""
        if not self.entry:
            return None
        light_draft = re.search(r"Q[1-6]", self.quant or "") and self.entry.light_draft
        name = light_draft or self.entry.draft
        return parse_reference(name, self.entry.base_directory) if name else None

    def __str__(self) -> str:
        return f"{self.name}:{self.quant}" if self.quant else self.name


def parse_reference(text: str, base_directory: Path = Path()) -> ModelReference:
    """Parse `text`, with a relative path resolved against `base_directory`. Nothing is fetched."""
    name, quant = split_quant(text.strip(), base_directory)
    entry = read_catalog().get(name.lower()) if NAME_PATTERN.fullmatch(name) else None
    if entry is None:
        reference = ModelReference(
            name, resolve_source(CatalogEntry(name, base_directory=base_directory)), quant
        )
    else:
        quant = quant or entry.quant
        reference = ModelReference(name.lower(), resolve_source(entry), quant, entry)
    # A hub repository may have nonstandard tags, so those are checked against its file list.
    is_file_name = quant and find_quant(quant) not in (None, quant)
    overrides_entry = entry and entry.quant != quant and not is_file_name
    if quant and (isinstance(reference.source, Path) or overrides_entry):
        require_known_quant(quant)
    return reference


def resolve_source(entry: CatalogEntry) -> str | Path:
    """The absolute path of `entry.source` if it exists, or else its repository name."""
    if "\0" in (text := entry.source):
        raise UsageError(f"{text!r} is not a valid model name: it contains a NUL character")
    # Unlike pathlib, os.path treats an unknown user or an invalid name as a missing file.
    path = entry.base_directory / os.path.expanduser(text)  # noqa: PTH111
    if text and os.path.exists(path):  # noqa: PTH110
        return path.absolute()
    if not text.lower().endswith(".gguf"):
        if _REPOSITORY_PATTERN.fullmatch(text):
            return text
        if not text or NAME_PATTERN.fullmatch(text):
            close_matches = difflib.get_close_matches(text.lower(), read_catalog(), n=1)
            hint = (
                f"did you mean {close_matches[0]}?"
                if close_matches
                else "see `localspec models list`"
            )
            raise UsageError(f"{text!r} is not a file, a repository or a catalog name; {hint}")
    raise ModelError(f"no such model file: {path}")
