import numpy as np
import pytest

from localspec.decoding.planner.calibration import AcceptanceEstimator
from localspec.plugin import Guess

DISAGREEING = {"lookup": [Guess(1, 0.9)], "model": [Guess(2, 0.9)]}


def fit_estimator(proposals, frequencies):
    """An estimator fitted on tokens 0, 1 and 2 with these frequencies."""
    estimator = AcceptanceEstimator(["lookup", "echo"], ["model"])
    for token in np.random.default_rng(0).choice(3, 1500, p=frequencies):
        estimator.record_outcome(proposals, token)
    return estimator


@pytest.mark.parametrize("frequencies", [(0.1, 0.1, 0.8), (0.1, 0.8, 0.1), (0.4, 0.3, 0.3)])
def test_probabilities_converge_to_the_acceptance_rates(frequencies):
    probabilities = fit_estimator(DISAGREEING, frequencies).estimate_probabilities(DISAGREEING)
    assert (probabilities[1], probabilities[2]) == pytest.approx(frequencies[1:], abs=0.15)


def test_a_drafter_that_only_repeats_another_adds_nothing():
    proposals = {name: [Guess(1, 0.5)] for name in ("lookup", "echo")}
    assert fit_estimator(proposals, (0.5, 0.5, 0)).estimate_probabilities(proposals)[
        1
    ] == pytest.approx(0.5, abs=0.12)


def test_an_uncertain_lookup_token_barely_lowers_a_confident_model_token():
    estimator, confident = AcceptanceEstimator(["lookup"], ["model"]), {"model": [Guess(2, 0.98)]}
    joint = estimator.estimate_probabilities(confident | {"lookup": [Guess(1, 0.25)]})
    assert joint[2] > 0.9 * estimator.estimate_probabilities(confident)[2]


def test_a_model_that_always_misses_has_low_weight_until_it_hits():
    estimator = AcceptanceEstimator(["lookup"], ["model"])
    estimator.record_warm_up("model", [[Guess(2, 0.9)]] * 16, [0] * 16)
    probabilities = estimator.estimate_probabilities(DISAGREEING)
    assert probabilities[1] > 0.6 > 0.1 > probabilities[2]
    for _ in range(4):
        estimator.record_outcome(DISAGREEING, 2)
    probabilities = estimator.estimate_probabilities(DISAGREEING)
    assert probabilities[2] > 0.6 > probabilities[1]
