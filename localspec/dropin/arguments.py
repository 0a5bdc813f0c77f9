"""Which of llama-cpp-python's arguments the engine supports, and their conversion."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import llama_cpp
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from localspec.config.sampling import Sampling

_SUPPORTED_INIT_ARGUMENTS = {
    *("n_ctx", "n_threads", "n_gpu_layers", "seed", "last_n_tokens_size", "verbose"),
    *("chat_format", "chat_handler", "spm_infill"),
    # Performance settings, for which the engine chooses its own values.
    *("n_batch", "n_ubatch", "n_threads_batch", "flash_attn", "swa_full", "no_perf"),
}
_SAMPLING_ARGUMENTS = (
    "temp",
    "top_p",
    "min_p",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_SUPPORTED_GENERATE_ARGUMENTS = {
    *(*_SAMPLING_ARGUMENTS, "top_k", "reset", "stopping_criteria", "grammar"),
    *("mirostat_tau", "mirostat_eta"),  # unused without mirostat_mode
}


def bind_arguments(method: Callable[..., Any], *arguments: Any, **options: Any) -> dict[str, Any]:
    """Map each parameter of `method`, a method of Llama, to its argument or its default."""
    call = inspect.signature(method).bind(None, *arguments, **options)
    call.apply_defaults()
    return {name: value for name, value in call.arguments.items() if name not in ("self", "kwargs")}


def find_unsupported_in_init(options: Mapping[str, Any]) -> list[str]:
    names = _find_unsupported(llama_cpp.Llama.__init__, options, _SUPPORTED_INIT_ARGUMENTS)
    if type(options["draft_model"]) is LlamaPromptLookupDecoding:  # the engine has prompt lookup
        names.remove("draft_model")
    if hasattr(options["chat_handler"], "clip_model_path"):
        names.append("a multimodal chat_handler")
    return names


def find_unsupported_in_generate(options: Mapping[str, Any]) -> list[str]:
    names = _find_unsupported(llama_cpp.Llama.generate, options, _SUPPORTED_GENERATE_ARGUMENTS)
    return [
        "logits_processor or logit_bias" if name == "logits_processor" else name for name in names
    ]


def build_sampling(options: Mapping[str, Any], seed: int, repeat_last_n: int) -> Sampling:
    """Only `top_k` follows the conventions of `Sampling.apply_options`.

    llama-cpp-python casts `seed` to uint32, and its `repeat_last_n=-1` disables the penalties.
    """
    seed %= 2**32
    return Sampling(
        **{name: options[name] for name in _SAMPLING_ARGUMENTS},
        repeat_last_n=repeat_last_n,
        seed=None if seed == llama_cpp.LLAMA_DEFAULT_SEED else seed,
    ).apply_options(top_k=options["top_k"])


def reads_logits(criteria: Any) -> bool:
    """Whether `stopping_criteria` may read the logits. The chat handlers' own do not."""
    if not criteria:
        return False
    functions = criteria if isinstance(criteria, list) else [criteria]
    return any(
        getattr(function, "__module__", "") != "llama_cpp.llama_chat_format"
        for function in functions
    )


def _find_unsupported(
    method: Callable[..., Any], options: Mapping[str, Any], supported: set[str]
) -> list[str]:
    """The parameters of `method` outside `supported` that `options` sets to a non-default value."""
    return [
        name
        for name, parameter in inspect.signature(method).parameters.items()
        if parameter.default is not parameter.empty
        and name not in supported
        and options[name] != parameter.default
    ]
