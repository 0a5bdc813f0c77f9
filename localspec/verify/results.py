"""The schema of `results.json`, as docs/verify.md describes it.

Field names are JSON keys. An incompatible change needs a new FORMAT and a migration.
"""

from dataclasses import dataclass

from localspec.evaluation.statistics import Estimate
from localspec.evaluation.tool_metrics import ToolCallMetrics

FORMAT = 1
KIND = "verification"


@dataclass(frozen=True)
class RequestCounts:
    url: str
    model: str
    answered: int
    reused: int
    failed: int
    unsent: int
    causes: dict[str, int]


@dataclass(frozen=True)
class ToolsCheck:
    verdict: str
    reason: str
    endpoint: ToolCallMetrics
    reference: ToolCallMetrics | None
    """The reference's second run against its first, which is the noise floor."""
    reference_name: str | None


@dataclass(frozen=True)
class QuantFit:
    quant: str
    error: Estimate
    noise: float
    allowed: float
    same_pick: float
    """The fraction of tokens that are this quant's argmax."""


@dataclass(frozen=True)
class QuantCheck:
    verdict: str
    reason: str
    consistent_with: list[str]
    evidence: str | None
    tokens: int
    fits: list[QuantFit]
    closest: str | None = None


@dataclass(frozen=True)
class AcceptanceCheck:
    verdict: str
    reason: str
    tokens: int
    out_of_place: int
    """The number of outliers: tokens that are significantly below the argmax."""
    admitted: int
    """The outliers that the endpoint's own logprobs confirm."""
    bar: float
    """The logit gap above which a token is an outlier."""
    share: Estimate | None


@dataclass(frozen=True)
class TruncationCheck:
    verdict: str
    reason: str
    nats: float | None = None
    top_k: int | None = None
    top_k_range: tuple[int, int] | None = None
    top_p: float | None = None
    min_p: float | None = None


@dataclass(frozen=True)
class EndpointTemperaturePoint:
    temp: float
    answers: int
    tps: Estimate | None
    first_ranked: Estimate | None = None
    median_rank: float | None = None
    highest_rank: int | None = None


@dataclass(frozen=True)
class TemperatureCheck(TruncationCheck):
    sweep: tuple[EndpointTemperaturePoint, ...] = ()


@dataclass(frozen=True)
class Verification:
    format: int
    kind: str
    id: str
    complete: bool
    date: str
    model: str | None
    seed: int
    route: str | None
    requests: list[RequestCounts]
    """For the endpoint, and then for the reference endpoint, if any."""
    tools: ToolsCheck | None = None
    quant: QuantCheck | None = None
    acceptance: AcceptanceCheck | None = None
    temperature: TemperatureCheck | None = None
