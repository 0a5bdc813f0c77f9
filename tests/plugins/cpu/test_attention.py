"""Attention against NumPy, and against itself at other batch sizes."""

import numpy as np
import pytest

from localspec_cpu.ggml.self_test import run_attention


def generate_attention_inputs(rng, key_size, value_size):
    kv_heads = rng.integers(1, 4)
    gqa_ratio = rng.choice([1, 3, 4, 8])
    row_count = rng.integers(1, 20)
    q = 2 * rng.standard_normal((kv_heads * gqa_ratio, row_count, key_size), np.float32)
    k = rng.standard_normal((320, kv_heads, key_size), np.float32)
    v = rng.standard_normal((320, kv_heads, value_size), np.float32)
    # Contiguous cells, then non-contiguous ones, then padding.
    cells = np.concatenate(
        [np.arange(37, 140), rng.permutation(np.arange(140, 320))[:100], [-1] * 21]
    )
    unmasked = (rng.random((row_count, len(cells))) < 0.8) & (cells >= 0)
    return q, k, v, cells, unmasked


@pytest.mark.parametrize(
    "sizes", [(64, 64), (80, 80), (96, 96), (128, 128), (256, 256), (192, 128)]
)
@pytest.mark.parametrize("seed", range(3))
def test_attention_matches_numpy_over_noncontiguous_cells(make_dispatcher, sizes, seed):
    rng = np.random.default_rng(seed)
    q, k, v, cells, unmasked = generate_attention_inputs(rng, *sizes)
    dispatcher = make_dispatcher(rng.integers(1, 6))
    cap = 3.0 if seed == 1 else 0.0
    sinks = 4 * rng.standard_normal(len(q), np.float32)
    result = run_attention(
        dispatcher.ggml, dispatcher, q, k, v, cells, unmasked, cap, sinks if seed else None
    )

    keys, values = (
        np.repeat(x.astype(np.float16)[cells], len(q) // k.shape[1], axis=1).astype(np.float64)
        for x in (k, v)
    )
    scores = np.einsum("hrd,chd->hrc", q, keys) / np.sqrt(sizes[0])
    weights = unmasked * np.exp(cap * np.tanh(scores / cap) if cap else scores)
    denominators = weights.sum(axis=-1, keepdims=True)
    if seed:
        denominators += np.exp(sinks)[:, None, None]
    expected = np.einsum("hrc,chd->rhd", weights / denominators, values)
    np.testing.assert_allclose(result, expected, atol=3e-5)


@pytest.mark.parametrize("seed", range(5))
def test_attention_depends_only_on_unmasked_cells(make_dispatcher, seed):
    q, k, v, cells, unmasked = generate_attention_inputs(np.random.default_rng(seed), 64, 64)
    batched_result = run_attention(
        make_dispatcher(1).ggml, make_dispatcher(3), q, k, v, cells, unmasked
    )
    for row, row_mask in enumerate(unmasked):
        row_cells = np.pad(cells[row_mask], (0, 256 - row_mask.sum()), constant_values=-1)
        separate_result = run_attention(
            make_dispatcher(1).ggml,
            make_dispatcher(1),
            q[:, [row]],
            k,
            v,
            row_cells,
            row_cells[None] >= 0,
        )
        np.testing.assert_array_equal(separate_result[0], batched_result[row])
