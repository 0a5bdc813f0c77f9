"""The catalog of named models: the built-in models.toml, merged with the user's."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.system.files import path_exists, read_text
from localspec.system.paths import get_home_directory

FORMAT_VERSION = 1
MAX_CHARACTERS = 2**20
ENTRY_KEYS = ("source", "quant", "draft", "light_draft")
NAME_PATTERN = re.compile(r"\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class CatalogEntry:
    source: str
    """A hub repository, a GGUF file or a directory of safetensors."""
    quant: str | None = None
    draft: str | None = None
    light_draft: str | None = None
    """Replaces `draft` below 8 bits, where a faster target needs a faster draft model."""
    base_directory: Path = Path()
    """The directory that relative paths in the entry are resolved against."""


def split_quant(text: str, base_directory: Path = Path()) -> tuple[str, str | None]:
    """Split `text` into a model name and an optional tag: a quantization or a file name."""
    name, _, tag = text.rpartition(":")
    has_tag = name and re.fullmatch(r"\w[\w.-]*", tag) and not os.path.exists(base_directory / text)  # noqa: PTH110
    return (name, normalize_tag(tag)) if has_tag else (text, None)


def normalize_tag(tag: str) -> str:
    return tag.upper().removesuffix(".GGUF")


def read_catalog() -> dict[str, CatalogEntry]:
    package_directory = Path(__file__).parent
    wheel_path = package_directory / "models.toml"
    checkout_path = package_directory.parents[1] / "models.toml"
    catalog = _read_catalog_file(wheel_path if wheel_path.exists() else checkout_path)
    if path_exists(user_path := get_home_directory() / "models.toml"):
        catalog |= _read_catalog_file(user_path)
    return catalog


def _read_catalog_file(path: Path) -> dict[str, CatalogEntry]:
    text = read_text(path, f"the catalog {path}", MAX_CHARACTERS)
    try:
        lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
        if any(line.count(".") > 200 for line in lines):  # tomllib would take minutes
            raise RecursionError
        document = tomllib.loads(text)
        if (version := document.pop("format", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"its format is {version!r}; only format {FORMAT_VERSION} is supported"
            )
        models = document.pop("models", {})
        if document or not isinstance(models, dict):
            raise ValueError('each model needs a separate table, such as [models."my-model"]')
        return {
            name.lower(): _parse_entry(name, table, path.parent) for name, table in models.items()
        }
    except RecursionError as error:
        raise LocalspecError(f"can't read the catalog {path}: it is nested too deeply") from error
    except ValueError as error:
        is_escape_error = re.search(r"hex value|Unescaped '\\'", str(error))
        hint = "; put a Windows path in single quotes" if is_escape_error else ""
        raise LocalspecError(f"can't read the catalog {path}: {error}{hint}") from error


def _parse_entry(name: str, table: object, base_directory: Path) -> CatalogEntry:
    if not NAME_PATTERN.fullmatch(name) or not isinstance(table, dict):
        raise ValueError(f"{name!r} must be a table, named with letters, digits, '.', '_' and '-'")
    fields = {key.lower(): value for key, value in table.items()}
    for key, value in fields.items():
        if isinstance(value, dict):
            raise ValueError(f'a name with a dot needs quotes: [models."{name}.{key}"]')
        if key not in ENTRY_KEYS:
            raise ValueError(f"{name} has the unknown key {key!r}; choose {', '.join(ENTRY_KEYS)}")
        if not isinstance(value, str):
            raise ValueError(f"the {key} of {name} must be a quoted string")
    if not fields.get("source"):
        raise ValueError(f"{name} has no source")
    if "quant" in fields:
        fields["quant"] = normalize_tag(fields["quant"])
    return CatalogEntry(**fields, base_directory=base_directory)
