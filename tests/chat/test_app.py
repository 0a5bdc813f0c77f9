"""The chat, driven by key presses, with real models in a real worker process."""

import json
import stat
from pathlib import Path

import pytest
from textual import events

import tiny
from localspec import Engine, Message, Request, Sampling, Setup
from localspec.chat import archive
from localspec.chat.commands import COMMANDS

UNBOUNDED = {"max_tokens": None, "context": 200_000}


def get_token_ids(turn):
    return [token.id for token in turn.marks]


def generate_reference(model, *messages, **options):
    request = Request(
        [Message(*message) for message in messages], 24, Sampling(**{"seed": 1, **options})
    )
    with Engine(Setup(model, gpu_layers=0, threads=1)) as engine:
        return engine.generate(request)


async def test_answer_matches_the_engine_and_the_next_turn_reuses_the_kv_cache(
    kernels, chat, tiny_model
):
    async with chat(draft=str(tiny_model(quant="Q4_0"))) as driver:
        await driver.submit_text("/system Be brief.")
        await driver.press_keys("h", "i", "ctrl+j", "x", "backslash", "enter", "y", "enter")
        first = generate_reference(tiny_model(), ("system", "Be brief."), ("user", "hi\nx\ny"))
        assert (get_token_ids(driver.turns[1]), driver.turns[1].text) == (first.tokens, first.text)
        status = driver.read_screen().splitlines()[-2]
        assert f"{first.stats.prompt_tokens + 24}/512" in status
        assert all(part in status for part in ("Q8_0", "CPU", "exact", "tok/s"))
        await driver.submit_text("more")
        assert driver.turns[3].run.cached_tokens >= first.stats.prompt_tokens
        await driver.press_keys("ctrl+r")
        assert (len(driver.turns), driver.turns[3].run.cached_tokens + 1) == (
            4,
            driver.turns[3].run.prompt_tokens,
        )


async def test_escape_saves_the_partial_answer_and_returns_pending_messages(chat):
    async with chat(**UNBOUNDED) as driver:
        await driver.submit_text("go", wait=False)
        await driver.wait_for_first_token()
        await driver.press_keys("ctrl+r", wait=False)
        await driver.submit_text("next", wait=False)
        assert "waiting" in driver.read_screen()
        await driver.press_keys("escape")
        assert (driver.turns[1].run.finish, driver.composer_text) == ("cancelled", "next")
        assert (
            archive.read_chat(driver.session.chat_file.id).turns[1].marks
            == driver.turns[1].marks
            != ()
        )
        await driver.submit_text("/set max-tokens 5")
        await driver.submit_text("/clear")
        await driver.submit_text("again")
        assert len(driver.turns[1].marks) == 5


async def test_quitting_saves_the_partial_answer_and_the_worker_exits(chat):
    async with chat(**UNBOUNDED) as driver:
        worker = driver.session.client.process.popen
        await driver.submit_text("go", wait=False)
        await driver.wait_for_first_token()
        await driver.pilot.press("ctrl+q")
    assert archive.read_chat(archive.find_chat_id("last")).turns[1].run.finish == "cancelled"
    assert worker.wait(timeout=30) == 0


async def test_input_during_a_load_is_processed_in_order(chat):
    async with chat(wait=False) as driver:
        await driver.submit_text("/clear", wait=False)
        await driver.submit_text("one", wait=False)
        await driver.submit_text("/accept plain", wait=False)
        await driver.submit_text("two")
        assert [turn.run.accept if turn.run else turn.text for turn in driver.turns] == [
            *("one", "exact", "two", "plain")
        ]


