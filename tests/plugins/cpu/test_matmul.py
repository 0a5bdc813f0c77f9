"""The matmul against NumPy, and against itself at other batch sizes and thread counts."""

import gguf
import numpy as np
import pytest

from localspec_cpu.codegen.compiler import get_host_features
from localspec_cpu.codegen.isa import list_supported_isas
from localspec_cpu.ggml.dispatch import KernelDispatcher
from localspec_cpu.ggml.self_test import run_matmul, run_nodes
from localspec_cpu.kernels.formats import FORMATS


def round_trip_weights(ggml, weight_type, weights):
    with ggml.open_graph(1 << 26) as graph:
        data = graph.view_bytes(graph.add_constant(weight_type, weights)).reshape(len(weights), -1)
        return gguf.dequantize(data.copy(), gguf.GGMLQuantizationType[weight_type])


def round_trip_activations(x, weight_type):
    if not FORMATS[weight_type].decoder:
        ggml_type = gguf.GGMLQuantizationType["BF16" if weight_type == "BF16" else "F32"]
        return gguf.dequantize(gguf.quantize(x, ggml_type), ggml_type).astype(np.float64)
    groups = x.reshape(len(x), -1, 32)
    absmax = np.abs(groups).max(axis=-1, keepdims=True)
    quants = np.rint(groups * (np.float32(127) / np.maximum(absmax, np.float32(1e-30))))
    return (quants.astype(np.float64) * absmax / 127).reshape(x.shape)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("weight_type", FORMATS)
def test_matmul_matches_numpy_and_is_batch_invariant(make_dispatcher, weight_type, seed):
    rng = np.random.default_rng(seed)
    block = 32 * FORMATS[weight_type].groups_per_block
    width = 14336 if seed == 0 else block * rng.integers(1, 8)  # 14336 needs several chunks
    weights = rng.standard_normal((rng.integers(1, 100), width), np.float32)
    x = rng.standard_normal((70 if seed == 0 else rng.integers(1, 40), width), np.float32)
    x[0, :32] = 0
    dispatcher = make_dispatcher(rng.integers(1, 6))
    result = run_matmul(dispatcher.ggml, dispatcher, weight_type, weights, x)
    expected = (
        round_trip_activations(x, weight_type)
        @ round_trip_weights(dispatcher.ggml, weight_type, weights).T
    )
    np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())
    for count in range(1, min(len(x), 14)):
        suffix_result = run_matmul(
            dispatcher.ggml, make_dispatcher(1), weight_type, weights, x[-count:]
        )
        np.testing.assert_array_equal(suffix_result, result[-count:])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("weight_type", ["F16", "Q8_0", "Q4_K", "MXFP4"])
def test_expert_matmul_equals_a_dense_matmul_per_expert(make_dispatcher, weight_type, seed):
    """Some experts get several chunks of rows, and the last gets none."""
    rng = np.random.default_rng(seed)
    dispatcher = make_dispatcher(2 + 3 * seed)
    weights = rng.standard_normal((5, 96, 256), np.float32)
    x = rng.standard_normal((150, 3 if seed else 1, 256), np.float32)
    expert_ids = np.array([rng.permutation(4)[:3] for _ in x])
    result = run_matmul(dispatcher.ggml, dispatcher, weight_type, weights, x, expert_ids)
    for expert in range(4):
        tokens, slots = np.nonzero(expert_ids == expert)
        rows = x[tokens, slots % x.shape[1]]
        separate_result = run_matmul(
            dispatcher.ggml, dispatcher, weight_type, weights[expert], rows
        )
        np.testing.assert_array_equal(result[tokens, slots], separate_result)


