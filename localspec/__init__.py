"""Speculative decoding for quantized GGUF models. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from localspec.config.messages import Message, Tool, ToolCall
from localspec.config.request import Request
from localspec.config.sampling import Sampling
from localspec.config.setup import Setup
from localspec.errors import ContextError, LocalspecError, ModelError, UsageError

if TYPE_CHECKING:
    from localspec.decoding.tokens import Token
    from localspec.engine.engine import Engine
    from localspec.engine.outputs import Piece, Result, Stats

__all__ = [
    "ContextError",
    "Engine",
    "LocalspecError",
    "Message",
    "ModelError",
    "Piece",
    "Request",
    "Result",
    "Sampling",
    "Setup",
    "Stats",
    "Token",
    "Tool",
    "ToolCall",
    "UsageError",
]


_LAZY_MODULES = {
    "Engine": "engine.engine",
    "Piece": "engine.outputs",
    "Result": "engine.outputs",
    "Stats": "engine.outputs",
    "Token": "decoding.tokens",
}


def __getattr__(name: str) -> Any:
    """These names load NumPy and llama.cpp, which `localspec --help` must not wait for."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'localspec' has no attribute {name!r}")
    return getattr(import_module(f"localspec.{_LAZY_MODULES[name]}"), name)
