import sys
from dataclasses import replace

import pytest

import tiny
from localspec import Engine, ModelError, Request, Sampling, Setup
from localspec.engine.memory import get_initial_cache_size
from localspec.runtime.metadata import read_metadata


def test_metadata_has_the_architecture_sizes_and_tokenizer(tiny_model):
    metadata = read_metadata(tiny_model(kv_heads=2, head_size=64))
    assert (metadata.architecture, metadata.trained_context) == ("llama", 512)
    assert metadata.cache_bytes_per_token == tiny.LAYERS * 2 * 2 * 64 * 2
    assert set(metadata.weight_bytes) == {"F32", "Q8_0"}
    assert str(metadata.tokenizer) == "gpt2/smollm with 261 tokens"


@pytest.mark.parametrize(
    ("architecture", "keys", "f16_count"),
    [
        ("lfm2", {}, 256),
        ("qwen35", {}, 256),
        ("mamba", {}, 0),
        ("llama", {"key_length_mla": 32}, 256),
        ("llama", {"shared_kv_layers": 1}, 256),
        ("llama", {"sliding_window_pattern": 1, "key_length_swa": 16, "value_length_swa": 16}, 128),
    ],
)
def test_cache_bytes_are_summed_per_layer(tmp_path, architecture, keys, f16_count):
    entries = {f"llama.attention.{key}": value for key, value in keys.items()}
    path = tiny.write_model(tmp_path / "model.gguf", architecture, metadata=entries)
    metadata = read_metadata(path)
    assert metadata.cache_bytes_per_token == 2 * f16_count
    assert bool(metadata.state_bytes) == (architecture in ("qwen35", "mamba"))


def test_a_longrope_model_starts_with_its_long_factors(tiny_model):
    """llama.cpp selects the factors by `n_ctx`, so cache growth must not cross that limit."""
    metadata = replace(read_metadata(tiny_model(context=131072)), short_rope_context=4096)
    assert get_initial_cache_size(metadata) == 4096 + 256


@pytest.mark.parametrize(
    ("corrupt_data", "cause"),
    [
        (lambda data: data[: len(data) // 2], "is truncated: it has"),
        (lambda data: data[:300], "truncated or corrupt"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>Access denied</html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data.replace(b"llama", b"novel"), "unknown model architecture: 'novel'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_no"), "blk.1.ffn_up"),
    ],
)
def test_an_invalid_file_raises_with_the_cause(tiny_model, tmp_path, capfd, corrupt_data, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(corrupt_data(tiny_model().read_bytes()))
    with pytest.raises(ModelError, match=cause):
        Engine(Setup(path))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "clip"}, "projector"),
        ({"metadata": {"llama.pooling_type": 1}}, "embedding"),
        ({"heads": 3}, "counts are invalid"),
        ({"metadata": {"llama.expert_used_count": 9}}, "counts are invalid"),
    ],
)
def test_an_unsupported_model_raises_with_the_cause(tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        read_metadata(tiny.write_model(tmp_path / "other.gguf", **options))


def test_a_split_model_loads_from_any_shard_and_a_missing_one_is_named(tiny_model, tmp_path):
    tiny.write_model(tmp_path / "split.gguf", shard_tensors=8)
    *_, last_shard = shards = sorted(tmp_path.glob("split-*"))
    outputs = []
    for path in (tiny_model(quant="F32"), shards[0], last_shard):
        with Engine(Setup(path)) as engine:
            outputs.append(engine.generate(Request("hi", 8, Sampling(temp=0), max_draft=0)).tokens)
    assert outputs[0] == outputs[1] == outputs[2]
    last_shard.unlink()
    with pytest.raises(ModelError, match=last_shard.name):
        read_metadata(shards[0])


def test_vocabularies_match_despite_padding(tiny_model):
    signature = read_metadata(tiny_model()).tokenizer
    assert signature.is_compatible(read_metadata(tiny_model(padding=200)).tokenizer)
    assert not signature.is_compatible(read_metadata(tiny_model(other_vocabulary=True)).tokenizer)


def test_valid_sampling_values_become_defaults(tmp_path):
    values = {"temp": 0.6, "top_k": -1, "top_p": 7.0, "penalty_last_n": 128}
    metadata = {f"general.sampling.{key}": value for key, value in values.items()}
    path = tiny.write_model(tmp_path / "model.gguf", metadata=metadata)
    defaults = read_metadata(path).sampling_defaults
    assert defaults == {"temp": 0.6, "top_k": 0, "repeat_last_n": 128}
    assert Sampling(top_k=40).resolve_defaults(defaults) == Sampling(temp=0.6, repeat_last_n=128)


def test_penalty_last_n_of_minus_one_is_the_whole_context(tmp_path):
    path = tiny.write_model(tmp_path / "m.gguf", metadata={"general.sampling.penalty_last_n": -1})
    assert read_metadata(path).sampling_defaults == {"repeat_last_n": sys.maxsize}
