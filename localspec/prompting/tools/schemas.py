"""A tool's JSON Schema, split into the parts that a notation other than JSON constrains
separately: the branches of a value, and the properties of an object."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

from localspec.config.forms import Form, Json, Permutation, Repeated, Series
from localspec.prompting.tools.patterns import build_exclusion_pattern, escape_regex

type SchemaNode = Mapping[str, Any]

MAX_BRANCHES = 256
MAX_REFERENCE_DEPTH = 8
MAX_KEY_LENGTH = 48
"""How many characters of an excluded key are compared. Each adds a nesting level to the regex."""

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_STRUCTURAL_KEYWORDS = {"allOf", "anyOf", "oneOf", "const", "$ref", "$defs", "definitions"}
_JOINT_KEYWORDS = {"patternProperties", "minProperties", "maxProperties"}
"""Keywords that `Json` enforces on an object, and that no single property can."""


def get_json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


@dataclass(frozen=True)
class ArgumentSchema:
    """The schema of a tool's arguments, against which references are resolved."""

    root: SchemaNode
    strict: bool = False
    _reference_cache: dict[tuple[str, int], list[SchemaNode]] = field(
        default_factory=dict, compare=False
    )
    """The expansion of each reference at each depth, which avoids exponential time."""

    def build_json(self, schema: SchemaNode) -> Json:
        """The form of `schema`, a part of this document, as JSON."""
        if (rebased := _rebase_references(schema)) != schema:
            schema = {**rebased, "$defs": {"root": _rebase_references(self.root)}}
        return Json(schema, self.strict)

    def list_branches(self, schema: object) -> list[SchemaNode]:
        """The alternatives of `schema`, each with one `type`, and with no `$ref`, `allOf`,
        `anyOf`, `oneOf` or `const` at its top level."""
        return [
            branch
            for alternative in self._expand_schema(schema, 0)
            for branch in _split_by_type(alternative)
        ]

    def list_objects(self) -> list[SchemaNode]:
        return [branch for branch in self.list_branches(self.root) if branch["type"] == "object"]

    def _expand_schema(self, schema: object, depth: int) -> list[SchemaNode]:
        if not isinstance(schema, Mapping) or depth > MAX_REFERENCE_DEPTH:
            return [] if schema is False else [{}]
        factors = [self._expand_schema(part, depth) for part in _get_list(schema, "allOf")]
        for parts in filter(None, (_get_list(schema, key) for key in ("anyOf", "oneOf"))):
            factors.append(
                [choice for part in parts for choice in self._expand_schema(part, depth)]
            )
        if "$ref" in schema:
            if (key := (str(schema["$ref"]), depth)) not in self._reference_cache:
                self._reference_cache[key] = self._expand_schema(
                    self._resolve_reference(key[0]), depth + 1
                )
            factors.append(self._reference_cache[key])
        own_keywords = {
            key: value for key, value in schema.items() if key not in _STRUCTURAL_KEYWORDS
        }
        results: list[SchemaNode] = [
            own_keywords | {"enum": [schema["const"]]} if "const" in schema else own_keywords
        ]
        for factor in factors:
            results = [
                _merge_schemas(*pair) for pair in islice(product(results, factor), MAX_BRANCHES)
            ]
        return results

    def _resolve_reference(self, reference: str) -> object:
        """None for an unresolvable `reference`, which then allows any value."""
        node: object = self.root if reference.partition("/")[0] == "#" else None
        for segment in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            key = segment.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, Mapping) else None
        return node


def has_joint_keywords(branch: SchemaNode) -> bool:
    return bool(branch.keys() & _JOINT_KEYWORDS)


def get_properties(branch: SchemaNode) -> SchemaNode:
    properties = branch.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def get_additional_properties(branch: SchemaNode) -> object:
    """As in `Json`, an object that lists its properties has no others by default."""
    is_open = "properties" not in branch or "patternProperties" in branch
    return branch.get("additionalProperties", is_open)


@dataclass(frozen=True)
class PropertyKey:
    """The key `name` of an object or, if that is None, any key outside `excluded_names`."""

    name: str | None
    excluded_names: frozenset[str] = frozenset()

    def build_pattern(self, forbidden: str) -> str | None:
        """The key's regex; None if `name` contains one of the `forbidden` characters."""
        if self.name is None:
            return build_exclusion_pattern(
                {"", *(key[:MAX_KEY_LENGTH] for key in self.excluded_names)}, forbidden
            )
        return None if set(self.name) & set(forbidden) else escape_regex(self.name)


def build_members(
    branch: SchemaNode, build_member: Callable[[PropertyKey, object], Form], separator: Form = ""
) -> Form:
    """The members of the object `branch`, in any order. `build_member` returns the form of one,
    from its key and the schema of its value."""
    required = _list_required(branch)
    properties = {**dict.fromkeys(required, True), **get_properties(branch)}
    members = {
        key: build_member(PropertyKey(key), schema)
        for key, schema in properties.items()
        if schema is not False
    }
    optional = [form for key, form in members.items() if key not in required]
    if (additional := get_additional_properties(branch)) is not False:
        member = build_member(PropertyKey(None, frozenset(properties)), additional)
        optional.append(Series([member, Repeated(Series([separator, member]))]))
    mandatory = [form for key, form in members.items() if key in required]
    return Permutation(mandatory, optional, separator) if mandatory or optional else ""


def _get_list(schema: SchemaNode, key: str) -> list[Any]:
    value = schema.get(key)
    return list(value) if isinstance(value, list | tuple) else []


def _list_required(schema: SchemaNode) -> list[str]:
    return [key for key in _get_list(schema, "required") if isinstance(key, str)]


def _list_types(schema: SchemaNode) -> list[str]:
    if isinstance(declared := schema.get("type"), str):
        return [declared]
    implied = [name for key, name in _IMPLIED_TYPES.items() if key in schema]
    all_types = [name for name in _JSON_TYPES.values() if name != "integer"]
    return _get_list(schema, "type") or implied[:1] or all_types


def _split_by_type(schema: SchemaNode) -> Iterator[SchemaNode]:
    for name in _list_types(schema):
        if "enum" not in schema:
            yield {**schema, "type": name}
            continue
        accepted_types = {name, "integer"} if name == "number" else {name}
        if values := [
            value
            for value in _get_list(schema, "enum")
            if _JSON_TYPES.get(type(value)) in accepted_types
        ]:
            yield {**schema, "type": name, "enum": values}


def _merge_schemas(left: SchemaNode, right: SchemaNode) -> SchemaNode:
    """The conjunction of two schemas. Where both have a keyword that is not merged below, that
    of `right` applies."""
    merged = {**left, **right}
    if "type" in left and "type" in right:
        common_types = [name for name in _list_types(left) if name in _list_types(right)]
        merged["type"] = common_types or right["type"]
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(_list_required(left) + _list_required(right)))
    if "properties" in merged:
        left_properties, right_properties = get_properties(left), get_properties(right)
        conflicts = (
            key
            for key in left_properties
            if right_properties.get(key, left_properties[key]) != left_properties[key]
        )
        shared = {
            key: {"allOf": [left_properties[key], right_properties[key]]} for key in conflicts
        }
        merged["properties"] = {**left_properties, **right_properties, **shared}
    return merged


def _rebase_references(node: Any) -> Any:
    """Copy `node`, with each local `$ref` pointing into `#/$defs/root`."""
    if isinstance(node, list):
        return [_rebase_references(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    rebased = {key: _rebase_references(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        rebased["$ref"] = f"#/$defs/root{reference[1:]}"
    return rebased
