import numpy as np
import pytest
from scipy import stats

from localspec.evaluation.statistics import (
    SIGNED,
    Bootstrap,
    Estimate,
    compute_t_critical_value,
    estimate_mean,
    estimate_proportion,
    estimate_ratio,
)


@pytest.mark.parametrize("count", [2, 3, 5, 8, 30])
def test_interval_coverage_is_about_95_percent(count):
    rng = np.random.default_rng(count)
    covered = [
        not estimate_mean(rng.normal(50, 1, count).tolist()).excludes_value(50) for _ in range(600)
    ]
    assert 0.91 < np.mean(covered) < 0.98


def test_a_ratio_pools_its_totals_and_stays_within_its_bounds():
    estimate = estimate_ratio([1, 9, 0], [10, 10, 0], (0, 1))
    assert (estimate.value, estimate.ci) == (0.5, (0, 1))
    assert estimate_ratio([0, 0], [0, 0]) is None
    assert estimate_mean([3.0]) == Estimate(3.0, None)


def test_pairing_detects_a_small_difference_between_noisy_units():
    base = np.random.default_rng(0).uniform(1, 100, 12)
    bootstrap = Bootstrap(12)
    assert not bootstrap.build_estimate(bootstrap.resample_mean(base + 0.1)).excludes_value(
        base.mean()
    )
    assert bootstrap.build_estimate(
        bootstrap.resample_mean(base + 0.1) - bootstrap.resample_mean(base), SIGNED
    ).excludes_value(0)


@pytest.mark.parametrize("level", [0.5, 0.99, 0.999])
def test_resampled_quantiles_match_sorting_each_resample(level):
    rng = np.random.default_rng(1)
    values = rng.lognormal(size=(20, 255)) * rng.uniform(0.5, 2, (20, 1))
    replicates = Bootstrap(20).resample_quantile(values, level)
    expected = [
        np.quantile(values[rng.integers(20, size=20)], level, method="inverted_cdf")
        for _ in range(2000)
    ]
    assert replicates[0] == np.quantile(values, level)
    assert np.quantile(replicates, [0.1, 0.9]) == pytest.approx(
        np.quantile(expected, [0.1, 0.9]), rel=0.06
    )


@pytest.mark.parametrize(("success_count", "count"), [(0, 5), (10, 10), (7, 12), (1, 1)])
def test_a_proportion_has_wilsons_interval(success_count, count):
    expected = stats.binomtest(success_count, count).proportion_ci(method="wilson")
    assert estimate_proportion(
        [True] * success_count + [False] * (count - success_count)
    ).ci == pytest.approx(tuple(expected))


def test_t_critical_values_match_scipy():
    for df in (*range(1, 12), 100):
        assert compute_t_critical_value(df) == pytest.approx(stats.t.ppf(0.975, df), rel=0.01)
