"""Acceptance rules that preserve the target's output."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from localspec.plugin import Fork, Guess, Row

LOGIT_ERROR_SCALE = 0.75
"""The scale of a draft model's logit error, modeled as Gumbel noise."""


def propose_top_candidates(draft: Row) -> Sequence[Guess]:
    """The tokens that the target most probably samples, since it shares `draft`'s Gumbel noise."""
    token_ids, margins = draft.contenders(8)
    weights = np.exp(margins / LOGIT_ERROR_SCALE)
    candidates = zip(token_ids[:4], (weights / weights.sum()).tolist(), strict=False)
    return [
        Guess(token, probability, draft) for token, probability in candidates if probability > 0.01
    ]


class ExactRule:
    """Accepts a draft token only if it equals the token that the target samples."""

    keeps: Literal["text"] = "text"

    def propose(self, draft: Row) -> Sequence[Guess]:
        return propose_top_candidates(draft)

    def decide(self, target: Row, fork: Fork) -> int:
        return target.pick


class RejectionRule:
    """Speculative sampling: Algorithm 1 of Leviathan et al., arXiv 2211.17192.

    It draws new random numbers: the p/q test must be independent of the noise in `Row.pick`.
    """

    keeps: Literal["distribution"] = "distribution"
    needs_draft_model = True

    def propose(self, draft: Row) -> Sequence[Guess]:
        token = _sample_token(draft.distribution, draft.sampler.rng)
        return [Guess(token, float(np.sqrt(draft.softmax[token])), draft)]

    def decide(self, target: Row, fork: Fork) -> int:
        # A sampled token is tested even if the planner dropped it. Skipping it would add bias.
        for draft_token in (*fork.guesses, *fork.dropped):
            if draft_token.row:
                p, q = target.distribution, draft_token.row.distribution
                rng = target.sampler.rng
                if rng.random() * q[draft_token.token] < p[draft_token.token]:
                    return draft_token.token
                return _sample_token(p - q, rng)
        return target.pick


def _sample_token(weights: NDArray[np.float64], rng: np.random.Generator) -> int:
    """Sample a token in proportion to `max(weights, 0)`."""
    token_ids = np.flatnonzero(weights > 0)
    cumulative_weights = np.cumsum(weights[token_ids])
    return int(
        token_ids[np.searchsorted(cumulative_weights, (1 - rng.random()) * cumulative_weights[-1])]
    )
