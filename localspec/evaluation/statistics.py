"""95% confidence intervals.

The resampled unit is a chunk or a prompt, because the tokens within one are not independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLE_COUNT = 2000
Z = NormalDist().inv_cdf(0.975)

type Replicates = NDArray[np.float64]
"""A statistic of the original sample at index 0, followed by that of each resample."""

type Bounds = tuple[float, float]
POSITIVE = (0, math.inf)
SIGNED = (-math.inf, math.inf)
FRACTION = (0, 1)


@dataclass(frozen=True)
class Estimate:
    value: float
    ci: tuple[float, float] | None = None
    """None if there was only one chunk or prompt."""

    def excludes_value(self, value: float) -> bool:
        return self.ci is not None and not self.ci[0] <= value <= self.ci[1]

    def apply_exp(self) -> Estimate:
        value, *interval = (
            math.exp(min(exponent, 700)) for exponent in (self.value, *(self.ci or ()))
        )
        return Estimate(value, (interval[0], interval[1]) if interval else None)


class Bootstrap:
    """Resamples `unit_count` units with a fixed seed, so that arithmetic on Replicates is
    paired."""

    def __init__(self, unit_count: int) -> None:
        self._unit_count = unit_count
        self._weights = _build_weights(unit_count)

    def resample_sum(self, values: ArrayLike) -> Replicates:
        sums: Replicates = self._weights @ np.asarray(values, np.float64)
        return sums

    def resample_mean(self, values: ArrayLike) -> Replicates:
        return self.resample_sum(values) / self._unit_count

    def resample_ratio(self, numerators: ArrayLike, denominators: ArrayLike) -> Replicates:
        """NaN where the denominators are all zero."""
        denominator_sums = self.resample_sum(denominators)
        return self.resample_sum(numerators) / np.where(denominator_sums, denominator_sums, np.nan)

    def resample_quantile(self, values: NDArray[np.float64], level: float) -> Replicates:
        """The quantile at `level` of all `values`, which have one row per unit.

        Sorting each resample would be slow. Instead, each unit's values are counted below
        thresholds that are densest around the sample's quantile, and the counts are resampled.
        """
        ordered = np.sort(values, axis=None)
        steps = np.geomspace(0.5, len(ordered), 300)
        ranks = level * (len(ordered) - 1) + np.concatenate([-steps, steps])
        thresholds = np.unique(ordered[ranks.round().clip(0, len(ordered) - 1).astype(int)])
        counts = self.resample_sum(
            [np.searchsorted(row, thresholds, "right") for row in np.sort(values)]
        )
        replicates: Replicates = thresholds[(counts >= level * len(ordered)).argmax(axis=1)]
        replicates[0] = np.quantile(ordered, level)
        return replicates

    def build_estimate(self, replicates: Replicates, bounds: Bounds = POSITIVE) -> Estimate:
        """A percentile interval, widened like a t interval because it undercovers for few units."""
        value = float(replicates[0])
        n = self._unit_count
        if n < 2:
            return Estimate(value)
        percentiles = np.quantile(replicates[np.isfinite(replicates)], [0.025, 0.975])
        widening = compute_t_critical_value(n - 1) / Z * math.sqrt(n / (n - 1))
        low, high = (value + (float(percentile) - value) * widening for percentile in percentiles)
        low = float(max(low, bounds[0]))
        high = float(min(high, bounds[1]))
        return Estimate(value, (min(low, value), max(high, value)))

    def build_optional_estimate(
        self, replicates: Replicates, bounds: Bounds = POSITIVE
    ) -> Estimate | None:
        """None if the statistic is undefined for the original sample."""
        return self.build_estimate(replicates, bounds) if np.isfinite(replicates[0]) else None


def estimate_mean(values: Sequence[float]) -> Estimate | None:
    return estimate_ratio(values, [1] * len(values))


def estimate_ratio(
    numerators: Sequence[float], denominators: Sequence[float], bounds: Bounds = POSITIVE
) -> Estimate | None:
    """The ratio of two totals, with one term of each for every unit."""
    if not any(denominators):
        return None
    bootstrap = Bootstrap(len(numerators))
    return bootstrap.build_estimate(bootstrap.resample_ratio(numerators, denominators), bounds)


def estimate_proportion(outcomes: Sequence[bool]) -> Estimate | None:
    """Uses Wilson's interval, because a bootstrap gives zero width for 10 successes of 10."""
    if not (n := len(outcomes)):
        return None
    p = sum(outcomes) / n
    correction = Z**2 / n
    centre = p + correction / 2
    half_width = math.sqrt(correction * p * (1 - p) + correction**2 / 4)
    low = (centre - half_width) / (1 + correction)
    high = (centre + half_width) / (1 + correction)
    return Estimate(p, (min(max(low, 0), p), max(min(high, 1), p)))


def compute_t_critical_value(df: int) -> float:
    """The 97.5th percentile of Student's t; by Fisher's expansion where that is within 1%."""
    series = Z + (Z**3 + Z) / (4 * df) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * df**2)
    return (12.706, 4.303, 3.182, 2.776, 2.571)[df - 1] if df < 6 else series


@lru_cache(maxsize=8)
def _build_weights(unit_count: int) -> NDArray[np.float64]:
    """The multiplicity of each unit in the original sample, and then in each resample."""
    resamples = np.random.default_rng(0).multinomial(
        unit_count, [1 / unit_count] * unit_count, RESAMPLE_COUNT
    )
    return np.vstack([np.ones(unit_count), resamples])
