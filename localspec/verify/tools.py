"""Checks that an endpoint calls tools when the reference does, and follows their schemas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from localspec.evaluation.tool_metrics import (
    ToolCallMetrics,
    ToolCase,
    ToolOutcome,
    compute_tool_metrics,
)
from localspec.verify.caching_client import CHAT_PATH, CachingEndpointClient
from localspec.verify.results import ToolsCheck

ToolRun = Sequence[ToolOutcome | None]

MIN_CALLS = 10
"""The fewest answers with calls that the verdict `valid` requires."""

MAX_UNGRADED_SHARE = 0.1
"""The largest share of failed requests and truncated calls that the verdict `valid` allows."""

SIGNIFICANCE = 0.025


@dataclass(frozen=True)
class CallAgreement:
    """Decisions whether to call, in the cases that the endpoint and both reference runs answered.

    Cases with a truncated call are excluded. A run is an outlier if it differs from the other two.
    """

    case_count: int
    shared_call_count: int
    """Cases in which the endpoint and the first reference run both call."""
    endpoint_outliers: int
    reference_outliers: int

    @classmethod
    def from_runs(cls, run: ToolRun, first: ToolRun, second: ToolRun) -> Self:
        outcomes = zip(run, first, second, strict=True)
        calls = [
            (a.called, b.called, c.called)
            for a, b, c in outcomes
            if a and b and c and not (a.truncated or b.truncated or c.truncated)
        ]
        return cls(
            case_count=len(calls),
            shared_call_count=sum(a and b for a, b, _ in calls),
            endpoint_outliers=sum(a != b == c for a, b, c in calls),
            reference_outliers=sum(b != c for _, b, c in calls),
        )

    @property
    def p_value(self) -> float:
        """An exact binomial test: of three runs of one model, each is the outlier equally often."""
        total = self.endpoint_outliers + self.reference_outliers
        tail = sum(math.comb(total, k) << k for k in range(self.reference_outliers + 1))
        return float(tail / 3**total)

    def __str__(self) -> str:
        return (
            f"On whether to call, it differs from both reference runs in {self.endpoint_outliers} "
            f"of {self.case_count} cases; those differ from each other in "
            f"{self.reference_outliers}."
        )


def replay_cases(client: CachingEndpointClient, task: str, cases: Sequence[ToolCase]) -> ToolRun:
    replies = client.send_requests(task, CHAT_PATH, [case.body for case in cases])
    return [
        case.grade_answer(reply.finish_reason, reply.calls, reply.text) if reply else None
        for case, reply in zip(cases, replies, strict=True)
    ]


def check_tools(run: ToolRun, reference: Sequence[ToolRun], name: str | None) -> ToolsCheck:
    """`reference` has two runs, or none."""
    first, second = reference or ((), ())
    counts = compute_tool_metrics(run, first)
    noise_floor = compute_tool_metrics(second, first) if reference else None
    agreement = CallAgreement.from_runs(run, first, second) if reference else None
    return ToolsCheck(*_select_verdict(run, counts, agreement), counts, noise_floor, name)


def _select_verdict(
    run: ToolRun, counts: ToolCallMetrics, agreement: CallAgreement | None
) -> tuple[str, str]:
    """The verdict and its reason."""
    valid = counts.successful_tool_call_count
    invalid = counts.schema_validation_error_count
    if invalid:
        graded = f"{valid + invalid} answers that make or require a call"
        return "breaks schemas", f"Of its {graded}, {invalid} are invalid."
    if agreement and agreement.p_value < SIGNIFICANCE:
        return "differs", str(agreement)
    if valid < MIN_CALLS:
        return "can't tell", f"Only {valid} of its answers had calls."
    ungraded = sum(outcome is None or outcome.truncated for outcome in run)
    if ungraded > MAX_UNGRADED_SHARE * len(run):
        return "can't tell", f"{ungraded} of {len(run)} requests failed or had a truncated call."
    reason = f"All {valid} of its answers with calls are valid."
    if not agreement:
        return "valid", reason
    if (shared := agreement.shared_call_count) < MIN_CALLS:
        return "can't tell", f"{reason} The reference also calls in only {shared} of those cases."
    return "valid", f"{reason} {agreement}"
