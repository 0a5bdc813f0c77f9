"""GGUF models with random weights, in the shapes of real architectures."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import gguf
import numpy as np

LAYERS = 2
WINDOW = 24

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<|begin|>", "<|im_start|>", "<|im_end|>"]

_F32_NAME_PARTS = "conv", "gate_inp", "bias"


@dataclass(frozen=True)
class ModelShape:
    width: int = 256
    hidden: int = 512
    layers: int = LAYERS
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    experts: int = 0
    chosen: int = 2
    """The experts that each token uses."""
    stored: str = "F32"
    """The ggml type of matrices. Unless F32, they repeat a pool of rows, for speed at any size."""


def list_byte_tokens():
    """GPT-2's token text for each byte: printable ones as themselves, the rest from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    unprintable = [byte for byte in range(256) if byte not in printable]
    return [
        chr(byte if byte in printable else 256 + unprintable.index(byte)) for byte in range(256)
    ]


def write_model(
    path,
    architecture="llama",
    *,
    padding=0,
    context=512,
    template=CHATML,
    add_bos=False,
    other_vocabulary=False,
    vocabulary=None,
    pre_tokenizer="smollm",
    words=0,
    seed=0,
    shard_tensors=0,
    metadata=(),
    controls=(),
    script=(),
    **shape,
):
    """`vocabulary` is a GGUF file to copy the tokenizer from. `words` counts synthetic tokens.

    With a `script`, the model generates those byte pieces after a newline, and then EOS.
    """
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    if vocabulary:
        normal_count = size = _copy_vocabulary(writer, vocabulary)
    else:
        script_tokens = [
            "".join(map(list_byte_tokens().__getitem__, piece)) for piece in (b"\n", *script)
        ]
        extra_tokens = ["th", "the", *script_tokens, *map("Ġw{}".format, range(words))]
        tokens = list(
            dict.fromkeys([*list_byte_tokens()[:: -1 if other_vocabulary else 1], *extra_tokens])
        )
        _add_vocabulary(
            writer, tokens, "qwen2" if other_vocabulary else pre_tokenizer, controls, padding
        )
        normal_count = len(tokens)
        script = script and [
            *map(tokens.index, script_tokens),
            normal_count + CONTROLS.index("<|im_end|>"),
        ]
        size = normal_count + len(CONTROLS) + len(controls) + padding
        writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, _get_value_type(value))
    writer.add_context_length(context)

    weights = _WeightWriter(writer, architecture, ModelShape(**shape), seed)
    weights.add_embedding_and_output(normal_count, size - padding, size, script)
    weights.add_layers()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob(f"{path.stem}-00001-*")) if shard_tensors else path


def _get_value_type(value):
    if isinstance(value, float):
        return gguf.GGUFValueType.FLOAT32
    return gguf.GGUFValueType.INT32 if value < 0 else gguf.GGUFValueType.UINT32


def _add_vocabulary(writer, normal_tokens, pre_tokenizer, controls, padding):
    controls = [*CONTROLS, *controls]
    tokens = [*normal_tokens, *controls, *(f"[PAD{n}]" for n in range(padding))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([1] * len(normal_tokens) + [3] * len(controls) + [5] * padding)
    writer.add_token_merges(["t h", "th e"])
    writer.add_bos_token_id(len(normal_tokens) + controls.index("<|begin|>"))
    writer.add_eos_token_id(len(normal_tokens) + controls.index("<|im_end|>"))


def _copy_vocabulary(writer, path):
    fields = gguf.GGUFReader(path).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types)
    return len(fields["tokenizer.ggml.tokens"].data)


