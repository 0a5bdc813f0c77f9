"""Translates a JSON Schema to Lark rules.

llguidance's own compiler fixes the order of properties, rounds integers to doubles and allows
numbers of unbounded length, so it is used only for strings with a pattern or format.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any

from localspec_grammar.limits import MAX_RULES, require_count_limit
from localspec_grammar.numbers import Number, build_number_terminal
from localspec_grammar.permutation import build_permutation_rules
from localspec_grammar.scalars import Constant, UnsatisfiableError
from localspec_grammar.schema import SchemaDocument, serialize_schema
from localspec_grammar.shapes import Array, Conjunction, Object, Shape, ShapeGraph
from localspec_grammar.strings import (
    String,
    build_key_terminal,
    build_literal_terminal,
    build_string_subgrammar,
    build_string_terminal,
)

PADDING = r"/[ \t\r\n]{1,4}/?"
"""Whitespace around a top-level value. It is bounded because a model may emit it indefinitely."""

_PUNCTUATION = (
    r"SPACE: /[ \t\r\n]{0,80}/ & /[ \t\r]*(\n[ \t\r]*){0,3}/",
    'OPEN_OBJECT: "{" SPACE',
    'CLOSE_OBJECT: SPACE "}"',
    'OPEN_ARRAY: "[" SPACE',
    'CLOSE_ARRAY: SPACE "]"',
    'COLON: SPACE ":" SPACE',
    'COMMA: SPACE "," SPACE',
)
"""Whitespace belongs to the punctuation, so a value never begins or ends with it."""


def translate_schema(schema: Mapping[str, Any], strict: bool) -> tuple[str, tuple[str, ...]]:
    """Return an expression for the root, and its rules. Names are derived from content, so the
    rules of several schemas can be merged as a set."""
    return _translate_text(serialize_schema(schema), strict)


@lru_cache(256)
def _translate_text(text: str, strict: bool) -> tuple[str, tuple[str, ...]]:
    schema = json.loads(text)
    graph = ShapeGraph(SchemaDocument(schema, strict))
    if not graph.is_satisfiable(graph.root):
        if not strict:
            return translate_schema({"type": "object"} if "properties" in schema else {}, strict)
        reason = graph.conflicts[0] if graph.conflicts else "every value would be infinite"
        raise UnsatisfiableError(f"no value satisfies it: {reason}")
    writer = _RuleWriter(graph, prefix=f"json_{_hash_text(f'{strict}{text}')}")
    root = writer.write_grammar()
    graph.require_exclusive_unions()
    return root, (*_PUNCTUATION, *writer.terminals, *writer.rules)


class _RuleWriter:
    def __init__(self, graph: ShapeGraph, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self._value_names: dict[Conjunction, str] = {}
        self._container_names: dict[Array | Object, str] = {}
        self._queue: list[Array | Object] = []
        self.rules: list[str] = []
        self.terminals: dict[str, None] = {}

    def write_grammar(self) -> str:
        root = self._write_value(self._graph.root)
        for shape in self._queue:
            name = self._container_names[shape]
            if isinstance(shape, Array):
                self.rules.append(f"{name}: OPEN_ARRAY {self._write_items(shape)} CLOSE_ARRAY")
            else:
                members = self._write_members(shape, f"{name}_set")
                self.rules.append(f"{name}: OPEN_OBJECT {members} CLOSE_OBJECT")
            require_count_limit(len(self.rules), "rules in its grammar", MAX_RULES)
        return root

    def _define_rule(self, body: str) -> str:
        name = f"{self._prefix}_rule{len(self.rules)}"
        self.rules.append(f"{name}: {body}")
        return name

    def _define_terminal(self, body: str) -> str:
        name = f"JSON_{_hash_text(body).upper()}"
        self.terminals[f"{name}: {body}"] = None
        return name

    def _write_value(self, conjunction: Conjunction) -> str:
        if conjunction not in self._value_names:
            shapes = dict.fromkeys(self._graph.get_satisfiable_shapes(conjunction))
            scalars = [self._write_shape(shape) for shape in shapes if _is_terminal(shape)]
            choices = [self._write_shape(shape) for shape in shapes if not _is_terminal(shape)]
            choices += [self._define_terminal(" | ".join(scalars))] if scalars else []
            is_name = len(choices) == 1 and choices[0].isidentifier()
            name = choices[0] if is_name else self._define_rule(" | ".join(choices))
            self._value_names[conjunction] = name
        return self._value_names[conjunction]

    def _write_shape(self, shape: Shape) -> str:
        match shape:
            case Constant(str(text)):
                return build_literal_terminal(text)
            case Constant(value):
                return f'"{json.dumps(value)}"'
            case Number():
                return self._define_terminal(build_number_terminal(shape))
            case String() if _is_terminal(shape):
                return build_string_terminal(shape)
            case String():
                return build_string_subgrammar(shape)
            case Array() | Object():
                if shape not in self._container_names:
                    self._container_names[shape] = f"{self._prefix}_{len(self._queue)}"
                    self._queue.append(shape)
                return self._container_names[shape]

    def _write_items(self, array: Array) -> str:
        positions = [*array.prefix_items, array.item][: array.max_count]
        items = [*map(self._write_value, takewhile(self._graph.is_satisfiable, positions))]
        suffix = ""
        if len(items) > len(array.prefix_items):
            suffix = _write_repeats(items[-1], array.min_count, array.max_count, len(items))
        items[1:] = [f"COMMA {item}" for item in items[1:]]
        for item in reversed(items[array.min_count :]):
            suffix = self._define_rule(f"{item} {suffix}") + "?"
        return " ".join([*items[: array.min_count], suffix])

    def _write_members(self, shape: Object, name: str) -> str:
        def write_listed(properties: dict[str, Conjunction]) -> list[str]:
            return [
                write_member(build_literal_terminal(key), value)
                for key, value in properties.items()
                if self._graph.is_satisfiable(value)
            ]

        def write_member(key_terminal: str, value: Conjunction) -> str:
            return f"{self._define_terminal(key_terminal)} COLON {self._write_value(value)}"

        required, optional = write_listed(shape.required), write_listed(shape.optional)
        unlisted = [
            write_member(build_key_terminal(keys, [*shape.required, *shape.optional]), value)
            for keys, value in shape.unlisted.items()
            if self._graph.is_satisfiable(value)
        ]
        if unlisted and not required and not optional and shape.max_count != 0:
            # A map needs no parameter, and a plain repeat is parsed in linear time.
            member = self._define_rule(" | ".join(unlisted))
            members = f"{member} {_write_repeats(member, shape.min_count, shape.max_count, 1)}"
            return members if shape.min_count else f"({members})?"
        self.rules += build_permutation_rules(
            name,
            required,
            optional,
            "COMMA",
            repeatable=unlisted,
            min_count=shape.min_count,
            max_count=shape.max_count,
        )
        return name


def _write_repeats(item: str, min_count: int, max_count: int | None, written_count: int) -> str:
    """The rest of a list, after `written_count` items."""
    if max_count == written_count:
        return ""
    remaining_max = "" if max_count is None else max_count - written_count
    return f"(COMMA {item}){{{max(min_count - written_count, 0)},{remaining_max}}}"


def _is_terminal(shape: Shape) -> bool:
    if isinstance(shape, String):
        return not shape.patterns and not shape.formats
    return isinstance(shape, Constant | Number)


def _hash_text(text: str) -> str:
    return hashlib.blake2s(text.encode(), digest_size=8).hexdigest()
