"""Selects a repository's GGUF files by the tag in `owner/repo:TAG`.

A tag is a quantization, such as `Q4_K_M`. Where several models share that, it is a file's name,
such as `net-12b-Q4_K_M`. Tags are compared in upper case, and name directories in the store.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePosixPath

from localspec.errors import UsageError

UNQUANTIZED = ("F32", "BF16", "F16")

_QUANT = re.compile(
    r"(?<![^-._/])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*?|B?FP?(?:16|32)|[A-Z]{2}FP4(?:_MOE)?)"
    r"(?=[-./]|_IMAT|$)",
    re.IGNORECASE,
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_AUXILIARY_FILE = re.compile(r"mmproj|(^|/)(mtp[-/]|(eagle3|dflash|dspark)-)", re.IGNORECASE)


@dataclass(frozen=True)
class HubModel:
    """One set of weights in a repository."""

    name: str
    """The tag that selects only this model, in the repository's letter case."""
    quant: str
    files: tuple[str, ...]
    """A single file, or all shards."""


def find_quant(name: str) -> str | None:
    """The last quantization in a file name or tag."""
    matches = _QUANT.findall(name)
    return re.sub(r"^FP", "F", matches[-1].upper()) if matches else None


def replace_quant(name: str, quant: str) -> str:
    """Replace the last quantization in `name` with `quant`."""
    *_, match = _QUANT.finditer(name)
    return name[: match.start()] + quant + name[match.end() :]


def list_models(files: Iterable[str]) -> list[HubModel]:
    """The models among a repository's `files`. A sharded and an unsharded copy count as one."""
    models = []
    weight_files = sorted(filter(_is_weights, files), key=lambda file: (_SHARD.split(file), file))
    for _, group in groupby(weight_files, _SHARD.split):
        path = PurePosixPath(_SHARD.sub("", (shards := tuple(group))[0])).with_suffix("")
        quant = find_quant(str(path)) or _sanitize_name(path.name).upper()
        # In Q8_0/net-Q8_0.gguf the directory adds nothing to the name.
        file_quant = find_quant(path.name)
        parts = [part for part in path.parent.parts if part.upper() != file_quant]
        models.append(HubModel(_sanitize_name("--".join([*parts, path.name])), quant, shards))
    models.sort(key=lambda model: -len(model.files))  # an unsplit copy comes last, and is kept
    return [*{model.name.upper(): model for model in models}.values()]


def list_tags(models: Sequence[HubModel]) -> list[str]:
    """The shortest tag for each model."""
    quants = [model.quant for model in models]
    return sorted(model.quant if quants.count(model.quant) == 1 else model.name for model in models)


def select_model(models: Sequence[HubModel], tag: str, repository: str) -> HubModel | None:
    """The model that `tag` names. Raises UsageError if it names several."""
    matches = [model for model in models if model.name.upper() == tag]
    matches = matches or [model for model in models if model.quant == tag]
    _require_unique([model.name for model in matches], tag, repository)
    return matches[0] if matches else None


def select_unquantized(models: Sequence[HubModel], tag: str, repository: str) -> HubModel | None:
    """The highest-precision source model for `tag`. Raises UsageError if it is ambiguous."""
    quant = find_quant(tag) or tag
    sources = {
        replace_quant(model.name, quant).upper(): model
        for precision in reversed(UNQUANTIZED)
        for model in models
        if model.quant == precision
    }
    if tag != quant:
        return sources.get(tag)
    _require_unique(
        [replace_quant(model.name, quant) for model in sources.values()], tag, repository
    )
    return next(iter(sources.values()), None)


def _require_unique(names: Sequence[str], tag: str, repository: str) -> None:
    if len(names) > 1:
        files = " or ".join(f"{name}.gguf" for name in sorted(names))
        raise UsageError(
            f"{repository}:{tag} could be {files}; name one, as in {repository}:{min(names)}"
        )


def _is_weights(file: str) -> bool:
    """`imatrix` occurs in the names of both importance matrices and models quantized with one."""
    name = PurePosixPath(file).name.lower()
    is_imatrix = "imatrix" in file.lower() and (
        name.startswith("imatrix") or find_quant(file) in (None, *UNQUANTIZED)
    )
    return name.endswith(".gguf") and not is_imatrix and not _AUXILIARY_FILE.search(file)


def _sanitize_name(name: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", name)
