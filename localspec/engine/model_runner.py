"""Runs forward passes on one model: chunked prefill, draft trees, rollback and cache growth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from localspec.decoding.protocols import MAX_ROWS, BatchShape, Path
from localspec.decoding.sampling import Logits
from localspec.engine.memory import round_cell_count
from localspec.errors import ResourceError
from localspec.runtime.context import Context
from localspec.runtime.model import Model
from localspec.system.threads import run_in_thread

MAX_BATCH_SIZE = 512

OPERATIONS_PER_THREAD = 6e10
"""Multiply-adds in one thread's share of a prefill batch: under a second, to allow a cancel."""

DRAFT_CELL_COUNT = 2 * MAX_ROWS
"""The cells that a draft tree and its padding can occupy after the text."""


class ModelRunner:
    """A model with its KV cache. It implements `PaddableScorer`."""

    def __init__(
        self,
        model: Model,
        capacity: int,
        *,
        initial_size: int | None = None,
        all_logits: bool = False,
    ) -> None:
        """The KV cache starts with `initial_size` cells, and grows on demand up to `capacity`.

        With `all_logits`, every row of a prefill batch can be an output.
        """
        self.model = model
        self.capacity = capacity
        self.on_prefill_batch: Callable[[float], None] = lambda fraction_done: None
        """Called before each batch of a prefill but the last. It may raise."""
        self._initial_size = min(initial_size or capacity, capacity)
        self._position_shift = 0
        self._batch_size = _choose_batch_size(model)
        self._max_outputs = self._batch_size if all_logits else MAX_ROWS

        run_in_thread(partial(self._allocate_context, self._initial_size))
        self._cache = self.context.create_cache()
        self._is_consistent = True
        """False from the start of an update until its end, so also after one was interrupted."""
        self.max_chain_length = self._cache.max_chain_length
        self.coverage = self.context.coverage

    @property
    def kernels(self) -> str:
        """One of tuned, mixed (some nodes run on ggml's kernels), ggml and GPU."""
        if self.coverage.tuned:
            return "tuned" if self.coverage.bit_exact else "mixed"
        return "GPU" if self.model.offloaded else "ggml"

    @property
    def shape(self) -> BatchShape:
        return self.context.shape

    @property
    def cell_count(self) -> int:
        """The size of the KV cache that is allocated now."""
        return self.context.cell_count

    def unread(self, tokens: Sequence[int]) -> int:
        return self._cache.count_uncached_tokens(tokens) if self._is_consistent else len(tokens)

    def score(self, tokens: Sequence[int], paths: Sequence[Path], padded_size: int = 0) -> Logits:
        positions = self._rollback_cache(tokens, paths)
        final_size = min(self._batch_size - len(paths) + 1, self._cache.max_final_batch_size)
        prefill_count = max(len(positions) - final_size, 0)
        for batch in _split_range(positions[:prefill_count], self._batch_size):
            self.on_prefill_batch((batch.start - positions.start) / len(positions))
            self._run_batch(batch, [], 0)
            with self._update_cache():
                self._cache.save_checkpoint()
        padded_size = 0 if self.model.recurrent else padded_size
        logits = self._run_batch(positions[prefill_count:], paths, len(paths), padded_size)
        if suppressed := self.model.vocabulary.suppressed_tokens:
            logits[:, suppressed] = -np.inf
        return logits

    def compute_logits(self, tokens: Sequence[int], first: int) -> Iterator[Logits]:
        """The logits for `tokens[first:]`, in batches. Each batch overwrites the previous one."""
        start = self._rollback_cache(tokens, [()], len(tokens) - first).start
        for batch in _split_range(range(start, first), self._batch_size):
            self._run_batch(batch, [], 0)
        for batch in _split_range(range(first, len(tokens)), self._max_outputs):
            yield self._run_batch(batch, [], len(batch))

    def compute_logits_and_states(
        self, tokens: Sequence[int], first: int
    ) -> Iterator[tuple[Logits, Logits]]:
        """`compute_logits`, with the last hidden states. It needs `all_logits`."""
        self.reserve_cells(len(tokens))
        self.context.enable_embeddings()
        for logits in self.compute_logits(tokens, first):
            yield logits, self.context.get_embeddings(len(logits))

    def reserve_cells(self, token_count: int) -> None:
        """Grow the KV cache now for a text of `token_count` tokens, as far as `capacity` allows."""
        required_size = self._get_required_size(token_count)
        with self._update_cache():
            if required_size > self.cell_count:
                run_in_thread(partial(self._grow_cache, required_size))

    @contextmanager
    def shift_positions(self, shift: int) -> Iterator[None]:
        """Add `shift` to every position. With rotary embeddings, only the rounding changes."""
        self.clear_cache()
        self._position_shift = shift
        try:
            yield
        finally:
            self._position_shift = 0
            self.clear_cache()

    def clear_cache(self) -> None:
        with self._update_cache():
            self._cache.truncate_to(0)

    def close(self) -> None:
        self.context.close()

    @contextmanager
    def _update_cache(self) -> Iterator[None]:
        """Wrap each change to the cache. If one raises, the next starts from an empty cache."""
        self.model.require_unmodified()
        if not self._is_consistent:
            if not self.context.handle:
                run_in_thread(partial(self._allocate_context, self._initial_size))
            self.context.clear_memory()
            self._cache = self.context.create_cache()
        self._is_consistent = False
        yield
        self._is_consistent = True

    def _rollback_cache(
        self, tokens: Sequence[int], paths: Sequence[Path], output_count: int = 1
    ) -> range:
        """Roll back to the cached prefix of `tokens`, and return the positions to compute."""
        with self._update_cache():
            positions = self._cache.rollback_to_prefix(tokens, paths, output_count)
        if paths[0] or self._get_required_size(len(tokens)) <= self.cell_count:
            return positions
        # The rollback comes first, because a recurrent state's snapshots don't survive a move.
        self.reserve_cells(len(tokens))
        return self._rollback_cache(tokens, paths, output_count)

    def _get_required_size(self, token_count: int) -> int:
        return min(token_count + DRAFT_CELL_COUNT, self.capacity)

    def _allocate_context(self, cell_count: int) -> None:
        self.context = Context(self.model, cell_count, self._batch_size, self._max_outputs)

    def _grow_cache(self, required_size: int) -> None:
        """Replace the context with a larger one, and move the cached tokens into it.

        The size at least doubles, so the copies take linear time in total. If memory doesn't allow
        that, the cache gets `required_size` and the text is prefilled again.
        """
        doubled_size = round_cell_count(max(2 * self.cell_count, required_size), self.capacity)
        token_count = self._cache.drop_tree()
        state = self.context.save_state(token_count) if token_count else None
        self.context.close()
        try:
            self._allocate_context(doubled_size)
        except ResourceError, MemoryError:
            state = None
            self._allocate_context(round_cell_count(required_size, self.capacity))
        if state and self.context.restore_state(state):
            self._cache.memory = self.context.memory
        else:
            self._cache = self.context.create_cache()

    def _run_batch(
        self, positions: range, paths: Sequence[Path], output_count: int, padded_size: int = 0
    ) -> Logits:
        """Run `positions` of the text, then `paths`. Returns the last `output_count` logits."""
        with self._update_cache():
            entries = self._cache.allocate_batch_entries(positions, paths)
            padding = self._cache.allocate_padding(entries, padded_size, self.cell_count)
            # The output count is part of the shape, so every row of a padded batch is an output.
            computed_count = padded_size if padding else output_count
            self.context.decode_batch(entries + padding, computed_count, self._position_shift)
            self._cache.free_padding(padding)
            self.model.require_unmodified()
        if not output_count:
            return np.empty((0, 0), np.float32)
        logits = self.context.get_logits(computed_count)
        return logits[: computed_count - len(padding)][-output_count:]


