"""Saved chats: `chats/<id>.jsonl` in the store, with mode 0600.

The first line is a header, and each further one is a message. A new message is appended, so a
crash can truncate only that line. Any other change replaces the file atomically.
"""

import json
import os
import re
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from localspec.chat.conversation import Chat, Turn
from localspec.errors import LocalspecError, UsageError
from localspec.system.files import open_private, write_text
from localspec.system.paths import get_home_directory

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str
    modified: datetime


def list_chats() -> list[ChatSummary]:
    """The saved chats, most recently modified first."""
    summaries = []
    for path in _get_chat_directory().glob("*.jsonl"):
        with suppress(OSError), path.open("rb") as file:
            title = "(can't be read)"
            modified = datetime.fromtimestamp(path.stat().st_mtime)
            with suppress(ValueError):
                title = str(_parse_header(file.readline()).get("title"))
            summaries.append(ChatSummary(path.stem, title, modified))
    return sorted(summaries, key=lambda summary: summary.modified, reverse=True)


def find_chat_id(id_prefix: str) -> str:
    """The one ID that starts with `id_prefix`, or the latest chat's if that is `last`."""
    chat_ids = [summary.id for summary in list_chats()]
    matches = (
        chat_ids[:1]
        if id_prefix == "last"
        else [chat_id for chat_id in chat_ids if id_prefix and chat_id.startswith(id_prefix)]
    )
    if len(matches) != 1:
        quantifier = "more than one" if matches else "no"
        raise UsageError(
            f"{quantifier} saved chat is called {id_prefix!r}; see `localspec chats list`"
        )
    return matches[0]


def read_chat(chat_id: str) -> Chat:
    from pydantic import TypeAdapter

    path = _get_chat_path(chat_id)
    line_number = 1
    try:
        header_line, *lines = path.read_bytes().split(b"\n")
        header = _parse_header(header_line)
        adapter = TypeAdapter(Turn)
        turns = []
        for line_number, line in enumerate(lines, 2):
            try:
                if line.strip():
                    turns.append(adapter.validate_json(line))
            except ValueError:
                if line_number <= len(lines):  # only an unterminated last line may be truncated
                    raise ValueError("invalid message record") from None
        strings = {key: value for key, value in header.items() if isinstance(value, str)}
        return Chat(strings.get("system"), tuple(turns), strings.get("model"), strings.get("draft"))
    except OSError as error:
        raise LocalspecError(f"can't read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LocalspecError(f"can't read {path}, line {line_number}: {error}") from error


def format_chat(chat: Chat, format: str) -> str:
    """As Markdown, or as JSON with OpenAI's `messages`."""
    if format != "json":
        return chat.to_markdown()
    system = [{"role": "system", "content": chat.system}] if chat.system else []
    messages = [{"role": turn.role, "content": turn.content} for turn in chat.turns]
    return json.dumps({"messages": system + messages}, ensure_ascii=False) + "\n"


def export_chat(path: Path, chat: Chat) -> None:
    """Write JSON or Markdown, by the suffix of `path`. It fails if `path` exists."""
    is_json = re.fullmatch(r"\.jsonl?", path.suffix.lower())
    try:
        with open(path, "x", encoding="utf-8", errors="replace", opener=open_private) as file:
            file.write(format_chat(chat, "json" if is_json else "markdown"))
    except OSError as error:
        raise LocalspecError(f"can't write {path}: {error.strerror}") from error


def delete_chat(chat_id: str) -> None:
    if not (lock := _try_lock(chat_id)):
        raise LocalspecError("that chat is open in a window; close it there first")
    try:
        for path in (_get_chat_path(chat_id), *_get_chat_directory().glob(f".{chat_id}.*")):
            path.unlink(missing_ok=True)
    finally:
        lock.release()


class ChatFile:
    """A chat's file and its lock. If another session has the lock, saving creates a copy."""

    def __init__(self, chat_id: str | None = None) -> None:
        self._lock: BaseFileLock | None = None
        with suppress(OSError):
            self._lock = _try_lock(chat_id) if chat_id else None
        self.id = chat_id if self._lock else None
        self._saved_chat: Chat | None = None
        """The file's content, or None if that is unknown or may end in a truncated line."""

    def save_chat(self, chat: Chat) -> None:
        saved_chat = self._saved_chat
        self._saved_chat = None
        try:
            if not chat.turns:
                if self.id:
                    _get_chat_path(self.id).unlink(missing_ok=True)
                return
            while not self._lock:
                self.id = secrets.token_hex(4)
                self._lock = None if _get_chat_path(self.id).exists() else _try_lock(self.id)
            assert self.id
            saved_count = len(saved_chat.turns) if saved_chat else 0
            if (
                saved_count
                and saved_chat == replace(chat, turns=chat.turns[:saved_count])
                and self.exists
            ):
                with _get_chat_path(self.id).open("a", encoding="utf-8") as file:
                    file.write(_serialize_turns(chat.turns[saved_count:]))
                    file.flush()
                    os.fsync(file.fileno())
            else:
                header = {"format": FORMAT_VERSION, "title": chat.title, "system": chat.system}
                header |= {"model": chat.model, "draft": chat.draft} if chat.model else {}
                write_text(
                    _get_chat_path(self.id),
                    f"{json.dumps(header)}\n{_serialize_turns(chat.turns)}",
                    secret=True,
                )
        except OSError as error:
            raise LocalspecError(
                f"can't save the chat in {_get_chat_directory()}: {error.strerror}"
            ) from error
        self._saved_chat = chat

    @property
    def exists(self) -> bool:
        return bool(self.id and _get_chat_path(self.id).exists())

    def close(self) -> None:
        if self._lock:
            self._lock.release()


def _serialize_turns(turns: tuple[Turn, ...]) -> str:
    def get_fields(value: Any) -> Any:
        return vars(value) if isinstance(value, Turn) else asdict(value)

    lines = (
        json.dumps(turn, default=get_fields, ensure_ascii=False, separators=(",", ":"))
        for turn in turns
    )
    return "".join(f"{line}\n" for line in lines).encode(errors="replace").decode()


def _parse_header(line: bytes) -> dict[str, object]:
    if not isinstance(header := json.loads(line), dict) or "format" not in header:
        raise ValueError("invalid chat header")
    if header["format"] != FORMAT_VERSION:
        raise ValueError(
            f"its format is {header['format']!r}, and this localspec reads {FORMAT_VERSION}"
        )
    return header


def _try_lock(chat_id: str) -> BaseFileLock | None:
    _get_chat_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(_get_chat_directory() / f".{chat_id}.lock", mode=0o600, thread_local=False)
    with suppress(Timeout):
        return lock.acquire(timeout=0).lock
    return None


def _get_chat_directory() -> Path:
    return get_home_directory() / "chats"


def _get_chat_path(chat_id: str) -> Path:
    return _get_chat_directory() / f"{chat_id}.jsonl"
