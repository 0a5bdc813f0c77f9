import subprocess
import sys

import pytest

import tiny
from localspec import Engine, Request, Sampling, Setup, UsageError
from localspec.chat.settings import EDITABLE_SETTINGS, Settings


def test_auto_resets_a_sampling_setting():
    settings = (
        Settings(Setup("model")).parse_value("temp", "0.8").parse_value("presence-penalty", "-1")
    )
    assert [settings.format_value(name) for name in ("temp", "top-k", "presence-penalty")] == [
        "0.8",
        "auto",
        "-1",
    ]
    settings = settings.parse_value("temp", "auto").parse_value("presence-penalty", "auto")
    assert (settings.format_value("temp"), settings.format_value("presence-penalty")) == (
        "auto",
        "0",
    )


async def test_unset_sampling_settings_use_the_models_defaults(chat, tmp_path):
    model = tiny.write_model(tmp_path / "greedy.gguf", metadata={"general.sampling.top_k": 1})
    with Engine(Setup(model, gpu_layers=0, threads=1)) as engine:
        expected = engine.generate(Request("hi", 24, Sampling(temp=0))).tokens
    async with chat(model) as driver:
        await driver.press_keys("ctrl+s")
        (top_k_line,) = (line for line in driver.read_screen().splitlines() if "top-k" in line)
        assert top_k_line.strip(" │").split() == ["top-k", "auto", "auto", "is", "1"]
        await driver.press_keys("down", "down", "down", "2", "enter")
        assert driver.session.settings.request.sampling.temp == 2
        await driver.submit_text("hi")
        assert [token.id for token in driver.turns[1].marks] == expected


async def test_a_rule_with_no_draft_model_is_reported_once_and_is_not_lossy(chat):
    async with chat(accept="top-k:3") as driver:
        assert driver.read_screen().count("top-k:3 applies only") == 1
        await driver.submit_text("hi")
        assert (driver.session.notices, driver.turns[1].run.lossy) == ([], False)
        assert "LOSSY" not in driver.read_screen()


def test_each_setting_round_trips_through_its_text_form():
    settings = Settings(Setup("a/b:Q8_0", draft="d"))
    assert all(
        settings.parse_value(name, settings.format_value(name)) == settings
        for name in EDITABLE_SETTINGS
    )
    assert settings.parse_change("q4_k_m") == Settings(Setup("a/b:Q4_K_M", draft="d"))
    assert settings.parse_change("model other") == Settings(Setup("other"))
    assert Settings(Setup("C:\\m.gguf")).parse_change("F16").model == "C:\\m.gguf:F16"


@pytest.mark.parametrize(("name", "text"), [("context", "1"), ("max-tokens", "-5")])
def test_out_of_range_value_is_rejected_before_a_load(name, text):
    with pytest.raises(UsageError, match=f"not {text}"):
        Settings(Setup("model")).parse_value(name, text)


def test_ui_process_does_not_import_llama_cpp():
    script = (
        "import sys, localspec.cli.app, localspec.chat.app\n"
        "from localspec.chat.settings import Settings\n"
        "Settings(localspec.Setup()).parse_change('top-k:3').parse_change('Q4_0')\n"
        "assert not {'llama_cpp', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
