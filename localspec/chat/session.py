"""The state of an open chat. User actions are queued, and run one at a time in order."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from localspec.chat import archive, resume
from localspec.chat.client import WorkerClient
from localspec.chat.conversation import Attachment, Chat, Turn
from localspec.chat.protocol import ChatJob, JobFinished, ModelReady, OutputDelta, ProgressUpdate
from localspec.chat.settings import Settings
from localspec.errors import LocalspecError, UsageError


@dataclass(frozen=True, eq=False)
class Notice:
    """A line for the user that is not part of the chat."""

    text: str
    is_error: bool = False


@dataclass(frozen=True)
class QueuedAction:
    run: Callable[[], Awaitable[object]]
    on_close: Callable[[], object] = lambda: None
    """The part of `run` that needs no model. It runs instead if the session closes first."""


class Session:
    def __init__(
        self, settings: Settings, system: str | None, *, save: bool, restores_model: bool = False
    ) -> None:
        """With `restores_model`, a resumed chat's own model replaces the one in `settings`."""
        self.settings = settings
        self.chat = Chat(system)
        self.chat_file = archive.ChatFile() if save else None
        self.client = WorkerClient()
        self.model_info: ModelReady | None = None
        self.progress: ProgressUpdate | None = None
        self.partial_answer: Turn | None = None
        self.prompt_turn_count: int | None = None
        """While an answer is generated: the number of the chat's turns that precede it."""
        self.pending_turns: list[Turn] = []
        self.attachments: list[Attachment] = []
        """The files for the next message."""
        self.notices: list[Notice] = []
        self.is_busy = self.has_unsaved_changes = False
        self.on_change: Callable[[], None] = lambda: None
        self.on_message_returned: Callable[[str, bool], None] = lambda text, is_edit: None
        """Receives an unanswered message, to restore it to the composer."""
        self._restores_model = restores_model
        self._requested_draft = settings.draft
        self._cancel_count = self._switch_count = 0
        self._last_generation: tuple[int, Settings] | None = None
        """The seed and settings of the latest answer that this session generated."""
        self._actions: asyncio.Queue[QueuedAction] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self.update_settings(lambda settings: settings)

    @property
    def is_idle(self) -> bool:
        return not self.is_busy and self._actions.empty()

    async def run_actions(self) -> None:
        self._task = asyncio.current_task()
        while True:
            action = await self._actions.get()
            self.is_busy = True
            try:
                await action.run()
            except (LocalspecError, OSError) as error:
                self.add_notice(str(error), is_error=True)
            self.is_busy = False
            self.progress = self.partial_answer = self.prompt_turn_count = None
            self.on_change()

    def close(self) -> None:
        """Save a partial answer as cancelled, and then the pending messages."""
        if self._task:
            self._task.cancel()
        if self.prompt_turn_count is not None:
            self._commit_partial_answer(self.prompt_turn_count)
        self.partial_answer = self.prompt_turn_count = None
        while self.pending_turns:
            with suppress(LocalspecError):
                self._actions.get_nowait().on_close()
        if self.has_unsaved_changes:
            self._set_chat(self.chat)
        self.client.close()
        if self.chat_file:
            self.chat_file.close()

    def add_notice(self, text: str, *, is_error: bool = False) -> None:
        self.notices.append(Notice(text, is_error))
        self.on_change()

    def cancel_generation(self, *, cancel_load: bool = True) -> None:
        """Also return the pending messages and, with `cancel_load`, cancel a model load."""
        for turn in self.pending_turns:
            self._return_message(turn)
        self.pending_turns = []
        self._cancel_job(cancel_load=cancel_load)

    def send_message(self, text: str, *, is_edit: bool = False) -> None:
        """With `is_edit`, it replaces the last user message and its answer."""
        turn = Turn("user", text, tuple(self.attachments))
        self.attachments = []
        self.pending_turns.append(turn)
        switch_count = self._switch_count

        def add_message() -> bool:
            if turn not in self.pending_turns:
                return False
            self.pending_turns.remove(turn)
            index = self.chat.last_user_index if is_edit else None
            self._commit_turn(len(self.chat.turns) if index is None else index, turn)
            return True

        async def answer_message() -> None:
            previous_chat = self.chat
            if not add_message() or switch_count != self._switch_count:
                return
            try:
                await self._generate_answer(len(self.chat.turns))
            except LocalspecError:
                if self.chat.turns[-1] is turn:
                    self._set_chat(previous_chat)
                    self._return_message(turn, is_edit=is_edit)
                raise

        self._enqueue_action(QueuedAction(answer_message, add_message))

    def regenerate_answer(self) -> None:
        cancel_count = self._cancel_count

        async def run_action() -> None:
            if cancel_count == self._cancel_count:
                if (index := self.chat.last_user_index) is None:
                    raise UsageError("there is no message to answer again")
                await self._generate_answer(index + 1)

        self._enqueue_action(QueuedAction(run_action))

    def update_settings(self, update: Callable[[Settings], Settings]) -> None:
        """Settings that fail to load are discarded. With no model loaded, only `accept` is."""
        self._actions.put_nowait(QueuedAction(lambda: self._load_model(update(self.settings))))

    def get_answer_settings(self, answer: Turn) -> Settings:
        """The settings that reproduce the last answer. A resumed one provides only its seed."""
        assert answer.run
        seed, settings = self._last_generation or (None, self.settings)
        settings = settings if seed == answer.run.seed else self.settings
        return settings.replace_fields(seed=answer.run.seed)

    def generate_alternative(
        self, original: Turn, settings: Settings, on_update: Callable[[Turn], None]
    ) -> Awaitable[Turn | None]:
        """Generate an alternative to the last answer, `original`, without modifying the chat."""
        future: asyncio.Future[Turn | None] = asyncio.get_running_loop().create_future()

        async def run_action() -> None:
            model_info = self.model_info
            answer = None

            def update_answer(turn: Turn) -> None:
                nonlocal answer
                on_update(answer := turn)

            try:
                if self.chat.turns[-1:] != (original,):
                    raise UsageError("the answer to compare is no longer the chat's last message")
                await self._run_job(settings, len(self.chat.turns) - 1, update_answer)
            finally:
                self.model_info = model_info
                if not future.done():
                    future.set_result(_ensure_finished(answer) if answer and answer.marks else None)

        self._enqueue_action(QueuedAction(run_action))
        return future

    def replace_answer(self, original: Turn, replacement: Turn, settings: Settings) -> None:
        if replacement.run and self.chat.turns[-1:] == (original,):
            self._commit_answer(len(self.chat.turns) - 1, replacement, settings)

    def set_system_prompt(self, text: str | None) -> None:
        def update_chat() -> None:
            self._set_chat(replace(self.chat, system=text))

        async def run_action() -> None:
            update_chat()

        self._enqueue_action(QueuedAction(run_action, update_chat))

    def switch_chat(self, chat_id: str | None) -> None:
        """Save the pending messages, then resume `chat_id` or, with None, start a new chat."""

        async def run_action() -> None:
            self.load_chat(chat_id)
            if chat_id and self._restores_model and not self.model_info:
                await self._load_model(self.settings)

        self._switch_count += 1
        changes_model = False
        if chat_id:
            with suppress(LocalspecError):  # `run_action` reports it
                changes_model = self._restore_model(archive.read_chat(chat_id)) != self.settings
        self._cancel_job(cancel_load=changes_model)
        self._enqueue_action(QueuedAction(run_action, lambda: self.load_chat(chat_id)))

    def load_chat(self, chat_id: str | None) -> None:
        if chat_id and self.chat_file and chat_id == self.chat_file.id:
            return
        if self.has_unsaved_changes:
            self._set_chat(self.chat)
        if self.has_unsaved_changes:
            self.has_unsaved_changes = False
            raise LocalspecError("this chat is not saved; /export it, or repeat to discard it")
        chat_file = self.chat_file and archive.ChatFile(chat_id)
        self.chat = archive.read_chat(chat_id) if chat_id else Chat(self.chat.system)
        if self.chat_file:
            self.chat_file.close()
        self.chat_file = chat_file
        self.attachments = []
        if (settings := self._restore_model(self.chat)) != self.settings:
            self.settings = settings
            self.model_info = None
        if chat_id and chat_file and not chat_file.id:
            self.add_notice("This chat is open in another window or read-only, so this is a copy.")

    def _restore_model(self, chat: Chat) -> Settings:
        """The settings to resume `chat` with. Their model is "" if the chat's can't be found."""
        try:
            model = resume.find_model(chat) if self._restores_model else None
        except LocalspecError:
            model = ""
        if model is None:
            return self.settings
        return self.settings.replace_fields(model=model, draft=self._requested_draft or chat.draft)

    async def _load_model(self, settings: Settings) -> None:
        previous_model_info = self.model_info
        if not previous_model_info:
            self.settings = settings.replace_fields(accept=self.settings.request.accept)
        if await self._run_job(settings, 0, lambda turn: None):
            self.settings = settings
        else:
            self.model_info = previous_model_info

    def _cancel_job(self, *, cancel_load: bool) -> None:
        self._cancel_count += 1
        if self.is_busy and (cancel_load or self.prompt_turn_count is not None):
            self.client.cancel_job()

    def _enqueue_action(self, action: QueuedAction) -> None:
        self.notices = []
        self._actions.put_nowait(action)
        self.on_change()

    async def _generate_answer(self, turn_count: int) -> None:
        """Answer `chat.turns[:turn_count]`. The answer replaces any later turns."""
        self.prompt_turn_count = turn_count

        def update_answer(turn: Turn) -> None:
            self.partial_answer = turn
            if turn.run and turn.run.finish and turn.marks:
                self.partial_answer = self.prompt_turn_count = None
                self._commit_answer(turn_count, turn, self.settings)

        try:
            await self._run_job(self.settings, turn_count, update_answer)
        finally:
            self._commit_partial_answer(turn_count)

    async def _run_job(
        self, settings: Settings, turn_count: int, on_update: Callable[[Turn], None]
    ) -> bool:
        """Load the model and answer `chat.turns[:turn_count]`, if any. False means cancelled."""
        if not settings.model:
            resume.find_model(self.chat)  # raises the specific error, if the chat is the cause
            raise UsageError("no model is selected; name one with /model")
        answer = Turn("assistant")
        self.on_change()
        async for events in self.client.run_job(_build_job(self.chat, settings, turn_count)):
            previous_answer = answer
            finished = None
            for event in events:
                match event:
                    case ProgressUpdate():
                        self.progress = event
                    case ModelReady():
                        self.model_info = event
                        self.progress = None
                        self.notices += map(Notice, event.notices)
                    case OutputDelta():
                        answer = _append_delta(answer, event)
                        self.progress = None if answer.marks else self.progress
                    case JobFinished():
                        finished = event
            if answer is not previous_answer:
                on_update(answer)
            if finished and finished.error:
                raise LocalspecError(finished.error)
            if finished:
                return True
            self.on_change()
        return False

    def _commit_partial_answer(self, index: int) -> None:
        """A partial answer doesn't replace a finished one."""
        if not self.partial_answer or not self.partial_answer.marks:
            return
        if any(turn.run and turn.run.finish != "cancelled" for turn in self.chat.turns[index:]):
            self.notices.append(Notice("Stopped. The earlier answer stays."))
        else:
            self._commit_answer(index, _ensure_finished(self.partial_answer), self.settings)

    def _commit_answer(self, index: int, answer: Turn, settings: Settings) -> None:
        assert answer.run
        self._last_generation = answer.run.seed, settings
        self._commit_turn(index, answer)

    def _commit_turn(self, index: int, turn: Turn) -> None:
        """Replace `chat.turns[index:]` with `turn`."""
        model = resume.make_absolute(self.settings.model)
        draft = self.settings.draft and resume.make_absolute(self.settings.draft)
        self._set_chat(Chat(self.chat.system, (*self.chat.turns[:index], turn), model, draft))

    def _set_chat(self, chat: Chat) -> None:
        """If saving fails, the chat continues in memory, and the next save writes all of it."""
        self.chat = chat
        try:
            if self.chat_file:
                self.chat_file.save_chat(chat)
            self.has_unsaved_changes = False
        except LocalspecError as error:
            self.has_unsaved_changes = True
            self.notices = [notice for notice in self.notices if notice.text != str(error)]
            self.notices.append(Notice(str(error), is_error=True))

    def _return_message(self, turn: Turn, *, is_edit: bool = False) -> None:
        self.attachments += turn.files
        self.on_message_returned(turn.text, is_edit)


def _build_job(chat: Chat, settings: Settings, turn_count: int) -> ChatJob:
    messages = tuple(turn.message for turn in chat.turns[:turn_count])
    if generations := [turn.run for turn in chat.turns[: turn_count or None] if turn.run]:
        previous = generations[-1]
        return ChatJob(settings, chat.system, messages, previous.first, previous.context)
    return ChatJob(settings, chat.system, messages)


def _append_delta(answer: Turn, delta: OutputDelta) -> Turn:
    return Turn(
        "assistant",
        text=answer.text + delta.text,
        reasoning=answer.reasoning + delta.reasoning,
        marks=answer.marks + delta.tokens,
        run=delta.generation,
    )


def _ensure_finished(turn: Turn) -> Turn:
    """`turn`, with the finish reason "cancelled" if it has none."""
    assert turn.run
    return turn if turn.run.finish else replace(turn, run=replace(turn.run, finish="cancelled"))
