"""The main screen: it renders the session and executes commands."""

import os
import re
from collections.abc import Callable
from os.path import expanduser
from pathlib import Path
from typing import ClassVar, override

from rich.text import Text
from textual.actions import SkipAction
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen

from localspec.chat import archive, commands
from localspec.chat.commands import COMMANDS
from localspec.chat.comparison import ComparisonScreen
from localspec.chat.conversation import Attachment, Turn
from localspec.chat.dialogs import ChatListDialog, SettingsForm, VariationPicker
from localspec.chat.inspector import TokenInspector
from localspec.chat.session import Session
from localspec.chat.settings import Settings
from localspec.chat.widgets import bars
from localspec.chat.widgets.bars import TextBar
from localspec.chat.widgets.composer import Composer
from localspec.chat.widgets.entries import AssistantEntry, NoticeEntry, PaneEntry, UserEntry
from localspec.chat.widgets.markdown import find_last_code_block
from localspec.chat.widgets.pane import Pane
from localspec.errors import LocalspecError, UsageError
from localspec.system.escaping import escape_control_characters
from localspec.system.files import path_exists, read_text

KEY_HINTS = "^T tokens  ^B compare  ^R regen  ^G edit  ^S settings  ^O chats  ^P all  ^Q quit"
TOKEN_VIEW_KEY_HINTS = "←→↑↓ choose  n next relaxed  Esc back"
TRUNCATION_NOTICE = "the model no longer sees what is above"


