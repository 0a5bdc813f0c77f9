"""The KV cache: prefix reuse, rollback, and the mapping of a draft tree onto sequence IDs.

Sequence 0 holds the prefix: the prompt and the accepted tokens. A tree's first chain extends it,
and every other branch forks a sequence that shares its ancestors' cells. A rollback retains only
cells whose index equals their position, and any other accepted tokens are recomputed. So attention
always sums in position order, as in plain decoding, which makes the two bit-exact.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp

from localspec.decoding.prefix import shared_prefix
from localspec.decoding.protocols import MAX_ROWS, Path


class BatchEntry(NamedTuple):
    """One row of a `llama_batch`."""

    token: int
    position: int
    sequence_ids: list[int]


class KVCache:
    """Tracks the contents of a `llama_memory_t`."""

    sequence_count = 2 * MAX_ROWS
    """Sequence IDs below MAX_ROWS are for the branches of a tree, and the others for padding."""
    max_chain_length: int | None = None
    """The most draft tokens that can be rolled back, as one chain. None if trees are supported."""
    max_final_batch_size = sys.maxsize
    """The most prompt tokens that may follow the last `save_checkpoint`."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self._cached_tokens: list[int] = []
        """The tokens of the leading cells, whose index equals their position."""
        self._prefix: list[int] = []
        """The tokens up to and including the root of the current tree."""
        self._sequence_ids: dict[Path, int] = {}
        self._leaves: list[Path] = []
        """By sequence ID, the last node of each sequence that the tree uses."""
        self._shared_lengths = [0] * MAX_ROWS
        """By sequence ID, how many cells of the prefix that sequence already has."""

    def count_uncached_tokens(self, tokens: Sequence[int]) -> int:
        """The last token always counts, because its logits must be computed."""
        shared_length = min(shared_prefix(self._cached_tokens, tokens), len(tokens) - 1)
        return len(tokens) - self._find_rollback_length(shared_length)

    def save_checkpoint(self) -> None:
        """Allow a later rollback to the current length. A KV cache allows any length anyway."""

    def rollback_to_prefix(
        self, tokens: Sequence[int], paths: Sequence[Path], output_count: int = 1
    ) -> range:
        """Roll back to the cached prefix of `tokens`, unless `paths` extend the current tree.

        Returns the positions to compute, which after a rollback include the last `output_count`.
        """
        if paths[0]:
            if list(tokens) != self._prefix:
                raise ValueError(f"paths[0]={paths[0]} must be the root, because tokens changed")
            return range(len(tokens), len(tokens))
        self.truncate_to(len(tokens) - max(self.count_uncached_tokens(tokens), output_count))
        self._prefix = list(tokens)
        return range(len(self._cached_tokens), len(tokens))

    def truncate_to(self, length: int) -> None:
        """Remove the tree and all tokens after `length`. A recurrent state may lose more."""
        length = self._find_rollback_length(length)
        if not self._remove_cells(length):
            length = 0
            llama_cpp.llama_memory_clear(self.memory, True)
        del self._cached_tokens[length:]
        self._shared_lengths = [min(shared, length) for shared in self._shared_lengths]
        self._prefix = []
        self._sequence_ids = {}
        self._leaves = []

    def drop_tree(self) -> int:
        """Retain only the cells that are in position order, and return their count."""
        self.truncate_to(len(self._cached_tokens))
        return len(self._cached_tokens)

    def allocate_batch_entries(self, positions: range, paths: Sequence[Path]) -> list[BatchEntry]:
        """Assign sequence IDs to `positions` of the prefix, then to the draft `paths`."""
        prefix_ids = [0]  # one list for all of `positions`, so that a fork appends to it once
        entries = [BatchEntry(self._prefix[index], index, prefix_ids) for index in positions]
        self._cached_tokens += self._prefix[positions.start : positions.stop]
        batch_ids: dict[Path, list[int]] = {}
        for path in paths:
            if not path:
                batch_ids[()] = prefix_ids
                self._sequence_ids[()] = 0
                self._leaves = [()]
                continue
            sequence_id = self._sequence_ids[path[:-1]]
            if self._leaves[sequence_id] != path[:-1]:
                sequence_id = self._fork_sequence(path[:-1], batch_ids, positions)
            position = len(self._prefix) + len(path) - 1
            if sequence_id == 0 and len(self._sequence_ids) == len(path):
                self._cached_tokens.append(path[-1])  # no other branch has taken a cell yet
            self._sequence_ids[path] = sequence_id
            self._leaves[sequence_id] = path
            batch_ids[path] = [sequence_id]
            entries.append(BatchEntry(path[-1], position, batch_ids[path]))
        return entries

    def allocate_padding(
        self, entries: Sequence[BatchEntry], padded_size: int, cell_count: int
    ) -> list[BatchEntry]:
        """Rows in unused sequences that pad `entries` to the one batch shape for `padded_size`.

        That shape has `padded_size + 1` sequences. With as many sequences as rows, llama.cpp would
        split attention by sequence, which builds a different graph.
        """
        row_count = padded_size - len(entries)
        if row_count <= 0 or len(self._prefix) + len(self._sequence_ids) + row_count > cell_count:
            return []
        used_ids = {sequence_id for entry in entries for sequence_id in entry.sequence_ids}
        padding_ids = list(range(MAX_ROWS, MAX_ROWS + padded_size + 1 - len(used_ids)))
        return [
            BatchEntry(0, position, padding_ids[:1] if position else padding_ids)
            for position in range(row_count)
        ]

    def free_padding(self, padding: Sequence[BatchEntry]) -> None:
        for sequence_id in padding[0].sequence_ids if padding else ():
            llama_cpp.llama_memory_seq_rm(self.memory, sequence_id, -1, -1)

    def _find_rollback_length(self, length: int) -> int:
        """The largest length, up to `length`, that a rollback can reach."""
        return length

    def _remove_cells(self, length: int) -> bool:
        """Remove the branches and the positions from `length` on. Returns False on failure."""
        for sequence_id in range(1, len(self._leaves)):
            start = self._shared_lengths[sequence_id]
            llama_cpp.llama_memory_seq_rm(self.memory, sequence_id, start, -1)
        return bool(llama_cpp.llama_memory_seq_rm(self.memory, -1, length, -1))

    def _fork_sequence(
        self, parent: Path, batch_ids: dict[Path, list[int]], positions: range
    ) -> int:
        """Return a new sequence ID that has the prefix, `parent` and its ancestors.

        Ancestors in this batch get the ID through `batch_ids`, and cached ones by a copy.
        """
        sequence_id = len(self._leaves)
        self._leaves.append(parent)
        while parent in batch_ids:
            batch_ids[parent].append(sequence_id)
            if not parent:
                source_id = 0
                end = positions.start
                break
            parent = parent[:-1]
        else:
            source_id = self._sequence_ids[parent]
            end = len(self._prefix) + len(parent)
        start = self._shared_lengths[sequence_id]
        llama_cpp.llama_memory_seq_cp(self.memory, source_id, sequence_id, start, end)
        self._shared_lengths[sequence_id] = len(self._prefix)
        return sequence_id
