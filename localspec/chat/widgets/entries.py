"""The entries of a pane: user messages, answers and notices."""

from dataclasses import dataclass
from typing import Protocol

from rich.padding import Padding
from rich.text import Text
from textual.strip import Strip

from localspec.chat.conversation import Turn
from localspec.chat.widgets import markdown, tokens
from localspec.chat.widgets.markdown import render_strips
from localspec.chat.widgets.palette import Palette
from localspec.system.escaping import escape_control_characters

MAX_DISPLAY_CHARACTERS = 20_000
"""A longer user message or notice is truncated, because rendering it would block the UI."""

FINISH_LABELS = {"cancelled": "(stopped)", "length": "(cut off by max-tokens or the context)"}


class PaneEntry(Protocol):
    """Equal entries must render equal lines, because the pane caches them."""

    def __hash__(self) -> int: ...

    def render_entry(self, width: int, palette: Palette) -> list[Strip]: ...


@dataclass(frozen=True)
class NoticeEntry:
    text: str
    is_error: bool = False
    is_divider: bool = False

    def render_entry(self, width: int, palette: Palette) -> list[Strip]:
        prefix = "Error: " if self.is_error else ""
        text = Text(prefix + escape_control_characters(self.text[:MAX_DISPLAY_CHARACTERS]))
        text.stylize(palette.warning if self.is_error else palette.muted)
        if self.is_divider:
            text.pad(1)
            text.align("center", width, "─")
        return [*render_strips(text, width, palette), Strip([])]


@dataclass(frozen=True)
class UserEntry:
    turn: Turn
    is_pending: bool = False

    def render_entry(self, width: int, palette: Palette) -> list[Strip]:
        title = Text("You", f"bold {palette.accent}")
        if self.is_pending:
            title.append("  waiting", f"not bold {palette.muted}")
        body = Text(escape_control_characters(self.turn.text[:MAX_DISPLAY_CHARACTERS]))
        if (hidden_count := len(self.turn.text) - MAX_DISPLAY_CHARACTERS) > 0:
            body.append(f"\n… and {hidden_count:,} more characters", palette.muted)
        for file in self.turn.files:
            body.append(
                f"\n+ {escape_control_characters(file.name)}, {len(file.text):,} characters",
                palette.muted,
            )
        return [
            *render_strips(title, width, palette),
            *render_strips(body, width, palette),
            Strip([]),
        ]


@dataclass(frozen=True)
class AssistantEntry:
    """Line 0 is the title, and the body starts at line 1."""

    turn: Turn
    show_tokens: bool = False
    selected_index: int | None = None
    show_reasoning: bool = False

    def render_entry(self, width: int, palette: Palette) -> list[Strip]:
        turn = self.turn
        if self.show_tokens:
            body = tokens.render_tokens(turn.marks, width, self.selected_index, palette)
        else:
            is_streaming = bool(turn.run and not turn.run.finish)
            body = self._render_reasoning(width, palette)
            body += markdown.render_markdown(turn.text, width, palette, is_streaming=is_streaming)
        if turn.run and turn.run.finish in FINISH_LABELS:
            body += render_strips(
                Text(FINISH_LABELS[turn.run.finish], palette.muted), width, palette
            )
        (title := self._format_title(palette)).truncate(width, overflow="ellipsis")
        return [*render_strips(title, width, palette)[:1], *body, Strip([])]

    def _format_title(self, palette: Palette) -> Text:
        if not (generation := self.turn.run):
            return Text()
        title = Text(escape_control_characters(generation.model), f"bold {palette.drafted}")
        details = [f"{generation.accept} (lossy)" if generation.lossy else generation.accept]
        if generation.finish and (tokens_per_second := self.turn.tokens_per_second):
            details.append(f"{tokens_per_second:.1f} tok/s")
        return title.append(
            f"  {escape_control_characters(' · '.join(details))}", f"not bold {palette.muted}"
        )

    def _render_reasoning(self, width: int, palette: Palette) -> list[Strip]:
        if not (reasoning := self.turn.reasoning):
            return []
        label = f"{'▾' if self.show_reasoning else '▸'} Thinking, {len(reasoning.split()):,} words"
        lines = render_strips(Text(label, palette.muted), width, palette)
        if self.show_reasoning:
            for paragraph in escape_control_characters(reasoning.rstrip()).split("\n"):
                lines += render_strips(
                    Padding(Text(paragraph, palette.muted), (0, 2)), width, palette
                )
        return lines
