"""The messages between the UI process and the worker process."""

from collections.abc import Mapping
from dataclasses import dataclass

from localspec.chat.conversation import GenerationInfo, TokenInfo
from localspec.chat.settings import Settings
from localspec.config.messages import Message


@dataclass(frozen=True)
class ChatJob:
    """Load `settings.setup` unless it is loaded. Then, if there are `messages`, answer them."""

    settings: Settings
    system: str | None = None
    messages: tuple[Message, ...] = ()
    """They include their reasoning, which the chat template may omit."""
    first_index: int = 0
    """The index of the oldest message in the previous answer's prompt."""
    previous_max_context: int = 0
    """The previous answer's context limit. Under a larger one, `first_index` is reset to 0."""


@dataclass(frozen=True)
class ProgressUpdate:
    task: str
    fraction_done: float | None = None
    """None marks the start of a model load."""


@dataclass(frozen=True)
class ModelReady:
    model: str
    backend: str
    max_context: int
    lossy: bool
    cpu_saturated: bool
    """Whether the engine's threads use every logical core, so that rendering slows them."""
    notices: tuple[str, ...]
    sampling_defaults: Mapping[str, float]


@dataclass(frozen=True)
class OutputDelta:
    """New tokens and text of an answer, with its cumulative statistics."""

    generation: GenerationInfo
    tokens: tuple[TokenInfo, ...] = ()
    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True)
class JobFinished:
    error: str | None = None


type WorkerEvent = ProgressUpdate | ModelReady | OutputDelta | JobFinished
