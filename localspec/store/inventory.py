"""Lists and removes the models in the store."""

import shutil
from dataclasses import dataclass

from localspec.errors import LocalspecError, ModelError
from localspec.store.catalog import read_catalog, split_quant
from localspec.store.directory import ModelDirectory
from localspec.store.reference import parse_reference, resolve_source
from localspec.system.files import path_exists
from localspec.system.paths import get_cache_directory
from localspec.system.progress import Progress, ignore_progress


@dataclass(frozen=True)
class InventoryEntry:
    """One model in `models list`. The field names are the keys of its JSON output."""

    name: str
    source: str
    quant: str | None
    """The default quantization."""
    draft: str | None
    stored: list[str]
    """The stored quantizations."""
    bytes: int


def list_stored_models() -> list[InventoryEntry]:
    """The catalog's models, followed by the stored models that are not in the catalog."""
    inventory = []
    uncataloged = ModelDirectory.list_all()
    for name, entry in read_catalog().items():
        try:
            directory = ModelDirectory.for_source(resolve_source(entry))
            uncataloged = [other for other in uncataloged if other != directory]
            quants = directory.list_quants()
            byte_count = directory.count_bytes()
        except LocalspecError:  # a missing source file is an error only when the model loads
            quants = []
            byte_count = 0
        inventory.append(
            InventoryEntry(name, entry.source, entry.quant, entry.draft, quants, byte_count)
        )
    return inventory + [
        InventoryEntry(
            directory.name,
            directory.name,
            None,
            None,
            directory.list_quants(),
            directory.count_bytes(),
        )
        for directory in uncataloged
    ]


def remove_model(text: str, progress: Progress = ignore_progress) -> int:
    """Delete the quantization in `text`, or else all and any partial download.

    Return the number of bytes freed.
    """
    name, quant = split_quant(text)
    directory = (
        ModelDirectory(name)
        if ModelDirectory(name) in ModelDirectory.list_all()
        else ModelDirectory.for_source(parse_reference(name).source)
    )
    if not path_exists(directory.path) or (quant and quant not in directory.list_quants()):
        raise ModelError(f"{text} is not in the store; see `localspec models list`")
    with directory.acquire_lock(progress) as work_directory:
        initial_bytes = directory.count_bytes()
        for stored_quant in directory.list_quants():
            if quant in (None, stored_quant):
                directory.remove_quant(stored_quant)
        if not quant:
            shutil.rmtree(work_directory)
        shutil.rmtree(get_cache_directory(), ignore_errors=True)  # it may hold packed weights
        return initial_bytes - directory.count_bytes()
