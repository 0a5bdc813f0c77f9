"""Finds the nodes of a model's graph that the kernels support. All others fall back to ggml."""

from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof, c_float
from dataclasses import dataclass, field

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.ggml.bindings import Ggml
from localspec_cpu.kernels.attention import get_panel_width
from localspec_cpu.kernels.formats import FORMATS, GROUP_SIZE
from localspec_cpu.kernels.row_chunks import MAX_EXPERTS
from localspec_cpu.kernels.structs import Tensor

_VIEW_OPS = {"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}
_PLAIN_BUFFER_NAMES = (b"CPU", b"CPU_Mapped")
_BUFFER_USAGE_WEIGHTS = 1


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV cache."""

    keys: Tensor
    values: Tensor
    head_sizes: tuple[int, int]


@dataclass
class GraphScan:
    """The tensors whose nodes are all supported, and the reasons that others are not."""

    weights: list[Tensor] = field(default_factory=list)
    caches: list[LayerCache] = field(default_factory=list)
    fallback_reasons: set[str] = field(default_factory=set)


def find_supported_nodes(nodes: Sequence[Tensor], ggml: Ggml, isa: Isa) -> GraphScan:
    """A dispatch entry belongs to a tensor, so every node that uses it must be supported."""
    scan = GraphScan()
    # Each is keyed by the address of a tensor.
    matmuls_by_weights: dict[int, list[Tensor]] = defaultdict(list)
    consumers: dict[int, list[Tensor]] = defaultdict(list)
    attention_by_keys: dict[int, Tensor] = {}
    for node in nodes:
        op = ggml.get_op_name(node)
        if op not in _VIEW_OPS:
            for base in {addressof(_resolve_view(src.contents)) for src in node.src if src}:
                consumers[base].append(node)
        if op in ("MUL_MAT", "MUL_MAT_ID"):
            matmuls_by_weights[addressof(node.src[0].contents)].append(node)
        elif op == "FLASH_ATTN_EXT":
            attention_by_keys[addressof(_resolve_view(node.src[1].contents))] = node

    for matmuls in matmuls_by_weights.values():
        if reasons := {_check_matmul(node, ggml, isa) for node in matmuls} - {None}:
            scan.fallback_reasons |= {f"matmul {reason}" for reason in reasons}
        else:
            scan.weights.append(matmuls[0].src[0].contents)

    for node in attention_by_keys.values():
        k, v = node.src[1].contents, node.src[2].contents
        cache = LayerCache(_resolve_view(k), _resolve_view(v), (k.ne[0], v.ne[0]))
        accesses = consumers[addressof(cache.keys)] + consumers[addressof(cache.values)]
        if reasons := {_check_cache_access(access, cache, ggml, isa) for access in accesses} - {
            None
        }:
            scan.fallback_reasons |= {f"attention {reason}" for reason in reasons}
        else:
            scan.caches.append(cache)
    return scan


def _check_matmul(node: Tensor, ggml: Ggml, isa: Isa) -> str | None:
    """The reason that `node` is unsupported, or None."""
    weights, inputs = node.src[0].contents, node.src[1].contents
    buffer = weights.buffer
    is_mutable = buffer and ggml.backend_buffer_get_usage(buffer) != _BUFFER_USAGE_WEIGHTS
    if weights.op or weights.view_src or is_mutable:
        return "of activations"
    weight_type = ggml.get_type_name(weights)
    if weight_type not in FORMATS:
        return f"of {weight_type}"
    if buffer and ggml.backend_buffer_name(buffer) not in _PLAIN_BUFFER_NAMES:
        return f"of {weight_type} that ggml repacked"
    if node.op == ggml.op_codes.mul_mat_id:
        source_count = 3
        is_supported_shape = (
            weights.has_experts
            and weights.ne[2] <= MAX_EXPERTS
            and weights.ne[1] % isa.panel_width == 0
        )
    else:
        source_count = 2
        is_supported_shape = node.ne[2] * node.ne[3] == 1
    if (
        not is_supported_shape
        or weights.ne[0] % GROUP_SIZE
        or not _has_contiguous_rows(inputs, "F32", ggml)
    ):
        return "of an unusual shape"
    if node.op_params[1] or any(node.src[source_count:]):
        return "with an unknown input"
    return None


def _check_cache_access(node: Tensor, cache: LayerCache, ggml: Ggml, isa: Isa) -> str | None:
    """The reason that `node` is unsupported, or None.

    The kernels change the layout of `cache`, so they must run every node that reads or writes it.
    """
    cache_tensors = cache.keys, cache.values
    if any(ggml.get_type_name(tensor) != "F16" for tensor in cache_tensors):
        return "over a cache that isn't F16"
    if node.op == ggml.op_codes.set_rows:
        destination = _resolve_view(node)
        is_supported = (
            node.ne[:] == destination.ne[:]
            and node.data == destination.data
            and _has_contiguous_rows(node.src[0].contents, "F32", ggml)
            and _has_contiguous_rows(node.src[1].contents, "I64", ggml)
            and addressof(destination) in map(addressof, cache_tensors)
        )
        return None if is_supported else "over a cache that is written in a new way"
    if node.op != ggml.op_codes.flash_attn_ext:
        return f"over a cache that {ggml.get_op_name(node)} also uses"

    _, max_bias = (c_float * 2).from_buffer(node.op_params)
    if max_bias:
        return "with ALiBi"
    if not (node.src[3] and node.src[5]) or any(node.src[6:]) or any(node.op_params[4:]):
        return "with unknown inputs"
    q, k, v, mask = (src.contents for src in node.src[:4])
    views = zip((k, v), cache_tensors, cache.head_sizes, strict=True)
    if (
        cache.keys.data == cache.values.data
        or not all(_is_view_by_head(view, tensor, size, isa) for view, tensor, size in views)
        or (k.ne[2], cache.keys.ne[1]) != (v.ne[2], cache.values.ne[1])
        or not _has_contiguous_rows(q, "F32", ggml)
        or mask.ne[2:] != [1, q.ne[3]]
        or mask.ne[0] % isa.lane_count
    ):
        return "of an unusual shape"
    return None


def _is_view_by_head(view: Tensor, cache: Tensor, head_size: int, isa: Isa) -> bool:
    """Whether `view` covers all of a single-stream `cache`, as [dimension, cell, head]."""
    return bool(
        (view.data, view.ne[0]) == (cache.data, head_size)
        and view.nb[:3] == [2, cache.nb[1], 2 * head_size]
        and (cache.op, cache.ne[0], cache.ne[2]) == (0, head_size * view.ne[2], 1)
        and head_size % 8 == 0
        and cache.ne[1] % get_panel_width(isa) == 0
    )


def _has_contiguous_rows(tensor: Tensor, type_name: str, ggml: Ggml) -> bool:
    return ggml.get_type_name(tensor) == type_name and tensor.nb[0] * 8 == int(type_name[1:])


def _resolve_view(tensor: Tensor) -> Tensor:
    """The tensor that owns the memory of `tensor`."""
    return tensor.view_src.contents if tensor.view_src else tensor