SHAPES = {
    "Llama-8B attention": (4096, 1024),
    "Llama-8B down": (14336, 4096),
    "Qwen2.5-0.5B down": (4864, 896),
    "Qwen2.5-7B down": (18944, 3584),
    "Qwen3-0.6B output": (1024, 151936),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("weight_type", FORMATS)
def test_matmul_at_the_shapes_of_real_models(kernels, weight_type, shape):
    """Quantization is slow, so the matrix repeats 7 rows in a random order."""
    rng = np.random.default_rng(0)
    width, output_count = SHAPES[shape]
    ggml = kernels.dispatcher.ggml
    distinct_rows, x = (rng.standard_normal((count, width), np.float32) for count in (7, 5))
    order = rng.integers(len(distinct_rows), size=output_count)
    expected = (
        round_trip_activations(x, weight_type)
        @ round_trip_weights(ggml, weight_type, distinct_rows).T
    )[:, order]
    for isa in list_supported_isas(get_host_features()):
        with ggml.open_graph(5 * width * output_count) as graph:
            weights = graph.add_tensor(weight_type, width, output_count)
            rows = graph.view_bytes(graph.add_constant(weight_type, distinct_rows)).reshape(
                len(distinct_rows), -1
            )
            rows.take(
                order, axis=0, out=graph.view_bytes(weights).reshape(output_count, -1), mode="clip"
            )
            product = graph.add_node("mul_mat", weights, graph.add_constant("F32", x))
            result = run_nodes(
                graph, [product], KernelDispatcher(ggml, isa, 2, kernels.dispatcher.cache_directory)
            )[0]
        np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("thread_count", [2, 7, 32])
def test_work_stealing_runs_every_job_of_consecutive_nodes(make_dispatcher, thread_count):
    """With more threads than cores, some start late, and others steal their jobs."""
    rng = np.random.default_rng(thread_count)
    dispatcher = make_dispatcher(thread_count)
    weights, x = (rng.standard_normal((count, 512), np.float32) for count in (512, 70))

    def run_chain(chain_dispatcher):
        with dispatcher.ggml.open_graph(1 << 24) as graph:
            matrix = graph.add_constant("Q8_0", weights / 23)
            nodes = [graph.add_constant("F32", x)]
            for _ in range(12):
                nodes.append(graph.add_node("mul_mat", matrix, nodes[-1]))
            return run_nodes(graph, nodes[1:], chain_dispatcher)

    np.testing.assert_array_equal(run_chain(dispatcher), run_chain(make_dispatcher(1)))


@pytest.mark.parametrize("weight_type", ["Q2_K", "Q4_K", "Q6_K"])
def test_k_quants_have_less_error_than_ggml_unless_like_ggml_is_set(make_dispatcher, weight_type):
    rng = np.random.default_rng(0)
    dispatcher = make_dispatcher(1)
    weights, x = (rng.standard_normal((count, 512), np.float32) for count in (21, 5))
    x[:, ::256] *= 50
    like_ggml_dispatcher = KernelDispatcher(
        dispatcher.ggml, dispatcher.isa, 1, dispatcher.cache_directory, like_ggml=True
    )
    per_group, per_block, ggml_result = (
        run_matmul(dispatcher.ggml, variant, weight_type, weights, x)
        for variant in (dispatcher, like_ggml_dispatcher, None)
    )
    exact = x @ round_trip_weights(dispatcher.ggml, weight_type, weights).T
    np.testing.assert_allclose(per_block, ggml_result, atol=1e-3)
    assert np.linalg.norm(per_group - exact) < 0.6 * np.linalg.norm(ggml_result - exact)


@pytest.mark.parametrize(
    "weight_type", [name for name, format in FORMATS.items() if format.decoder]
)
def test_maximal_products_do_not_overflow(make_dispatcher, weight_type):
    dispatcher = make_dispatcher(1)
    signs = np.float32([[1], [-1]])
    weights, x = np.tile(signs, (1, 256)), np.tile(signs, (1, 256))
    weights[:, ::16] *= -1  # puts the other quants at the type's maximum
    expected = x @ round_trip_weights(dispatcher.ggml, weight_type, weights).T
    np.testing.assert_allclose(
        run_matmul(dispatcher.ggml, dispatcher, weight_type, weights, x), expected, rtol=1e-4
    )
