import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import psutil
import pytest

from localspec import LocalspecError
from localspec.chat import archive
from localspec.chat.conversation import Attachment, Chat, GenerationInfo, TokenInfo, Turn

FORMAT_1 = """\
{"format": 1, "title": "Hi", "system": "Be brief."}
{"role":"user","text":"Hi","files":[{"name":"a.txt","text":"é"}],"reasoning":"","marks":[],"run":null}
{"role":"assistant","text":"Yo","files":[],"reasoning":"Hm","marks":[[7,"Yo","relaxed",true,0.25,2,"Hi","Hi"]],\
"run":{"model":"m:Q8_0","accept":"top-k:2","lossy":true,"seed":5,"first":0,"prompt_tokens":9,\
"cached_tokens":1,"seconds":0.5,"plain_tps":20.0,"context":512,"finish":"stop"}}
"""


@pytest.fixture
def saved_path(home):
    (home / "chats").mkdir()
    (path := home / "chats" / "abcd1234.jsonl").write_text(FORMAT_1, encoding="utf-8")
    return path


def append_message(chat, text):
    return replace(chat, turns=(*chat.turns, Turn("user", text)))


def read_texts(chat_id):
    return [turn.text for turn in archive.read_chat(chat_id).turns]


def test_format_1_round_trips_every_field(saved_path):
    chat = archive.read_chat("abcd1234")
    user_turn, answer = chat.turns
    assert (chat.system, user_turn.files, answer.reasoning) == (
        "Be brief.",
        (Attachment("a.txt", "é"),),
        "Hm",
    )
    assert answer.marks == (TokenInfo(7, "Yo", "relaxed", True, 0.25, 2, "Hi", "Hi"),)
    assert answer.run == GenerationInfo(
        "m:Q8_0", "top-k:2", True, 5, 0, 9, 1, 0.5, 20.0, 512, "stop"
    )
    archive.ChatFile("abcd1234").save_chat(chat)
    assert saved_path.read_text(encoding="utf-8") == FORMAT_1


def test_truncated_last_line_is_dropped_at_any_offset(saved_path):
    content = saved_path.read_bytes()
    for end in range(content.rindex(b'{"role'), len(content) - 1, 7):
        saved_path.write_bytes(content[:end])
        chat_file = archive.ChatFile("abcd1234")
        chat_file.save_chat(append_message(archive.read_chat("abcd1234"), "after"))
        chat_file.close()
        assert read_texts("abcd1234") == ["Hi", "after"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format is 2"),
        ('"user"', '"cat"', "line 2"),
        ("{", "", "line 1"),
    ],
)
def test_corrupt_or_newer_chat_file_is_rejected(saved_path, old, new, cause):
    saved_path.write_text(FORMAT_1.replace(old, new, 1), encoding="utf-8")
    with pytest.raises(LocalspecError, match=cause):
        archive.read_chat(archive.find_chat_id("last"))


def test_two_sessions_on_one_chat_do_not_overwrite_each_other(saved_path):
    chat = archive.read_chat("abcd1234")
    first, second = (archive.ChatFile("abcd1234") for _ in range(2))
    first.save_chat(append_message(chat, "one"))
    second.save_chat(append_message(chat, "two"))
    assert (read_texts(first.id), read_texts(second.id)) == (
        ["Hi", "Yo", "one"],
        ["Hi", "Yo", "two"],
    )


def test_control_and_non_ascii_characters_round_trip(home):
    chat_file = archive.ChatFile()
    text = "a\n\r\u2028\x00\x85 漢 \\n"
    chat_file.save_chat(chat := append_message(Chat(text), text))
    chat_file.save_chat(append_message(chat, text))
    assert (archive.read_chat(chat_file.id).system, read_texts(chat_file.id)) == (text, [text] * 2)


def test_chats_subcommands_list_export_and_delete(cli, refused, saved_path, tmp_path):
    assert json.loads(cli("chats", "list", "--json").stdout)["chats"][0]["id"] == "abcd1234"
    assert "## m:Q8_0 (top-k:2)\n\n> Hm\n\nYo" in cli("chats", "export", "last").stdout
    assert cli("chats", "export", "ab", "-o", tmp_path / "a.json").returncode == 0
    assert len(json.loads((tmp_path / "a.json").read_text(encoding="utf-8"))["messages"]) == 3
    assert "no saved chat" in refused(2, "chats", "delete", "../models")
    assert "no saved chat" in refused(2, "chat", "--resume", "x")
    assert "needs a terminal" in refused(2, "chat")
    assert (cli("chats", "delete", "abcd").returncode, list(saved_path.parent.iterdir())) == (0, [])


@contextmanager
def run_in_terminal(*arguments):
    """Yields the chat's process, a function that sends keys, and `wait_until`."""
    terminal_fd, child_fd = pty.openpty()
    command = [sys.executable, "-m", "localspec", "chat", "-t", "1", *arguments]
    process = subprocess.Popen(command, stdin=child_fd, stdout=child_fd, stderr=child_fd)
    screen = b""
    deadline = time.monotonic() + 120

    def wait_until(condition):
        nonlocal screen
        while not condition(screen):
            assert time.monotonic() < deadline
            if select.select([terminal_fd], [], [], 0.02)[0]:
                screen += os.read(terminal_fd, 1 << 16)

    try:
        yield process, partial(os.write, terminal_fd), wait_until
    finally:
        process.kill()
        process.wait()
        os.close(terminal_fd)
        os.close(child_fd)


def test_sigkill_preserves_finished_messages_and_the_worker_exits(home, tiny_model):
    with run_in_terminal("-m", tiny_model(), "-n", "8") as (process, type_keys, wait_until):
        wait_until(lambda screen: b"0/512" in screen)
        type_keys(b"one\r")
        wait_until(lambda screen: b"cut off" in screen)
        (worker,) = psutil.Process(process.pid).children()
        process.kill()
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda screen: worker.status() == psutil.STATUS_ZOMBIE)
    chat = archive.read_chat(archive.find_chat_id("last"))
    assert (chat.turns[0].text, len(chat.turns[1].marks)) == ("one", 8)


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_signal_during_a_resumed_chats_load_saves_the_pending_message(
    saved_path, hub, signal_number
):
    saved_path.write_text(
        FORMAT_1.replace("{", '{"model": "own/model:Q8_0", ', 1), encoding="utf-8"
    )
    hub.stall_at = "tiny.q8_0.gguf"
    with run_in_terminal("--resume", "last") as (process, type_keys, wait_until):
        wait_until(lambda screen: hub.stalled.is_set())
        type_keys(b"queued\r")
        wait_until(lambda screen: b"waiting" in screen)
        process.send_signal(signal_number)
        wait_until(lambda screen: process.poll() is not None)
    assert (process.returncode, read_texts("abcd1234")) == (
        128 + signal_number,
        ["Hi", "Yo", "queued"],
    )
    assert all("own/model" in path for path in hub.requested_paths)


def test_ctrl_q_is_processed_after_a_message_in_the_same_read(hub):
    hub.stall_at = "tiny.q8_0.gguf"
    with run_in_terminal("-m", "own/model:Q8_0") as (process, type_keys, wait_until):
        wait_until(lambda screen: hub.stalled.is_set())
        type_keys(b"queued\r\x11")
        wait_until(lambda screen: process.poll() is not None)
    assert read_texts(archive.find_chat_id("last")) == ["queued"]
