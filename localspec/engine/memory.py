"""Sizes the context: the initial KV cache, its growth, and the limit that memory allows."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from localspec.errors import ModelError
from localspec.runtime.library import list_gpus
from localspec.runtime.metadata import GGUFMetadata
from localspec.system.hardware import format_gib, get_usable_memory

INITIAL_CACHE_SIZE = 4096

ALLOCATION_STEP = 2048
"""A KV cache grows to a multiple of this many cells."""


class ContextSize(NamedTuple):
    initial_size: int
    """The cells that the KV cache starts with."""
    max_context: int
    """The most tokens of prompt and answer. The KV cache grows toward it on demand."""


def plan_context_size(
    models: Sequence[GGUFMetadata], requested_size: int | None, free_memory: int
) -> ContextSize:
    """For the target, `models[0]`, and any draft model. `requested_size` is -c."""
    initial_size = requested_size or get_initial_cache_size(models[0])
    require_memory(models, initial_size, free_memory)
    fitting_size = min(models[0].trained_context, compute_max_context(models, free_memory))
    return ContextSize(initial_size, requested_size or max(initial_size, fitting_size))


def get_initial_cache_size(target: GGUFMetadata) -> int:
    """It exceeds a LongRoPE model's short context, so that growth never changes the positions."""
    size = max(INITIAL_CACHE_SIZE, target.short_rope_context + 256)
    return min(target.trained_context or size, size)


def round_cell_count(token_count: int, capacity: int) -> int:
    return min(token_count + -token_count % ALLOCATION_STEP, capacity)


def compute_max_context(models: Sequence[GGUFMetadata], free_memory: int) -> int:
    """How many tokens of KV cache fit in `free_memory` with the weights."""
    bytes_per_token = sum(model.cache_bytes_per_token for model in models)
    fixed_bytes = sum(model.estimate_memory(0) for model in models)
    return (free_memory - fixed_bytes) // max(bytes_per_token, 1)


def require_memory(models: Sequence[GGUFMetadata], context_size: int, free_memory: int) -> None:
    if context_size > (max_size := compute_max_context(models, free_memory)):
        required = format_gib(sum(model.estimate_memory(context_size) for model in models))
        advice = f"-c {max_size // 256 * 256}" if max_size >= 256 else "a smaller quant or model"
        raise ModelError(
            f"the weights and a context of {context_size:,} tokens need {required}, "
            f"but {format_gib(free_memory)} is free; try {advice}"
        )


def get_free_memory(*, with_gpus: bool) -> int:
    """An integrated GPU shares the host's memory. So does Metal, although it reports as a GPU."""
    gpu_memory = sum(gpu.free for gpu in list_gpus() if with_gpus and gpu.kind == "GPU")
    if sys.platform == "darwin":
        return max(get_usable_memory(), gpu_memory)
    return get_usable_memory() + gpu_memory
