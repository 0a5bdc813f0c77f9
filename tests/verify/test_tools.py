"""The verdict on a run of tool cases."""

import random

import pytest
from scipy.stats import binom

from localspec.evaluation.tool_metrics import ToolOutcome
from localspec.verify.tools import CallAgreement, check_tools

CALL = ToolOutcome("tool_calls", called=True)
TEXT = ToolOutcome("stop")


@pytest.mark.parametrize(
    ("run", "reference", "verdict"),
    [
        ([CALL] * 12 + [TEXT] * 12, [[CALL] * 12 + [TEXT] * 12] * 2, "valid"),
        ([CALL] * 13 + [TEXT] * 11, [[CALL] * 12 + [TEXT] * 12] * 2, "valid"),
        ([CALL] * 24, [[TEXT] * 24] * 2, "differs"),
        ([TEXT] * 24, [[CALL] * 24] * 2, "differs"),
        ([CALL] * 24, [[CALL] * 12 + [TEXT] * 12] * 2, "differs"),
        ([TEXT] * 24, [[TEXT] * 24] * 2, "can't tell"),
        ([CALL] * 2, [[TEXT] * 2] * 2, "can't tell"),
        ([CALL] * 24, [[TEXT] * 24, [CALL] * 24], "can't tell"),
        ([CALL] * 24, [[CALL] * 24, [None] * 24], "can't tell"),
        ([CALL] * 24, [[CALL] + [None] * 23] * 2, "can't tell"),
        ([CALL] * 24, [[ToolOutcome("length", truncated=True)] * 24] * 2, "can't tell"),
        ([CALL] * 12 + [None] * 12, [], "can't tell"),
        ([CALL] * 12 + [ToolOutcome("length", truncated=True)] * 12, [], "can't tell"),
        ([CALL] * 12 + [ToolOutcome("length")] * 12, [], "valid"),
    ],
)
def test_the_verdict_follows_from_the_runs(run, reference, verdict):
    assert check_tools(run, reference, "reference").verdict == verdict


@pytest.mark.parametrize(("endpoint", "reference"), [(0, 0), (4, 0), (5, 7), (900, 1700)])
def test_the_p_value_is_the_binomial_tail(endpoint, reference):
    expected = binom.sf(endpoint - 1, endpoint + reference, 1 / 3)
    assert CallAgreement(3000, 0, endpoint, reference).p_value == pytest.approx(expected)


def test_the_false_positive_rate_is_within_the_significance_level():
    rng = random.Random(0)
    false_alarm_count = 0
    for _ in range(300):
        rates = [rng.choice([0, 0.2, 0.5, 0.9, 1]) for _ in range(24)]
        run, *reference = ([CALL if rng.random() < p else TEXT for p in rates] for _ in range(3))
        false_alarm_count += check_tools(run, reference, "reference").verdict == "differs"
    assert false_alarm_count <= 0.025 * 300
