"""Converts a Llama-architecture safetensors checkpoint to a GGUF file of the same precision."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal

from localspec.errors import ModelError
from localspec.system.files import path_exists
from localspec.system.progress import Progress

_FILE_TYPES = {
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "F32": gguf.LlamaFileType.ALL_F32,
}

_LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

logging.getLogger("gguf").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's configuration, which is validated before the weights are downloaded."""

    directory: Path
    config: dict[str, Any]
    tokenizer: dict[str, Any]
    pre_tokenizer: str

    @classmethod
    def from_directory(cls, directory: Path, name: str) -> Checkpoint:
        if not path_exists(directory / "config.json"):
            raise ModelError(f"{name} has no config.json; specify a GGUF file in that directory")
        try:
            config = json.loads((directory / "config.json").read_bytes())
            if (architecture := config.get("model_type")) != "llama":
                raise ValueError(f"its architecture is {architecture}, and only llama is supported")
            if "quantization_config" in config:
                raise ValueError("its weights are already quantized")
            rope_type = _get_rope_config(config).get("rope_type", "default")
            if rope_type not in ("default", "llama3"):
                raise ValueError(f"its RoPE scaling type {rope_type} is not supported")
            tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
            return cls(directory, config, tokenizer, _identify_pre_tokenizer(tokenizer))
        except (OSError, ValueError) as error:
            raise ModelError(f"can't convert {name}: {error}; use a GGUF of it") from error

    def write_gguf(self, name: str, output_directory: Path, progress: Progress) -> tuple[str, Path]:
        """Write a GGUF file into `output_directory`. Return its type, such as BF16, and path."""
        try:
            return self._write_gguf(name, output_directory, progress)
        except (KeyError, ValueError) as error:
            raise ModelError(f"can't convert {name}: {type(error).__name__} {error}") from error

    def _write_gguf(
        self, name: str, output_directory: Path, progress: Progress
    ) -> tuple[str, Path]:
        name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])
        tensors = {
            name_map.get_name(key, try_suffixes=(".weight", ".bias")) or _reject_tensor(key): tensor
            for file in sorted(self.directory.glob("model*.safetensors"))
            for key, tensor in SafetensorsLocal(file).tensors.items()
            if not key.endswith(".inv_freq")
        }
        quant = tensors["token_embd.weight"].dtype
        path = output_directory / f"{name}-{quant}.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_name(name)
        writer.add_file_type(_FILE_TYPES[quant])
        self._add_hyperparameters(writer)
        self._add_vocabulary(writer)

        # The header precedes the data, so this takes two passes over the memory-mapped weights.
        for key, tensor_type, data in self._iterate_tensors(tensors):
            writer.add_tensor_info(key, data.shape, data.dtype, data.nbytes, tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for index, (key, _, data) in enumerate(self._iterate_tensors(tensors)):
            writer.write_tensor_data(self._permute_for_rope(key, data))
            progress(f"Converting {name}", min((index + 1) / len(tensors), 1))
        writer.close()
        return quant, path

    def _iterate_tensors(
        self, tensors: dict[str, LocalTensor]
    ) -> Iterator[tuple[str, gguf.GGMLQuantizationType, Any]]:
        f32 = gguf.GGMLQuantizationType.F32
        if _get_rope_config(self.config).get("rope_type") == "llama3":
            yield "rope_freqs.weight", f32, self._compute_rope_factors()
        for key, tensor in tensors.items():
            tensor_type = gguf.GGMLQuantizationType[tensor.dtype]
            data = tensor.mmap_bytes().reshape(*tensor.shape[:-1], -1)
            if data.ndim > 1:
                yield key, tensor_type, data
            else:
                yield key, f32, gguf.dequantize(data, tensor_type)

    def _permute_for_rope(self, key: str, data: Any) -> Any:
        """RoPE pairs dimension i with i + head_size / 2 in transformers, i + 1 in llama.cpp."""
        if not re.search(r"\.attn_[qk]\.", key):
            return data
        return data.reshape(-1, 2, self._head_size // 2, *data.shape[1:]).swapaxes(1, 2).ravel()

    @property
    def _head_size(self) -> int:
        config = self.config
        return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])

    def _compute_rope_factors(self) -> Any:
        """Llama 3 scales low frequencies by `factor`, keeps high ones, and interpolates."""
        rope = _get_rope_config(self.config)
        head_size = self._head_size
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
        rotation_counts = rope["original_max_position_embeddings"] / wavelengths
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smoothing = np.clip((rotation_counts - low) / (high - low), 0, 1)
        return (1 / ((1 - smoothing) / rope["factor"] + smoothing)).astype(np.float32)

    def _add_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(_get_rope_config(config)["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_vocab_size(config["vocab_size"])

    def _add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        types = gguf.TokenType
        tokens = {i: (text, types.NORMAL) for text, i in self.tokenizer["model"]["vocab"].items()}
        for added_token in self.tokenizer["added_tokens"]:
            is_control = added_token["special"] or re.fullmatch(r"<\|.*\|>", added_token["content"])
            tokens[added_token["id"]] = (
                added_token["content"],
                types.CONTROL if is_control else types.USER_DEFINED,
            )
        vocabulary_size = self.config["vocab_size"]
        table = [tokens.get(i) or (f"[PAD{i}]", types.UNUSED) for i in range(vocabulary_size)]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list([text for text, _ in table])
        writer.add_token_types([token_type for _, token_type in table])
        gguf.SpecialVocab(self.directory, load_merges=True).add_to_gguf(writer, quiet=True)


def _get_rope_config(config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    return {"rope_theta": config.get("rope_theta", 10000.0)} | rope


def _identify_pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the pre-tokenizer. It has no default: a wrong one corrupts prompts."""
    match (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]:
            return "smollm"
        case [{"pattern": {"Regex": regex}}, {"type": "ByteLevel"}] if regex == _LLAMA3_REGEX:
            return "llama-bpe"
    raise ValueError("its tokenizer is neither SmolLM's nor Llama 3's")


def _reject_tensor(key: str) -> NoReturn:
    raise ValueError(f"llama.cpp does not support the tensor {key}")
