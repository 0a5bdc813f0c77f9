"""The latency of a model's forward pass by batch size, estimated from the passes that it runs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.decoding.protocols import DEFAULT_KNEE, MAX_ROWS

type LatencyTable = NDArray[np.float64]
"""A value for each batch size, from 1 row to MAX_ROWS."""

RESHAPE_PRIOR = 0.1
"""The initial estimate of what a change of batch shape adds to a pass's log time."""

OPTIMISM = 0.7
"""The standard deviations subtracted from each estimate, so that uncertain sizes are tried."""

MEASUREMENT_STDDEV = 0.1
"""Of the log times of passes of one size."""

LEVEL_STDDEV = 0.04
"""The process noise, per pass, of all log times together. Load and context length cause it."""

SLOPE_STDDEV = 0.015
"""The process noise, per pass, of their slope."""

PRIOR_DECAY = 0.02
"""On tuned kernels, larger sizes decay to the prior at this rate, so no stall excludes them."""

_LOG_SIZES = np.log(np.arange(1, MAX_ROWS + 1))
_PROCESS_NOISE = LEVEL_STDDEV**2 + SLOPE_STDDEV**2 * np.outer(_LOG_SIZES, _LOG_SIZES)


class BatchLatencyModel:
    """A Kalman filter. Its state is the log time of each batch size, then the cost of a reshape.

    The prior correlates nearby sizes, so a few passes determine the whole curve. For untuned
    kernels it allows a flat curve (a GPU) and one that is steep from the second row (ggml's CPU).
    """

    def __init__(self, *, tuned: bool, knee: float = DEFAULT_KNEE) -> None:
        sizes = np.arange(1, MAX_ROWS + 1)
        if tuned:
            self._prior = np.log(np.cbrt(1 + 0.015 * sizes + (sizes / knee) ** 3))
        else:
            self._prior = np.log(1 + 0.06 * (sizes - 1))
        prior_stddev = 0.11 if tuned else 0.3
        self._prior_decay = PRIOR_DECAY if tuned else 0
        self._mean = np.append(self._prior, 0.02 if tuned else RESHAPE_PRIOR)
        self._covariance = np.zeros((MAX_ROWS + 1, MAX_ROWS + 1))
        self._covariance[:-1, :-1] = (
            100.0  # the level is unknown
            + prior_stddev**2 * np.outer(_LOG_SIZES, _LOG_SIZES)  # the slope is uncertain
            + prior_stddev**2 * np.minimum.outer(_LOG_SIZES, _LOG_SIZES)  # and may change anywhere
            + 0.02**2 * np.eye(MAX_ROWS)
        )
        self._covariance[-1, -1] = (prior_stddev / 2) ** 2
        self.max_safe_rows = MAX_ROWS if tuned else 1
        """The largest batch to try next. On a steep curve, a far larger one would be costly."""
        self.steady_seconds: LatencyTable = np.exp(self._mean[:-1])
        """For a batch with the shape of the previous one. Initially, one row takes about 1."""
        self.reshaped_seconds: LatencyTable = self.steady_seconds * math.exp(self._mean[-1])
        """For a batch with another shape, for which llama.cpp rebuilds its graph."""
        if not tuned:
            self._update_tables(1, False)

    @property
    def plain_seconds(self) -> float:
        """The time of a pass with one row."""
        return math.exp(self._mean[0])

    def estimate_seconds(self, row_count: int, reshaped: bool) -> float:
        """The mean estimate, without OPTIMISM."""
        log_seconds = self._mean[:row_count][:MAX_ROWS].max()
        if reshaped:
            log_seconds += max(self._mean[-1], 0)
        return math.exp(log_seconds) * max(row_count / MAX_ROWS, 1)

    def record_pass(self, row_count: int, reshaped: bool, seconds: float) -> None:
        if row_count > MAX_ROWS:
            seconds *= MAX_ROWS / row_count
            row_count = MAX_ROWS
        self.max_safe_rows = max(self.max_safe_rows, 2 * row_count)
        self._covariance[:-1, :-1] += _PROCESS_NOISE
        excess = self._mean[row_count - 1 : -1] - self._prior[row_count - 1 :]
        self._mean[row_count - 1 : -1] -= self._prior_decay * np.maximum(excess - excess[0], 0)

        cross_covariance = _project_state(self._covariance, row_count, reshaped)
        variance = _project_state(cross_covariance, row_count, reshaped) + MEASUREMENT_STDDEV**2
        innovation = math.log(seconds) - _project_state(self._mean, row_count, reshaped)
        # A pass that was descheduled doesn't predict the next, so a delay is clipped more tightly.
        stddev, gain = math.sqrt(variance), cross_covariance / variance
        self._mean += gain * min(max(float(innovation), -3 * stddev), 1.5 * stddev)
        self._covariance -= cross_covariance[:, None] * gain
        self._update_tables(row_count, reshaped)

    def _update_tables(self, row_count: int, reshaped: bool) -> None:
        """The relevant variance is that of each size relative to the last pass."""
        mean, covariance = self._mean, self._covariance
        cross_covariance = _project_state(covariance, row_count, reshaped)
        last_variance = _project_state(cross_covariance, row_count, reshaped)
        variances = covariance.diagonal()[:-1] - 2 * cross_covariance[:-1] + last_variance
        self.steady_seconds = _compute_lower_bounds(mean[:-1], variances)
        variances += 2 * covariance[-1, :-1] + (covariance[-1, -1] - 2 * cross_covariance[-1])
        reshaped_seconds = _compute_lower_bounds(mean[:-1] + mean[-1], variances)
        self.reshaped_seconds = np.maximum(reshaped_seconds, self.steady_seconds)


def _project_state(values: NDArray[np.float64], row_count: int, reshaped: bool) -> Any:
    """Apply the observation model of one pass to the first axis of `values`."""
    return values[row_count - 1] + (values[-1] if reshaped else 0)


def _compute_lower_bounds(log_seconds: LatencyTable, variances: LatencyTable) -> LatencyTable:
    """Optimistic seconds, which never decrease with the batch size."""
    return np.exp(np.maximum.accumulate(log_seconds - OPTIMISM * np.sqrt(np.abs(variances))))
