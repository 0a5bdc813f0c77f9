"""Computes small graphs on both ggml's kernels and the plugin's, which are used only on a match."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec_cpu.ggml.bindings import Ggml, GraphBuilder
from localspec_cpu.ggml.dispatch import KernelDispatcher
from localspec_cpu.ggml.graph_scan import find_supported_nodes
from localspec_cpu.kernels.structs import Tensor

type FloatArray = NDArray[np.float32]

_RELATIVE_TOLERANCE = 0.02
"""ggml and the plugin quantize activations differently."""


def check_matmul(dispatcher: KernelDispatcher, weight_type: str, has_experts: bool) -> bool:
    rng = np.random.default_rng(0)
    shapes = ((3, 32, 256), (3, 1, 256)) if has_experts else ((21, 256), (3, 256))
    weights, inputs = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expert_ids = np.array([[2, 0], [1, 2], [0, 2]]) if has_experts else None
    arguments = weight_type, weights, inputs, expert_ids
    actual = run_matmul(dispatcher.ggml, dispatcher, *arguments)
    return _is_close(actual, run_matmul(dispatcher.ggml, None, *arguments))


def check_attention(dispatcher: KernelDispatcher, key_size: int, value_size: int) -> bool:
    rng = np.random.default_rng(0)
    q, k, v, sinks = (
        rng.standard_normal(shape, np.float32)
        for shape in ((4, 3, key_size), (64, 2, key_size), (64, 2, value_size), (4,))
    )
    cells = rng.permutation(64)[:32]
    unmasked = rng.random((3, 32)) < 0.7
    arguments = q, k, v, cells, unmasked, 2.0, sinks
    actual = run_attention(dispatcher.ggml, dispatcher, *arguments)
    return _is_close(actual, run_attention(dispatcher.ggml, None, *arguments))


def run_matmul(
    ggml: Ggml,
    dispatcher: KernelDispatcher | None,
    weight_type: str,
    weights: FloatArray,
    inputs: FloatArray,
    expert_ids: NDArray[np.intp] | None = None,
) -> FloatArray:
    """Multiply `inputs` by `weights` quantized to `weight_type`; on ggml if `dispatcher` is None.

    If `weights` has a matrix per expert, `expert_ids` lists each token's experts.
    """
    row_count = len(inputs) if expert_ids is None else expert_ids.size
    output_bytes = 4 * weights.shape[-2] * row_count
    with ggml.open_graph(_estimate_context_size(weights, inputs) + output_bytes) as graph:
        operands = graph.add_constant(weight_type, weights), graph.add_constant("F32", inputs)
        if expert_ids is None:
            node = graph.add_node("mul_mat", *operands)
            result: FloatArray = run_nodes(graph, [node], dispatcher)[0]
            return result
        ids = graph.add_constant("I32", expert_ids.astype(np.int32))
        return run_nodes(graph, [graph.add_node("mul_mat_id", *operands, ids)], dispatcher)


def run_attention(
    ggml: Ggml,
    dispatcher: KernelDispatcher | None,
    q: FloatArray,
    k: FloatArray,
    v: FloatArray,
    cells: NDArray[np.intp],
    unmasked: NDArray[np.bool_],
    soft_cap: float = 0,
    sinks: FloatArray | None = None,
) -> FloatArray:
    """Cache `k` and `v` [cell, head, :]; `q` [head, row, :] attends to `cells[unmasked[row]]`."""
    with ggml.open_graph(_estimate_context_size(q, k, v, unmasked)) as graph:
        stores, views = [], []
        for array in (k, v):
            cell_count, head_count, head_size = array.shape
            cache = graph.add_tensor("F16", head_count * head_size, cell_count)
            rows = graph.add_constant("F32", array.reshape(cell_count, -1))
            indices = graph.add_constant("I64", np.arange(cell_count))
            stores.append(graph.add_node("set_rows", cache, rows, indices))
            shape = head_size, cell_count, head_count
            views.append(graph.add_node("view_3d", cache, *shape, cache.nb[1], 2 * head_size, 0))
        mask = graph.add_constant("F16", np.where(unmasked, 0, -np.inf).astype(np.float16))
        queries = graph.add_constant("F32", q)
        cell_list = graph.add_constant("I32", cells.astype(np.int32))
        scale = q.shape[-1] ** -0.5
        attention = graph.add_node(
            "flash_attn_ext_rows", queries, *views, mask, cell_list, scale, 0, soft_cap
        )
        if sinks is not None:
            ggml.flash_attn_ext_add_sinks(attention, graph.add_constant("F32", sinks))
        return run_nodes(graph, [*stores, attention], dispatcher)


def run_nodes(
    graph: GraphBuilder, nodes: list[Tensor], dispatcher: KernelDispatcher | None
) -> FloatArray:
    """Compute `nodes`, and return the last one's result."""
    if dispatcher is None:
        return graph.compute_nodes(nodes, 1)
    scan = find_supported_nodes(nodes, graph.ggml, dispatcher.isa)
    dispatcher.register_weights(scan.weights)
    dispatcher.register_caches(scan.caches)
    dispatcher.rewrite_nodes(nodes)
    if nodes[-1].op != graph.ggml.op_codes.custom:
        raise ValueError(f"the last node falls back to ggml: {scan.fallback_reasons}")
    return graph.compute_nodes(nodes, dispatcher.thread_count)


def _estimate_context_size(*arrays: NDArray[Any]) -> int:
    return (1 << 20) + 4 * sum(array.nbytes for array in arrays)


def _is_close(actual: FloatArray, expected: FloatArray) -> bool:
    return bool(np.linalg.norm(actual - expected) < _RELATIVE_TOLERANCE * np.linalg.norm(expected))
