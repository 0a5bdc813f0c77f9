"""The schema of `results.json` and `samples.jsonl`, as docs/compare.md describes it.

Field names are JSON keys. An incompatible change needs a new FORMAT and a migration.
"""

from dataclasses import dataclass, field

from localspec.evaluation.statistics import Estimate
from localspec.evaluation.tool_metrics import ToolCallMetrics

FORMAT = 1


@dataclass(frozen=True)
class TextQuality:
    """A quant's perplexity and divergence on the text."""

    chunks: int
    perplexity: Estimate
    perplexity_ratio: Estimate
    kld_mean: Estimate
    kld_median: Estimate
    kld_p99: Estimate
    kld_p999: Estimate
    delta_p_mean: Estimate
    delta_p_rms: Estimate
    same_top: Estimate
    ties: list[str]
    """The quants whose mean KLD is not significantly different."""


@dataclass(frozen=True)
class AnswerDifference:
    """The difference between a row's answers and other answers to the same prompts."""

    same: Estimate | None
    first_divergence: Estimate | None
    """The mean 1-based position of the first differing token, over the answers that differ."""
    added_loss: Estimate | None
    to_wrong: int
    to_right: int


@dataclass(frozen=True)
class PositionBucket:
    """The tokens at positions `first` to `last` of every answer that is long enough."""

    first: int
    last: int
    answers: int
    loss: Estimate | None
    relaxed: Estimate | None
    diverged: Estimate | None
    """The fraction of all answers that have diverged from the reference's by `last`."""


@dataclass(frozen=True)
class AnswerMetrics:
    prompts: int
    checked: int
    cut_off: int
    relaxed: Estimate | None
    loss: Estimate | None
    repetition: Estimate | None
    accuracy: Estimate | None
    against_exact: AnswerDifference
    against_reference: AnswerDifference
    along: list[PositionBucket]


@dataclass(frozen=True)
class AcceptanceRate:
    offered: int
    acceptance: Estimate | None


@dataclass(frozen=True)
class TokenMismatch:
    prompt: int
    position: int
    logit_gap: float


@dataclass(frozen=True)
class SpeedMetrics:
    prompts: int
    hosts: list[str]
    load_seconds: Estimate | None
    resident_bytes: int
    plain_prompt_tps: Estimate | None
    prompt_tps: Estimate | None
    plain_tps: Estimate | None
    tps: Estimate | None
    speedup: Estimate | None
    predicted_speedup: Estimate | None
    tokens_per_pass: Estimate | None
    acceptance: Estimate | None
    by_position: list[AcceptanceRate]
    by_drafter: dict[str, AcceptanceRate]
    matches_plain: bool | None
    """None for a rule that does not preserve the text."""
    mismatches: list[TokenMismatch]
    ties: list[int] = field(default_factory=list)
    """The indexes of the rows whose rate is not significantly different."""


@dataclass(frozen=True)
class ComparisonRow:
    quant: str
    draft: str
    accept: str
    temp: float
    lossy: bool
    bytes: int
    memory: int
    """The weights and full KV caches of the target and its draft."""
    context: int
    kernels: str | None
    quality: TextQuality | None
    answers: AnswerMetrics | None
    speed: SpeedMetrics | None
    pareto: bool = False

    @property
    def prefers_plain(self) -> bool:
        """Whether nothing was drafted, or speculation was significantly slower."""
        if self.lossy or not self.speed or not (speedup := self.speed.speedup):
            return False
        return not self.speed.acceptance or (speedup.value < 1 and speedup.excludes_value(1))

    @property
    def effective_tps(self) -> Estimate | None:
        """Tokens per second, with plain decoding if `prefers_plain`."""
        if not self.speed:
            return None
        return self.speed.plain_tps if self.prefers_plain else self.speed.tps


@dataclass(frozen=True)
class TemperaturePoint:
    """A point of the temperature sweep."""

    quant: str
    draft: str
    temp: float
    truncated: bool
    hosts: list[str]
    acceptance: Estimate | None
    d_lk: Estimate | None
    tps: Estimate | None


@dataclass(frozen=True)
class ToolRow:
    quant: str
    accept: str
    constrained: bool
    floor: bool
    """Whether this is the noise floor: the reference's second run against its first."""
    calls: ToolCallMetrics


@dataclass(frozen=True)
class ModelFileInfo:
    name: str
    path: str
    sha256: str


@dataclass(frozen=True)
class ReferenceSummary:
    quant: str
    file: ModelFileInfo
    perplexity: Estimate | None
    accuracy: Estimate | None


@dataclass(frozen=True)
class ComparisonSettings:
    model: str
    text: str | None
    """None means the built-in file, here and in `prompts`."""
    prompts: str | None
    max_tokens: int
    repeats: int
    seed: int | None
    top_k: int
    top_p: float
    min_p: float
    raw: bool
    reasoning: str
    """Also "auto" if the setting has no effect on the chat template."""
    context: int | None
    threads: int | None
    gpu_layers: int | None
    draft_gpu_layers: int | None
    kernels: str


@dataclass(frozen=True)
class MachineInfo:
    system: str
    devices: str
    threads: int
    localspec: str
    llama_cpp_python: str
    hosts: dict[str, str]
    """The devices and threads of each host that took timings, by its name."""


@dataclass(frozen=True)
class Recommendation:
    max_kld: float | None
    max_memory: int | None
    row: int | None
    """A row index, or None if no row is within the limits."""
    reason: str
    localspec: str | None = None
    llama_server: str | None = None


@dataclass(frozen=True)
class Comparison:
    format: int
    id: str
    """A digest of the inputs."""
    complete: bool
    date: str
    machine: MachineInfo
    settings: ComparisonSettings
    reference: ReferenceSummary
    quants: dict[str, ModelFileInfo]
    drafts: dict[str, ModelFileInfo]
    notices: list[str]
    rows: list[ComparisonRow]
    temperature: list[TemperaturePoint]
    recommendation: Recommendation | None = None
    tools: list[ToolRow] = field(default_factory=list)


@dataclass(frozen=True)
class AnswerSample:
    """One answer. `row` is a row index, or None for an answer of the reference."""

    row: int | None
    quant: str
    draft: str
    accept: str
    temp: float
    prompt: int
    messages: list[dict[str, str]]
    expected: list[str]
    text: str
    finish_reason: str
    right: bool | None
    tokens: list[int]
    pieces: list[str]
    relaxed: list[int]
    """Indexes into `tokens` and `pieces`."""
    loss: list[float] | None
    timings: list[dict[str, str | int | float]]
