"""Closing and resuming a chat."""

import shutil

import pytest

from localspec import ModelError
from localspec.chat import archive
from localspec.chat.conversation import Chat, GenerationInfo, Turn
from localspec.chat.resume import find_model


def build_labelled_chat(label):
    """A chat whose file has only its answers' labels, and no `model`."""
    answer = Turn(
        "assistant", "Yo", run=GenerationInfo(label, "exact", False, 1, 0, 9, finish="stop")
    )
    return Chat(None, (Turn("user", "Hi"), answer))


def save_chat(chat):
    chat_file = archive.ChatFile()
    chat_file.save_chat(chat)
    chat_file.close()
    return chat_file.id


def read_user_texts(chat_id):
    return [turn.text for turn in archive.read_chat(chat_id).turns if turn.role == "user"]


@pytest.mark.parametrize("command", ["/exit", "/clear"])
async def test_exit_and_clear_save_the_partial_answer_and_pending_messages(chat, tmp_path, command):
    (tmp_path / "notes.txt").write_text("attached")
    async with chat(max_tokens=None, context=200_000) as driver:
        await driver.submit_text("go", wait=False)
        await driver.wait_for_first_token()
        for text in ("/read notes.txt", "second", "third"):
            await driver.submit_text(text, wait=False)
        await driver.submit_text(command, wait=command == "/clear")
    _, answer, second, third = archive.read_chat(archive.find_chat_id("last")).turns
    assert (answer.run.finish, second.text, third.text) == ("cancelled", "second", "third")
    assert second.files[0].text == "attached"


async def test_ctrl_q_quits_from_a_dialog(chat):
    async with chat() as driver:
        await driver.press_keys("ctrl+s")
        await driver.pilot.press("ctrl+q")
        await driver.wait_until(lambda: driver.app.return_code == 0)
    assert driver.app.return_code == 0


async def test_quitting_during_a_load_saves_each_message_in_its_own_chat(chat, hub):
    hub.stall_at = "tiny.q8_0.gguf"
    async with chat("own/model:Q8_0", wait=False) as driver:
        for text in ("one", "/clear", "/system Be brief.", "two"):
            await driver.submit_text(text, wait=False)
    chats = {summary.title: archive.read_chat(summary.id) for summary in archive.list_chats()}
    assert {
        title: (len(saved_chat.turns), saved_chat.system) for title, saved_chat in chats.items()
    } == {
        "one": (1, None),
        "two": (1, "Be brief."),
    }


async def test_a_chat_resumes_with_its_own_model_unless_one_is_given(
    chat, tiny_model, tmp_path, monkeypatch
):
    shutil.copy(tiny_model(quant="Q4_0"), "own.gguf")
    async with chat("own.gguf", draft="own.gguf") as driver:
        await driver.submit_text("one")
        chat_id = driver.session.chat_file.id
    monkeypatch.chdir(tmp_path.parent)
    async with chat(restores_model=True) as driver:
        await driver.press_keys("ctrl+o", "enter")
        await driver.submit_text("two")
        assert driver.turns[-1].run.model == "own:Q4_0"
        assert driver.session.settings.draft == str(tmp_path / "own.gguf")
    async with chat(resume=chat_id) as driver:
        await driver.submit_text("three")
        assert driver.turns[-1].run.model == "tiny-Q8_0"
    assert read_user_texts(chat_id) == ["one", "two", "three"]


async def test_chat_with_a_missing_model_opens_with_one_notice(chat, tiny_model):
    chat_id = save_chat(build_labelled_chat("gone:Q4_0"))
    async with chat(resume=chat_id, restores_model=True) as driver:
        (notice,) = driver.session.notices
        assert "gone:Q4_0, can't be found; name it with /model" in notice.text
        await driver.submit_text("more")
        assert (len(driver.turns), driver.composer_text, driver.session.model_info) == (
            2,
            "more",
            None,
        )
        await driver.submit_text(f"/model {tiny_model()}")
        await driver.submit_text("more")
        assert len(driver.turns) == 4


def test_a_label_resolves_to_the_catalog_the_store_or_the_working_directory(
    home, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    stored = home / "models/v1/own/net-gguf/Q8_0/net-Q8_0.gguf"
    stored.parent.mkdir(parents=True)
    for path in (stored, "mine.gguf", "mine-Q8_0.gguf"):
        shutil.copy(tiny_model(), path)
    shutil.copy(tiny_model(quant="F32"), "full.gguf")
    for label, expected in {
        "smollm2-360m:Q4_0": "smollm2-360m:Q4_0",
        "Net-GGUF:Q8_0": "own/net-gguf:Q8_0",
        "net-Q8_0": str(stored),
        "mine:Q8_0": f"{tmp_path}/mine.gguf",
        "mine-Q8_0": f"{tmp_path}/mine-Q8_0.gguf",
        "full:Q4_0": f"{tmp_path}/full.gguf:Q4_0",
    }.items():
        assert find_model(build_labelled_chat(label)) == expected
    shutil.copytree(home / "models/v1/own", home / "models/v1/other")
    with pytest.raises(ModelError, match="could be other/net-gguf:Q8_0 or own/net-gguf:Q8_0"):
        find_model(build_labelled_chat("Net-GGUF:Q8_0"))


async def test_consecutive_user_messages_are_merged_for_a_template_with_alternating_roles(
    chat, tiny_model
):
    template = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}"
    )
    chat_id = save_chat(Chat(None, (Turn("user", "one"), Turn("user", "two"))))
    async with chat(tiny_model(template=template), resume=chat_id) as driver:
        await driver.submit_text("/regen")
        assert driver.turns[2].run.prompt_tokens == len("one\n\ntwo")
