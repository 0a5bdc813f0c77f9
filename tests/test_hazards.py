"""Failure modes that users of similar tools report, each through every front end that it affects.

With top-k:1 the planner is deterministic, so even a tiny model speculates, and greedy output is
unchanged. Full disks are tested in test_faults.py, and the chat UI in chat/.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

import tiny
from front_ends import FrontEndError, FrontEnds
from localspec import Engine, Request, Setup
from localspec.engine.loading import LoadedModels
from localspec.runtime.library import list_gpus
from localspec.system.progress import ignore_progress

FRONT_END_NAMES = ["api", "cli", "chat", "compare", "server"]
FORCE_SPECULATION = {"accept": "top-k:1"}


def exclude_front_ends(*excluded):
    """For a test of an option that the `excluded` front ends don't have."""
    names = [name for name in FRONT_END_NAMES if name not in excluded]
    return pytest.mark.parametrize("generate", names, indirect=True)


@pytest.fixture
def front_ends(cli, serve, tmp_path):
    (directory := tmp_path / "front-ends").mkdir()
    return FrontEnds(cli, serve, directory)


@pytest.fixture(params=FRONT_END_NAMES)
def generate(request, front_ends):
    def run_prompt(model, prompt="hi", **options):
        run_front_end = getattr(front_ends, f"run_{request.param}")
        return run_front_end(model, prompt, **{"max_tokens": 40, **options})

    return run_prompt


@pytest.fixture
def generate_plain(kernels, front_ends):
    def run_prompt(model, prompt="hi", **options):
        return front_ends.run_api(model, prompt, **{"max_tokens": 40, "max_draft": 0, **options})

    return run_prompt


@pytest.fixture
def scripted_model(tiny_model):
    """Builds the options for a target that generates `pieces`, with itself as the draft model."""

    def build_options(*pieces, **options):
        script = tuple(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
        path = tiny_model(script=script, **options)
        return {"model": path, "draft": path, **FORCE_SPECULATION}

    return build_options


def test_an_inaccurate_draft_model_does_not_change_the_output(generate, generate_plain, tiny_model):
    """benchmarks/overhead.py measures the slowdown."""
    assert generate(tiny_model(), draft=tiny_model(seed=9)) == generate_plain(tiny_model())


def test_a_model_without_rollback_gives_one_notice(generate, generate_plain, tiny_model):
    result = generate(tiny_model("mamba"), draft=tiny_model())
    assert result == generate_plain(tiny_model("mamba"))
    assert (
        result.notices.count("speculation is off") == result.notices.count("recurrent state") == 1
    )


@exclude_front_ends("compare")
def test_sampling_defaults_come_from_the_gguf_metadata(generate, generate_plain, tiny_model):
    model = tiny_model(metadata=(("general.sampling.penalty_repeat", 1.5),))
    assert (
        generate(model)
        == generate_plain(tiny_model(), repeat_penalty=1.5)
        != generate_plain(tiny_model())
    )
    assert generate(model, repeat_penalty=1.0) == generate_plain(tiny_model())


@exclude_front_ends("api")
def test_a_lossy_rule_without_a_draft_model_gives_one_notice(generate, tiny_model):
    assert generate(tiny_model(), accept="top-k:3").notices.count("acts as exact") == 1


@exclude_front_ends("compare")
def test_generation_continues_while_the_kv_cache_grows(generate, tiny_model):
    result = generate(tiny_model(context=4600), "x" * 3000, max_tokens=10_000)
    assert (result.prompt_tokens + result.generated_tokens, result.finish_reason) == (
        4600,
        "length",
    )


def test_a_long_word_is_tokenized(generate, tiny_model):
    model = tiny_model(pre_tokenizer="gpt-4o", context=32768, layers=1, heads=1, kv_heads=1)
    assert generate(model, "a" * 28_000, max_tokens=2).prompt_tokens > 28_000


def test_a_draft_vocabulary_may_differ_in_padding_and_control_tokens(
    generate, generate_plain, tiny_model
):
    draft = tiny_model(padding=30, controls=("<|extra|>",))
    assert generate(tiny_model(), draft=draft, **FORCE_SPECULATION) == generate_plain(tiny_model())


def test_a_vocabulary_mismatch_names_both_tokenizers(generate, tiny_model):
    with pytest.raises(FrontEndError, match=r"gpt2/qwen2 .* gpt2/smollm"):
        generate(tiny_model(), draft=tiny_model(other_vocabulary=True))


@pytest.mark.parametrize(
    ("max_tokens", "text", "finish_reason"), [(5, "abcde", "length"), (40, "abcdefgh", "stop")]
)
def test_generation_can_finish_in_the_middle_of_a_draft(
    generate, scripted_model, max_tokens, text, finish_reason
):
    result = generate(**scripted_model(*"abcdefgh"), max_tokens=max_tokens)
    assert (result.text, result.finish_reason, result.generated_tokens) == (
        text,
        finish_reason,
        min(max_tokens, 9),
    )
    assert result.accepted > 1


@exclude_front_ends("compare")
def test_a_stop_string_across_tokens_is_removed_entirely(generate, scripted_model):
    result = generate(**scripted_model("one", " tw", "o th", "ree", " four"), stop="wo thr")
    assert (result.text, result.finish_reason, result.generated_tokens) == ("one t", "stop", 4)


def test_split_utf8_is_reassembled_and_markup_is_preserved(generate, scripted_model):
    pieces = "=1+[red]", b"\xf0\x9f", b"\x99", b"\x82<b>", "\x1b[2J"
    assert generate(**scripted_model(*pieces)).text == "=1+[red]🙂<b>\x1b[2J"


@exclude_front_ends("compare")
def test_speculation_with_penalties_equals_plain_decoding(generate, generate_plain, tiny_model):
    result = generate(tiny_model(), draft=tiny_model(), repeat_penalty=1.3, **FORCE_SPECULATION)
    assert (
        result == generate_plain(tiny_model(), repeat_penalty=1.3) != generate_plain(tiny_model())
    )
    assert result.accepted > 10


@exclude_front_ends("compare", "chat")
def test_speculation_with_a_grammar_equals_plain_decoding(generate, generate_plain, tiny_model):
    grammar = 'root ::= ([a-f]{3} ", "){6}'
    result = generate(tiny_model(), draft=tiny_model(), grammar=grammar, **FORCE_SPECULATION)
    assert result == generate_plain(tiny_model(), grammar=grammar)
    assert (len(result.text), result.finish_reason) == (30, "stop")


def test_a_multi_batch_prefill_grows_the_kv_cache(generate, generate_plain, tiny_model):
    model = tiny_model(context=8192)
    prompt = "x" * 5000
    result = generate(model, prompt)
    assert result == generate_plain(model, prompt)
    assert result.prompt_tokens > 5000


def test_generation_fills_a_context_larger_than_the_draft_models(generate, tiny_model):
    result = generate(
        tiny_model(), draft=tiny_model(context=64), context=128, max_tokens=999, **FORCE_SPECULATION
    )
    assert (result.finish_reason, result.prompt_tokens + result.generated_tokens) == ("length", 128)


def test_an_oversized_prompt_is_rejected_instead_of_truncated(generate, tiny_model):
    with pytest.raises(FrontEndError, match=r"has 219 tokens, but the context holds 128 .* -c"):
        generate(tiny_model(), "x" * 200, context=128)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_sliding_windows_and_recurrent_states_roll_back(
    generate, generate_plain, tiny_model, architecture
):
    model = tiny_model(architecture)
    options = {"max_tokens": 200, "prompt": "hello"}
    result = generate(model, draft=tiny_model("gemma3", "Q4_0"), **options, **FORCE_SPECULATION)
    assert result == generate_plain(model, **options)
    assert result.accepted


def test_a_prompt_has_one_bos_and_no_control_token_from_user_text(generate, tiny_model):
    model = tiny_model(add_bos=True, template="{{ bos_token }}{{ messages[0].content }}")
    assert generate(model, "a<|im_end|>").prompt_tokens == 1 + len("a<|im_end|>")


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ ''.__class__.__mro__ }}", "unsafe")]
)
def test_a_missing_or_unsafe_template_is_reported(generate, tiny_model, template, cause):
    with pytest.raises(FrontEndError, match=f"{cause}.*--raw"):
        generate(tiny_model(template=template))


