"""`/compare`: the last answer side by side with an alternative."""

from typing import ClassVar, override

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical

from localspec.chat.conversation import Turn
from localspec.chat.dialogs import Dialog
from localspec.chat.session import Session
from localspec.chat.settings import Settings
from localspec.chat.widgets import bars, tokens
from localspec.chat.widgets.bars import TextBar
from localspec.chat.widgets.entries import AssistantEntry, NoticeEntry
from localspec.chat.widgets.pane import Pane
from localspec.system.escaping import escape_control_characters


def find_divergence(left: Turn, right: Turn) -> tuple[int, int] | None:
    """The index in each turn of the token where the texts diverge. Tokenization may differ."""
    left_text, right_text = ("".join(token.text for token in turn.marks) for turn in (left, right))
    pairs = enumerate(zip(left_text, right_text, strict=False))
    offset = next((index for index, (first, second) in pairs if first != second), None)
    if offset is None:
        shorter = right if len(right_text) < len(left_text) else left
        if len(left_text) == len(right_text) or not shorter.run or shorter.run.finish != "stop":
            return None
        offset = min(len(left_text), len(right_text))

    def find_token_index(turn: Turn) -> int:
        length = 0
        for index, token in enumerate(turn.marks):
            if (length := length + len(token.text)) > offset:
                return index
        return len(turn.marks) - 1

    return find_token_index(left), find_token_index(right)


class ComparisonScreen(Dialog[Turn]):
    """Its result is the alternative answer, if the user chooses that."""

    BINDINGS: ClassVar = [
        Binding("escape,ctrl+c", "stop", priority=True),
        Binding("1", "choose_answer(False)"),
        Binding("2", "choose_answer(True)"),
        Binding("up", "scroll_panes(-1)"),
        Binding("down", "scroll_panes(1)"),
        Binding("pageup", "scroll_panes(-10)"),
        Binding("pagedown", "scroll_panes(10)"),
    ]

    def __init__(self, session: Session, settings: Settings, change_label: str) -> None:
        super().__init__()
        self._session = session
        self._settings = settings
        self._change_label = escape_control_characters(change_label)
        self._original = session.chat.turns[-1]
        self._alternative = Turn("assistant")
        self._is_generating = True

    @override
    def compose(self) -> ComposeResult:
        with Horizontal():
            for side in ("original", "alternative"):
                yield Vertical(TextBar(id=f"{side}-stats"), Pane(side), classes="side")
        yield TextBar(id="summary")
        yield TextBar(id="legend")
        yield TextBar(id="keys")

    def on_mount(self) -> None:
        self.run_worker(self._generate_alternative())

    async def _generate_alternative(self) -> None:
        def set_alternative(turn: Turn) -> None:
            self._alternative = turn

        answer = await self._session.generate_alternative(
            self._original, self._settings, set_alternative
        )
        self._alternative = answer or Turn("assistant")
        self._is_generating = False
        self.update_view()
        turns = self._original, self._alternative
        indices = find_divergence(*turns) or (0, 0)
        for pane, turn, index in zip(self.query(Pane), turns, indices, strict=True):
            pane.reveal_line((0, 1 + tokens.find_line_index(turn.marks, pane.column_count, index)))

    def update_view(self) -> None:
        divergence = find_divergence(self._original, self._alternative)
        notices = [NoticeEntry(notice.text, notice.is_error) for notice in self._session.notices]
        sides: tuple[tuple[str, Turn, str, list[NoticeEntry]], ...] = (
            ("original", self._original, "as it was", []),
            ("alternative", self._alternative, self._change_label, notices),
        )
        for index, (side, turn, label, side_notices) in enumerate(sides):
            pane = self.query_one(f"#{side}", Pane)
            selected_index = divergence[index] if divergence else None
            pane.set_entries([AssistantEntry(turn, True, selected_index), *side_notices])
            stats = " · ".join([label, f"{len(turn.marks)} tokens", *bars.format_stats(turn)[:1]])
            self.query_one(f"#{side}-stats", TextBar).set_text(
                Text(f"{index + 1}: {stats}", "bold")
            )
        summary = Text(self._format_summary(divergence))
        if progress := self._session.progress:
            summary = bars.format_progress(progress, self.size.width - 2, pane.palette)
        key_hints = "1 keeps the left · 2 keeps the right · ↑↓ scroll"
        legend = tokens.format_legend(self._alternative.marks, pane.palette)
        self.query_one("#summary", TextBar).set_text(summary)
        self.query_one("#legend", TextBar).set_text(legend)
        self.query_one("#keys", TextBar).set_text(
            Text("Esc stops" if self._is_generating else key_hints)
        )

    def _format_summary(self, divergence: tuple[int, int] | None) -> str:
        left, right = self._original, self._alternative
        if not right.marks:
            return ""
        if divergence:
            left_index, right_index = divergence
            left_text, right_text = left.marks[left_index].text, right.marks[right_index].text
            summary = f"They part at token {left_index + 1}: {left_text!r} against {right_text!r}."
        else:
            summary = "The texts are the same" + ("." if left.text == right.text else " so far.")
        if left.tokens_per_second and right.tokens_per_second and not self._is_generating:
            speedup = right.tokens_per_second / left.tokens_per_second
            summary += f" Speed: {speedup:.2f}x on the right."
        return escape_control_characters(summary)

    def action_stop(self) -> None:
        if self._is_generating:
            self._session.cancel_generation()
        else:
            self.dismiss_once(None)

    def action_choose_answer(self, use_alternative: bool) -> None:
        if not self._is_generating:
            has_replacement = use_alternative and self._alternative.marks
            self.dismiss_once(self._alternative if has_replacement else None)

    def action_scroll_panes(self, line_count: int) -> None:
        for pane in self.query(Pane):
            pane.scroll_lines(line_count)
