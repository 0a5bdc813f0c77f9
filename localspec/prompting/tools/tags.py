"""Arguments with a tag for each parameter, as Qwen3-Coder, GLM and DeepSeek V3.2 write them.

A string is raw text between its tags. Any other value is JSON, or Python's True, False or None.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from localspec.config.forms import ANY_TEXT, Either, Form, Regex, Series, Through
from localspec.prompting.detokenizer import find_first_marker
from localspec.prompting.tools.arguments import CallArgumentParser, parse_json, to_json
from localspec.prompting.tools.literals import (
    PYTHON_CONSTANTS,
    LiteralGrammar,
    LiteralParser,
    build_constant_pattern,
)
from localspec.prompting.tools.patterns import (
    BOUNDED_WHITESPACE,
    NAME_PLACEHOLDER,
    build_delimiter_pattern,
    escape_regex,
)
from localspec.prompting.tools.schemas import (
    ArgumentSchema,
    PropertyKey,
    SchemaNode,
    build_members,
    get_additional_properties,
    get_json_type,
    get_properties,
)
from localspec.prompting.tools.strings import build_raw_pattern

_OUTSIDE_STRINGS = r"""(?:[^"']|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')*?"""


@dataclass(frozen=True)
class TagNotation:
    """A parameter is: before_key, its name, after_key, its value, after_value."""

    before_key: str
    after_key: str
    after_value: str
    after_json_key: str | None = None
    """Replaces `after_key` before a value that is not a string, if the format marks those."""
    has_python_values: bool = False
    """Whether the template writes arrays and objects as Python does."""

    first_character = "<"

    @property
    def markers(self) -> Sequence[str]:
        return [self.before_key, self.after_key, self.after_value]

    @property
    def terminator(self) -> str:
        return self.after_value.lstrip()

    @property
    def padding(self) -> tuple[str, str]:
        """The whitespace before and after a value that is not part of it."""
        leading = self.after_key[len(self.after_key.rstrip()) :]
        return leading, self.after_value.removesuffix(self.terminator)

    def build_key_pattern(
        self, key_pattern: str, *, is_string: bool, whitespace: str = BOUNDED_WHITESPACE
    ) -> str:
        after_key = self.after_key if is_string else self.after_json_key or self.after_key
        return build_delimiter_pattern(
            self.before_key + NAME_PLACEHOLDER + after_key, key_pattern, whitespace
        )

    def build_form(self, document: ArgumentSchema) -> Form:
        def build_member(key: PropertyKey, schema: object) -> Form:
            name = key.build_pattern('"<> \t\r\n') or escape_regex(key.name or "")
            branches = document.list_branches(schema) or [{"type": "null"}]
            if not self.after_json_key and _accepts_any_string(branches):
                branches = [{"type": "string"}]  # raw text includes every other value
            heads = {
                is_string: Regex(self.build_key_pattern(name, is_string=is_string))
                for is_string in (True, False)
            }
            return Either(
                [
                    Series([heads[branch["type"] == "string"], self._build_value(document, branch)])
                    for branch in branches
                ]
            )

        return Either([build_members(branch, build_member) for branch in document.list_objects()])

    def create_parser(self, document: ArgumentSchema) -> CallArgumentParser:
        return _TagParser(self, document)

    def format_arguments(self, arguments: dict[str, Any]) -> str:
        def format_value(value: object) -> str:
            if isinstance(value, str):
                return self.after_key + value
            return (self.after_json_key or self.after_key) + to_json(value)

        parameters = arguments.items()
        return "".join(
            self.before_key + key + format_value(value) + self.after_value
            for key, value in parameters
        )

    def _build_value(self, document: ArgumentSchema, branch: SchemaNode) -> Form:
        leading, trailing = map(escape_regex, self.padding)
        if branch["type"] == "string" and (pattern := build_raw_pattern(branch)):
            if pattern == ANY_TEXT:
                return Through(self.terminator)
            # An optional newline would count towards minLength.
            leading = leading if "minLength" in branch else f"(?:{leading})?"
            return Through(self.terminator, f"{leading}{pattern}(?:{trailing})?")
        if constant := build_constant_pattern(branch):
            return Through(self.terminator, BOUNDED_WHITESPACE + constant + BOUNDED_WHITESPACE)
        end = Regex(BOUNDED_WHITESPACE + escape_regex(self.terminator))
        if self.has_python_values and branch["type"] in ("array", "object"):
            return Series([LiteralGrammar("", document).build_value(branch, 0), end])
        return Series([Regex(BOUNDED_WHITESPACE), document.build_json(branch), end])


class _TagParser:
    def __init__(self, notation: TagNotation, document: ArgumentSchema) -> None:
        self.is_done = False
        self._notation = notation
        self._document = document
        self._separator = "{"
        self._string_key_pattern, self._json_key_pattern = (
            re.compile(
                notation.build_key_pattern(r"([^<>\n]+?)", is_string=is_string, whitespace=r"\s*")
            )
            for is_string in (True, False)
        )
        self._branches: list[SchemaNode] | None = None
        """The schema branches of the current value; None between parameters."""
        self._in_string = False

    def parse_chunk(self, text: str) -> tuple[int, str]:
        if self._branches is None:
            return self._parse_key(text)
        if self._in_string:
            return self._parse_string(text)
        return self._parse_value(text, self._branches)

    def _parse_key(self, text: str) -> tuple[int, str]:
        opening = self._notation.before_key.lstrip()
        if not opening.startswith(text.lstrip()[: len(opening)]):
            self.is_done = True
            return 0, "{}" if self._separator == "{" else "}"
        leading = self._notation.padding[0]
        match = self._string_key_pattern.match(text) or self._json_key_pattern.match(text)
        if not match or len(text) < match.end() + len(leading):
            return 0, ""
        key = match[1].strip()
        branches = self._list_branches(key)
        if self._notation.after_json_key:
            is_string = match.re is self._string_key_pattern
            branches = [branch for branch in branches if (branch["type"] == "string") == is_string]
        self._branches = branches
        self._in_string = bool(branches) and all(map(_is_raw_string, branches))
        opening_quote = '"' if self._in_string else ""
        key_json = f"{self._separator}{to_json(key)}: {opening_quote}"
        self._separator = ", "
        end = match.end()
        if text.startswith(leading, end):
            end += len(leading)
        return end, key_json

    def _list_branches(self, key: str) -> list[SchemaNode]:
        objects = self._document.list_objects()
        schemas = [
            get_properties(branch)[key] for branch in objects if key in get_properties(branch)
        ]
        schemas = schemas or [get_additional_properties(branch) or True for branch in objects]
        return self._document.list_branches({"anyOf": schemas})

    def _parse_string(self, text: str) -> tuple[int, str]:
        """A value that can only be a string is streamed before its terminator arrives."""
        terminators = self._notation.after_value, self._notation.terminator
        end = find_first_marker(text, terminators)
        content = to_json(text[:end])[1:-1]
        for terminator in terminators:
            if text.startswith(terminator, end):
                self._branches = None
                return end + len(terminator), content + '"'
        return end, content

    def _parse_value(self, text: str, branches: list[SchemaNode]) -> tuple[int, str]:
        if self._notation.terminator not in text:
            return 0, ""
        is_raw = any(map(_is_raw_string, branches))
        is_json = not is_raw and text.lstrip().startswith(('"', "[", "{"))
        pattern = (
            f"({_OUTSIDE_STRINGS if is_json else '.*?'}){escape_regex(self._notation.terminator)}"
        )
        if not (match := re.match(pattern, text, re.DOTALL)):
            return 0, ""
        self._branches = None
        value = match[1].removesuffix(self._notation.padding[1])
        return match.end(), _convert_value(value, branches)


def _is_raw_string(branch: SchemaNode) -> bool:
    return branch["type"] == "string" and build_raw_pattern(branch) is not None


def _accepts_any_string(branches: Sequence[SchemaNode]) -> bool:
    return any(
        branch["type"] == "string" and build_raw_pattern(branch) == ANY_TEXT for branch in branches
    )


def _convert_value(text: str, branches: Sequence[SchemaNode]) -> str:
    """The JSON of `text`. Where a string is allowed, `text` is one unless it parses as another
    allowed type."""
    types = {branch["type"] for branch in branches}
    accepted_types = types | ({"integer"} if "number" in types else set())
    if any(map(_is_raw_string, branches)):
        accepted_types.remove("string")
    literal = text.strip()
    candidates = [PYTHON_CONSTANTS.get(literal, literal)]
    if literal.startswith(("[", "{")) and ("'" in literal or "string" not in types):
        length, converted = LiteralParser().parse_chunk(literal)
        candidates += [converted] if length == len(literal) else []
    is_enum_value = any(
        text in branch.get("enum", ()) for branch in branches if branch["type"] == "string"
    )
    for candidate in () if is_enum_value else candidates:
        with suppress(ValueError):
            if get_json_type(parse_json(candidate)) in accepted_types or "string" not in types:
                return candidate
    return to_json(text)
