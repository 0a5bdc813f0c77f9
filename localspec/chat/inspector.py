"""The token view's selection, and the keys that move it."""

from collections.abc import Callable, Sequence
from typing import ClassVar, override

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical

from localspec.chat.widgets import tokens
from localspec.chat.widgets.bars import TextBar
from localspec.chat.widgets.entries import AssistantEntry
from localspec.chat.widgets.pane import Pane


class TokenInspector(Vertical, can_focus=True):
    """Replaces the composer in the token view."""

    BINDINGS: ClassVar = [
        ("left", "move_by_tokens(-1)"),
        ("right", "move_by_tokens(1)"),
        ("up", "move_by_lines(-1)"),
        ("down", "move_by_lines(1)"),
        ("n", "select_next_relaxed"),
    ]

    def __init__(self, pane: Pane, on_select: Callable[[], None]) -> None:
        super().__init__()
        self._pane = pane
        self._selection_callback = on_select
        self.selection: tuple[int, int] | None = None
        """(index of an entry in the pane, index of a token in that entry)."""

    @override
    def compose(self) -> ComposeResult:
        yield TextBar(id="legend")
        yield TextBar(id="token")

    def update_view(self) -> None:
        answers = self._get_answers()
        entry_index, token_index = self.selection or (max(answers, default=0), None)
        token_infos = answers[entry_index].turn.marks if entry_index in answers else ()
        details = "Choose a token with the arrow keys or the mouse."
        if token_index is not None and token_index < len(token_infos):
            details = tokens.describe_token(token_infos[token_index])
        legend = tokens.format_legend(token_infos, self._pane.palette)
        self.query_one("#legend", TextBar).set_text(legend)
        self.query_one("#token", TextBar).set_text(Text(details))

    def select_at(self, entry_index: int, line_index: int, x: int) -> None:
        answer = self._get_answers().get(entry_index)
        if answer and 0 < line_index <= len(lines := self._wrap_answer(answer)):
            self._select_token(entry_index, tokens.find_token_index(lines[line_index - 1], x))

    def action_move_by_tokens(self, delta: int) -> None:
        """The selection continues from the end of one answer to the start of the next."""
        positions = [
            (entry_index, token_index)
            for entry_index, answer in self._get_answers().items()
            for token_index in range(len(answer.turn.marks))
        ]
        if self.selection in positions:
            index = min(max(positions.index(self.selection) + delta, 0), len(positions) - 1)
            self._select_token(*positions[index])
        elif positions:
            self._select_token(*(positions[-1] if delta < 0 else (positions[-1][0], 0)))

    def action_move_by_lines(self, delta: int) -> None:
        if not self.selection or not (answer := self._get_answers().get(self.selection[0])):
            return self.action_move_by_tokens(delta)
        entry_index, token_index = self.selection
        lines = self._wrap_answer(answer)
        y = tokens.find_line_index(answer.turn.marks, self._pane.column_count, token_index)
        if not 0 <= y + delta < len(lines):
            outside_index = -1 if delta < 0 else len(answer.turn.marks)
            return self.action_move_by_tokens(outside_index - token_index)
        x = sum(len(part) for index, part in lines[y] if index < token_index)
        if (new_index := tokens.find_token_index(lines[y + delta], x)) == token_index:
            return self.action_move_by_tokens(delta)
        return self._select_token(entry_index, new_index)

    def action_select_next_relaxed(self) -> None:
        positions = [
            (entry_index, token_index)
            for entry_index, answer in self._get_answers().items()
            for token_index, token in enumerate(answer.turn.marks)
            if token.source == "relaxed"
        ]
        later = [position for position in positions if position > (self.selection or (0, -1))]
        if candidates := later or positions:
            self._select_token(*candidates[0])

    def _get_answers(self) -> dict[int, AssistantEntry]:
        entries = enumerate(self._pane.entries)
        return {index: entry for index, entry in entries if isinstance(entry, AssistantEntry)}

    def _wrap_answer(self, answer: AssistantEntry) -> Sequence[tokens.TokenLine]:
        return tokens.wrap_tokens(answer.turn.marks, self._pane.column_count, answer.selected_index)

    def _select_token(self, entry_index: int, token_index: int | None) -> None:
        if token_index is not None:
            self.selection = entry_index, token_index
            self._selection_callback()
            token_infos = self._get_answers()[entry_index].turn.marks
            y = tokens.find_line_index(token_infos, self._pane.column_count, token_index)
            self._pane.reveal_line((entry_index, 1 + y))