async def test_edit_regenerate_history_paste_copy_and_read(chat, tmp_path):
    (tmp_path / "my notes.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    async with chat(sampling=Sampling()) as driver:
        await driver.submit_text("/read 'my notes.txt'")
        await driver.submit_text("first")
        assert driver.turns[0].content == "--- File: my notes.txt ---\na\nb\n\nfirst"
        previous_answer = driver.turns[1]
        await driver.submit_text("/regen")
        assert (
            len(driver.turns),
            get_token_ids(driver.turns[1]) != get_token_ids(previous_answer),
        ) == (2, True)
        await driver.submit_text("/copy")
        assert driver.app.clipboard == driver.turns[1].text
        await driver.press_keys("ctrl+g", "escape")
        assert (driver.composer_text, driver.session.attachments) == ("", [])
        await driver.press_keys("ctrl+g", "2", "enter")
        assert (len(driver.turns), driver.turns[0].text, len(driver.turns[0].files)) == (
            2,
            "first2",
            1,
        )
        assert archive.read_chat(driver.session.chat_file.id).turns[0].text == "first2"
        await driver.press_keys("d", "up", "up")
        assert driver.composer_text == "/copy"
        await driver.press_keys("down", "down")
        driver.app.post_message(events.Paste("x\r\ny\rz\x1b[2J"))
        await driver.press_keys()
        assert (driver.composer_text, len(driver.turns)) == ("dx\ny\nz\\x1b[2J", 2)


@pytest.mark.parametrize("size", [(80, 24), (160, 50)])
async def test_help_and_the_palette_list_every_command(chat, size):
    async with chat(size=size) as driver:
        await driver.submit_text("/help")
        screen_text = driver.read_screen()
        await driver.press_keys("pageup")
        assert all(f"/{name}" in screen_text + driver.read_screen() for name in COMMANDS)
        await driver.press_keys("ctrl+p", *"add a text file")
        await driver.wait_until(lambda: "/read FILE" in driver.read_screen())
        await driver.press_keys("enter")
        await driver.wait_until(lambda: driver.composer_text == "/read ")
        await driver.submit_text("/exit", wait=False)
    assert driver.app.return_code == 0


async def test_invalid_input_is_reported_and_restored_to_the_composer(chat, tmp_path):
    (tmp_path / "taken.md").write_text("mine")
    async with chat() as driver:
        for text, cause in {
            "/nothing": "there is no /nothing",
            "/read nowhere.txt": "can't read nowhere.txt",
            "/read .": "not a file",
            "/read " + "x" * 300: "name too long",
            "/read": "write /read FILE",
            "/clear all": "write /clear",
            "/set temp warm": "temp can't be 'warm'",
            "/set top-p 3": "top-p must be between",
            "/set colour red": "there is no setting",
            "/edit": "no message",
            "/copy": "no answer",
            "/compare plain": "no finished answer",
            "/export taken.md": "File exists",
            "x" * 600: "the context holds 512",
        }.items():
            await driver.submit_text(text)
            assert (cause in driver.read_screen(), driver.composer_text, driver.turns) == (
                True,
                text,
                (),
            ), text
        assert archive.list_chats() == []
        await driver.submit_text("/usr/bin is what?")
        assert len(driver.turns) == 2
    assert (tmp_path / "taken.md").read_text() == "mine"


async def test_a_failed_load_leaves_the_chat_usable(chat, tiny_model, tmp_path):
    async with chat(tmp_path / "missing.gguf") as driver:
        assert "no such model file" in driver.read_screen()
        await driver.submit_text("hello")
        assert (driver.composer_text, driver.turns) == ("hello", ())
        await driver.submit_text(f"/model {tiny_model()}")
        for change, cause in {
            "/model nonesuch": "is not a file",
            "/quant Q9_9": "unknown quantization",
            f"/draft {tiny_model(other_vocabulary=True)}": "vocabulary differs",
            "/accept maybe": "unknown acceptance rule",
            f"/model {tiny_model('unheard', 'F32')}": "unknown model architecture",
        }.items():
            before = driver.session.settings
            await driver.submit_text(change)
            assert (cause in driver.session.notices[-1].text, driver.session.settings) == (
                True,
                before,
            )
            await driver.submit_text("hi")
            assert len(driver.turns[-1].marks) == 24


async def test_session_recovers_from_a_worker_crash(chat):
    async with chat(**UNBOUNDED) as driver:
        await driver.submit_text("go", wait=False)
        await driver.wait_for_first_token()
        driver.session.client.process.popen.kill()
        await driver.press_keys()
        assert ("process died" in driver.read_screen(), bool(driver.turns[1].marks)) == (True, True)
        await driver.submit_text("/set max-tokens 3")
        await driver.press_keys("ctrl+r")
        assert len(driver.turns[1].marks) == 3


async def test_escape_cancels_a_load(chat):
    async with chat(wait=False) as driver:
        await driver.press_keys("escape")
        await driver.submit_text("hi")
        assert len(driver.turns[1].marks) == 24


async def test_settings_changes_apply_to_the_open_chat(kernels, chat, tiny_model, home):
    async with chat(tiny_model(quant="F16")) as driver:
        await driver.submit_text("/quant q4_0")
        await driver.submit_text(f"/draft {tiny_model()}")
        await driver.press_keys("ctrl+s", "down", "down", *"typical", "down", *"hot", "enter")
        assert "temp can't be 'hot'" in driver.read_screen()
        await driver.press_keys("ctrl+u", "0", "enter")
        assert all(
            part in driver.read_screen().splitlines()[-2] for part in ("Q4_0", "typical LOSSY")
        )
        await driver.submit_text("/accept exact")
        await driver.submit_text("hi")
        assert "LOSSY" not in driver.read_screen()
        quantized = f"{tiny_model(quant='F16')}:Q4_0"
        assert (
            get_token_ids(driver.turns[1])
            == generate_reference(quantized, ("user", "hi"), temp=0).tokens
        )


async def test_token_view_shows_source_probability_and_rank(chat, tiny_model):
    options = {"draft": str(tiny_model(quant="Q2_K")), "sampling": Sampling(temp=0)}
    async with chat(accept="top-k:5", **options) as driver:
        await driver.submit_text("hi")
        assert f"x  {driver.turns[1].acceptance_rate:.0%} kept" in driver.read_screen().replace(
            " · ", "  "
        )
        await driver.press_keys("ctrl+t", "right")
        tokens = driver.turns[1].marks
        assert f"p {tokens[0].probability:.3g} · rank 1 · the target's pick" in driver.read_screen()
        relaxed = [token for token in tokens if token.source == "relaxed"]
        assert f"relaxed {len(relaxed)}" in driver.read_screen()
        await driver.press_keys("n")
        assert (
            f"rank {relaxed[0].rank} · the target's pick was {relaxed[0].target_text!r}"
            in driver.read_screen()
        )
        assert ("⟦" in driver.read_screen(), 1 < relaxed[0].rank <= 5) == (True, True)
        await driver.pilot.click("#transcript", offset=(1, 4))
        assert driver.app.chat_screen.inspector.selection == (1, 0)
        await driver.press_keys("down", "up", "left", "escape", "a")
        assert driver.composer_text == "a"


async def test_comparison_shows_the_divergence_and_saves_the_chosen_answer(
    kernels, chat, tiny_model, home
):
    async with chat(tiny_model(quant="F16"), sampling=Sampling()) as driver:
        await driver.submit_text("hi")
        first = driver.turns[1]
        await driver.press_keys("ctrl+b", "enter")
        assert "The texts are the same. Speed:" in driver.read_screen()
        await driver.press_keys("1")
        assert driver.turns[1] is first
        await driver.submit_text("/compare seed 5")
        assert "They part at token" in driver.read_screen()
        await driver.press_keys("escape")
        await driver.submit_text("/compare Q2_K")
        await driver.press_keys("down", "2")
        assert "Q2_K" in archive.read_chat(driver.session.chat_file.id).turns[1].run.model
        assert "F16" in driver.read_screen().splitlines()[-2]
        await driver.submit_text("/compare maybe")
        assert "unknown acceptance" in driver.read_screen()
        await driver.press_keys("2")
        assert "Q2_K" in driver.turns[1].run.model


async def test_reasoning_is_collapsed_by_default(chat, tiny_model):
    async with chat(tiny_model(template=tiny.CHATML + "<think>")) as driver:
        await driver.submit_text("hi")
        assert "▸ Thinking" in driver.read_screen()
        assert (driver.turns[1].content, bool(driver.turns[1].reasoning)) == ("", True)
        await driver.submit_text("/think")
        assert "▾ Thinking" in driver.read_screen()
        await driver.pilot.click("#transcript", offset=(3, 4))
        assert "▸ Thinking" in driver.read_screen()


@pytest.mark.parametrize("reasoning_markup", ["", "{{ m.reasoning_content }}"])
async def test_template_determines_whether_prompts_include_earlier_reasoning(
    chat, tiny_model, reasoning_markup
):
    template = (
        "{% for m in messages %}" + reasoning_markup + "{{ m.content }}{% endfor %}{{ '\\n' }}"
    )
    script = b"<think>", b"hmm", b"</think>", b"yes"
    async with chat(tiny_model(template=template, script=script)) as driver:
        await driver.submit_text("a")
        await driver.submit_text("b")
        assert driver.turns[3].run.prompt_tokens == len("ayesb\n") + (
            len("hmm") if reasoning_markup else 0
        )


async def test_truncated_turns_are_marked_and_remain_saved(chat):
    async with chat(size=(80, 100), max_tokens=8) as driver:
        for index in range(12):
            await driver.submit_text(f"message number {index}")
        generations = [turn.run for turn in driver.turns[1::2]]
        assert all(run.prompt_tokens + 8 <= 512 for run in generations)
        assert 1 < len({run.first for run in generations}) < 5
        lines = driver.read_screen().splitlines()
        divider_index = next(index for index, line in enumerate(lines) if "no longer sees" in line)
        assert f"message number {generations[-1].first // 2}" in lines[divider_index + 3]
        assert len(archive.read_chat(driver.session.chat_file.id).turns) == 24


async def test_history_is_not_truncated_below_the_context_limit(chat, tiny_model):
    async with chat(tiny_model(context=32768), max_tokens=4) as driver:
        await driver.submit_text("x" * 5000)
        await driver.submit_text("and?")
        assert (driver.turns[3].run.first, driver.turns[3].run.cached_tokens > 5000) == (0, True)
        await driver.submit_text(f"/draft {tiny_model()}")
        await driver.submit_text("still?")
        assert driver.turns[5].run.first == 0


async def test_lossy_rule_reuses_the_kv_cache_on_ggml_kernels(chat, tiny_model):
    options = {"draft": str(tiny_model()), "accept": "top-k:2", "sampling": Sampling()}
    async with chat(kernels="ggml", **options) as driver:
        await driver.submit_text("one")
        await driver.submit_text("two")
        assert driver.turns[3].run.cached_tokens >= driver.turns[1].run.prompt_tokens


async def test_duplicate_key_and_click_events_are_idempotent(chat):
    async with chat() as driver:
        await driver.submit_text("hi")
        for dialog_key in ("ctrl+s", "ctrl+o", "ctrl+b"):
            await driver.press_keys(dialog_key)
            for _ in range(2):
                driver.app.post_message(events.Key("enter", "\r"))
            await driver.press_keys()
            await driver.press_keys("escape")
            assert driver.app.screen is driver.app.chat_screen
        await driver.press_keys("ctrl+t")
        await driver.pilot.double_click("#transcript", offset=(1, 4))
        await driver.pilot.resize_terminal(2, 5)
        await driver.press_keys("right", "down")
        assert driver.app.chat_screen.inspector.selection


async def test_failed_save_is_reported_once_and_retried(chat, tmp_path):
    (tmp_path / "chats").touch()
    async with chat() as driver:
        await driver.submit_text("hi")
        assert driver.read_screen().count("can't save") == 1
        (tmp_path / "chats").unlink()
    assert len(archive.read_chat(archive.find_chat_id("last")).turns) == 2


async def test_chats_are_saved_privately_listed_resumed_exported_and_deleted(chat, tmp_path):
    async with chat() as driver:
        await driver.submit_text("/system Be kind.")
        await driver.submit_text("older")
        await driver.submit_text("/clear")
        await driver.submit_text("newer")
        assert (len(driver.turns), driver.session.chat.system) == (2, "Be kind.")
        modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("chats/*")}
        assert (modes, stat.S_IMODE((tmp_path / "chats").stat().st_mode)) == ({0o600}, 0o700)
        await driver.press_keys("ctrl+o", "d", "y")
        assert "open in a window" in driver.read_screen()
        await driver.press_keys("down", "enter")
        await driver.submit_text("on we go")
        await driver.submit_text("/export out.json")
        messages = json.loads(Path("out.json").read_text())["messages"]
        assert [message["content"] for message in messages[:2] + messages[3:4]] == [
            "Be kind.",
            "older",
            "on we go",
        ]
        await driver.press_keys("ctrl+o", "down", "e", "y", "d", "d", "y", "y", "escape")
        assert "## You\n\nnewer" in next(tmp_path.glob("chat-*.md")).read_text()
        assert [summary.title for summary in archive.list_chats()] == ["older"]


