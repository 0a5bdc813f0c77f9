"""The cache of a recurrent or hybrid model, which extends `kv_cache.KVCache`.

A recurrent state can't be truncated, so it is restored in one of two ways. For some architectures,
llama.cpp saves a snapshot after each token of a short batch, which undoes a chain of draft tokens.
And a second sequence holds a checkpoint from just before the end of the prompt, where a chat's next
prompt diverges from it.
"""

from collections.abc import Sequence
from typing import Any, override

import llama_cpp

from localspec.decoding.protocols import Path
from localspec.runtime.kv_cache import BatchEntry, KVCache

_MAIN_SEQUENCE = 0
_CHECKPOINT_SEQUENCE = 1


class RecurrentStateCache(KVCache):
    sequence_count = 2
    max_final_batch_size = 8
    """It covers a template's generation prompt, which may be rendered differently in a history."""

    def __init__(self, memory: Any, snapshot_count: int) -> None:
        super().__init__(memory)
        self.max_chain_length: int = snapshot_count
        self._checkpoint_length = 0
        self._min_snapshot_length = 0

    @override
    def save_checkpoint(self) -> None:
        llama_cpp.llama_memory_seq_rm(self.memory, _CHECKPOINT_SEQUENCE, -1, -1)
        llama_cpp.llama_memory_seq_cp(self.memory, _MAIN_SEQUENCE, _CHECKPOINT_SEQUENCE, -1, -1)
        self._checkpoint_length = self._min_snapshot_length = len(self._cached_tokens)

    @override
    def allocate_batch_entries(self, positions: range, paths: Sequence[Path]) -> list[BatchEntry]:
        entries = super().allocate_batch_entries(positions, paths)
        has_snapshots = len(entries) <= self.max_chain_length + 1
        self._min_snapshot_length = entries[0 if has_snapshots else -1].position + 1
        return entries

    @override
    def _find_rollback_length(self, length: int) -> int:
        if length >= self._min_snapshot_length:
            return length
        return self._checkpoint_length if length >= self._checkpoint_length else 0

    @override
    def _remove_cells(self, length: int) -> bool:
        self._min_snapshot_length = length  # restoring a snapshot invalidates the others
        if length > self._checkpoint_length and llama_cpp.llama_memory_seq_rm(
            self.memory, _MAIN_SEQUENCE, length, -1
        ):
            return True
        if length and length == self._checkpoint_length:
            llama_cpp.llama_memory_seq_rm(self.memory, _MAIN_SEQUENCE, -1, -1)
            llama_cpp.llama_memory_seq_cp(self.memory, _CHECKPOINT_SEQUENCE, _MAIN_SEQUENCE, -1, -1)
            return True
        self._checkpoint_length = self._min_snapshot_length = 0
        return False