class _WeightWriter:
    def __init__(self, writer, architecture, shape, seed):
        self.writer = writer
        self.architecture = architecture
        self.shape = shape
        self.rng = np.random.default_rng(seed)
        self.is_gemma = architecture.startswith("gemma")
        self._create_row_pool = functools.cache(self._create_row_pool)

    def _add_random_tensor(self, name, *shape):
        if "norm" in name:
            values = 1 + 0.1 * self.rng.standard_normal(shape)
        elif (
            self.shape.stored != "F32"
            and len(shape) > 1
            and not any(map(name.count, _F32_NAME_PARTS))
        ):
            return self._add_quantized_tensor(name, shape, shape[-1] ** -0.5)
        else:
            values = self.rng.standard_normal(shape) / np.sqrt(shape[-1])
        return self.writer.add_tensor(name, values.astype(np.float32))

    def add_embedding_and_output(self, normal_count, unpadded_count, size, script):
        """The output matrix is untied, gives peaked distributions, and has zeros for controls."""
        width = self.shape.width
        is_lfm2 = self.architecture == "lfm2"
        output_scale = 3.2 / width**0.5
        embedding_scale = 0.02 if self.is_gemma else 1
        if self.shape.stored == "F32":
            output, embedding = np.zeros((2, size, width), np.float32)
            output[:normal_count] = self.rng.standard_normal((normal_count, width)) * output_scale
            embedding[:unpadded_count] = (
                self.rng.standard_normal((unpadded_count, width)) * embedding_scale
            )
            for token, next_token in pairwise(script):
                output[next_token] = embedding[token]
                embedding[token] *= 30
            self.writer.add_tensor("token_embd.weight", embedding)
            if self.architecture != "gemma2":
                self.writer.add_tensor("output.weight", output)
        else:
            self._add_quantized_tensor("token_embd.weight", (size, width), embedding_scale)
            self._add_quantized_tensor("output.weight", (size, width), output_scale, normal_count)
        self._add_random_tensor(
            "token_embd_norm.weight" if is_lfm2 else "output_norm.weight", width
        )

    def add_layers(self):
        writer, shape, architecture = self.writer, self.shape, self.architecture
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(shape.width)
        writer.add_feed_forward_length(shape.hidden)
        writer.add_layer_norm_rms_eps(1e-5)
        add_mixer, attention_interval = {
            "mamba": (self._add_mamba, 0),
            "lfm2": (self._add_convolution, 2),
            "qwen35": (self._add_delta_net, min(shape.layers, 4)),
        }.get(architecture, (None, 1))
        has_attention = [
            bool(attention_interval) and (layer + 1) % attention_interval == 0
            for layer in range(shape.layers)
        ]
        self._add_hyperparameters(has_attention)
        for layer, is_attention in enumerate(has_attention):
            block = f"blk.{layer}"
            (self._add_attention if is_attention else add_mixer)(block)
            if architecture != "mamba":
                self._add_feed_forward(block)

    def _add_hyperparameters(self, has_attention):
        writer, shape, architecture = self.writer, self.shape, self.architecture
        writer.add_head_count(shape.heads if any(has_attention) else 0)
        if architecture == "mamba":
            return self._add_ssm_parameters(2 * shape.width, 16, 32)
        kv_heads_by_layer = [
            shape.kv_heads if is_attention else 0 for is_attention in has_attention
        ]
        writer.add_head_count_kv(kv_heads_by_layer if architecture == "lfm2" else shape.kv_heads)
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_rope_dimension_count(shape.head_size)
        if self.is_gemma or architecture == "gpt-oss":
            writer.add_sliding_window(WINDOW)
        if architecture == "gemma2":
            writer.add_attn_logit_softcapping(2.0)
            writer.add_final_logit_softcapping(1.0)
        if architecture == "gemma4":
            writer.add_sliding_window_pattern([True] * shape.layers)
        if architecture == "lfm2":
            writer.add_shortconv_l_cache(3)
        if architecture == "qwen35":
            self._add_ssm_parameters(
                self._delta_head_count * self._delta_head_size,
                self._delta_head_size,
                self._delta_head_count,
            )
            writer.add_ssm_group_count(self._delta_head_count // 2)
            writer.add_full_attention_interval(has_attention.index(True) + 1)
            writer.add_rope_dimension_sections([11, 11, 10, 0])
        if shape.experts:
            writer.add_expert_count(shape.experts)
            writer.add_expert_used_count(shape.chosen)
            writer.add_expert_feed_forward_length(shape.hidden)
        return None

    def _add_ssm_parameters(self, inner_size, size, time_step_rank):
        self.writer.add_ssm_inner_size(inner_size)
        self.writer.add_ssm_state_size(size)
        self.writer.add_ssm_time_step_rank(time_step_rank)
        self.writer.add_ssm_conv_kernel(4)

    def _add_attention(self, block):
        shape, architecture = self.shape, self.architecture
        self._add_norms(block)
        if architecture in ("qwen3", "qwen3moe", "qwen35", "gemma3", "lfm2"):
            for name in "qk":
                self._add_random_tensor(f"{block}.attn_{name}_norm.weight", shape.head_size)
        query_head_count = shape.heads * (2 if architecture == "qwen35" else 1)  # each has a gate
        for name, count in (("q", query_head_count), ("k", shape.kv_heads), ("v", shape.kv_heads)):
            self._add_random_tensor(
                f"{block}.attn_{name}.weight", count * shape.head_size, shape.width
            )
            if architecture == "qwen2":
                self._add_random_tensor(f"{block}.attn_{name}.bias", count * shape.head_size)
        self._add_random_tensor(
            f"{block}.attn_output.weight", shape.width, shape.heads * shape.head_size
        )
        if architecture == "gpt-oss":
            self._add_random_tensor(f"{block}.attn_output.bias", shape.width)
            self.writer.add_tensor(f"{block}.attn_sinks.weight", np.float32(range(shape.heads)))

    def _add_norms(self, block):
        second_norm = "post_attention" if self.architecture in ("qwen35", "gpt-oss") else "ffn"
        post_norms = ["post_attention", "post_ffw"] if self.is_gemma else []
        for name in ("attn", second_norm, *post_norms):
            self._add_random_tensor(f"{block}.{name}_norm.weight", self.shape.width)

    def _add_feed_forward(self, block):
        width, hidden, experts = self.shape.width, self.shape.hidden, self.shape.experts
        suffix = "_exps" if experts else ""
        expert_dimension = [experts] if experts else []
        matrices = {"ffn_gate_inp": (experts, width)} if experts else {}
        for name, shape in (
            ("gate", (hidden, width)),
            ("up", (hidden, width)),
            ("down", (width, hidden)),
        ):
            matrices[f"ffn_{name}{suffix}"] = (*expert_dimension, *shape)
        for name, shape in matrices.items():
            self._add_random_tensor(f"{block}.{name}.weight", *shape)
            if self.architecture == "gpt-oss":
                self._add_random_tensor(f"{block}.{name}.bias", *shape[:-1])

    def _add_convolution(self, block):
        width = self.shape.width
        self._add_norms(block)
        self._add_random_tensor(f"{block}.shortconv.conv.weight", width, 3)
        self._add_random_tensor(f"{block}.shortconv.in_proj.weight", 3 * width, width)
        self._add_random_tensor(f"{block}.shortconv.out_proj.weight", width, width)

    @property
    def _delta_head_count(self):
        return 2 * self.shape.heads

    @property
    def _delta_head_size(self):
        return self.shape.head_size // 2

    def _add_delta_net(self, block):
        width = self.shape.width
        heads = self._delta_head_count
        inner_size = heads * self._delta_head_size
        self._add_norms(block)
        self._add_random_tensor(f"{block}.attn_qkv.weight", 2 * inner_size, width)
        self._add_random_tensor(f"{block}.attn_gate.weight", inner_size, width)
        self._add_random_tensor(f"{block}.ssm_conv1d.weight", 2 * inner_size, 4)
        self._add_random_tensor(f"{block}.ssm_dt.bias", heads)
        self.writer.add_tensor(f"{block}.ssm_a", np.full(heads, -0.1, np.float32))
        self._add_random_tensor(f"{block}.ssm_beta.weight", heads, width)
        self._add_random_tensor(f"{block}.ssm_alpha.weight", heads, width)
        self._add_random_tensor(f"{block}.ssm_norm.weight", self._delta_head_size)
        self._add_random_tensor(f"{block}.ssm_out.weight", width, inner_size)

    def _add_mamba(self, block):
        width = self.shape.width
        inner_size = 2 * width
        state_size = 16
        time_step_rank = 32
        self._add_random_tensor(f"{block}.attn_norm.weight", width)
        self._add_random_tensor(f"{block}.ssm_in.weight", 2 * inner_size, width)
        self._add_random_tensor(f"{block}.ssm_conv1d.weight", inner_size, 4)
        self._add_random_tensor(f"{block}.ssm_conv1d.bias", inner_size)
        self._add_random_tensor(
            f"{block}.ssm_x.weight", time_step_rank + 2 * state_size, inner_size
        )
        self._add_random_tensor(f"{block}.ssm_dt.weight", inner_size, time_step_rank)
        self._add_random_tensor(f"{block}.ssm_dt.bias", inner_size)
        self.writer.add_tensor(f"{block}.ssm_a", -np.ones((inner_size, state_size), np.float32))
        self._add_random_tensor(f"{block}.ssm_d", inner_size)
        self._add_random_tensor(f"{block}.ssm_out.weight", width, inner_size)

    def _add_quantized_tensor(self, name, shape, scale, nonzero_row_count=None):
        row_pool = self._create_row_pool(shape[-1], scale)
        data = row_pool[self.rng.integers(len(row_pool), size=shape[:-1])]
        data[len(data) if nonzero_row_count is None else nonzero_row_count :] = 0
        self.writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[self.shape.stored])

    def _create_row_pool(self, width, scale):
        values = self.rng.standard_normal((509, width), np.float32) * np.float32(scale)
        return gguf.quantize(values, gguf.GGMLQuantizationType[self.shape.stored])
