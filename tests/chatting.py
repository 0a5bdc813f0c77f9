"""The `chat` fixture, which drives the chat app through Textual's pilot."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from textual.color import TRANSPARENT
from textual.renderables.background_screen import BackgroundScreen

from localspec import Sampling, Setup
from localspec.chat.app import ChatApp
from localspec.chat.session import Session
from localspec.chat.settings import Settings


class ChatDriver:
    """Sends keys to a running chat, and reads its screen."""

    def __init__(self, app, pilot):
        self.app = app
        self.pilot = pilot
        self.session = app.session

    @property
    def turns(self):
        return self.session.chat.turns

    @property
    def composer_text(self):
        return self.app.chat_screen.composer.text

    def read_screen(self):
        segments = self.app.console.render(BackgroundScreen(self.app.screen, TRANSPARENT))
        return "".join(segment.text for segment in segments if not segment.control)

    async def wait_until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)
        await self.pilot.pause()

    async def wait_for_first_token(self):
        await self.wait_until(lambda: (answer := self.session.partial_answer) and answer.marks)

    async def press_keys(self, *keys, wait=True):
        await self.pilot.press(*keys)
        await self.wait_until(lambda: self.session.is_idle or not wait)

    async def submit_text(self, text, wait=True):
        self.app.chat_screen.composer.set_text(text)
        await self.press_keys("enter", wait=wait)


@pytest.fixture
def chat(tiny_model, tmp_path, monkeypatch):
    """Opens a chat that saves under `tmp_path`. `options` are as for `Settings.replace_fields`."""
    monkeypatch.setattr("localspec.chat.archive.get_home_directory", lambda: tmp_path)
    monkeypatch.chdir(tmp_path)

    @asynccontextmanager
    async def open_chat(
        model=None,
        *,
        save=True,
        resume=None,
        size=(80, 24),
        wait=True,
        restores_model=False,
        **options,
    ):
        options = {"max_tokens": 24, "sampling": Sampling(seed=1), "threads": 1, **options}
        settings = Settings(Setup(str(model or tiny_model()), gpu_layers=0))
        session = Session(
            settings.replace_fields(**options), None, save=save, restores_model=restores_model
        )
        session.load_chat(resume)
        async with (app := ChatApp(session)).run_test(size=size) as pilot:
            driver = ChatDriver(app, pilot)
            await driver.wait_until(lambda: session.is_idle or not wait)
            yield driver

    return open_chat