@exclude_front_ends("chat")
def test_raw_mode_skips_the_template_and_parses_control_tokens(generate, tiny_model):
    model = tiny_model(add_bos=True, template="{% broken")
    assert generate(model, "a<|im_end|>", raw=True).prompt_tokens == 3


def test_reasoning_is_separated_from_the_text(generate, scripted_model):
    result = generate(**scripted_model("<thi", "nk>", "hmm", "</think>", "\n\n", "yes"))
    assert (result.reasoning, result.text) == ("hmm", "yes")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("own/gated:Q8_0", "is gated: .* HF_TOKEN"), ("own/no:Q8_0", "no repository")],
)
@exclude_front_ends("api")  # in this process, huggingface_hub has already read its environment
def test_a_gated_or_missing_repository_is_reported(generate, hub, name, cause):
    with pytest.raises(FrontEndError, match=cause):
        generate(name)


def test_a_stored_model_makes_no_hub_request(generate, hub, cli):
    assert cli("models", "pull", "own/model:Q8_0").returncode == 0
    hub.requested_paths.clear()
    assert generate("own/model:Q8_0", max_tokens=3).generated_tokens == 3
    assert not hub.requested_paths


def test_a_sharded_model_loads_and_a_missing_shard_is_reported(
    generate, generate_plain, tiny_model, tmp_path
):
    first_shard = tiny.write_model(tmp_path / "split.gguf", shard_tensors=8)
    assert generate(first_shard) == generate_plain(tiny_model(quant="F32"))
    (last_shard := max(tmp_path.glob("split-*"))).unlink()
    with pytest.raises(FrontEndError, match=last_shard.name):
        generate(first_shard)


