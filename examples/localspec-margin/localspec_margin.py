"""An example plugin, with an acceptance rule and a drafter."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from localspec.plugin import Drafter, Fork, Guess, Path, Propose, Row, Rule, RuleFactory, hookimpl


@dataclass(frozen=True)
class MarginRule:
    """Accepts a draft model's token if its logit is within `margin` of the target's maximum."""

    margin: float
    keeps: Literal["neither"] = "neither"

    def propose(self, draft: Row) -> Sequence[Guess]:
        return [Guess(draft.pick, float(draft.softmax[draft.pick]), draft)]

    def decide(self, target: Row, fork: Fork) -> int:
        min_logit = target.logits[target.likeliest] - self.margin
        accepted = (
            guess.token
            for guess in fork.guesses
            if guess.row and target.logits[guess.token] >= min_logit
        )
        return next(accepted, target.pick)


class EchoDrafter:
    """Proposes that a token which occurred three times consecutively occurs again."""

    name = "echo"
    cost = 0.0
    capacity = sys.maxsize

    def guess(
        self, tokens: Sequence[int], paths: Sequence[Path], propose: Propose
    ) -> Sequence[Sequence[Guess]]:
        suffixes = ([*tokens[-3:], *path][-3:] for path in paths)
        return [[Guess(suffix[0], 0.95)] if suffix == suffix[:1] * 3 else [] for suffix in suffixes]


def parse_margin(arguments: Sequence[str]) -> Rule:
    if len(arguments) != 1:
        raise ValueError("expected margin:M, where M is in logits")
    return MarginRule(float(arguments[0]))


@hookimpl
def localspec_rules() -> Mapping[str, RuleFactory]:
    return {"margin": parse_margin}


@hookimpl
def localspec_drafters() -> Sequence[Drafter]:
    return [EchoDrafter()]