async def test_no_save_writes_no_files(chat, tmp_path):
    async with chat(save=False) as driver:
        await driver.submit_text("a secret")
        await driver.submit_text("/clear")
    assert list(tmp_path.iterdir()) == []


async def test_markup_and_control_characters_are_displayed_literally(chat):
    text = "[/path] [red]x[/] \x1b[2J 漢字 🙂 <b>"
    escaped = text.replace("\x1b", "\\x1b")
    async with chat(size=(120, 30)) as driver:
        driver.session.send_message(text)
        await driver.press_keys()
        assert escaped in driver.read_screen()
        for keys in (["ctrl+t", "right"], ["ctrl+t", "ctrl+b", "enter"], ["1", "ctrl+o"]):
            await driver.press_keys(*keys)
            assert "\x1b" not in driver.read_screen()
        assert escaped in driver.read_screen()
        await driver.press_keys("escape")
        await driver.submit_text("/read [/path]")
        assert "can't read [/path]" in driver.read_screen()


@pytest.mark.hub
async def test_smollm2_answers_from_the_history(chat):
    options = {"sampling": Sampling(temp=0), "threads": None, "max_tokens": 40}
    async with chat("smollm2-360m", **options) as driver:
        await driver.submit_text("What is the capital of France?")
        assert "Paris" in driver.read_screen()
        await driver.submit_text("And of Italy?")
        before, after = driver.turns[1::2]
        assert "Rome" in after.text
        assert after.run.cached_tokens >= before.run.prompt_tokens + len(before.marks) - 1