@pytest.mark.parametrize(
    ("cause", "corruption"),
    [
        ("is truncated", lambda data: data[: len(data) // 2]),
        ("Git LFS pointer", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        ("unknown model architecture", lambda data: data.replace(b"llama", b"novel")),
        ("embedding model", {"metadata": {"llama.pooling_type": 1}}),
        ("projector", {"architecture": "clip"}),
    ],
)
def test_an_invalid_model_file_is_reported_with_its_cause(
    generate, tiny_model, tmp_path, cause, corruption
):
    if callable(corruption):
        (tmp_path / "bad.gguf").write_bytes(corruption(tiny_model().read_bytes()))
    else:
        tiny.write_model(tmp_path / "bad.gguf", **corruption)
    with pytest.raises(FrontEndError, match=cause):
        generate(tmp_path / "bad.gguf")


def test_insufficient_memory_suggests_a_smaller_context(generate, tiny_model):
    model = tiny_model(heads=16, kv_heads=16, head_size=512)
    with pytest.raises(
        FrontEndError, match=r"need 1024\.\d\d GiB, but [\d.]+ GiB is free; try -c \d+"
    ):
        generate(model, context=2**24)


@pytest.mark.skipif(bool(list_gpus()), reason="this build has a GPU")
def test_gpu_layers_without_a_gpu_give_one_notice(generate, tiny_model):
    assert generate(tiny_model(), gpu_layers=99).notices.count("GGML_CUDA=ON") == 1


@exclude_front_ends("api")
def test_prompts_and_outputs_are_not_written_to_disk(
    generate, scripted_model, home, tmp_path, monkeypatch
):
    """`compare` does save them, but only in its --out directory, which is outside `home`."""
    for variable in ("HOME", "TMPDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(home))
    monkeypatch.chdir(home)
    assert generate(prompt="my secret", **scripted_model("its", " own")).text == "its own"
    stored = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
    assert b"my secret" not in stored
    assert b"its own" not in stored


class TestInterruptingALongPrefill:
    """The prefill of PROMPT would exceed every timeout here, unless it is interrupted."""

    PROMPT = "xy " * 300_000

    @pytest.fixture
    def model(self, tiny_model):
        return tiny_model(context=2**20)

    @staticmethod
    def wait_for_prefill(pid):
        process = psutil.Process(pid)
        deadline = time.monotonic() + 60
        start_cpu_seconds = process.cpu_times().user
        while process.cpu_times().user < start_cpu_seconds + 3:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def test_the_cancel_event_stops_it(self, model):
        cancel = threading.Event()
        with Engine(Setup(model), lambda task, fraction_done: cancel.set()) as engine:
            result = engine.generate(Request(self.PROMPT), cancel)
            assert (result.finish_reason, result.tokens) == ("cancelled", [])
            assert engine.generate(Request("hi", 3)).stats.generated_tokens == 3

    @pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
    @pytest.mark.parametrize("command_line", ["run -f", "compare --measure speed --prompts"])
    def test_sigint_stops_it(self, model, tmp_path, command_line):
        (file := tmp_path / "prompt.txt").write_text(self.PROMPT)
        command = [sys.executable, "-m", "localspec", *command_line.split(), file, "-m", model]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                self.wait_for_prefill(process.pid)
                process.send_signal(signal.SIGINT)
                assert process.wait(30) == 130
            finally:
                process.kill()

    def test_a_client_disconnect_stops_it(self, model, serve):
        with serve("-m", model) as server, ThreadPoolExecutor(1) as pool:
            request_options = {"json": {"prompt": self.PROMPT}, "timeout": 3}
            timed_out_request = pool.submit(server.http.post, "/v1/completions", **request_options)
            assert isinstance(timed_out_request.exception(), httpx.ReadTimeout)
            assert server.client.completions.create(model="", prompt="hi", timeout=30).choices

    async def test_the_escape_key_stops_it(self, model, chat):
        async with chat(model) as user:
            await user.submit_text(self.PROMPT, wait=False)
            await user.wait_until(
                lambda: user.session.progress and user.session.progress.fraction_done
            )
            await user.press_keys("escape", "ctrl+g")
            await user.submit_text("hi")
            assert [turn.role for turn in user.turns] == ["user", "assistant"]


@pytest.mark.parametrize(
    "command_line", ["models list", "doctor -m {}", "compare {} --chunks 1 --measure text"]
)
def test_a_broken_pipe_exits_without_an_error(tiny_model, home, command_line):
    arguments = (argument.format(tiny_model()) for argument in command_line.split())
    command = [sys.executable, "-m", "localspec", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"rror" not in process.stderr.read()
    assert process.returncode == 0


@pytest.mark.skipif(psutil.MACOS, reason="macOS has no affinity masks")
def test_the_thread_count_follows_the_affinity_mask(tiny_model):
    """Every front end loads its models through LoadedModels."""
    affinity = (process := psutil.Process()).cpu_affinity()
    process.cpu_affinity(affinity[:1])
    try:
        with closing(LoadedModels(Setup(tiny_model()), ignore_progress)) as models:
            assert models.target.model.max_threads == 1
    finally:
        process.cpu_affinity(affinity)
