"""The Python API, on tiny models and on SmolLM2."""

import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from localspec import (
    ContextError,
    Engine,
    LocalspecError,
    Message,
    ModelError,
    Piece,
    Request,
    Sampling,
    Setup,
    UsageError,
)
from localspec.engine import loading, memory
from localspec.engine.loading import LoadedModels
from localspec.runtime.library import list_gpus
from localspec.runtime.model import Model
from localspec.system.progress import ignore_progress

GREEDY = Sampling(temp=0)
PROMPTS = [
    "Explain in a few sentences why the sea is salty.",
    "Rename x to total in this code:\n\ndef add(items):\n    x = 0\n    for item in items:\n"
    "        x += item\n    return x",
    "Traduis en anglais : « Le café est prêt 🙂 »",
]


def disable_speculation(request):
    return replace(request, max_draft=0)


@pytest.fixture(scope="module")
def smollm():
    with Engine(Setup("smollm2-360m", gpu_layers=0)) as engine:
        yield engine


@pytest.mark.hub
class TestSmolLM:
    def test_greedy_decoding_answers_a_question(self, smollm):
        result = smollm.generate(Request("What is the capital of France?", sampling=GREEDY))
        assert "Paris" in result.text
        assert result.finish_reason == "stop"
        assert result.stats.generated_tokens == len(result.tokens)

    @pytest.mark.parametrize("prompt", PROMPTS)
    @pytest.mark.parametrize(
        "sampling", [GREEDY, Sampling(seed=7), Sampling(seed=1, repeat_penalty=1.2, temp=1.2)]
    )
    def test_exact_matches_plain_decoding(self, kernels, smollm, prompt, sampling):
        request = Request(prompt, 64, sampling)
        speculative = smollm.generate(request)
        plain = smollm.generate(disable_speculation(request))
        assert speculative.bit_exact
        assert (speculative.tokens, speculative.text) == (plain.tokens, plain.text)
        assert speculative.stats.drafted > 0 == plain.stats.drafted

    def test_top_1_is_greedy(self, kernels, smollm):
        request = Request(PROMPTS[0], 64, GREEDY, "top-k:1")
        result = smollm.generate(request)
        assert result.tokens == smollm.generate(Request(PROMPTS[0], 64, GREEDY, max_draft=0)).tokens
        assert result.stats.accepted > 20
        assert result.stats.relaxed == 0

    @pytest.mark.parametrize("accept", ["rejection", "top-k:3", "threshold:0.1", "typical"])
    def test_a_seeded_request_is_independent_of_earlier_requests(self, smollm, accept):
        request = Request(PROMPTS[0], 48, Sampling(seed=5), accept)
        first = smollm.generate(request)
        smollm.generate(Request(PROMPTS[1], 20))
        assert smollm.generate(request).tokens == first.tokens
        assert (first.stats.relaxed > 0) == (accept != "rejection")

    def test_a_stop_string_inside_a_draft_matches_plain_decoding(self, kernels, smollm):
        request = Request(PROMPTS[1], 99, GREEDY, stop="in it")
        speculative = smollm.generate(request)
        plain = smollm.generate(disable_speculation(request))
        assert (speculative.tokens, speculative.text, speculative.finish_reason) == (
            plain.tokens,
            plain.text,
            "stop",
        )
        assert speculative.text.endswith("for item ")

    def test_the_prompt_includes_earlier_messages(self, smollm):
        turns = [("user", "My cat is called Miso."), ("assistant", "Lovely!")]
        messages = [Message(*turn) for turn in (*turns, ("user", "What is my cat called?"))]
        assert "Miso" in smollm.generate(Request(messages, 30, GREEDY)).text


