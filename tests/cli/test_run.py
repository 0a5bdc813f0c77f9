import json
import os
import signal
import subprocess
import sys

import pytest

import tiny
from localspec.cli import terminal

STATS_KEYS = {"prompt_tokens", "generated_tokens", "prompt_seconds", "decode_seconds"}
STATS_KEYS |= {"target_passes", "drafted", "accepted", "relaxed", "draft_depth", "draft_seconds"}
STATS_KEYS |= {"cached_tokens"}


@pytest.fixture
def generate_tokens(cli, tiny_model):
    """Runs the command, and returns the prompt's token count and the generated tokens."""

    def run_command(*arguments, **options):
        base_arguments = "-m", tiny_model(), "-n", 12, "--temp", 0, "--plain", "--json"
        process = cli("run", *base_arguments, *arguments, **options)
        assert process.returncode == 0, process.stderr
        result = json.loads(process.stdout)
        return result["stats"]["prompt_tokens"], result["tokens"]

    return run_command


@pytest.mark.hub
def test_text_goes_to_stdout_and_one_line_of_statistics_to_stderr(cli):
    arguments = "run", "-m", "smollm2-135m", "--temp", 0, "What is the capital of France?"
    process = cli(*arguments)
    result = json.loads(cli(*arguments, "--json").stdout)
    assert "Paris" in process.stdout
    assert process.stdout == result["text"] + "\n"
    assert process.stderr.count("\n") == 1
    assert process.stderr.startswith(f"{len(result['tokens'])} tokens at ")
    assert (result["finish_reason"], set(result["stats"])) == ("stop", STATS_KEYS)


def test_the_prompt_is_the_same_from_arguments_stdin_and_a_file(generate_tokens, tmp_path):
    expected = generate_tokens("Sum up:\n\nnaïve\ntext")
    assert generate_tokens("-p", "Sum up:", stdin="naïve\ntext\n".encode()) == expected
    (tmp_path / "prompt.txt").write_bytes("\ufeffnaïve\r\ntext\r\n\r\n".encode())
    assert generate_tokens("Sum up:", "-f", tmp_path / "prompt.txt") == expected


def test_the_system_prompt_and_raw_change_the_prompt_tokens(generate_tokens):
    assert generate_tokens("--raw", "<|im_end|>abc")[0] == 4
    assert generate_tokens("--raw", stdin=b"abc\n\n")[0] == 4
    assert (
        generate_tokens("-sys", "abc", "hi")[0]
        == generate_tokens("hi")[0] + len("system\nabc\n") + 2
    )


def test_an_option_value_may_start_with_a_dash(generate_tokens):
    assert generate_tokens("-p", "-mli", "-s", -1, "--stop", "-xyz") == generate_tokens(
        "--", "-mli"
    )


@pytest.mark.parametrize(
    ("exit_code", "arguments", "cause"),
    [
        (1, ["-m", "absent.gguf", "hi"], "no such model file"),
        (1, ["-f", "absent.txt"], "can't read absent.txt"),
        (1, ["-c", 16, "a prompt that is too long"], "context holds 16 tokens"),
        (2, ["-m", "smollm2-135m:Q7_3", "hi"], "unknown quantization 'Q7_3'"),
        (2, ["--accept", "most", "hi"], "unknown acceptance rule 'most'"),
        (2, ["-mli", "hi"], "no such option: -mli"),
        (2, ["--mirostat", 2, "hi"], "--mirostat"),
        (2, ["--temp", "warm", "hi"], "--temp"),
        (2, ["--top-p", 7, "hi"], "top-p must be between 0 and 1"),
        (2, ["--raw", "-sys", "be brief", "hi"], "raw prompt"),
        (2, [], "there is no prompt"),
    ],
)
def test_invalid_input_prints_one_line_and_its_exit_code(
    refused, tiny_model, exit_code, arguments, cause
):
    assert cause in refused(exit_code, "run", "-m", tiny_model(), *arguments)


def test_a_mismatched_draft_is_rejected(refused, tiny_model):
    line = refused(1, "run", "-m", tiny_model(), "-md", tiny_model(other_vocabulary=True), "hi")
    assert "vocabulary differs" in line


def test_a_llama_cpp_assertion_exits_with_one_line(refused, tmp_path):
    """Gemma 4 can't share the caches of all its layers."""
    keys = {"gemma4.attention.shared_kv_layers": 2}
    path = tiny.write_model(tmp_path / "shared.gguf", "gemma4", metadata=keys)
    assert "llama.cpp gave up" in refused(1, "run", "-m", path, "hi")


def test_non_utf8_or_oversized_input_is_rejected(refused):
    assert "not UTF-8" in refused(1, "run", stdin="hi".encode("utf-16"))
    assert "longer than the limit" in refused(1, "run", stdin=b"x" * (2**24 + 1))


@pytest.fixture
def streaming_process(tiny_model):
    model = tiny_model(context=200000)
    command = [sys.executable, "-m", "localspec", "run", "-m", model, "--temp", "0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "-c", "200000", "hi"], **pipes) as process:
        assert process.stdout.read(1)
        yield process
        process.kill()


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_sigint_cancels_generation_and_prints_statistics(streaming_process):
    streaming_process.send_signal(signal.SIGINT)
    _, stderr = streaming_process.communicate(timeout=30)
    assert streaming_process.returncode == 130
    assert stderr.strip().endswith(b"interrupted")


def test_a_closed_pipe_exits_with_zero_and_no_message(streaming_process):
    streaming_process.stdout.close()
    assert (streaming_process.wait(30), streaming_process.stderr.read()) == (0, b"")


def test_control_characters_are_escaped_only_on_a_terminal(capsys, monkeypatch):
    text = "[red]a\x1b]0;title\x07\tb\n"
    terminal.write_output(text)
    assert capsys.readouterr().out == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.write_output(text)
    assert capsys.readouterr().out == "[red]a\\x1b]0;title\\x07\tb\n"


def test_help_imports_no_heavy_module():
    command = [sys.executable, "-X", "importtime", "-m", "localspec", "run", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "--accept" in process.stdout
    assert not imported & {"numpy", "llama_cpp", "huggingface_hub", "llvmlite"}


@pytest.mark.parametrize(
    ("option", "source", "expected"),
    [
        ("--json-schema", '{\n  "const": {"é": 1}\n}\n', {"é": 1}),
        ("--grammar", '# two\nroot ::= a a\na ::= "é"\n', "éé"),
    ],
)
def test_a_constraint_may_be_text_or_a_file(cli, tiny_model, tmp_path, option, source, expected):
    (file := tmp_path / "saved").write_text(source, encoding="utf-8-sig", newline="\r\n")
    for arguments in ((option, source), (f"{option}-file", file)):
        text = cli("run", "-m", tiny_model(), "hi", *arguments).stdout.removesuffix("\n")
        assert (json.loads(text) if option == "--json-schema" else text) == expected


def test_an_invalid_constraint_is_rejected_before_the_model_loads(refused):
    command = "run", "-m", "missing.gguf", "hi"
    assert "-jf" in refused(2, *command, "-j", "schema.json")
    assert "uniqueItems" in refused(2, *command, "-j", '{"uniqueItems": true}')
    assert "unclosed" in refused(2, *command, "--regex", "(a")
    assert "only one" in refused(2, *command, "--regex", "a", "-j", "{}")
