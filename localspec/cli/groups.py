"""Dataclasses of options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

import localspec
from localspec.cli import options
from localspec.config.sampling import MAX_DRAFT, Sampling

if TYPE_CHECKING:
    from localspec import Request, Setup


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter of `command` to Typer as separate options."""
    groups = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def invoke_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    signature = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    invoke_command.__signature__ = signature  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return invoke_command


@dataclass(frozen=True)
class ModelOptions:
    model: options.Model = None
    draft: options.Draft = None


@dataclass(frozen=True)
class HardwareOptions:
    context: options.Context = 0
    threads: options.Threads = -1
    gpu_layers: options.GpuLayers = None
    draft_gpu_layers: options.DraftGpuLayers = None
    kernels: options.Kernels = "auto"

    def build_setup(self, model: str | None, draft: str | None) -> Setup:
        """As in llama.cpp, `-c 0` selects the trained context."""
        return localspec.Setup(
            model=localspec.Setup.model if model is None else model,
            draft=draft,
            context=self.context or None,
            threads=options.parse_thread_count(self.threads),
            gpu_layers=self.gpu_layers,
            draft_gpu_layers=self.draft_gpu_layers,
            kernels=self.kernels,
        )


@dataclass(frozen=True)
class GenerationOptions:
    reasoning: options.Reasoning = "auto"
    max_tokens: options.MaxTokens = -1
    stop: options.Stop = None
    accept: options.Accept = "exact"
    plain: options.Plain = False
    max_draft: options.MaxDraft = MAX_DRAFT
    seed: options.Seed = -1
    temp: options.Temp = None
    top_k: options.TopK = None
    top_p: options.TopP = None
    min_p: options.MinP = None
    repeat_penalty: options.RepeatPenalty = None
    presence_penalty: options.PresencePenalty = Sampling.presence_penalty
    frequency_penalty: options.FrequencyPenalty = Sampling.frequency_penalty
    repeat_last_n: options.RepeatLastN = None

    @property
    def token_limit(self) -> int | None:
        return None if self.max_tokens in (-1, -2) else self.max_tokens

    def build_sampling(self) -> Sampling:
        values = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        return Sampling().apply_options(**values)

    def build_request(self, prompt: Any, **request_fields: Any) -> Request:
        from localspec.engine.validation import validate_request

        request = localspec.Request(
            prompt,
            max_tokens=self.token_limit,
            sampling=self.build_sampling(),
            accept=self.accept,
            stop=self.stop or (),
            reasoning=options.REASONING[self.reasoning],
            max_draft=0 if self.plain else self.max_draft,
            **request_fields,
        )
        return validate_request(request)