async def test_comparison_uses_the_original_answers_other_settings(kernels, chat):
    async with chat(sampling=Sampling()) as driver:
        await driver.submit_text("hi")
        await driver.submit_text("/set temp 0")
        await driver.submit_text("/compare plain")
        assert "2: plain" in driver.read_screen()
        assert "The texts are the same" in driver.read_screen()


async def test_cancelled_regeneration_preserves_the_finished_answer(chat):
    async with chat(context=200_000) as driver:
        await driver.submit_text("hi")
        finished = driver.turns[1]
        await driver.submit_text("/set max-tokens auto")
        await driver.press_keys("ctrl+r", wait=False)
        await driver.wait_for_first_token()
        await driver.press_keys("ctrl+c")
        assert driver.turns[1] is finished


async def test_edit_mode_survives_an_error_and_restores_truncated_turns(chat):
    async with chat(max_tokens=8) as driver:
        for text in ("one", "two", "x" * 450):
            await driver.submit_text(text)
        assert driver.turns[-1].run.first == 4
        await driver.press_keys("ctrl+g")
        await driver.submit_text("x" * 600)
        await driver.submit_text("short")
        assert (len(driver.turns), driver.turns[4].text, driver.turns[5].run.first) == (
            6,
            "short",
            0,
        )


async def test_generation_continues_to_the_trained_context_length(chat, tiny_model):
    async with chat(tiny_model(context=6400), max_tokens=None, accept="plain") as driver:
        await driver.submit_text("x" * 5000)
        answer = driver.turns[1]
        assert (answer.run.prompt_tokens + len(answer.marks), answer.run.finish) == (6400, "length")
