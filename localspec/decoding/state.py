"""The decoding state of one request."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from localspec.config.sampling import MAX_DRAFT
from localspec.decoding.protocols import Guess, Rule
from localspec.decoding.sampling import Logits, Sampler


@dataclass
class DecodeState:
    tokens: list[int]
    """The prompt, followed by the tokens generated so far."""
    max_tokens: int
    """The most tokens to generate."""
    sampler: Sampler
    rule: Rule
    stop_tokens: Container[int]
    max_draft: int = MAX_DRAFT
    top_logprob_count: int | None = None
    """None computes no logprobs."""
    prompt_length: int = field(init=False)
    drafter_positions: dict[str, int] = field(init=False, default_factory=dict)
    """For each model drafter that has run, the length of `tokens` at its last call."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def needs_prefill(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def remaining_count(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def is_finished(self) -> bool:
        if self.remaining_count <= 0:
            return True
        return not self.needs_prefill and self.tokens[-1] in self.stop_tokens

    def propose_tokens(self, logits: Logits, prefix: Sequence[int]) -> Sequence[Guess]:
        """The draft tokens for a draft model's `logits` after `prefix`."""
        return self.rule.propose(self.sampler.create_row(logits, prefix))
