"""Token rates (total tokens over total time) and acceptance rates, resampled by prompt."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from localspec.compare.cells.answers import PLAIN, GeneratedAnswer, GenerationRun, preserves_text
from localspec.compare.grading import find_first_divergence
from localspec.compare.results import AcceptanceRate, SpeedMetrics, TokenMismatch
from localspec.engine.outputs import Stats
from localspec.evaluation.statistics import FRACTION, Bootstrap, Replicates, estimate_mean

MAX_POSITION = 8


@dataclass(frozen=True)
class DraftPosition:
    """A position at which the target scored draft tokens."""

    depth: int
    drafters: frozenset[str | None]
    accepted_drafter: str | None


class TimedAnswers:
    """The answers of one setup. All the repeats of a prompt are one unit."""

    def __init__(self, answers: Iterable[GeneratedAnswer]) -> None:
        self._answers: dict[int, list[GeneratedAnswer]] = {}
        for answer in sorted(answers, key=attrgetter("prompt")):
            self._answers.setdefault(answer.prompt, []).append(answer)
        self._draft_positions = [
            [position for a in repeats for position in _list_draft_positions(a)]
            for repeats in self._answers.values()
        ]
        self.prompts = list(self._answers)
        self.bootstrap = Bootstrap(len(self.prompts))
        self.tps = self.resample_ratio(lambda s: s.generated_tokens - 1, lambda s: s.decode_seconds)

    @classmethod
    def from_runs(cls, runs: Sequence[GenerationRun], rule: str) -> TimedAnswers:
        return cls(a for run in runs for a in run.answers if a.rule == rule)

    def resample_ratio(
        self, numerator: Callable[[Stats], float], denominator: Callable[[Stats], float]
    ) -> Replicates:
        units = self._answers.values()
        sums = (
            [sum(term(a.stats) for a in repeats) for repeats in units]
            for term in (numerator, denominator)
        )
        return self.bootstrap.resample_ratio(*sums)

    def resample_per_pass(self, term: Callable[[Stats], float]) -> Replicates:
        """Excludes the prefill pass."""
        return self.resample_ratio(term, lambda stats: stats.target_passes - 1)

    def resample_acceptance(
        self, depth: int | None = None, drafter: str | None = None
    ) -> tuple[int, Replicates]:
        """The count of positions with draft tokens, and the fraction with an accepted one."""
        selected = [
            [
                position
                for position in positions
                if depth in (None, position.depth) and drafter in {None, *position.drafters}
            ]
            for positions in self._draft_positions
        ]
        hits = [
            sum(
                bool(position.accepted_drafter) and drafter in (None, position.accepted_drafter)
                for position in prompt_positions
            )
            for prompt_positions in selected
        ]
        return sum(map(len, selected)), self.bootstrap.resample_ratio(
            hits, list(map(len, selected))
        )

    def estimate_acceptance(
        self, depth: int | None = None, drafter: str | None = None
    ) -> AcceptanceRate:
        offered, replicates = self.resample_acceptance(depth, drafter)
        return AcceptanceRate(offered, self.bootstrap.build_optional_estimate(replicates, FRACTION))

    @property
    def drafters(self) -> list[str]:
        names = Counter(
            name
            for positions in self._draft_positions
            for position in positions
            for name in position.drafters
        )
        return [name for name, _ in names.most_common() if name]

    def is_tied_with(self, other: TimedAnswers) -> bool:
        ratio = (
            self.bootstrap.build_optional_estimate(self.tps / other.tps)
            if self.prompts == other.prompts
            else None
        )
        return bool(ratio and ratio.ci and not ratio.excludes_value(1))


def summarize_speed(runs: Sequence[GenerationRun], rule: str) -> SpeedMetrics:
    speculative = TimedAnswers.from_runs(runs, rule)
    plain = TimedAnswers.from_runs(runs, PLAIN)
    build_estimate = speculative.bootstrap.build_optional_estimate
    prefill_terms = attrgetter("prompt_tokens"), attrgetter("prompt_seconds")
    by_position = (speculative.estimate_acceptance(depth) for depth in range(1, MAX_POSITION + 1))
    mismatches = list(dict.fromkeys(_find_mismatches(runs, rule)))
    return SpeedMetrics(
        prompts=len(speculative.prompts),
        hosts=sorted({run.host.name for run in runs}),
        load_seconds=estimate_mean([run.load_seconds for run in runs]),
        resident_bytes=max(run.resident_bytes for run in runs),
        plain_prompt_tps=build_estimate(plain.resample_ratio(*prefill_terms)),
        prompt_tps=build_estimate(speculative.resample_ratio(*prefill_terms)),
        plain_tps=build_estimate(plain.tps),
        tps=build_estimate(speculative.tps),
        speedup=build_estimate(speculative.tps / plain.tps),
        predicted_speedup=build_estimate(
            predict_speedup(
                alpha=np.nan_to_num(speculative.resample_acceptance()[1]),
                gamma=speculative.resample_per_pass(attrgetter("draft_depth")),
                draft_cost=speculative.resample_per_pass(attrgetter("draft_seconds")) * plain.tps,
            )
        ),
        tokens_per_pass=build_estimate(
            speculative.resample_per_pass(lambda stats: stats.generated_tokens - 1)
        ),
        acceptance=speculative.estimate_acceptance().acceptance,
        by_position=[acceptance for acceptance in by_position if acceptance.offered],
        by_drafter={
            name: speculative.estimate_acceptance(drafter=name) for name in speculative.drafters
        },
        matches_plain=not mismatches if preserves_text(rule) else None,
        mismatches=mismatches,
    )


def predict_speedup(alpha: Replicates, gamma: Replicates, draft_cost: Replicates) -> Replicates:
    """Theorem 3.8 of Leviathan et al. (arXiv 2211.17192), where `draft_cost` is gamma times c.

    It assumes that a pass costs the same at any batch size, and that acceptance is i.i.d.
    """
    alpha = np.minimum(alpha, 1 - 1e-9)
    return (1 - alpha ** (gamma + 1)) / ((1 - alpha) * (draft_cost + 1))


def _list_draft_positions(answer: GeneratedAnswer) -> Iterator[DraftPosition]:
    """A pass ends at the first token that is not an accepted draft token."""
    depth = 1
    for token in answer.tokens:
        if token.offers:
            yield DraftPosition(depth, token.offers, token.drafter)
        depth = depth + 1 if token.drafter else 1


def _find_mismatches(runs: Sequence[GenerationRun], rule: str) -> Iterator[TokenMismatch]:
    for run in runs:
        plain = {answer.prompt: answer for answer in run.answers if answer.rule == PLAIN}
        for answer in run.answers:
            if answer.rule == rule and answer.logit_gap is not None:
                index = find_first_divergence(answer.ids, plain[answer.prompt].ids) or 0
                yield TokenMismatch(answer.prompt, index + 1, answer.logit_gap)
