"""One `llama_context`: its fixed-size memory, and the batches that run on it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from localspec.decoding.protocols import BatchShape
from localspec.decoding.sampling import Logits
from localspec.errors import ResourceError
from localspec.plugin import CacheConverter, Coverage, Unavailable
from localspec.runtime.kv_cache import BatchEntry, KVCache
from localspec.runtime.library import capture_log
from localspec.runtime.model import Model
from localspec.runtime.paging import enable_demand_paging
from localspec.runtime.recurrent_cache import RecurrentStateCache
from localspec.runtime.threads import load_monitor
from localspec.system.hardware import get_usable_memory

_ABORT_CALLBACK = llama_cpp.ggml_abort_callback(lambda data: True)
_NULL_ABORT_CALLBACK = llama_cpp.ggml_abort_callback()


@dataclass(frozen=True)
class SavedState:
    """The contents of a KV cache and any recurrent state, in llama.cpp's serialization."""

    data: NDArray[np.uint8]
    cell_count: int


class Context:
    """Create it with `run_in_thread`: llama.cpp calls back into Python meanwhile, and a
    KeyboardInterrupt in such a callback would return an undefined value to it."""

    def __init__(self, model: Model, cell_count: int, batch_size: int, max_outputs: int) -> None:
        self.cell_count = cell_count
        self.shape = BatchShape(0, 0, 0)
        self._model = model

        sequence_count = (RecurrentStateCache if model.recurrent else KVCache).sequence_count
        params = llama_cpp.llama_context_default_params()
        # llama.cpp requires a batch, and its outputs, to fit one token of each sequence.
        params.n_batch = params.n_ubatch = max(batch_size, sequence_count)
        params.n_outputs_max = max(max_outputs, sequence_count)
        params.n_ctx = max(cell_count, params.n_batch)
        params.n_seq_max = sequence_count
        params.n_rs_seq = model.metadata.snapshot_count if model.recurrent else 0
        params.n_threads = params.n_threads_batch = 1  # `decode_batch` sets it for each pass
        params.swa_full = True  # a sliding window's cache could not roll back otherwise
        params.kv_unified = True
        params.no_perf = True
        if not isinstance(model.kernels, Unavailable):
            callback, params.cb_eval_user_data = model.kernels.callback
            params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(callback)
        with capture_log() as get_error, enable_demand_paging():
            self.handle: Any = llama_cpp.llama_init_from_model(model.handle, params)
            if not self.handle:
                message = f"can't allocate a context of {cell_count:,} tokens: {get_error()}"
                raise ResourceError(message)

        self.memory = llama_cpp.llama_get_memory(self.handle)
        self._batch = llama_cpp.llama_batch_init(batch_size, 0, sequence_count)
        try:
            if isinstance(model.kernels, Unavailable):
                self.coverage = Coverage(left=(f"everything: {model.kernels.reason}",))
            else:
                self.coverage = model.kernels.adopt(self._trace_graph)
        except BaseException:
            self.close()
            raise

    def create_cache(self) -> KVCache:
        """The tracker for this context's memory, which must be empty."""
        if self._model.recurrent:
            return RecurrentStateCache(self.memory, llama_cpp.llama_n_rs_seq(self.handle))
        return KVCache(self.memory)

    def clear_memory(self) -> None:
        llama_cpp.llama_memory_clear(self.memory, True)

    def decode_batch(self, entries: Sequence[BatchEntry], output_count: int, shift: int) -> None:
        """Run `entries` with `shift` added to positions. The last `output_count` get logits."""
        self._fill_batch(entries, output_count, shift)
        thread_count = load_monitor.select_thread_count(self._model.max_threads)
        llama_cpp.llama_set_n_threads(self.handle, thread_count, thread_count)
        if status := llama_cpp.llama_decode(self.handle, self._batch):
            raise ResourceError(f"llama_decode returned {status} for {self._model.metadata.path}")

    def get_logits(self, row_count: int) -> Logits:
        logits = llama_cpp.llama_get_logits(self.handle)
        return _view_floats(_get_address(logits), row_count, self._model.vocabulary.size)

    def enable_embeddings(self) -> None:
        llama_cpp.llama_set_embeddings(self.handle, True)

    def get_embeddings(self, row_count: int) -> Logits:
        embeddings = llama_cpp.llama_get_embeddings(self.handle)
        width = llama_cpp.llama_model_n_embd_out(self._model.handle)
        return _view_floats(_get_address(embeddings), row_count, width)

    def save_state(self, cell_count: int) -> SavedState | None:
        """Copy out the `cell_count` cells in use, if that is possible. Only `close` may follow."""
        kernels = self._model.kernels
        size = llama_cpp.llama_state_get_size(self.handle)
        if not isinstance(kernels, CacheConverter | Unavailable) or size > get_usable_memory() // 2:
            return None
        try:
            data = np.empty(size, np.uint8)
            if isinstance(kernels, CacheConverter):
                kernels.export_cache()
        except MemoryError:
            return None
        written_size = llama_cpp.llama_state_get_data(self.handle, _get_pointer(data), size)
        return SavedState(data[:written_size], cell_count) if written_size else None

    def restore_state(self, state: SavedState) -> bool:
        """Load `state` into the first cells. If that fails, the memory is left empty."""
        size = len(state.data)
        if llama_cpp.llama_state_set_data(self.handle, _get_pointer(state.data), size) != size:
            self.clear_memory()
            return False
        if isinstance(self._model.kernels, CacheConverter):
            self._model.kernels.import_cache(state.cell_count)
        return True

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle:
            llama_cpp.llama_free(handle)
            llama_cpp.llama_batch_free(self._batch)

    def _fill_batch(self, entries: Sequence[BatchEntry], output_count: int, shift: int) -> None:
        batch = self._batch
        vocabulary_size = self._model.vocabulary.size
        # ctypes creates an object on each field access, so the fields are read outside the loop.
        tokens, positions, is_output = batch.token, batch.pos, batch.logits
        sequence_counts, sequence_lists = batch.n_seq_id, batch.seq_id
        first_output = len(entries) - output_count
        used_ids: set[int] = set()
        for index, (token, position, sequence_ids) in enumerate(entries):
            # A draft model may receive one of the few tokens that only its target has.
            tokens[index] = token if token < vocabulary_size else 0
            positions[index] = position + shift
            is_output[index] = index >= first_output
            sequence_counts[index] = len(sequence_ids)
            row_ids = sequence_lists[index]
            for slot, sequence_id in enumerate(sequence_ids):
                row_ids[slot] = sequence_id
            used_ids.update(sequence_ids)
        batch.n_tokens = len(entries)
        self.shape = BatchShape(len(entries), output_count, len(used_ids))

    def _trace_graph(self) -> None:
        """Build the graph of a two-row pass, and abort it at its first node."""
        self._fill_batch([BatchEntry(0, position, [0]) for position in range(2)], 2, 0)
        llama_cpp.llama_set_abort_callback(self.handle, _ABORT_CALLBACK, ctypes.c_void_p())
        llama_cpp.llama_decode(self.handle, self._batch)
        llama_cpp.llama_set_abort_callback(self.handle, _NULL_ABORT_CALLBACK, ctypes.c_void_p())
        self.create_cache().truncate_to(0)


def _get_pointer(data: NDArray[np.uint8]) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def _get_address(pointer: Any) -> int:
    return ctypes.addressof(pointer.contents)


@lru_cache(256)
def _view_floats(address: int, row_count: int, width: int) -> Logits:
    """A view of llama.cpp's own memory."""
    array = (ctypes.c_float * (row_count * width)).from_address(address)
    return np.frombuffer(memoryview(array), np.float32).reshape(row_count, width)
