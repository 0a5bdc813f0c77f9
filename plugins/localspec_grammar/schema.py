"""Reads a JSON Schema: resolves its references, and keeps the keywords that can be enforced."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from localspec_grammar.limits import require_count_limit, require_depth_limit, require_length_limit
from localspec_grammar.numbers import MAX_STEP_DIGITS, build_multiple_terminal
from localspec_grammar.strings import (
    FORMATS,
    String,
    build_search_terminal,
    build_string_subgrammar,
    find_lark_error,
)

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"

_MAX_COUNT = 2**31 - 2
"""llguidance's largest repeat. No output reaches a maximum above it."""

_OPENING_KEYWORDS = "if", "dependencies", "dependentRequired", "dependentSchemas"
"""These may require keys that `properties` doesn't list."""

_UNSUPPORTED_KEYWORDS = {
    *_OPENING_KEYWORDS,
    *("not", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "propertyNames": ({}, {"type": "string"}, True),
    "uniqueItems": (False,),
}


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and 0 <= value <= _MAX_COUNT and value % 1 == 0


def _is_list_of(is_item: Callable[[Any], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _is_schema_map(value: object) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


def _is_step(value: Any) -> bool:
    if not _is_number(value) or value <= 0:
        return False
    is_short = len(Decimal(repr(value)).normalize().as_tuple().digits) <= MAX_STEP_DIGITS
    return is_short and not find_lark_error(build_multiple_terminal(Fraction(repr(value))))


_MAX_COUNT_KEYWORDS = "maxLength", "maxItems", "maxProperties"
_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "type": _is_list_of(TYPES.__contains__),
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "$ref": lambda value: isinstance(value, str),
    "pattern": lambda value: isinstance(value, str),
    "format": FORMATS.__contains__,
    "multipleOf": _is_step,
    "required": _is_list_of(lambda key: isinstance(key, str)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], _is_list_of(_is_schema)),
    **dict.fromkeys(["items", "additionalProperties"], _is_schema),
    **dict.fromkeys(["properties", "patternProperties"], _is_schema_map),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _is_number),
    **dict.fromkeys(["minLength", "minItems", "minProperties", *_MAX_COUNT_KEYWORDS], _is_count),
}
"""The enforced keywords, each with a test of its value. Unknown keywords are annotations."""

_ANY_SCHEMA: dict[str, Any] = {}
_EMPTY_SCHEMA: dict[str, Any] = {"enum": []}


@dataclass(frozen=True, eq=False)
class SchemaUnion:
    keyword: str
    branches: Sequence[object]


@dataclass(eq=False)
class Subschema:
    """One schema object. Its `enum`, if it has one, holds only scalars."""

    index: int
    resolver: Any
    keywords: dict[str, Any]
    """Those that constrain the value directly."""
    conjuncts: list[tuple[object, Any]] = field(default_factory=list)
    """Schemas that also apply, from `$ref` and `allOf`, each with its resolver."""
    unions: list[SchemaUnion] = field(default_factory=list)


def serialize_schema(schema: Mapping[str, Any]) -> str:
    """Check `schema` against the size limits, and return its JSON text."""
    if not isinstance(schema, Mapping):
        raise TypeError("it must be an object")
    level: list[Any] = [root := dict(schema)]
    depth = object_count = 0
    while level:
        require_depth_limit(depth := depth + 1)
        object_count += sum(isinstance(container, dict) for container in level)
        children = (
            child
            for container in {id(container): container for container in level}.values()
            for child in (container.values() if isinstance(container, dict) else container)
        )
        level = [child for child in children if isinstance(child, dict | list | tuple)]
    text = require_length_limit(json.dumps(root, ensure_ascii=False, allow_nan=False))
    require_count_limit(object_count, "objects")
    return text


