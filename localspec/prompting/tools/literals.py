"""Arguments as literals that resemble JSON: Gemma 4's `{city:<|"|>Oslo<|"|>}`, and LFM2's
`(city='Oslo')`, which is Python."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from localspec.config.forms import ANY_TEXT, Either, Form, Regex, Repeated, Series, Through
from localspec.prompting.detokenizer import find_first_marker
from localspec.prompting.tools.arguments import CallArgumentParser, to_json
from localspec.prompting.tools.patterns import (
    BOUNDED_WHITESPACE,
    build_delimiter_pattern,
    escape_regex,
)
from localspec.prompting.tools.schemas import (
    ArgumentSchema,
    PropertyKey,
    SchemaNode,
    build_members,
    has_joint_keywords,
)
from localspec.prompting.tools.strings import build_raw_pattern

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
MAX_DEPTH = 6
"""A value that is nested deeper is constrained as JSON."""
MAX_UNROLLED_ITEMS = 64
"""An array with larger bounds is constrained as JSON."""

_WHITESPACE = Regex(BOUNDED_WHITESPACE)
_COMMA = Regex(f"{BOUNDED_WHITESPACE},")
_SINGLE_QUOTED = r"'(?:[^'\\]|\\(?s:.))*'"
_STRING_PATTERN = re.compile(rf'"(?:[^"\\]|\\(?s:.))*"|{_SINGLE_QUOTED}')
_KEY_PATTERN = re.compile(r"[^:=})]+(?=[:=})])")
_WORD_PATTERN = re.compile(r"[^,\]})]+(?=[,\]})])")
_NUMBER_PATTERN = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class LiteralNotation:
    brackets: str
    """The two characters around the arguments."""
    assignment: str
    quote: str = ""
    """The delimiter of raw strings. Without one, strings are quoted as in Python."""

    @property
    def first_character(self) -> str:
        return self.brackets[0]

    @property
    def markers(self) -> Sequence[str]:
        return [self.quote]

    def build_form(self, document: ArgumentSchema) -> Form:
        builder = LiteralGrammar(self.quote, document)
        build_object = partial(
            builder.build_object, brackets=self.brackets, assignment=self.assignment
        )
        return Either([build_object(branch, 0) for branch in document.list_objects()])

    def create_parser(self, document: ArgumentSchema) -> CallArgumentParser:
        return LiteralParser(self.quote)

    def format_arguments(self, arguments: dict[str, Any]) -> str:
        members = (key + self.assignment + to_json(value) for key, value in arguments.items())
        return self.brackets[0] + ", ".join(members) + self.brackets[1]


def build_constant_pattern(branch: SchemaNode) -> str | None:
    """For a boolean or null: the regex of its values, as JSON and as Python literals."""
    if not (values := {"boolean": [True, False], "null": [None]}.get(branch["type"])):
        return None
    return f"(?:{'|'.join(f'{to_json(value)}|{value}' for value in branch.get('enum', values))})"


class LiteralGrammar:
    """Builds the forms of values in `document`. Strings are raw between two `quote`s or, if
    `quote` is empty, Python literals."""

    def __init__(self, quote: str, document: ArgumentSchema) -> None:
        self._quote = quote
        self._document = document
        self._forms: dict[tuple[str, int], Form] = {}

    def build_object(
        self, branch: SchemaNode, depth: int, brackets: str = "{}", assignment: str = ":"
    ) -> Form:
        def build_member(key: PropertyKey, schema: object) -> Form:
            key_pattern = f"{BOUNDED_WHITESPACE}(?:{self._build_key(key)})"
            head = Regex(key_pattern + build_delimiter_pattern(assignment))
            return Series([head, self.build_value(schema, depth + 1)])

        opening, closing = (Regex(build_delimiter_pattern(bracket)) for bracket in brackets)
        return Series([opening, build_members(branch, build_member, _COMMA), closing])

    def _build_key(self, key: PropertyKey) -> str:
        """A key is bare, or in any of the quotes that it doesn't contain."""
        forbidden = {"": "\"'<:=,()[]{} \t\r\n", '"': '"\\', "'": "'\\"}
        forbidden |= {self._quote: "<"} if self._quote else {}
        patterns = {
            escape_regex(quote): key.build_pattern(characters)
            for quote, characters in forbidden.items()
        }
        choices = [quote + pattern + quote for quote, pattern in patterns.items() if pattern]
        return "|".join(choices) or escape_regex(to_json(key.name))

    def build_value(self, schema: object, depth: int) -> Form:
        if (cache_key := (repr(schema), depth)) not in self._forms:
            branches = self._document.list_branches(schema) or [{"type": "null"}]
            choices = [self._build_branch(branch, depth) for branch in branches]
            self._forms[cache_key] = Series([_WHITESPACE, Either(choices)])
        return self._forms[cache_key]

    def _build_branch(self, branch: SchemaNode, depth: int) -> Form:
        form: Form | None = None
        if constant := build_constant_pattern(branch):
            form = Regex(constant)
        elif branch["type"] == "string":
            form = self._build_string(branch)
        elif depth < MAX_DEPTH and "enum" not in branch:
            if branch["type"] == "array":
                form = self._build_array(branch, depth)
            elif branch["type"] == "object" and not has_joint_keywords(branch):
                form = self.build_object(branch, depth)
        return form or self._document.build_json(branch)

    def _build_string(self, branch: SchemaNode) -> Form | None:
        if (pattern := build_raw_pattern(branch)) is None:
            return None
        if self._quote:
            return Series([self._quote, Through(self._quote, pattern)])
        if pattern == ANY_TEXT:
            return Regex(_STRING_PATTERN.pattern)
        return Either([Series(["'", Through("'", pattern)]), self._document.build_json(branch)])

    def _build_array(self, branch: SchemaNode, depth: int) -> Form | None:
        prefix_schemas = branch.get("prefixItems", [])
        item_schema = branch.get("items", True)
        min_items = branch.get("minItems", 0)
        max_items = (
            len(prefix_schemas)
            if item_schema is False and isinstance(prefix_schemas, list)
            else None
        )
        max_items = branch.get("maxItems", max_items)
        if (
            not isinstance(prefix_schemas, list)
            or not isinstance(min_items, int)
            or isinstance(item_schema, list)
        ):
            return None
        unrolled_count = max(min_items, len(prefix_schemas), 1) if max_items is None else max_items
        if not isinstance(unrolled_count, int) or unrolled_count > MAX_UNROLLED_ITEMS:
            return None
        item = self.build_value(item_schema, depth + 1)
        items: Form = Repeated(Series([_COMMA, item])) if max_items is None else ""
        for index in reversed(range(unrolled_count)):
            value = (
                self.build_value(prefix_schemas[index], depth + 1)
                if index < len(prefix_schemas)
                else item
            )
            items = Series([_COMMA if index else "", value, items])
            items = items if index < min_items else Either([items, ""])
        return Series(["[", items, Regex(build_delimiter_pattern("]"))])


