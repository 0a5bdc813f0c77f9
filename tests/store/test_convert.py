import json
import struct

import numpy as np
import pytest

import tiny
from localspec import ModelError
from localspec.engine.model_runner import ModelRunner
from localspec.runtime.metadata import read_metadata
from localspec.runtime.model import Model
from localspec.store.fetch import fetch_model
from localspec.store.reference import parse_reference

HIDDEN_SIZE = 128
HEAD_COUNT = 4
KV_HEAD_COUNT = 2
HEAD_SIZE = 32
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def write_checkpoint(
    directory, pre_tokenizers=({"type": "Digits", "individual_digits": True},), **config
):
    """A one-layer checkpoint as transformers saves it. Returns its weights."""
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (260, HIDDEN_SIZE), "model.norm": (HIDDEN_SIZE,)}
    layer = {"input_layernorm": (HIDDEN_SIZE,), "post_attention_layernorm": (HIDDEN_SIZE,)}
    layer |= {f"self_attn.{x}_proj": (HIDDEN_SIZE, HIDDEN_SIZE) for x in "qo"}
    layer |= {f"self_attn.{x}_proj": (KV_HEAD_COUNT * HEAD_SIZE, HIDDEN_SIZE) for x in "kv"}
    layer |= {f"mlp.{x}_proj": (HIDDEN_SIZE, HIDDEN_SIZE) for x in ("gate", "up", "down")}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    weights = {
        name: rng.standard_normal(shape, np.float32) * (0.12 if len(shape) > 1 else 1)
        for name, shape in shapes.items()
    }
    index = {}
    data = b""
    for name, values in weights.items():
        offsets = [len(data), len(data) + values.nbytes]
        index[f"{name}.weight"] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    header = json.dumps(index).encode()
    (directory / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)

    full_config = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 512}
    full_config |= {"hidden_size": HIDDEN_SIZE, "intermediate_size": HIDDEN_SIZE, "vocab_size": 260}
    full_config |= {"num_attention_heads": HEAD_COUNT, "num_key_value_heads": KV_HEAD_COUNT}
    full_config |= {"rms_norm_eps": 1e-5, "rope_theta": 1000.0, "eos_token_id": 257} | config
    vocabulary = {text: token_id for token_id, text in enumerate([*tiny.list_byte_tokens(), "th"])}
    tokenizer = {
        "model": {"vocab": vocabulary, "merges": ["t h"]},
        "added_tokens": [{"id": 257, "content": "<|end|>", "special": True}],
        "pre_tokenizer": {"pretokenizers": [*pre_tokenizers, {"type": "ByteLevel"}]},
    }
    (directory / "config.json").write_text(json.dumps(full_config))
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return {name.split(".")[-1]: values.astype(np.float64) for name, values in weights.items()}


def compute_reference_logits(weights, tokens, scaled):
    """Llama as transformers defines it, with Llama 3's scaling of low frequencies."""

    def apply_rms_norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def compute_rope_scale(frequency):
        rotation_counts = 64 * frequency / (2 * np.pi)
        return np.interp(rotation_counts, [1, 4], [1 / 8, 1]) if scaled else 1

    def project_heads(x, name, rotate=True):
        y = (x @ weights[name].T).reshape(len(x), -1, HEAD_SIZE)
        y = np.repeat(y, HEAD_COUNT // y.shape[1], axis=1)
        frequencies = 1000.0 ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        rotation = np.exp(
            1j * np.arange(len(x))[:, None, None] * frequencies * compute_rope_scale(frequencies)
        )
        pairs = (y[..., : HEAD_SIZE // 2] + 1j * y[..., HEAD_SIZE // 2 :]) * (
            rotation if rotate else 1
        )
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    x = weights["embed_tokens"][tokens]
    hidden = apply_rms_norm(x, "input_layernorm")
    scores = np.exp(
        np.einsum(
            "hd,chd->hc", project_heads(hidden, "q_proj")[-1], project_heads(hidden, "k_proj")
        )
        / HEAD_SIZE**0.5
    )
    attention = np.einsum(
        "hc,chd->hd", scores / scores.sum(1)[:, None], project_heads(hidden, "v_proj", False)
    )
    x = x[-1] + weights["o_proj"] @ attention.ravel()
    hidden = apply_rms_norm(x, "post_attention_layernorm")
    gate = weights["gate_proj"] @ hidden
    x = x + weights["down_proj"] @ (gate / (1 + np.exp(-gate)) * (weights["up_proj"] @ hidden))
    return weights["embed_tokens"] @ apply_rms_norm(x, "norm")


@pytest.mark.parametrize("rope", [None, LLAMA3_ROPE])
def test_converted_checkpoint_logits_match_a_numpy_reference(home, tmp_path, rope):
    weights = write_checkpoint(tmp_path, rope_scaling=rope)
    model = Model(read_metadata(fetch_model(parse_reference(f"{tmp_path}:F32"))), 2, 0, tuned=False)
    runner = ModelRunner(model, 256)
    tokens = list(range(30, 130))
    expected = compute_reference_logits(weights, tokens, scaled=bool(rope))
    np.testing.assert_allclose(runner.score(tokens, [()])[0], expected, atol=0.02)
    assert model.vocabulary.encode_text("th<|end|>", parse_special=True) == [256, 257]
    runner.close()
    model.close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "qwen3"}, "its architecture is qwen3"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"quantization_config": {}}, "already quantized"),
        ({"pre_tokenizers": ()}, "its tokenizer"),
    ],
)
def test_unsupported_checkpoint_is_rejected(home, tmp_path, options, cause):
    write_checkpoint(tmp_path, **options)
    with pytest.raises(ModelError, match=cause):
        fetch_model(parse_reference(str(tmp_path)))


@pytest.mark.hub
def test_smollm_token_ids_match_transformers():
    text = "<|im_start|>It's 2048 km, naïve 日🙂\n\n\tx**2<|im_end|>"
    expected = "1 1589 506 216 34 32 36 40 6381 28 15486 "
    expected += "46494 17097 241 115 10813 38887 1116 197 104 828 34 2"
    model = Model(read_metadata(fetch_model(parse_reference("smollm2-135m"))), 1, 0, tuned=False)
    assert model.vocabulary.encode_text(text, parse_special=True) == list(
        map(int, expected.split())
    )
    model.close()
