"""Whole models on the plugin's kernels, and the caching of their packed weights."""

from dataclasses import replace

import numpy as np
import pytest

from localspec import Engine, Request, Sampling, Setup, UsageError
from localspec.engine.model_runner import ModelRunner
from localspec.runtime.metadata import read_metadata
from localspec.runtime.model import Model, choose_kernels
from localspec_cpu import backend
from localspec_cpu.ggml import weight_cache
from localspec_cpu.kernels.formats import FORMATS


@pytest.mark.parametrize(
    "weight_type", sorted(FORMATS.keys() - {"MXFP4"})
)  # MXFP4 is only for experts
def test_exact_gives_the_plain_tokens_past_2000_tokens(kernels, tiny_model, weight_type):
    quant = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}.get(weight_type, weight_type)
    target, draft = (tiny_model(quant=name, context=4096) for name in (quant, "Q4_0"))
    text = "".join(np.random.default_rng(0).choice(list("abcdefg"), 2050))
    request = Request(text, 60, Sampling(temp=0.3, seed=1), raw=True)
    with Engine(Setup(target, draft, gpu_layers=0)) as engine:
        assert f"matmul of {weight_type}" in engine.coverage.tuned
        plain = engine.generate(replace(request, max_draft=0))
        engine.forget()
        # top-k:1 accepts the same tokens as exact, and its planner ignores measured latency.
        greedy = replace(request, sampling=Sampling(temp=0))
        speculative = engine.generate(replace(greedy, accept="top-k:1"))
        assert speculative.tokens == engine.generate(replace(greedy, max_draft=0)).tokens
        assert speculative.stats.drafted > speculative.stats.draft_depth > 0
        assert engine.generate(request).tokens == plain.tokens


def test_localspec_isa_selects_the_instruction_set(kernels, tiny_model, monkeypatch):
    def generate_tokens(max_draft):
        with Engine(Setup(tiny_model(quant="Q4_K_M"), tiny_model(), gpu_layers=0)) as engine:
            assert engine.coverage.bit_exact
            return engine.generate(Request("hi", 60, Sampling(seed=1), max_draft=max_draft)).tokens

    monkeypatch.setenv("LOCALSPEC_ISA", "avx2")
    assert (choose_kernels(1).name, generate_tokens(31)) == ("AVX2", generate_tokens(0))
    monkeypatch.setenv("LOCALSPEC_ISA", "neon")
    with pytest.raises(UsageError, match="AVX2"):
        choose_kernels(1)


def compute_logits(path, *, tuned=True):
    runner = ModelRunner(Model(read_metadata(path), 2, gpu_layers=0, tuned=tuned), 256)
    logits = runner.score(list(range(40, 140)), [(), (5,)]).copy()
    runner.close()
    runner.model.close()
    return runner.coverage, logits


@pytest.mark.parametrize(
    ("model", "fallbacks"),
    [
        ({"quant": "Q4_0"}, ()),
        ({"quant": "Q4_K_M", "padding": 7}, ()),
        ({"architecture": "qwen2"}, ()),
        ({"architecture": "qwen3", "head_size": 128}, ()),
        ({"architecture": "gemma3", "head_size": 256, "kv_heads": 1}, ()),
        ({"architecture": "gemma2"}, ()),
        ({"experts": 4}, ()),
        ({"architecture": "qwen3moe", "experts": 8}, ()),
        ({"architecture": "gpt-oss", "experts": 4, "quant": "MXFP4_MOE"}, ()),
        ({"quant": "F16"}, ()),
        ({"quant": "F32"}, ()),
        ({"quant": "TQ2_0"}, ("matmul of TQ2_0",)),
        ({"architecture": "mamba"}, ()),
        ({"architecture": "lfm2"}, ()),
        ({"architecture": "qwen35"}, ()),
    ],
    ids=str,
)
def test_model_logits_match_ggml_and_coverage_lists_fallbacks(
    kernels, tiny_model, model, fallbacks
):
    coverage, logits = compute_logits(tiny_model(**model))
    _, expected = compute_logits(tiny_model(**model), tuned=False)
    assert coverage.tuned
    assert coverage.left == fallbacks
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)


def test_a_kernel_that_fails_its_self_test_is_not_used(kernels, tiny_model, monkeypatch):
    monkeypatch.setattr(backend, "check_matmul", lambda *_: False)
    monkeypatch.setattr(backend, "check_attention", lambda *_: False)
    coverage, logits = compute_logits(tiny_model())
    assert not coverage.bit_exact
    assert "matmul of Q8_0, which failed its check" in coverage.left
    np.testing.assert_array_equal(logits, compute_logits(tiny_model(), tuned=False)[1])


def test_an_unsupported_cpu_falls_back_to_ggml(kernels, tiny_model, monkeypatch):
    monkeypatch.setattr(backend, "get_host_features", lambda: {"avx": True})
    with Engine(Setup(tiny_model(), gpu_layers=0)) as engine:
        result = engine.generate(Request("hello", 5, Sampling(temp=0)))
        assert engine.coverage.left == ("everything: this CPU lacks AVX2",)
    assert (len(result.tokens), result.bit_exact) == (5, False)


def test_cached_weights_are_reused_unless_corrupt_or_stale(kernels, tiny_model, home, monkeypatch):
    monkeypatch.setattr(weight_cache, "MIN_PACKING_SECONDS", 0)
    path = home / "model.gguf"
    path.write_bytes(tiny_model().read_bytes())
    _, expected = compute_logits(path)
    (cache_file,) = home.glob("kernel-cache/cpu/packed/*")
    inode = cache_file.stat().st_ino
    np.testing.assert_array_equal(compute_logits(path)[1], expected)
    assert cache_file.stat().st_ino == inode

    cache_file.write_bytes(cache_file.read_bytes()[:1000])
    np.testing.assert_array_equal(compute_logits(path)[1], expected)
    intact = cache_file.read_bytes()
    for start, length in ((len(intact) // 2, 4096), (0, 1)):
        damaged = bytes(length) if length > 1 else bytes([intact[0] ^ 1])
        cache_file.write_bytes(intact[:start] + damaged + intact[start + length :])
        np.testing.assert_array_equal(compute_logits(path)[1], expected)
        assert cache_file.read_bytes() == intact
    path.write_bytes(tiny_model(seed=1).read_bytes())
    np.testing.assert_array_equal(compute_logits(path)[1], compute_logits(tiny_model(seed=1))[1])


def test_the_weight_cache_evicts_files_over_its_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "MAX_CACHE_BYTES", 2500)
    for name, size in (("a", 2000), ("b", 1000), ("c", 1000), ("d", 3000)):
        weight_cache.save_weights(tmp_path / name, np.zeros(size, np.uint8), 1)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["b", "c"]