def _choose_batch_size(model: Model) -> int:
    if model.offloaded:
        return MAX_BATCH_SIZE
    row_count = OPERATIONS_PER_THREAD * model.max_threads / model.parameter_count
    return min(max(round(row_count / MAX_ROWS), 1) * MAX_ROWS, MAX_BATCH_SIZE)


def _split_range(positions: range, size: int) -> Iterator[range]:
    return (positions[start : start + size] for start in range(0, len(positions), size))


class VocabularyAdapter:
    """Pads or truncates a draft model's logits to the target's vocabulary size."""

    def __init__(self, runner: ModelRunner, vocabulary_size: int) -> None:
        self.capacity = runner.capacity
        self.unread = runner.unread
        self._runner = runner
        self._vocabulary_size = vocabulary_size

    @property
    def shape(self) -> BatchShape:
        return self._runner.shape

    def score(self, tokens: Sequence[int], paths: Sequence[Path], padded_size: int = 0) -> Logits:
        return self._resize_logits(self._runner.score(tokens, paths, padded_size))

    def compute_logits(self, tokens: Sequence[int], first: int) -> Iterator[Logits]:
        return map(self._resize_logits, self._runner.compute_logits(tokens, first))

    def _resize_logits(self, logits: Logits) -> Logits:
        if (missing_count := self._vocabulary_size - logits.shape[1]) > 0:
            return np.pad(logits, ((0, 0), (0, missing_count)), constant_values=-np.inf)
        return logits[:, : self._vocabulary_size]
