"""The plugin API: four hooks, the types in their signatures, and plugin discovery.

A plugin is a module named by an entry point in the group `localspec`, with functions that are
named after the hooks and marked `@hookimpl`. The built-in plugins have no other access.
"""

import pathlib
from collections.abc import Callable, Mapping, Sequence
from ctypes import CDLL
from dataclasses import dataclass
from functools import cache
from typing import Protocol, runtime_checkable

import pluggy

from localspec.config.forms import (
    Either,
    Form,
    Gbnf,
    Json,
    Permutation,
    Regex,
    Repeated,
    Series,
    Through,
)
from localspec.decoding.grammar import Mask, MaskRefiner, Matcher
from localspec.decoding.prefix import shared_prefix
from localspec.decoding.protocols import (
    DEFAULT_KNEE,
    Drafter,
    Fork,
    Guess,
    Learner,
    Path,
    Propose,
    Rule,
    Scorer,
)
from localspec.decoding.sampling import Logits, Row
from localspec.errors import UsageError
from localspec.system.files import open_atomic
from localspec.system.ggml import GgmlBindings
from localspec.system.threads import run_in_thread

__all__ = [
    "CacheConverter",
    "Coverage",
    "DraftModel",
    "Drafter",
    "Either",
    "Fork",
    "Form",
    "Gbnf",
    "GgmlBindings",
    "Grammars",
    "Guess",
    "Host",
    "Json",
    "Kernels",
    "Learner",
    "Lexicon",
    "Logits",
    "Mask",
    "MaskRefiner",
    "Matcher",
    "Path",
    "Permutation",
    "Propose",
    "Regex",
    "Repeated",
    "Row",
    "Rule",
    "RuleFactory",
    "Scorer",
    "Series",
    "Through",
    "Unavailable",
    "UsageError",
    "hookimpl",
    "open_atomic",
    "run_in_thread",
    "shared_prefix",
]

hookimpl = pluggy.HookimplMarker("localspec")
hookspec = pluggy.HookspecMarker("localspec")

type RuleFactory = Callable[[Sequence[str]], Rule]
"""Builds a rule from the arguments of `--accept name:a:b`, or raises ValueError with its usage."""


@dataclass(frozen=True)
class DraftModel:
    """A loaded draft model, whose logits are indexed by the target's token IDs."""

    scorer: Scorer
    cost: float
    """The expected latency of its forward pass, relative to the target's."""


@dataclass(frozen=True)
class Host:
    """The ggml libraries and the model's settings, for a kernel plugin."""

    ggml_base: CDLL
    ggml_cpu: CDLL
    threads: int
    cache: pathlib.Path
    """The cache directory. It may be missing, and may be emptied at any time."""
    stamp: str
    """A cache key for the model's files, which changes when they are modified."""
    keep_weights: bool = True
    """Whether a copy of the weights may be added to the cache."""
    like_ggml: bool = False
    """Whether to quantize activations as ggml does, so that quality metrics match llama.cpp's."""


@dataclass(frozen=True)
class Coverage:
    """Which of a model's matmul and attention nodes a kernel plugin runs."""

    tuned: tuple[str, ...] = ()
    """The kinds of node that run on the plugin's kernels."""
    left: tuple[str, ...] = ()
    """The kinds of node that fall back to ggml's kernels, each with the reason."""
    knee: float = DEFAULT_KNEE
    """The batch size at which a forward pass turns from memory-bound to compute-bound."""

    @property
    def bit_exact(self) -> bool:
        """Whether a token's logits are the same in a batch of any size."""
        return bool(self.tuned) and not self.left


class Kernels(Protocol):
    """Replaces some of ggml's CPU kernels for one model."""

    @property
    def name(self) -> str: ...

    @property
    def callback(self) -> tuple[int, int]:
        """The addresses for a context's `cb_eval` and `cb_eval_user_data`."""

    def handles(self, weight_type: str) -> bool:
        """Whether its matmul supports weights of this ggml type, such as "Q4_0"."""

    def adopt(self, trace: Callable[[], None]) -> Coverage:
        """Attach to a new context. `trace` passes one graph to `callback` without computing it.

        A model has one context at a time: the previous one is freed before this call.
        """

    def close(self) -> None:
        """Called when the model has been freed."""