@pytest.mark.parametrize(
    "model", ["llama", "gemma3", pytest.param("smollm2-135m:Q4_0", marks=pytest.mark.hub)]
)
def test_on_ggml_kernels_every_token_is_the_argmax_within_batch_noise(tiny_model, model):
    path = model if ":" in model else tiny_model(model, "Q4_0")
    setup = Setup(path, path, kernels="ggml")
    with Engine(setup) as engine:
        request = Request(PROMPTS[1], 80, GREEDY, "top-k:1")
        result = engine.generate(request)
        prompt = engine.encode(request)
    assert result.stats.accepted > 20
    assert not result.bit_exact
    with closing(LoadedModels(setup, ignore_progress)) as models:
        target = models.target
        prefixes = [prompt + result.tokens[:n] for n in range(len(result.tokens))]
        unbatched = np.stack([target.score(prefix, [()])[0].copy() for prefix in prefixes])
        chain = [tuple(result.tokens[:n]) for n in range(min(len(prefixes), 32))]
        noise = np.abs(target.score(prompt, chain) - unbatched[: len(chain)]).max()
        gaps = unbatched.max(axis=1) - unbatched[np.arange(len(unbatched)), result.tokens]
        assert gaps.max() <= 2 * noise


@pytest.mark.parametrize(("target_padding", "draft_padding"), [(0, 50), (50, 0)])
def test_vocabularies_may_differ_in_padding(tiny_model, target_padding, draft_padding):
    setup = Setup(tiny_model(padding=target_padding), tiny_model(padding=draft_padding))
    with Engine(setup) as engine:
        sampling = Sampling(temp=3, top_k=0, top_p=1, min_p=0, seed=0, repeat_penalty=1.1)
        result = engine.generate(Request("hi", 200, sampling, "rejection"))
    assert result.stats.accepted > 0.3 * len(result.tokens)


def test_a_vocabulary_mismatch_raises_before_weights_load(tiny_model, monkeypatch):
    monkeypatch.setattr(loading, "Model", None)
    with pytest.raises(ModelError, match=r"gpt2/qwen2 .* gpt2/smollm"):
        Engine(Setup(tiny_model(), tiny_model(other_vocabulary=True)))


def test_insufficient_memory_raises_and_suggests_a_context_size(tiny_model, monkeypatch):
    monkeypatch.setattr(memory, "get_usable_memory", lambda: 2**30)
    with pytest.raises(ModelError, match=r"need 2\.00 GiB, but 1\.00 GiB is free; try -c 104\d{4}"):
        Engine(Setup(tiny_model(), context=2**21, gpu_layers=0))


@pytest.mark.parametrize("draft_context", [512, 64])
def test_a_full_context_finishes_with_reason_length(tiny_model, draft_context):
    with Engine(Setup(tiny_model(), tiny_model(context=draft_context), context=256)) as engine:
        result = engine.generate(Request("hi", sampling=GREEDY, accept="top-k:2"))
    assert result.finish_reason == "length"
    assert result.stats.prompt_tokens + result.stats.generated_tokens == 256


def test_the_default_context_grows_to_fit_a_prompt_up_to_the_trained_one(tiny_model):
    with Engine(Setup(tiny_model(context=6000))) as engine:
        assert engine.generate(Request("x" * 5000, 9, GREEDY, raw=True)).stats.generated_tokens == 9
        with pytest.raises(ContextError, match=r"6,500 tokens.*6,000 tokens.*-c"):
            engine.generate(Request("x" * 6500, raw=True))
        with pytest.raises(ContextError, match="9,000,000 characters"):
            engine.generate(Request("x" * 9_000_000))


def test_layers_are_offloaded_by_default_and_a_missing_gpu_produces_a_notice(tiny_model):
    with Engine(Setup(tiny_model())) as engine:
        assert (engine.kernels == "GPU") == bool(list_gpus())
    with Engine(Setup(tiny_model(), gpu_layers=99)) as engine:
        assert any("GGML_CUDA=ON" in notice for notice in engine.notices) == (not list_gpus())


