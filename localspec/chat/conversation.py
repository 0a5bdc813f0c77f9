"""A chat's messages.

`archive.FORMAT_VERSION` covers the field names of `Turn`, `GenerationInfo` and `Attachment`, which
are the JSON keys of a saved chat, and the field order of `TokenInfo`, which is saved as an array.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from localspec.chat.blocks import close_block
from localspec.config.messages import Message


class TokenInfo(NamedTuple):
    """A generated token."""

    id: int
    text: str
    """Its display text or, if it is incomplete UTF-8, the characters that it completed."""
    source: str
    """`target`, `relaxed`, or the name of the drafter that proposed it."""
    had_draft: bool
    """Whether the target verified draft tokens at this position."""
    probability: float
    rank: int
    target_text: str | None
    """The token that the target sampled, if a lossy rule accepted this one instead."""
    top_text: str | None
    """The target's most probable token, unless it is this one."""


@dataclass(frozen=True)
class GenerationInfo:
    """The parameters and statistics of one answer's generation."""

    model: str
    accept: str
    lossy: bool
    seed: int
    first: int
    """The index of the oldest message in the prompt."""
    prompt_tokens: int
    cached_tokens: int = 0
    seconds: float = 0.0
    """From the first token to the last."""
    plain_tps: float | None = None
    """The estimated tokens per second of plain decoding."""
    context: int = 0
    """The context limit."""
    finish: Literal["stop", "length", "cancelled"] | None = None
    """The finish reason, or None during generation."""


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str


@dataclass(frozen=True, eq=False)
class Turn:
    """Compared by identity: each update of a streaming answer is a new instance."""

    role: Literal["user", "assistant"]
    text: str = ""
    files: tuple[Attachment, ...] = ()
    reasoning: str = ""
    marks: tuple[TokenInfo, ...] = ()
    """The generated tokens."""
    run: GenerationInfo | None = None
    """None in a user turn."""

    @property
    def parts(self) -> list[str]:
        return [*(f"--- File: {file.name} ---\n{file.text}" for file in self.files), self.text]

    @property
    def content(self) -> str:
        """The message's content in the prompt: the attachments, then the text."""
        return "\n\n".join(self.parts)

    @property
    def message(self) -> Message:
        return Message(self.role, self.content, reasoning=self.reasoning)

    @property
    def tokens_per_second(self) -> float | None:
        return (len(self.marks) - 1) / self.run.seconds if self.run and self.run.seconds else None

    @property
    def acceptance_rate(self) -> float | None:
        """Of the positions with draft tokens, the fraction at which one was accepted."""
        is_accepted = [token.source != "target" for token in self.marks if token.had_draft]
        return sum(is_accepted) / len(is_accepted) if is_accepted else None


@dataclass(frozen=True)
class Chat:
    system: str | None = None
    turns: tuple[Turn, ...] = ()
    model: str | None = None
    """The `-m` value for the model of the latest message. It is optional in a saved chat."""
    draft: str | None = None

    @property
    def title(self) -> str:
        return " ".join(self.turns[0].text[:200].split())[:80] if self.turns else ""

    @property
    def last_user_index(self) -> int | None:
        return max(
            (index for index, turn in enumerate(self.turns) if turn.role == "user"), default=None
        )

    @property
    def last_answer(self) -> Turn | None:
        return next((turn for turn in reversed(self.turns) if turn.run), None)

    def to_markdown(self) -> str:
        parts = ["## System", close_block(self.system)] if self.system else []
        for turn in self.turns:
            author = f"{turn.run.model} ({turn.run.accept})" if turn.run else "You"
            quoted_reasoning = "".join(
                f"> {line}\n" for line in close_block(turn.reasoning).splitlines()
            )
            parts += [f"## {author}", quoted_reasoning.strip(), *map(close_block, turn.parts)]
        return "\n\n".join(filter(None, parts)) + "\n"
