"""A generated token, with its origin."""

from dataclasses import dataclass

from localspec.decoding.logprobs import TokenLogprobs


@dataclass(frozen=True)
class Token:
    id: int
    drafter: str | None = None
    """The drafter that proposed it; None if it was not a draft token."""
    relaxed: bool = False
    """Whether a lossy rule accepted it instead of the token that the target sampled."""
    offers: frozenset[str | None] = frozenset()
    """The drafters whose draft tokens at this position the target verified."""
    odds: TokenLogprobs | None = None
    """Its logprobs, if the request asked for them."""
