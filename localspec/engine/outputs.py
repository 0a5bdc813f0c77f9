"""The events that an engine returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from localspec.config.messages import ToolCall
from localspec.decoding.tokens import Token
from localspec.prompting.tools.parser import ToolCallDelta

type FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]


@dataclass(frozen=True)
class Piece:
    """A generated token, and the text that became safe to show with it."""

    token: Token | None
    """None for text that was held back until the answer ended."""
    text: str
    reasoning: str
    calls: Sequence[ToolCallDelta] = ()


@dataclass
class Stats:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    target_passes: int = 0
    drafted: int = 0
    accepted: int = 0
    relaxed: int = 0
    cached_tokens: int = 0
    """The prompt tokens that were in the KV cache, and so needed no prefill."""
    draft_depth: int = 0
    """The depth of each pass's draft tree, summed over the passes."""
    draft_seconds: float = 0.0
    """The part of `decode_seconds` that went into drafting."""

    @property
    def tokens_per_second(self) -> float:
        """From the first token to the last."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass
class Result:
    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason = "length"
    seed: int = 0
    bit_exact: bool = False
    stats: Stats = field(default_factory=Stats)
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Unless the finish reason is "tool_calls", the last may be cut short."""
