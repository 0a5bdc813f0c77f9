"""The settings that a user can change during a chat, with their text forms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from localspec.config.request import Request
from localspec.config.sampling import Sampling
from localspec.config.setup import Setup
from localspec.errors import UsageError
from localspec.store.catalog import normalize_tag, split_quant
from localspec.store.tags import find_quant

PLAIN = "plain"
"""The value of `accept` that disables speculation."""

_AUTO = ("auto",)
_AUTO_OR_MINUS_1 = ("auto", "-1")

EDITABLE_SETTINGS: dict[str, tuple[Callable[[str], object], tuple[str, ...]]] = {
    "model": (str, ()),
    "draft": (str, _AUTO_OR_MINUS_1),
    "accept": (str.lower, ()),
    "temp": (float, _AUTO),
    "top-k": (int, _AUTO),
    "top-p": (float, _AUTO),
    "min-p": (float, _AUTO),
    "repeat-penalty": (float, _AUTO),
    "presence-penalty": (float, _AUTO),
    "frequency-penalty": (float, _AUTO),
    "seed": (int, _AUTO_OR_MINUS_1),
    "max-tokens": (int, _AUTO_OR_MINUS_1),
    "context": (int, _AUTO_OR_MINUS_1),
    "reasoning": (lambda text: {"on": True, "off": False}[text.lower()], _AUTO_OR_MINUS_1),
}
"""Each setting's parser, and the keywords that reset it to its default."""

_SAMPLING_DEFAULTS = vars(Sampling())
_SETUP_FIELDS = frozenset(field.name for field in fields(Setup))


@dataclass(frozen=True)
class Settings:
    setup: Setup
    request: Request = Request(prompt=())  # noqa: RUF009
    """The options for every answer. Its prompt is empty, and its `accept` may be PLAIN."""

    @property
    def model(self) -> str:
        return str(self.setup.model)

    @property
    def draft(self) -> str | None:
        return None if self.setup.draft is None else str(self.setup.draft)

    @property
    def is_plain(self) -> bool:
        return self.request.accept == PLAIN

    def replace_fields(self, **values: Any) -> Settings:
        """Return a copy with new values for fields of `Setup`, `Request` or `Sampling`."""
        setup_values = {name: values.pop(name) for name in values.keys() & _SETUP_FIELDS}
        sampling_values = {name: values.pop(name) for name in values.keys() & _SAMPLING_DEFAULTS}
        values["sampling"] = replace(
            values.get("sampling", self.request.sampling), **sampling_values
        )
        return Settings(replace(self.setup, **setup_values), replace(self.request, **values))

    def format_value(self, name: str) -> str:
        """The setting `name` as text that `parse_value` accepts."""
        field_name = _to_field_name(name)
        if field_name in self.request.sampling.get_unset_fields():
            return "auto"
        value = (vars(self.setup) | vars(self.request) | vars(self.request.sampling))[field_name]
        if value is None or isinstance(value, bool):
            return {None: "auto", True: "on", False: "off"}[value]
        return f"{value:g}" if isinstance(value, float) else str(value)

    def parse_value(self, name: str, text: str) -> Settings:
        """Return a copy with the setting `name` parsed from `text`."""
        name = name.lower().lstrip("-").replace("_", "-")
        text = text.strip()
        if name == "quant":
            return self.replace_fields(model=f"{split_quant(self.model)[0]}:{normalize_tag(text)}")
        if name not in EDITABLE_SETTINGS:
            raise UsageError(f"there is no setting {name!r}; choose {', '.join(EDITABLE_SETTINGS)}")
        parser, reset_keywords = EDITABLE_SETTINGS[name]
        field_name = _to_field_name(name)
        try:
            if not text:
                raise ValueError
            is_reset = text.lower() in reset_keywords
            value = _SAMPLING_DEFAULTS.get(field_name) if is_reset else parser(text)
        except ValueError, KeyError:
            raise UsageError(f"{name} can't be {text!r}") from None
        if name == "model" and value != self.model:
            # The old draft model is unlikely to share the new target's vocabulary.
            return self.replace_fields(model=value, draft=None)
        return self.replace_fields(**{field_name: value})

    def parse_change(self, text: str) -> Settings:
        """Apply the argument of `/compare`: `plain`, a rule, a quantization, or `NAME VALUE`."""
        name, _, value = text.strip().partition(" ")
        if value:
            return self.parse_value(name, value)
        return self.parse_value("quant" if find_quant(name) else "accept", name)


def get_auto_values(model_defaults: Mapping[str, float]) -> dict[str, float]:
    """The value of each sampling setting when it is `auto`, by the setting's name."""
    values = vars(Sampling().resolve_defaults(model_defaults))
    return {
        name: value
        for name in EDITABLE_SETTINGS
        if (value := values.get(_to_field_name(name))) is not None
    }


def _to_field_name(setting_name: str) -> str:
    return setting_name.replace("-", "_")
