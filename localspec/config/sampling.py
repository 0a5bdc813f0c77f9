"""Sampling parameters. They are separate from the sampler, which imports NumPy."""

import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from localspec.errors import UsageError

MAX_DRAFT = 31
"""The maximum number of draft tokens in one forward pass."""


class DefaultFloat(float):
    """llama.cpp's default for a field that the caller did not set."""


class DefaultInt(int):
    """llama.cpp's default for a field that the caller did not set."""


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters, under llama.cpp's names. `temp` is the temperature.

    A field that is not set takes the model's `general.sampling.*` value, else llama.cpp's default.
    """

    temp: float = DefaultFloat(0.8)
    top_k: int = DefaultInt(40)
    top_p: float = DefaultFloat(0.95)
    min_p: float = DefaultFloat(0.05)
    repeat_penalty: float = DefaultFloat(1.0)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = DefaultInt(64)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("temp", 0 <= self.temp <= 1000, "between 0 and 1000"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("repeat_penalty", 0.01 <= self.repeat_penalty <= 100, "between 0.01 and 100"),
            ("presence_penalty", abs(self.presence_penalty) <= 100, "between -100 and 100"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 100, "between -100 and 100"),
            ("repeat_last_n", self.repeat_last_n >= 0, "0 or more"),
            ("seed", 0 <= (self.seed or 0) < 2**64, "between 0 and 2^64 - 1"),
        ):
            if not is_valid:
                option = name.replace("_", "-")
                raise UsageError(f"{option} must be {expected}, not {getattr(self, name)}")

    def get_unset_fields(self) -> list[str]:
        """The names of the fields that a model's metadata may override."""
        return [
            name
            for name, value in vars(self).items()
            if isinstance(value, DefaultFloat | DefaultInt)
        ]

    def resolve_defaults(self, model_defaults: Mapping[str, float]) -> Sampling:
        """Set every unset field, from `model_defaults` or else to llama.cpp's default."""
        # `real` converts a default to a plain float or int.
        values = {name: getattr(self, name).real for name in self.get_unset_fields()}
        values |= {name: model_defaults[name] for name in values.keys() & model_defaults.keys()}
        return replace(self, **values)

    def apply_options(self, **options: Any) -> Sampling:
        """Override fields with values in llama.cpp's conventions. None leaves a field as it is.

        A negative `top_k` disables it, `repeat_last_n=-1` is the whole context, and `seed=-1` is
        a random seed.
        """
        values = {name: value for name, value in options.items() if value is not None}
        if values.get("top_k", 0) < 0:
            values["top_k"] = 0
        if values.get("repeat_last_n") == -1:
            values["repeat_last_n"] = sys.maxsize
        if values.get("seed") == -1:
            values["seed"] = None
        return replace(self, **values)

    def resolve_seed(self) -> Sampling:
        """Return these parameters with a random `seed` if it is None."""
        return replace(self, seed=secrets.randbits(32)) if self.seed is None else self
