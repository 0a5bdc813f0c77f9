"""The message input, with its history."""

from dataclasses import dataclass
from typing import override

from textual import events
from textual.message import Message
from textual.widgets import TextArea

from localspec.system.escaping import escape_control_characters

NEWLINE_KEYS = ("ctrl+j", "shift+enter", "alt+enter")


class Composer(TextArea):
    @dataclass
    class MessageSubmitted(Message):
        text: str

    def __init__(self) -> None:
        placeholder = "Ask something, or type /help"
        super().__init__(highlight_cursor_line=False, placeholder=placeholder)
        self.cursor_blink = False  # each redraw would take CPU time from the worker
        self.message_history: list[str] = []
        self._history_cursor: tuple[int, str] | None = None
        """The index of the displayed history entry, and the unsent text that it replaced."""

    def set_text(self, text: str) -> None:
        self.replace(escape_control_characters(text), (0, 0), self.document.end)
        self.move_cursor(self.document.end)

    def replace_draft(self, text: str) -> None:
        """Set the text, and move any unsent text to the history."""
        if self.text:
            self.message_history.append(self.text)
        self.set_text(text)

    @override
    async def _on_key(self, event: events.Key) -> None:
        if event.key not in ("enter", *NEWLINE_KEYS):
            return
        event.stop()
        event.prevent_default()
        line_index, column = self.cursor_location
        if event.key != "enter":
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif self.document[line_index][:column].endswith("\\") and self.cursor_at_end_of_text:
            self.replace("\n", (line_index, column - 1), (line_index, column))
        elif text := self.text.strip("\n").rstrip():
            if self.message_history[-1:] != [text]:
                self.message_history.append(text)
            self._history_cursor = None
            self.set_text("")
            self.screen.post_message(self.MessageSubmitted(text))

    @override
    async def _on_paste(self, event: events.Paste) -> None:
        """Terminals send pasted newlines as carriage returns."""
        event.text = escape_control_characters(event.text.replace("\r\n", "\n").replace("\r", "\n"))

    @override
    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            return super().action_cursor_up(select)
        index, draft_text = self._history_cursor or (len(self.message_history), self.text)
        if index:
            self._history_cursor = index - 1, draft_text
            self.set_text(self.message_history[index - 1])
        return None

    @override
    def action_cursor_down(self, select: bool = False) -> None:
        at_end = self.navigator.is_last_wrapped_line(self.cursor_location)
        if select or not at_end or not self._history_cursor:
            return super().action_cursor_down(select)
        index, draft_text = self._history_cursor
        index += 1
        self._history_cursor = (index, draft_text) if index < len(self.message_history) else None
        return self.set_text(self.message_history[index] if self._history_cursor else draft_text)