@runtime_checkable
class CacheConverter(Protocol):
    """Optional methods of Kernels, which preserve the KV cache's contents when it is resized."""

    def export_cache(self) -> None:
        """Rewrite the context's KV cache in ggml's layout, just before the context is freed."""

    def import_cache(self, cell_count: int) -> None:
        """Rewrite the first `cell_count` cells of a new context's KV cache from ggml's layout."""


@dataclass(frozen=True)
class Unavailable:
    """The reason that a plugin's kernels can't be used."""

    reason: str


class Lexicon(Protocol):
    """A model's vocabulary and tokenizer, for a grammar backend."""

    def pieces(self) -> list[bytes]:
        """The output bytes of each token, by ID. No grammar matches a token with none."""

    def stops(self) -> list[int]:
        """The IDs of the stop tokens."""

    def encode(self, text: str) -> list[int]: ...


class Grammars(Protocol):
    """A backend for constrained decoding. A Form is a constraint on the output."""

    def check(self, form: Form) -> None:
        """Raise a UsageError that names any part of `form` that can't be enforced."""

    def compiler(self, lexicon: Lexicon) -> Callable[[Form], Matcher]:
        """Build a grammar compiler for `lexicon`. It is cached for the model's lifetime."""


class Hooks(Protocol):
    @hookspec
    def localspec_drafters(self, draft: DraftModel | None) -> Sequence[Drafter]:
        """New drafters for one target."""

    @hookspec
    def localspec_rules(self) -> Mapping[str, RuleFactory]:
        """Acceptance rules, by the name that `--accept` takes."""

    @hookspec
    def localspec_kernels(self, host: Host) -> Kernels | Unavailable:
        """Kernels for one model that runs entirely on the CPU."""

    @hookspec
    def localspec_grammars(self) -> Grammars:
        """The backend that compiles JSON Schemas, regexes and grammars."""


def find_drafters(draft: DraftModel | None) -> list[Drafter]:
    return [
        drafter
        for drafters in _load_hooks().localspec_drafters(draft=draft)
        for drafter in drafters
    ]


def find_rule(accept: str) -> Rule:
    """The rule for a value of `--accept`, such as `top-k:3`."""
    factories = {
        name: factory
        for rules in _load_hooks().localspec_rules()
        for name, factory in rules.items()
    }
    name, *arguments = accept.strip().lower().split(":")
    if name not in factories:
        raise UsageError(f"unknown acceptance rule {accept!r}; choose {', '.join(factories)}")
    try:
        rule: Rule = factories[name](arguments)
    except ValueError as error:
        raise UsageError(f"bad acceptance rule {accept!r}: {error}") from error
    return rule


def get_rule_notice(accept: str, *, has_draft: bool) -> str | None:
    """A notice if the rule `accept` has no effect because no draft model is loaded."""
    if has_draft or not getattr(find_rule(accept), "needs_draft_model", False):
        return None
    return f"{accept} applies only to a draft model's tokens; with none loaded, it acts as exact"


def find_kernels(host: Host) -> Kernels | Unavailable:
    candidates: list[Kernels | Unavailable] = _load_hooks().localspec_kernels(host=host)
    candidates.sort(key=lambda candidate: isinstance(candidate, Unavailable))
    return candidates[0] if candidates else Unavailable("no kernel plugin is installed")


def find_grammars() -> Grammars:
    backends: list[Grammars] = _load_hooks().localspec_grammars()
    if not backends:
        raise UsageError("no grammar plugin is installed; install localspec again")
    return backends[0]


@cache
def _load_hooks() -> pluggy.HookRelay:
    plugins = pluggy.PluginManager("localspec")
    plugins.add_hookspecs(Hooks)
    plugins.load_setuptools_entrypoints("localspec")
    return plugins.hook
