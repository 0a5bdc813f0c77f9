"""The notation of a call's arguments, and the most common one: a JSON object."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from localspec.config.forms import Form, Json, Regex, Series
from localspec.prompting.tools.patterns import BOUNDED_WHITESPACE
from localspec.prompting.tools.schemas import ArgumentSchema


class CallArgumentParser(Protocol):
    """Converts the arguments of one call to JSON as they stream."""

    is_done: bool

    def parse_chunk(self, text: str) -> tuple[int, str]:
        """Return the number of characters consumed from `text`, and their JSON. The caller passes
        the remainder again with the next chunk."""


class ArgumentNotation(Protocol):
    """How a format writes a call's arguments: their grammar, parser and formatter."""

    @property
    def first_character(self) -> str:
        """The first character of the arguments, after any whitespace."""

    @property
    def markers(self) -> Sequence[str]:
        """Its delimiters, which may contain control tokens."""

    def build_form(self, document: ArgumentSchema) -> Form: ...

    def create_parser(self, document: ArgumentSchema) -> CallArgumentParser: ...

    def format_arguments(self, arguments: dict[str, Any]) -> str: ...


@dataclass(frozen=True)
class JsonNotation:
    first_character = "{"
    markers = ()

    def build_form(self, document: ArgumentSchema) -> Form:
        return Series([Regex(BOUNDED_WHITESPACE), Json(document.root, document.strict)])

    def create_parser(self, document: ArgumentSchema) -> CallArgumentParser:
        return JsonObjectParser()

    def format_arguments(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)


class JsonObjectParser:
    """Finds where a JSON object ends."""

    def __init__(self) -> None:
        self._depth = 0
        self.is_done = self._in_string = self._in_escape = False

    def parse_chunk(self, text: str) -> tuple[int, str]:
        start = 0 if self._depth else len(text) - len(text.lstrip())
        for index, character in enumerate(text[start:], start):
            if self._in_escape:
                self._in_escape = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._in_escape = character == "\\"
            else:
                if character == "{":
                    self._depth += 1
                elif character == "}":
                    self._depth -= 1
                if not self._depth:
                    self.is_done = True
                    return index + 1, text[start : index + 1]
        return len(text), text[start:]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> Any:
    """Raise ValueError unless `text` is standard JSON of limited nesting depth."""
    from pydantic_core import from_json

    return from_json(text.encode(errors="replace"), allow_inf_nan=False)
