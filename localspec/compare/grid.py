"""The options of a comparison."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from localspec.config.sampling import Sampling
from localspec.config.setup import Setup
from localspec.errors import UsageError
from localspec.plugin import find_rule

MEASURE_PARTS = {
    "quality": {"text", "answers"},
    "speed": {"speed"},
    "text": {"text"},
    "answers": {"answers"},
    "tools": {"tools"},
}
DEFAULT_SWEEP_TEMPS = (0.0, 0.5, 1.0, 1.5, 2.0)


@dataclass(frozen=True)
class Grid:
    """Each field corresponds to an option of `localspec compare`."""

    setup: Setup = field(default_factory=Setup)
    quants: tuple[str, ...] = ()
    reference: str | None = None
    drafts: tuple[str, ...] = ("auto",)
    rules: tuple[str, ...] = ("exact", "top-k:3")
    temps: tuple[float, ...] = ()
    measure: tuple[str, ...] = ("quality", "speed")
    text: Path | None = None
    chunks: int | None = None
    prompts: Path | None = None
    max_prompts: int | None = None
    max_tokens: int = 128
    repeats: int = 1
    sampling: Sampling = field(default_factory=lambda: Sampling(seed=0))
    raw: bool = False
    reasoning: bool | None = False
    requests: Path | None = None

    def __post_init__(self) -> None:
        # Every file gets the same sampling, regardless of its `general.sampling.*` metadata.
        object.__setattr__(self, "sampling", self.sampling.resolve_defaults({}))
        for rule in self.rules:
            find_rule(rule)
        for temp in self.temps:
            replace(self.sampling, temp=temp)
        if unknown := [part for part in self.measure if part not in MEASURE_PARTS]:
            raise UsageError(f"can't measure {unknown[0]!r}; choose {', '.join(MEASURE_PARTS)}")
        if self.requests and "tools" not in self.measure:
            raise UsageError("--requests is for tool calls; add tools to --measure")
        for option, value, minimum, maximum in (
            ("--chunks", self.chunks, 1, 10**6),
            ("--max-prompts", self.max_prompts, 1, 10**6),
            ("-n", self.max_tokens, 2, 10**5),
            ("--repeats", self.repeats, 1, 100),
            ("--seed", self.sampling.seed, 0, 2**63),
        ):
            if value is not None and not minimum <= value <= maximum:
                raise UsageError(f"{option} must be between {minimum} and {maximum:,}, not {value}")

    @property
    def measured_parts(self) -> set[str]:
        return {part for name in self.measure for part in MEASURE_PARTS[name]}

    @property
    def samplings(self) -> list[Sampling]:
        """One for each temperature that has rows."""
        return [replace(self.sampling, temp=temp) for temp in self.temps or (0.0,)]

    @property
    def sweep_samplings(self) -> list[Sampling]:
        """Each temperature with and without truncation, which has no effect at temperature 0."""
        if len(self.temps) == 1 or "speed" not in self.measured_parts:
            return []
        truncated = [
            replace(self.sampling, temp=temp) for temp in sorted(self.temps or DEFAULT_SWEEP_TEMPS)
        ]
        untruncated = [
            replace(sampling, top_k=0, top_p=1.0, min_p=0.0)
            for sampling in truncated
            if sampling.temp
        ]
        return list(dict.fromkeys(truncated + untruncated))
