"""Modal dialogs: the settings form, the `/compare` picker and the list of saved chats."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, override

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widgets import Input, Label, OptionList
from textual.widgets.option_list import Option

from localspec.chat import archive
from localspec.chat.settings import EDITABLE_SETTINGS, PLAIN, Settings, get_auto_values
from localspec.errors import LocalspecError
from localspec.store.catalog import read_catalog
from localspec.system.escaping import escape_control_characters

RULE_CHOICES = [PLAIN, "exact", "rejection", "top-k:2", "top-k:3", "typical", "threshold:0.1"]
QUANT_CHOICES = ["Q8_0", "Q6_K", "Q4_K_M", "Q4_0"]


class Dialog[DialogResult](ModalScreen[DialogResult]):
    BINDINGS: ClassVar = [("escape", "cancel")]

    def dismiss_once(self, result: DialogResult | None) -> None:
        """Ignore a second call, which a queued key press can cause."""
        if self.is_active:
            self.dismiss(result)

    def action_cancel(self) -> None:
        self.dismiss_once(None)


def _create_dialog_box(title: str, hint: str) -> Vertical:
    box = Vertical(classes="dialog")
    box.border_title = title
    box.border_subtitle = hint
    return box


class SettingsForm(Dialog[Callable[[Settings], Settings]]):
    """Its result is a function that applies the changes, as other updates may be queued."""

    BINDINGS: ClassVar = [
        Binding("down", "app.focus_next", priority=True),
        Binding("up", "app.focus_previous", priority=True),
    ]

    def __init__(self, settings: Settings, model_defaults: Mapping[str, float] | None) -> None:
        """`model_defaults` is None while no model is loaded."""
        super().__init__()
        self._settings = settings
        self._model_defaults = model_defaults

    @override
    def compose(self) -> ComposeResult:
        models: list[str] = []
        with suppress(LocalspecError):
            models += read_catalog()
        completions = {"model": models, "draft": ["auto", "none", *models], "accept": RULE_CHOICES}
        defaults = {} if self._model_defaults is None else get_auto_values(self._model_defaults)
        with _create_dialog_box("Settings", "Enter applies · → completes · Esc cancels"):
            with VerticalScroll(can_focus=False):
                for name in EDITABLE_SETTINGS:
                    value = self._settings.format_value(name)
                    suggester = SuggestFromList(completions.get(name, ()))
                    field = Input(
                        escape_control_characters(value), id=name, suggester=suggester, compact=True
                    )
                    hint = Label(f"auto is {defaults[name]:g}" if name in defaults else "")
                    yield Horizontal(Label(name), field, hint.add_class("hint"), classes="field")
            yield Label(id="message")

    def on_input_submitted(self) -> None:
        field_texts = {name: self.query_one(f"#{name}", Input).value for name in EDITABLE_SETTINGS}
        changed_texts = {
            name: text
            for name, text in field_texts.items()
            if text != self._settings.format_value(name)
        }

        def apply_changes(settings: Settings) -> Settings:
            for name, text in changed_texts.items():
                settings = settings.parse_value(name, text)
            return settings

        try:
            apply_changes(self._settings)
        except LocalspecError as error:
            self.query_one("#message", Label).update(Text(escape_control_characters(str(error))))
        else:
            self.dismiss_once(apply_changes)


class VariationPicker(Dialog[str]):
    @override
    def compose(self) -> ComposeResult:
        with _create_dialog_box(
            "Answer again with", "Enter chooses · /compare takes any other · Esc cancels"
        ):
            yield OptionList(*RULE_CHOICES, None, *QUANT_CHOICES, compact=True)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss_once(str(event.option.prompt))


class ChatListDialog(Dialog[str]):
    """Its result is the ID of the chat to resume."""

    BINDINGS: ClassVar = [("d,delete", "request_delete"), ("y", "confirm_delete"), ("e", "export")]

    def __init__(self) -> None:
        super().__init__()
        self._pending_delete_id: str | None = None

    @override
    def compose(self) -> ComposeResult:
        options = [
            Option(
                Text(
                    escape_control_characters(f"{summary.modified:%Y-%m-%d %H:%M}  {summary.title}")
                ),
                summary.id,
            )
            for summary in archive.list_chats()
        ]
        with _create_dialog_box(
            "Saved chats", "Enter resumes · e exports · d deletes · Esc closes"
        ):
            yield OptionList(*options, compact=True)
            yield Label("" if options else "There are none yet.", id="message")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss_once(event.option.id)

    def action_request_delete(self) -> None:
        """A different key confirms, so that key repeat can't delete a chat."""

        def request_delete(chat_id: str) -> str:
            self._pending_delete_id = chat_id
            return "Press y to delete this chat for good."

        self._apply_to_highlighted(request_delete)

    def action_confirm_delete(self) -> None:
        def confirm_delete(chat_id: str) -> str:
            if self._pending_delete_id != chat_id:
                return ""
            archive.delete_chat(chat_id)
            self.query_one(OptionList).remove_option(chat_id)
            return "Deleted."

        self._apply_to_highlighted(confirm_delete)

    def action_export(self) -> None:
        def export_chat(chat_id: str) -> str:
            archive.export_chat(
                path := Path(f"chat-{chat_id}.md").absolute(), archive.read_chat(chat_id)
            )
            return f"Wrote {path}"

        self._apply_to_highlighted(export_chat)

    def _apply_to_highlighted(self, operation: Callable[[str], str]) -> None:
        if (option := self.query_one(OptionList).highlighted_option) and option.id:
            try:
                result = operation(option.id)
            except (LocalspecError, OSError) as error:
                result = str(error)
            self.query_one("#message", Label).update(Text(escape_control_characters(result)))
