"""The interfaces of a model, a drafter and an acceptance rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from localspec.config.sampling import MAX_DRAFT
from localspec.decoding.sampling import Logits, Row

MAX_ROWS = MAX_DRAFT + 1
"""The most nodes in a draft tree, each a row of the batch: the root and the draft tokens."""

DEFAULT_KNEE = 8
"""The batch size up to which tuned kernels are assumed to be memory-bound."""

type Path = tuple[int, ...]
"""A node of a draft tree, as the draft tokens that lead to it. The root is the empty path."""


class Scorer(Protocol):
    """A language model with a KV cache."""

    @property
    def capacity(self) -> int:
        """The most tokens in the KV cache, draft tokens included."""

    def unread(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` are not cached, and so need a prefill."""

    def score(self, tokens: Sequence[int], paths: Sequence[Path]) -> Logits:
        """A forward pass: the logits after `tokens` and each path, valid until the next call.

        A path follows its parent, in this call or in an earlier one with the same `tokens`.
        Different `tokens` roll the cache back to what they share with the first chain of paths.
        """


class BatchShape(NamedTuple):
    """llama.cpp reuses a compute graph only for a batch of the same shape."""

    row_count: int
    output_count: int
    sequence_count: int


class PaddableScorer(Scorer, Protocol):
    """A Scorer that can give different trees the same batch shape."""

    @property
    def shape(self) -> BatchShape:
        """The shape of the last batch."""

    def score(self, tokens: Sequence[int], paths: Sequence[Path], padded_size: int = 0) -> Logits:
        """A smaller batch is padded to `padded_size` rows, if the KV cache has the cells."""


@dataclass(frozen=True)
class Guess:
    """A draft token."""

    token: int
    confidence: float
    """The drafter's estimate of its acceptance probability. The planner calibrates it."""
    row: Row | None = None
    """The draft model's distribution at this position; None for a model-free drafter."""


@dataclass(frozen=True)
class Fork:
    """A node of a draft tree, with the draft tokens for the next position."""

    drafter: str | None = None
    """The drafter of the token that leads to this node."""
    guesses: Sequence[Guess] = ()
    """The draft tokens that the target verifies, most probable first."""
    dropped: Sequence[Guess] = ()
    """The draft tokens that the planner left out of the batch."""


type Propose = Callable[[Logits, Sequence[int]], Sequence[Guess]]
"""Turns a draft model's logits after a prefix into draft tokens, by the request's rule."""


class Drafter(Protocol):
    """Proposes the tokens that follow nodes of a draft tree."""

    @property
    def name(self) -> str: ...

    @property
    def cost(self) -> float:
        """The expected time of one call, in plain target passes; 0 for a model-free drafter."""

    @property
    def capacity(self) -> int:
        """The most tokens that it supports, draft tokens included."""

    def guess(
        self, tokens: Sequence[int], paths: Sequence[Path], propose: Propose
    ) -> Sequence[Sequence[Guess]]:
        """For each path, the draft tokens after `tokens` and that path, most probable first."""


@runtime_checkable
class Learner(Protocol):
    """An optional method of a drafter, called for steps in which no draft model ran."""

    def learn_from(self, tokens: Sequence[int], paths: Sequence[Path], logits: Logits) -> None:
        """The target's logits after `tokens` and each path. They are valid only during the call."""


class Rule(Protocol):
    """An acceptance rule.

    A rule that acts as `exact` on model-free drafters' tokens may set `needs_draft_model = True`.
    """

    @property
    def keeps(self) -> Literal["text", "distribution", "neither"]:
        """Which property of the target's output it preserves, for any draft."""

    def propose(self, draft: Row) -> Sequence[Guess]:
        """The draft tokens for a draft model's distribution."""

    def decide(self, target: Row, fork: Fork) -> int:
        """The token for this position. A draft token is accepted if it equals that token."""
