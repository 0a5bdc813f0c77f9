"""Acceptance rules that also accept draft tokens which are probable under the target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, override

import numpy as np

from localspec.plugin import Fork, Guess, Row
from localspec_acceptance.lossless import propose_top_candidates


class LossyRule(ABC):
    keeps: Literal["neither"] = "neither"
    needs_draft_model = True

    @abstractmethod
    def is_acceptable(self, target: Row, token: int) -> bool: ...

    def propose(self, draft: Row) -> Sequence[Guess]:
        return propose_top_candidates(draft)

    def decide(self, target: Row, fork: Fork) -> int:
        for draft_token in fork.guesses:
            # Relax only a draft model's tokens: a relaxed lookup would repeat a loop indefinitely.
            if draft_token.token == target.pick or (
                draft_token.row and self.is_acceptable(target, draft_token.token)
            ):
                return draft_token.token
        return target.pick


@dataclass(frozen=True)
class TopKRule(LossyRule):
    """Accepts a token in the target's top `k` with at least `min_ratio` of the top probability."""

    k: int
    min_ratio: float = 0.0

    @override
    def is_acceptable(self, target: Row, token: int) -> bool:
        ratio = np.exp(target.logits[token] - target.logits[target.likeliest])
        return bool(target.rank(token) <= self.k and ratio >= self.min_ratio)


@dataclass(frozen=True)
class ThresholdRule(LossyRule):
    """Accepts a token whose probability under the target exceeds `min_probability`."""

    min_probability: float

    @override
    def is_acceptable(self, target: Row, token: int) -> bool:
        return bool(target.softmax[token] > self.min_probability)


class TypicalRule(LossyRule):
    """Typical acceptance (Medusa, arXiv 2401.10774): the threshold falls as entropy rises."""

    @override
    def is_acceptable(self, target: Row, token: int) -> bool:
        probabilities = target.softmax
        entropy = -(probabilities * np.log(np.maximum(probabilities, 1e-30))).sum()
        return bool(probabilities[token] > min(0.09, 0.3 * np.exp(-entropy)))
