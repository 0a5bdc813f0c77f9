"""A model's GGUF metadata and memory requirements, read without loading any weights."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.config.sampling import Sampling
from localspec.errors import ModelError, UsageError
from localspec.runtime.gguf_file import GGUFFile, open_gguf
from localspec.runtime.quantize import QUANTS

_SHARD_PATTERN = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_LONG_ROPE_TENSOR = "rope_factors_long.weight"
_QUANT_BY_FILE_TYPE: dict[float, str] = {number: name for name, number in QUANTS.items()}
_NORMAL_TOKEN_TYPE = 1
_MAX_LAYERS = 512
_SAMPLING_KEYS = {
    "temp": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


@dataclass(frozen=True)
class TokenizerSignature:
    """A sample of a vocabulary, to check whether two models share it."""

    name: str
    size: int
    sample: Mapping[int, bytes]
    """The text of normal tokens across the whole vocabulary, by token ID."""

    def __str__(self) -> str:
        return f"{self.name} with {self.size:,} tokens"

    def is_compatible(self, other: TokenizerSignature) -> bool:
        """Whether the two differ by no more than padding and a few special tokens."""
        common_ids = self.sample.keys() & other.sample.keys()
        match_count = sum(self.sample[token] == other.sample[token] for token in common_ids)
        return match_count >= 0.98 * max(len(self.sample), len(other.sample))


@dataclass(frozen=True)
class GGUFMetadata:
    path: Path
    architecture: str
    quant: str
    """`general.file_type`, such as "Q4_K_M", or else the ggml type of most of the weights."""
    trained_context: int
    short_rope_context: int
    """The context size up to which a LongRoPE model uses its short factors. Otherwise 0."""
    layer_count: int
    weight_bytes: Mapping[str, int]
    """By ggml type, such as "Q4_0"."""
    cache_bytes_per_token: int
    state_bytes: int
    """The size of one recurrent state, which is independent of the sequence length."""
    tokenizer: TokenizerSignature
    sampling_defaults: Mapping[str, float]
    """The valid `general.sampling.*` values, by the name of their field in `Sampling`."""

    @property
    def size(self) -> int:
        return sum(self.weight_bytes.values())

    @property
    def snapshot_count(self) -> int:
        """The snapshots per recurrent state: 3 to 15, totalling about a quarter of `size`."""
        return min(max(self.size // 8 // max(self.state_bytes, 1) - 1, 3), 15)

    def estimate_memory(self, context_size: int) -> int:
        """Bytes of weights, KV cache and recurrent states, which a checkpoint doubles."""
        total_state_bytes = 2 * (1 + self.snapshot_count) * self.state_bytes
        return self.size + total_state_bytes + self.cache_bytes_per_token * context_size


def read_metadata(path: Path) -> GGUFMetadata:
    """Read all shards of `path`. Raises ModelError unless it is a generative language model."""
    first_shard, *other_shards = list_shards(path)
    with open_gguf(first_shard) as file:
        architecture = file.get_string("general.architecture")
        if architecture == "clip" or file.get_string("general.type") in ("mmproj", "adapter"):
            raise ModelError(f"{path} is a projector or an adapter, not a language model")
        if file.get_number("{}.pooling_type") > 0 or not file.get_number("{}.attention.causal", 1):
            raise ModelError(f"{path} is an embedding model, which can't generate text")
        weight_bytes = file.count_weight_bytes()
        rope_factors = file.map_tensor(_LONG_ROPE_TENSOR)
        for shard in other_shards:
            with open_gguf(shard) as shard_file:
                weight_bytes += shard_file.count_weight_bytes()
                rope_factors = rope_factors or shard_file.map_tensor(_LONG_ROPE_TENSOR)
        if not any(weight_bytes.values()):
            raise ModelError(f"{path} has no weights")
        layers = _LayerDimensions(file)
        file_type = file.get_number("general.file_type", -1)
        original_context = int(file.get_number("{}.rope.scaling.original_context_length"))
        return GGUFMetadata(
            path=first_shard,
            architecture=architecture,
            quant=_QUANT_BY_FILE_TYPE.get(file_type, weight_bytes.most_common()[0][0]),
            trained_context=int(file.get_number("{}.context_length")),
            short_rope_context=original_context if rope_factors else 0,
            layer_count=layers.layer_count,
            weight_bytes=weight_bytes,
            cache_bytes_per_token=layers.compute_cache_bytes(),
            state_bytes=layers.compute_state_bytes(),
            tokenizer=_read_tokenizer_signature(file),
            sampling_defaults=_read_sampling_defaults(file),
        )


def map_tensor(path: Path, name: str) -> tuple[int, NDArray[np.uint8]] | None:
    """The ggml type and the memory-mapped data of tensor `name`, from whichever shard has it."""
    for shard in list_shards(path):
        with open_gguf(shard) as file:
            if tensor := file.map_tensor(name):
                return tensor
    return None


def list_shards(path: Path) -> list[Path]:
    """The shards of the model that `path` belongs to, in order."""
    if not (match := _SHARD_PATTERN.search(path.name)):
        return [path]
    suffixes = (f"-{number:05}-of-{match[2]}" for number in range(1, int(match[2]) + 1))
    return [path.with_name(_SHARD_PATTERN.sub(suffix, path.name)) for suffix in suffixes] or [path]


class _LayerDimensions:
    """The per-layer hyperparameters that determine the size of the caches."""

    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self.layer_count = int(file.get_number("{}.block_count"))
        # llama.cpp would abort the process on any of these.
        message = f"{file.path} is corrupt: its layer, head or expert counts are invalid"
        if not 0 < self.layer_count <= _MAX_LAYERS:
            raise ModelError(message)
        heads = self._get_per_layer("head_count", 0)
        kv_heads = self._get_per_layer("head_count_kv", heads)
        lacks_experts = file.get_number("{}.expert_used_count") > file.get_number("{}.expert_count")
        if lacks_experts or (heads % kv_heads.clip(1)).any():
            raise ModelError(message)
        interval = max(file.get_number("{}.full_attention_interval"), 1)
        has_attention = np.arange(1, self.layer_count + 1) % interval == 0
        self._kv_heads = np.where(has_attention, kv_heads, 0)
        self._head_size = file.get_number("{}.embedding_length") / max(heads.max(), 1)

    def compute_cache_bytes(self) -> int:
        """Per token, in F16. Multi-head latent attention caches only keys."""
        is_sliding = self._get_per_layer("sliding_window_pattern", 0)
        is_latent = self._file.get_number("{}.attention.key_length_mla")
        head_sizes = np.zeros(self.layer_count)
        for key in ["key_length"] if is_latent else ["key_length", "value_length"]:
            full_size = self._get_per_layer(key, self._head_size)
            sliding_size = self._get_per_layer(f"{key}_swa", full_size)
            head_sizes += np.where(is_sliding, sliding_size, full_size)
        shared_count = int(self._file.get_number("{}.attention.shared_kv_layers"))
        return int(2 * (self._kv_heads * head_sizes)[: self.layer_count - shared_count].sum())

    def compute_state_bytes(self) -> int:
        """In F32. Some hybrids have both a recurrent state and attention in every layer."""
        inner_size, state_size, kernel_size = (
            self._file.get_number(f"{{}}.ssm.{key}")
            for key in ("inner_size", "state_size", "conv_kernel")
        )
        recurrent_layer_count = np.sum(self._kv_heads == 0) or self.layer_count
        return int(4 * inner_size * (state_size + kernel_size) * recurrent_layer_count)

    def _get_per_layer(self, key: str, default: float | NDArray[np.float64]) -> NDArray[np.float64]:
        values = self._file.get_numbers(f"{{}}.attention.{key}")
        return np.resize(values if len(values) else np.float64(default), self.layer_count)


def _read_sampling_defaults(file: GGUFFile) -> dict[str, float]:
    defaults = {}
    for name, key in _SAMPLING_KEYS.items():
        for raw_value in file.get_numbers(f"general.sampling.{key}", minimum=-1)[:1]:
            value = float(f"{raw_value:.7g}")  # the decimal that a float32 approximates
            if name in ("top_k", "repeat_last_n"):
                value = math.floor(value)
            with suppress(UsageError):  # an invalid value must not make every request fail
                defaults[name] = getattr(Sampling().apply_options(**{name: value}), name)
    return defaults


def _read_tokenizer_signature(file: GGUFFile) -> TokenizerSignature:
    if not (size := file.count_strings("tokenizer.ggml.tokens")):
        raise ModelError(f"{file.path} has no vocabulary")
    token_types = file.get_numbers("tokenizer.ggml.token_type")
    special_ids = set(np.flatnonzero(token_types != _NORMAL_TOKEN_TYPE))
    sample_ids = {*range(min(size, 1024)), *range(0, size, 64)} - special_ids
    names = (file.get_string(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    return TokenizerSignature(
        "/".join(filter(None, names)), size, file.get_strings("tokenizer.ggml.tokens", sample_ids)
    )
