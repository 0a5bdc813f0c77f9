"""Finds a draft model for a target that is not in the catalog."""

from contextlib import suppress
from pathlib import Path

from localspec.errors import LocalspecError
from localspec.runtime.metadata import GGUFMetadata, read_metadata
from localspec.store.catalog import read_catalog
from localspec.store.fetch import locate_model
from localspec.store.reference import ModelReference


def find_stored_draft(target: GGUFMetadata) -> Path | None:
    """The smallest stored catalog draft with `target`'s vocabulary and under half its size."""
    stored_drafts = []
    for name, entry in read_catalog().items():
        with suppress(LocalspecError):
            draft = ModelReference(name, entry.source, target.quant, entry).draft
            if draft and (path := locate_model(draft)):
                stored_drafts.append(read_metadata(path))
    compatible = [
        metadata
        for metadata in stored_drafts
        if 2 * metadata.size < target.size and target.tokenizer.is_compatible(metadata.tokenizer)
    ]
    return min(compatible, key=lambda metadata: metadata.size).path if compatible else None