class SchemaDocument:
    """The subschemas of one JSON Schema, each read once, when it is first needed."""

    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self.strict = strict
        self._specification = specification_with(str(root.get("$schema")), default=DRAFT202012)
        self._subschemas: dict[int, tuple[object, Subschema]] = {}
        resource = self._specification.create_resource(root)
        resolver = Registry[Any]().with_resource("", resource).resolver()
        self.root = self.read_subschema(root, resolver)

    def reject_keyword(self, keyword: str, reason: str = "") -> None:
        """Raise if the schema is strict. Otherwise the caller skips `keyword`."""
        if self.strict:
            raise ValueError(f"`{keyword}` can't be enforced" + (f": {reason}" if reason else ""))

    def read_subschema(self, schema: Any, resolver: Any) -> Subschema:
        if isinstance(schema, bool):
            schema = _ANY_SCHEMA if schema else _EMPTY_SCHEMA
        if id(schema) not in self._subschemas:
            if isinstance(schema.get("$id"), str):
                resolver = resolver.in_subresource(self._specification.create_resource(schema))
            subschema = Subschema(len(self._subschemas), resolver, self._select_keywords(schema))
            self._extract_applicators(subschema)
            self._subschemas[id(schema)] = schema, subschema  # prevents reuse of the id
        return self._subschemas[id(schema)][1]

    def _select_keywords(self, schema: dict[str, Any]) -> dict[str, Any]:
        keywords = {}
        for keyword, value in _normalize_keywords(schema).items():
            if keyword in _UNSUPPORTED_KEYWORDS:
                self.reject_keyword(keyword)
            elif keyword in _VALIDATORS and _VALIDATORS[keyword](value):
                keywords[keyword] = value
            elif keyword in _VALIDATORS and keyword != "format":
                value_text = json.dumps(schema.get(keyword, value))[:60]
                self.reject_keyword(keyword, f"its value {value_text} is invalid or out of range")
        if schema.keys() & _OPENING_KEYWORDS:
            keywords.setdefault("additionalProperties", True)
        self._remove_unsupported_patterns(keywords)
        return keywords

    def _remove_unsupported_patterns(self, keywords: dict[str, Any]) -> None:
        if "pattern" in keywords:
            string = String(patterns=(keywords["pattern"],))
            if error := find_lark_error(build_string_subgrammar(string)):
                self.reject_keyword("pattern", error)
                del keywords["pattern"]
        for pattern in list(keywords.get("patternProperties", ())):
            if error := find_lark_error(build_search_terminal(pattern)):
                self.reject_keyword("patternProperties", error)
                del keywords["patternProperties"][pattern]
                keywords["additionalProperties"] = True  # any other key may be one that it matches

    def _extract_applicators(self, subschema: Subschema) -> None:
        keywords, resolver = subschema.keywords, subschema.resolver
        subschema.conjuncts += [(schema, resolver) for schema in keywords.pop("allOf", ())]
        if "const" in keywords:
            subschema.conjuncts.append(({"enum": [keywords.pop("const")]}, resolver))
        if "$ref" in keywords:
            subschema.conjuncts += self._resolve_reference(keywords.pop("$ref"), resolver)
        for keyword in ("anyOf", "oneOf"):
            if keyword in keywords:
                subschema.unions.append(SchemaUnion(keyword, keywords.pop(keyword)))
        if containers := [
            value for value in keywords.get("enum", ()) if isinstance(value, dict | list)
        ]:
            scalars = [
                value for value in keywords.pop("enum") if not isinstance(value, dict | list)
            ]
            branches = [{"enum": scalars}, *map(_build_constant_schema, containers)]
            subschema.unions.append(SchemaUnion("enum", branches))

    def _resolve_reference(self, reference: str, resolver: Any) -> list[tuple[object, Any]]:
        try:
            target = resolver.lookup(reference)
        except Unresolvable, AttributeError, TypeError, ValueError:  # a path through malformed data
            target = None
        if target and _is_schema(target.contents):
            return [(target.contents, target.resolver)]
        self.reject_keyword("$ref", f"{reference} is not a schema in this document")
        return []


def _normalize_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Convert keywords of older drafts to 2020-12, and remove those that constrain nothing."""
    keywords = {
        keyword: value
        for keyword, value in schema.items()
        if value not in _NO_OP_VALUES.get(keyword, ())
        if not (keyword in _MAX_COUNT_KEYWORDS and _is_number(value) and value > _MAX_COUNT)
    }
    if isinstance(keywords.get("type"), str):
        keywords["type"] = [keywords["type"]]
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords["items"]
        keywords["items"] = keywords.get("additionalItems", True)
    for exclusive, inclusive in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        is_flag = isinstance(keywords.get(exclusive), bool)
        if is_flag and keywords.pop(exclusive) and inclusive in keywords:
            keywords[exclusive] = keywords.pop(inclusive)
    if keywords.get("not") in ({}, True):  # zod writes this for `undefined` and `never`
        return _EMPTY_SCHEMA
    return keywords


def _build_constant_schema(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """A constant object or array may be written in any layout and key order."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    closed_object = {"type": "object", "additionalProperties": False}
    return closed_object | {"properties": properties, "required": list(value)}