class LiteralParser:
    """Converts a bracketed literal to JSON. It also parses JSON itself."""

    def __init__(self, quote: str = "") -> None:
        self.is_done = False
        self._quote = quote
        self._closing_brackets: list[str] = []
        self._expects_key = self._in_raw_string = False

    def parse_chunk(self, text: str) -> tuple[int, str]:
        index = 0
        parts = []
        while index < len(text) and not self.is_done:
            end, part = self._parse_token(text, index)
            if end == index:
                break
            index = end
            parts.append(part)
        return index, "".join(parts)

    def _parse_token(self, text: str, index: int) -> tuple[int, str]:
        """The end of the token at `index`, and its JSON. An incomplete token ends at `index`."""
        character = text[index]
        quote = self._quote
        if quote and text.startswith(quote, index):
            self._in_raw_string = not self._in_raw_string
            return index + len(quote), '"'
        if self._in_raw_string:
            end = find_first_marker(text, [quote], index)
            return end, to_json(text[index:end])[1:-1]
        if character.isspace() or character in "{([})],:=":
            return index + 1, self._parse_punctuation(character)
        if character in "\"'":
            match = _STRING_PATTERN.match(text, index)
            return (match.end(), _convert_string(match[0])) if match else (index, "")
        if not (match := (_KEY_PATTERN if self._expects_key else _WORD_PATTERN).match(text, index)):
            return index, ""
        word = match[0].rstrip()
        is_constant = word in PYTHON_CONSTANTS or word in PYTHON_CONSTANTS.values()
        is_string = self._expects_key or not (is_constant or _NUMBER_PATTERN.fullmatch(word))
        return match.end(), to_json(word) if is_string else PYTHON_CONSTANTS.get(word, word)

    def _parse_punctuation(self, character: str) -> str:
        if character.isspace():
            return ""
        if character in "{([":
            self._expects_key = character == "{" or (
                character == "(" and not self._closing_brackets
            )
            self._closing_brackets.append("}" if self._expects_key else "]")
            return "{" if self._expects_key else "["
        if character in "})]":
            self.is_done = len(self._closing_brackets) <= 1
            return self._closing_brackets.pop() if self._closing_brackets else ""
        self._expects_key = character == "," and self._closing_brackets[-1:] == ["}"]
        return ", " if character == "," else ": "


def _convert_string(literal: str) -> str:
    """Convert a quoted Python string to JSON. An unknown escape keeps its backslash."""

    def convert_escape(match: re.Match[str]) -> str:
        return match[1] or to_json("'" if match[0] == r"\'" else match[0])[1:-1]

    pattern = r"""(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\'|["\\\x00-\x1f]"""
    return f'"{re.sub(pattern, convert_escape, literal[1:-1])}"'
