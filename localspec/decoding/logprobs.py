"""The logprobs of a generated token."""

from collections.abc import Mapping
from dataclasses import dataclass

from localspec.decoding.sampling import Row, find_top_k


@dataclass(frozen=True)
class TokenLogprobs:
    """The target's distribution at one token, at temperature 1 and before any truncation."""

    probability: float
    rank: int
    pick: int
    """The token that the target sampled. It differs only where a lossy rule relaxed acceptance."""
    likeliest: int
    log_probability: float
    rivals: Mapping[int, float]
    """The top logprobs: the most probable tokens, in order, with their log probabilities."""

    @classmethod
    def from_row(cls, row: Row, token: int, sampled_token: int, top_count: int) -> TokenLogprobs:
        top_tokens = find_top_k(row.logits, top_count).tolist() if top_count else []
        return cls(
            probability=float(row.softmax[token]),
            rank=row.rank(token),
            pick=sampled_token,
            likeliest=row.likeliest,
            log_probability=row.log_probability(token),
            rivals={top_token: row.log_probability(top_token) for top_token in top_tokens},
        )
