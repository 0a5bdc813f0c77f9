"""Decides when to pad a batch to the shape of the previous one.

A change of shape makes llama.cpp rebuild its graph, and CUDA capture it again. Where rows are
nearly free, as on a GPU, it is faster to pad every batch to one size. The policy finds that from
timings alone. It is the work function algorithm with exponential decay: each padded size has a
regret, the time that staying at it would recently have lost, up to the cost of moving to the best.
"""

from collections.abc import Iterable, Sequence
from time import perf_counter

import numpy as np

from localspec.decoding.planner.latency import BatchLatencyModel, LatencyTable
from localspec.decoding.protocols import MAX_ROWS, BatchShape, PaddableScorer, Path
from localspec.decoding.sampling import Logits

REGRET_WEIGHT = 0.6
"""The weight of the last pass in the regrets."""

_MAX_ROW_INDICES = np.maximum(np.arange(MAX_ROWS) - 1, 0)
"""For each padded size, the index of the most real rows. Past size 1, padding needs a row."""


class NoPaddingPolicy:
    """Estimates and records one model's passes, and never pads. That suits the tuned kernels."""

    def __init__(self, latency: BatchLatencyModel, shape: BatchShape) -> None:
        """`shape` is that of the model's last batch."""
        self.latency = latency
        self._last_shape = shape

    def estimate_seconds(self) -> LatencyTable:
        """The cost of the next pass, for each number of real rows."""
        return self.latency.steady_seconds

    def choose_padded_size(
        self, row_count: int, required_count: int, savings: Iterable[float] = ()
    ) -> int:
        """The size to pad `row_count` rows to, or 0.

        `savings` has the seconds that each row past `required_count` is expected to save.
        """
        return 0

    def record_plain_pass(self) -> None:
        """Note that the next pass is one of plain decoding, which is never padded."""

    def record_pass(self, row_count: int, shape: BatchShape, seconds: float) -> float:
        """Update the latency model, and return its smoothed estimate of `seconds`."""
        reshaped = shape != self._last_shape
        self._last_shape = shape
        row_count = max(row_count, shape.row_count)
        self.latency.record_pass(row_count, reshaped, seconds)
        return self.latency.estimate_seconds(row_count, reshaped)


class AdaptivePaddingPolicy(NoPaddingPolicy):
    """Pads wherever the timings favor it."""

    def __init__(self, latency: BatchLatencyModel, shape: BatchShape) -> None:
        super().__init__(latency, shape)
        self._regrets = np.zeros(MAX_ROWS)
        self._unpadded_regret = 0.0
        self._padded_size = 0

    def estimate_seconds(self) -> LatencyTable:
        """The cheapest way to run each number of real rows, including the regret of that choice."""
        best_from_size = np.minimum.accumulate(self._estimate_padded_seconds()[::-1])[::-1]
        unpadded = self.latency.reshaped_seconds + self._unpadded_regret
        padded = np.concatenate([best_from_size[:1], best_from_size[2:], unpadded[-1:]])
        cheapest: LatencyTable = np.minimum(unpadded, padded)
        return cheapest

    def choose_padded_size(
        self, row_count: int, required_count: int, savings: Iterable[float] = ()
    ) -> int:
        padded = self._estimate_padded_seconds()
        self._padded_size = 0
        if (min_size := row_count + 1 if row_count > 1 else 1) <= MAX_ROWS:
            size = min_size + int(padded[min_size - 1 :].argmin())
            unpadded = self.latency.reshaped_seconds[row_count - 1] + self._unpadded_regret
            if padded[size - 1] <= unpadded:
                self._padded_size = size
        self._update_regrets(min(required_count, MAX_ROWS), savings)
        return self._padded_size

    def record_plain_pass(self) -> None:
        self._padded_size = 1

    def _update_regrets(self, required_count: int, savings: Iterable[float]) -> None:
        gains = np.array([0.0] * required_count + [*savings] + [0.0] * MAX_ROWS)[:MAX_ROWS].cumsum()
        gains[: required_count - 1] = -np.inf
        losses = self._regrets - gains[_MAX_ROW_INDICES]
        unpadded_cost = (self.latency.reshaped_seconds - gains).min() + self._unpadded_regret
        move_cost = min((self.latency.reshaped_seconds + losses).min(), unpadded_cost)
        costs = np.minimum(self.latency.steady_seconds + losses, move_cost)
        min_cost = costs.min()
        self._regrets += REGRET_WEIGHT * (costs - min_cost - self._regrets)
        self._unpadded_regret += REGRET_WEIGHT * (move_cost - min_cost - self._unpadded_regret)

    def _estimate_padded_seconds(self) -> LatencyTable:
        seconds = self.latency.reshaped_seconds + self._regrets
        if self._padded_size:
            index = self._padded_size - 1
            seconds[index] = self.latency.steady_seconds[index] + self._regrets[index]
        seconds[self.latency.max_safe_rows :] = np.inf
        return seconds


class PaddedScorer:
    """Wraps a draft model, and pads its batches where that saves time."""

    def __init__(self, scorer: PaddableScorer) -> None:
        self.capacity = scorer.capacity
        self.unread = scorer.unread
        self._scorer = scorer
        self._padding = AdaptivePaddingPolicy(BatchLatencyModel(tuned=False), scorer.shape)

    def score(self, tokens: Sequence[int], paths: Sequence[Path]) -> Logits:
        row_count = len(paths) + (0 if paths[0] else self.unread(tokens) - 1)
        if row_count > MAX_ROWS:
            return self._scorer.score(tokens, paths)
        padded_size = self._padding.choose_padded_size(row_count, row_count)
        start = perf_counter()
        logits = self._scorer.score(tokens, paths, padded_size)
        self._padding.record_pass(row_count, self._scorer.shape, perf_counter() - start)
        return logits
