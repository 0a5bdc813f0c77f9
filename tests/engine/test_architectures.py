"""Speculation and rollback on tiny models of each supported architecture."""

from dataclasses import replace

import pytest

import tiny
from localspec import Engine, Message, Request, Sampling, Setup

GREEDY = Sampling(temp=0)
MODEL_OPTIONS = {
    "qwen2": {},
    "qwen3": {},
    "gemma2": {},
    "gemma3": {},
    "qwen3moe": {"experts": 8},
    "gpt-oss": {"experts": 4, "quant": "MXFP4_MOE"},
    "lfm2": {},
    "qwen35": {},
}


def generate_plain(engine, request):
    engine.forget()
    return engine.generate(replace(request, max_draft=0))


@pytest.mark.parametrize("architecture", MODEL_OPTIONS)
def test_speculation_matches_plain_decoding_past_the_sliding_window(
    kernels, tiny_model, architecture
):
    """A recurrent model can't draft for itself, so `logit_bias` creates n-grams for lookup."""
    path = tiny_model(architecture, **MODEL_OPTIONS[architecture])
    bias = dict.fromkeys(b"abc", 9)
    penalized = replace(GREEDY, frequency_penalty=0.4)
    with Engine(Setup(path, path, gpu_layers=0)) as engine:
        # top-k:1 uses the deterministic planner, which drafts whatever the latencies are.
        for accept, sampling in (("top-k:1", penalized), ("exact", Sampling(seed=1))):
            request = Request("hello", 12 * tiny.WINDOW, sampling, accept, logit_bias=bias)
            speculative = engine.generate(request)
            assert speculative.bit_exact
            assert speculative.tokens == generate_plain(engine, request).tokens
            assert len(set(speculative.tokens)) > 2
            assert speculative.stats.accepted > 20 or accept == "exact"


@pytest.mark.parametrize("architecture", ["lfm2", "qwen35"])
def test_a_hybrid_target_verifies_chains_from_a_draft_model(kernels, tiny_model, architecture):
    with Engine(Setup(tiny_model(architecture), tiny_model(), gpu_layers=0)) as engine:
        request = Request("hello", 200, GREEDY, "top-k:1")
        speculative = engine.generate(request)
        assert speculative.tokens == generate_plain(engine, request).tokens
        assert speculative.stats.drafted == speculative.stats.draft_depth > 0
        assert not engine.notices


@pytest.mark.parametrize(
    ("target", "draft", "notice"),
    [("mamba", "llama", "speculation is off"), ("llama", "qwen35", "the draft model is off")],
)
def test_a_model_without_rollback_produces_a_notice(tiny_model, target, draft, notice):
    with Engine(Setup(tiny_model(target), tiny_model(draft))) as engine:
        result = engine.generate(Request("ab" * 30, 20, GREEDY, regex="(ab)*"))
        assert [line.split(":")[0] for line in engine.notices] == [notice]
        assert not engine.has_draft
    assert result.stats.drafted == 0 or target == "llama"


@pytest.mark.parametrize("architecture", ["mamba", "lfm2", "qwen35"])
def test_a_recurrent_chat_resumes_prefill_at_the_checkpoint(kernels, tiny_model, architecture):
    """The history differs from the generated tokens, as when a template drops the reasoning."""
    messages = [Message("user", "a long question " * 9)]
    with Engine(Setup(tiny_model(architecture), gpu_layers=0)) as engine:
        first = engine.generate(Request(messages, 30, GREEDY))
        request = Request(
            [*messages, Message("assistant", "so"), Message("user", "on")], 30, GREEDY
        )
        second = engine.generate(request)
        assert second.stats.cached_tokens >= first.stats.prompt_tokens - 8
        assert second.tokens == generate_plain(engine, request).tokens
