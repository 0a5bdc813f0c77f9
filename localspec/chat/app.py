"""The Textual app."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, override

from textual.app import App, SystemCommand
from textual.screen import Screen

from localspec.chat.commands import COMMANDS
from localspec.chat.comparison import ComparisonScreen
from localspec.chat.screen import ChatScreen
from localspec.chat.session import Session


class ChatApp(App[None]):
    CSS_PATH = "app.tcss"
    TITLE = "localspec"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    @override
    def get_default_screen(self) -> Screen[None]:
        self.chat_screen = ChatScreen(self.session)
        return self.chat_screen

    def on_mount(self) -> None:
        self.session.on_change = self._update_view
        self.run_worker(self.session.run_actions())
        if sys.platform != "win32" and not self.is_headless:
            for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(
                    signal_number, self._quit_on_signal, signal_number
                )

    def on_unmount(self) -> None:
        self.session.on_change = lambda: None
        self.session.close()

    @override
    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for command in COMMANDS.values() if screen is self.chat_screen else ():
            callback: Callable[[], object] = partial(self.chat_screen.action_command, command.name)
            if command.needs_argument:
                callback = partial(self.chat_screen.composer.replace_draft, f"/{command.name} ")
            usage = f"/{command.name} {command.argument}  {command.key.title()}"
            yield SystemCommand(command.help, usage.replace("[", "\\["), callback)
        yield from (
            command for command in super().get_system_commands(screen) if command.title == "Theme"
        )

    @override
    async def action_quit(self) -> None:
        self.chat_screen.action_exit()

    def _quit_on_signal(self, signal_number: signal.Signals) -> None:
        self.on_unmount()
        if signal_number == signal.SIGHUP:  # the terminal is closed, so Textual can't restore it
            os._exit(128 + signal_number)
        self.exit(return_code=128 + signal_number)

    def _update_view(self) -> None:
        top_screen = self.screen_stack[-1] if self.screen_stack else None
        if (
            screen := top_screen if isinstance(top_screen, ComparisonScreen) else self.chat_screen
        ).is_mounted and top_screen:
            screen.update_view()