class ChatScreen(Screen[None]):
    BINDINGS: ClassVar = [
        Binding("escape", "stop", priority=True),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("pageup", "scroll_pages(-1)", priority=True),
        Binding("pagedown", "scroll_pages(1)", priority=True),
        *(
            Binding(command.key, f"command('{command.name}')", priority=True)
            for command in COMMANDS.values()
            if command.key
        ),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._is_editing = False
        self._shows_reasoning = False
        self.pane = Pane("transcript")
        self.composer = Composer()
        self.inspector = TokenInspector(self.pane, self.update_view)
        self.activity_bar = TextBar(id="activity")
        self.status_bar = TextBar(id="status")
        self.key_bar = TextBar(id="keys")
        self.composer.message_history = [
            turn.text for turn in session.chat.turns if turn.role == "user"
        ]
        session.on_message_returned = self._restore_to_composer

    @override
    def compose(self) -> ComposeResult:
        yield from (self.pane, self.activity_bar, self.composer, self.inspector)
        yield from (self.status_bar, self.key_bar)

    def on_mount(self) -> None:
        self.composer.focus()
        self.app.theme_changed_signal.subscribe(self, lambda theme: self.update_view())

    def on_resize(self) -> None:
        self.update_view()

    def on_screen_resume(self) -> None:
        self.update_view()

    def update_view(self) -> None:
        width = self.size.width - 2
        self.pane.set_entries(self._build_entries())
        self.activity_bar.set_text(self._format_activity(width))
        self.status_bar.set_text(bars.format_status(self.session, width, self.pane.palette))
        self.key_bar.set_text(Text(TOKEN_VIEW_KEY_HINTS if self._shows_tokens else KEY_HINTS))
        if self._shows_tokens:
            self.inspector.update_view()

    @property
    def _shows_tokens(self) -> bool:
        return self.has_class("tokens")

    def _build_entries(self) -> list[PaneEntry]:
        session = self.session
        turns = [
            *session.chat.turns[: session.prompt_turn_count],
            *filter(None, [session.partial_answer]),
        ]
        first_index = next((turn.run.first for turn in reversed(turns) if turn.run), 0)
        entries: list[PaneEntry] = (
            [NoticeEntry(f"System: {system}")] if (system := session.chat.system) else []
        )
        selection = self.inspector.selection or (None, None)
        for index, turn in enumerate(turns):
            if index == first_index > 0:
                entries.append(NoticeEntry(TRUNCATION_NOTICE, is_divider=True))
            selected_index = selection[1] if selection[0] == len(entries) else None
            answer_entry = AssistantEntry(
                turn, self._shows_tokens, selected_index, self._shows_reasoning
            )
            entries.append(UserEntry(turn) if turn.role == "user" else answer_entry)
        entries += (UserEntry(turn, is_pending=True) for turn in session.pending_turns)
        return entries + [NoticeEntry(notice.text, notice.is_error) for notice in session.notices]

    def _format_activity(self, width: int) -> Text:
        if self.session.progress:
            return bars.format_progress(self.session.progress, width, self.pane.palette)
        hints = [f"+ {escape_control_characters(file.name)}" for file in self.session.attachments]
        if self._is_editing or hints:
            hints.append(
                "Editing your last message; Esc cancels" if self._is_editing else "Esc removes"
            )
        if self.session.is_busy:
            hints.append("Esc stops")
        if not self.pane.is_following:
            hints.append("↓ more below")
        return Text(" · ".join(hints), self.pane.palette.muted)

    def _restore_to_composer(self, text: str, is_edit: bool = False) -> None:
        self._is_editing |= is_edit
        self.composer.set_text("\n\n".join(filter(None, (self.composer.text, text))))

    def on_composer_message_submitted(self, message: Composer.MessageSubmitted) -> None:
        self.pane.follow_end()
        if not (command := commands.parse_command(message.text)):
            is_editing = self._is_editing
            self._is_editing = False
            self.session.send_message(message.text, is_edit=is_editing)
        elif not self.action_command(*command):
            self._restore_to_composer(message.text)

    def on_pane_line_clicked(self, message: Pane.LineClicked) -> None:
        if self._shows_tokens:
            self.inspector.select_at(message.entry_index, message.line_index, message.x)
        elif (
            isinstance(message.entry, AssistantEntry)
            and message.entry.turn.reasoning
            and message.line_index == 1
        ):
            self.action_think()

    def on_pane_scrolled(self) -> None:
        self.update_view()

    def action_command(self, name: str, argument: str = "") -> bool:
        """Execute the command `name`, and return whether it succeeded."""
        self.session.notices = []
        try:
            if not (command := COMMANDS.get("exit" if name == "quit" else name)):
                raise UsageError(f"there is no /{name}; see /help, or start a message with a space")
            if (command.needs_argument and not argument) or (argument and not command.argument):
                raise UsageError(f"write /{name} {command.argument}")
            arguments = [argument] if command.argument else []
            getattr(self, f"action_{command.name}")(*arguments)
        except (LocalspecError, OSError) as error:
            self.session.add_notice(str(error), is_error=True)
            self.pane.follow_end()
            return False
        self.update_view()
        return True

    def action_stop(self) -> None:
        if not self.session.is_idle:
            self.session.cancel_generation()
        elif self._shows_tokens:
            self.action_tokens()
        elif self._is_editing or not self.composer.text:
            self.composer.set_text("")
            self._is_editing = False
            self.session.attachments = []
        self.update_view()

    def action_interrupt(self) -> None:
        if self.session.is_idle:
            raise SkipAction  # Textual then copies the selection, or shows how to quit
        self.action_stop()

    def action_scroll_pages(self, page_count: int) -> None:
        self.pane.scroll_lines(page_count * max(self.pane.size.height - 2, 1))

    def action_regen(self) -> None:
        self.pane.follow_end()
        self.session.regenerate_answer()

    def action_edit(self) -> None:
        if (index := self.session.chat.last_user_index) is None:
            raise UsageError("there is no message to edit")
        self.session.cancel_generation(cancel_load=False)
        turn = self.session.chat.turns[index]
        self._is_editing = True
        self.composer.replace_draft(turn.text)
        self.session.attachments = list(dict.fromkeys([*turn.files, *self.session.attachments]))
        if self._shows_tokens:
            self.action_tokens()

    def action_copy(self, argument: str) -> None:
        answer = self.session.partial_answer or self.session.chat.last_answer
        if not (
            text := answer and (find_last_code_block(answer.text) if argument else answer.text)
        ):
            raise UsageError(f"there is no {'code' if argument else 'answer'} to copy")
        self.app.copy_to_clipboard(str(text))
        self.session.add_notice("Copied, if this terminal lets programs set the clipboard.")

    def action_read(self, name: str) -> None:
        if path_exists(path := _parse_path(name)) and not path.is_file():
            raise UsageError(f"{path} is not a file")
        self.session.attachments.append(Attachment(path.name, read_text(path, name).rstrip("\n")))

    def action_system(self, text: str) -> None:
        self.session.set_system_prompt(text or None)

    def action_think(self) -> None:
        self._shows_reasoning = not self._shows_reasoning
        self.update_view()

    def action_tokens(self) -> None:
        self.toggle_class("tokens")
        self.inspector.selection = None
        self.pane.follow_end()
        self.set_focus(self.inspector if self._shows_tokens else self.composer)

    def action_compare(self, change: str) -> None:
        def apply_choice(turn: Turn | None) -> None:
            self.session.notices = []
            if turn:
                self.session.replace_answer(turns[-1], turn, settings)
            self.session.update_settings(lambda settings: settings)  # reloads the chat's model

        def start_comparison(change: str | None) -> None:
            if change:
                self.action_command("compare", change)

        turns = self.session.chat.turns
        if not self.session.is_idle or not turns or not turns[-1].run:
            raise UsageError("there is no finished answer to compare with")
        if change:
            settings = self.session.get_answer_settings(turns[-1]).parse_change(change)
            self.app.push_screen(ComparisonScreen(self.session, settings, change), apply_choice)
        else:
            self.app.push_screen(VariationPicker(), start_comparison)

    def action_model(self, name: str) -> None:
        self.action_set(f"model {name}")

    def action_quant(self, name: str) -> None:
        self.action_set(f"quant {name}")

    def action_draft(self, name: str) -> None:
        self.action_set(f"draft {name}")

    def action_accept(self, rule: str) -> None:
        self.action_set(f"accept {rule}")

    def action_set(self, change: str) -> None:
        def apply_changes(changes: Callable[[Settings], Settings] | None) -> None:
            if changes:
                self.session.update_settings(changes)

        if not change:
            model_defaults = (
                model_info.sampling_defaults if (model_info := self.session.model_info) else None
            )
            self.app.push_screen(SettingsForm(self.session.settings, model_defaults), apply_changes)
            return
        name, _, value = change.replace("=", " ", " " not in change).partition(" ")
        self.session.settings.parse_value(name, value)  # validates now, before the update is queued
        apply_changes(lambda settings: settings.parse_value(name, value))

    def action_chats(self) -> None:
        self.app.push_screen(
            ChatListDialog(), lambda chat_id: self._switch_chat(chat_id) if chat_id else None
        )

    def action_export(self, name: str) -> None:
        archive.export_chat(path := _parse_path(name), self.session.chat)
        self.session.add_notice(f"Wrote {path.absolute()}")

    def action_clear(self) -> None:
        self._switch_chat(None)

    def action_help(self) -> None:
        self.session.add_notice(commands.format_help())
        self.pane.follow_end()

    def action_exit(self) -> None:
        """Ctrl+Q is a priority binding, so let both message queues process earlier keys first."""
        self.composer.call_later(self.call_later, self.app.exit)

    def _switch_chat(self, chat_id: str | None) -> None:
        self._is_editing = False
        self.inspector.selection = None
        self.session.switch_chat(chat_id)
        self.pane.follow_end()


def _parse_path(argument: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    name = argument.strip().strip("'\"")
    return Path(expanduser(name if os.name == "nt" else re.sub(r"\\(\W)", r"\1", name)))  # noqa: PTH111