def test_cancellation_returns_the_partial_result_and_leaves_the_engine_usable(tiny_model):
    cancel = threading.Event()
    request = Request("hi", 200, GREEDY, max_draft=0)
    with Engine(Setup(tiny_model())) as engine:
        events = []
        for event in engine.stream(request, cancel):
            events.append(event)
            if len(events) == 10:
                cancel.set()
        *pieces, result = events
        assert result.finish_reason == "cancelled"
        assert "".join(piece.text for piece in pieces) == result.text
        engine.forget()  # on a GPU, a cached prefix can change the argmax of a near tie
        assert engine.generate(request).tokens[:10] == result.tokens


def test_cancellation_stops_a_prefill_between_batches(tiny_model):
    cancel = threading.Event()
    fractions = []

    def report_progress(task, fraction_done):
        fractions.append(fraction_done)
        cancel.set()

    with Engine(Setup(tiny_model(context=4096)), report_progress) as engine:
        result = engine.generate(Request("x" * 3000, raw=True), cancel)
    assert (result.finish_reason, result.tokens, fractions) == ("cancelled", [], [0])


def test_an_engine_runs_one_request_at_a_time_and_none_once_closed(tiny_model):
    request = Request("hi", 50, GREEDY)
    with Engine(Setup(tiny_model())) as engine:
        first = engine.stream(request)
        assert isinstance(next(first), Piece)
        with pytest.raises(LocalspecError, match="still answering"):
            engine.generate(request)
        first.close()
        abandoned = engine.stream(request)
        next(abandoned)
    with pytest.raises(ModelError, match="closed"):
        list(abandoned)
    with pytest.raises(ModelError, match="closed"):
        engine.generate(request)


def test_a_request_without_max_tokens_runs_to_the_trained_context(tiny_model):
    with Engine(Setup(tiny_model(context=4500), tiny_model(context=4500, seed=1))) as engine:
        result = engine.generate(Request("x" * 3000, sampling=GREEDY, raw=True))
        assert (engine.context, len(result.tokens)) == (4500, 1500)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_growing_text_prefills_each_token_once(tiny_model, architecture):
    tokens = []
    prefilled_count = 0
    with Engine(Setup(tiny_model(architecture, context=32768))) as engine:
        for new_tokens in np.random.default_rng(0).integers(250, size=(6, 1500)).tolist():
            tokens += new_tokens
            result = engine.generate(Request(tokens, 4, GREEDY, raw=True, max_draft=0))
            prefilled_count += result.stats.prompt_tokens - result.stats.cached_tokens
            tokens += result.tokens
        assert prefilled_count == 6 * 1500 + 5  # and the last token of each earlier answer


def test_cache_prompt_false_prefills_the_whole_prompt(tiny_model):
    with Engine(Setup(tiny_model())) as engine:
        requests = (Request("hello", 1, cache_prompt=flag) for flag in (True, True, False))
        cached = [engine.generate(request).stats.cached_tokens > 0 for request in requests]
    assert cached == [False, True, False]


def test_garbage_collection_of_an_engine_frees_its_model(tiny_model, monkeypatch):
    models = []

    def load_model(*arguments, **options):
        models.append(Model(*arguments, **options))
        return models[-1]

    monkeypatch.setattr(loading, "Model", load_model)
    engine = Engine(Setup(tiny_model()))
    engine.generate(Request("hi", 5))
    [model] = models
    del engine
    assert model.handle is None


@pytest.mark.parametrize("token", [-1, 261, 2**31, 2**40])
def test_a_token_id_out_of_range_is_a_usage_error(tiny_model, token):
    with Engine(Setup(tiny_model())) as engine:
        for call in (engine.spell, engine.piece, lambda token: engine.read([1, token], 0)):
            with pytest.raises(UsageError, match=f"no token {token}; the model has 261"):
                call(token)


def test_nan_logits_raise_a_model_error(tiny_model, tmp_path):
    data = tiny_model(quant="F32").read_bytes()
    (tmp_path / "nan.gguf").write_bytes(data[:-4] + np.float32("nan").tobytes())
    with Engine(Setup(tmp_path / "nan.gguf")) as engine, pytest.raises(ModelError, match="corrupt"):
        engine.generate(Request("hi", 5))
