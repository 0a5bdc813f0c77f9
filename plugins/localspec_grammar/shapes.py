"""Reduces a JSON Schema to alternatives that each have one type and no combining keyword.

Every location in a JSON value has a conjunction: the set of subschemas that apply there.
A document has finitely many, so a recursive schema needs no special case.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from localspec_grammar.limits import MAX_PARTS, require_count_limit
from localspec_grammar.numbers import Number
from localspec_grammar.scalars import (
    Constant,
    UnsatisfiableError,
    collect_keyword,
    index_constants,
    intersect_constants,
    intersect_counts,
    intersect_numbers,
    intersect_strings,
)
from localspec_grammar.schema import TYPES, SchemaDocument, SchemaUnion, Subschema
from localspec_grammar.strings import (
    KeySet,
    String,
    build_string_subgrammar,
    find_lark_error,
    matches_string,
)

MAX_ALTERNATIVES = 50_000
"""Intersections of unions multiply, and this bounds the work on one schema."""

MAX_OVERLAPPING_PATTERNS = 4
"""In an object with more `patternProperties` than this, an unlisted key matches at most one."""

_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_OPENING_KEYWORDS = "additionalProperties", "patternProperties", "minProperties"
_ANY_TYPE = {"type": list(TYPES)}


@dataclass(frozen=True)
class Conjunction:
    subschemas: tuple[Subschema, ...] = ()
    decided_unions: frozenset[SchemaUnion] = frozenset()
    """The unions of which one branch is already among `subschemas`."""

    def drop_unions(self) -> Conjunction:
        """Only the subschemas with direct keywords, so that equal alternatives compare equal."""
        return Conjunction(tuple(subschema for subschema in self.subschemas if subschema.keywords))


@dataclass(frozen=True, eq=False)
class Array:
    prefix_items: Sequence[Conjunction]
    item: Conjunction
    min_count: int
    max_count: int | None


@dataclass(frozen=True, eq=False)
class Object:
    required: dict[str, Conjunction]
    optional: dict[str, Conjunction]
    unlisted: dict[KeySet, Conjunction]
    min_count: int
    max_count: int | None
    """These two count the properties that are not required."""


type Shape = Constant | Number | String | Array | Object


class ShapeGraph:
    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._shapes: dict[Conjunction, list[Shape]] = {}
        self._is_satisfiable: dict[Conjunction, bool] = {}
        self._exclusive_unions: list[list[Conjunction]] = []
        self._alternative_count = 0
        self.conflicts: list[str] = []
        """Why each alternative that was dropped has no value."""
        self.root = self._build_conjunction([document.root])

    def get_satisfiable_shapes(self, conjunction: Conjunction) -> list[Shape]:
        shapes = self._get_shapes(conjunction)
        return [shape for shape in shapes if _has_value(shape, self.is_satisfiable)]

    def is_satisfiable(self, conjunction: Conjunction) -> bool:
        """Whether some finite value satisfies it: a least fixed point over what it requires."""
        satisfiable = self._is_satisfiable
        if conjunction not in satisfiable:
            satisfiable[conjunction] = False
            queue = [conjunction]
            for pending in queue:
                for shape in self._get_shapes(pending):
                    for child in _list_dependencies(shape):
                        if child not in satisfiable:
                            satisfiable[child] = False
                            queue.append(child)
            while queue:
                for pending in reversed(queue):
                    shapes = self._get_shapes(pending)
                    satisfiable[pending] = any(
                        _has_value(shape, satisfiable.__getitem__) for shape in shapes
                    )
                remaining = [pending for pending in queue if not satisfiable[pending]]
                queue = remaining if len(remaining) < len(queue) else []
        return satisfiable[conjunction]

    def require_exclusive_unions(self) -> None:
        """`oneOf` is followed as `anyOf`, which is the same only if no two branches overlap."""
        any_type = self._document.read_subschema(_ANY_TYPE, self._document.root.resolver)
        for branches in list(self._exclusive_unions):
            tagged = [(branch, self._find_discriminators(branch)) for branch in branches]
            for (left, left_tags), (right, right_tags) in combinations(tagged, 2):
                shared_keys = left_tags.keys() & right_tags.keys()
                if any(left_tags[key].isdisjoint(right_tags[key]) for key in shared_keys):
                    continue
                # A type that only one branch implies must not hide an overlap in another type.
                are_objects = all(
                    collect_keyword(branch.subschemas, "properties") for branch in (left, right)
                )
                subschemas = [
                    *left.subschemas,
                    *right.subschemas,
                    *([] if are_objects else [any_type]),
                ]
                if self.is_satisfiable(self._build_conjunction(subschemas, left.decided_unions)):
                    self._document.reject_keyword("oneOf", "two of its branches may overlap")

    def _find_discriminators(self, branch: Conjunction) -> dict[str | None, set[object]]:
        """The `enum` of each required property, and under None that of the value itself. They
        distinguish most branches without an intersection."""
        values: dict[str | None, Conjunction] = {None: branch}
        match self._get_shapes(branch):
            case [Object(required)]:
                values.update(required.items())
        return {
            key: set(index_constants(enum))
            for key, value in values.items()
            for enum in collect_keyword(value.subschemas, "enum")
        }

    def _build_conjunction(
        self, subschemas: Iterable[Subschema], decided_unions: frozenset[SchemaUnion] = frozenset()
    ) -> Conjunction:
        """Add the targets of `$ref` and `allOf`, and drop subschemas that constrain nothing."""
        queue = list(subschemas)
        members = set(queue)
        for subschema in queue:
            for schema, resolver in subschema.conjuncts:
                if (conjunct := self._document.read_subschema(schema, resolver)) not in members:
                    members.add(conjunct)
                    queue.append(conjunct)
        constraining = (
            subschema for subschema in members if subschema.keywords or subschema.unions
        )
        return Conjunction(
            tuple(sorted(constraining, key=lambda subschema: subschema.index)), decided_unions
        )

    def _conjoin_children(
        self, parents: Sequence[Subschema], select: Callable[[Subschema], Iterable[object]]
    ) -> Conjunction:
        read_subschema = self._document.read_subschema
        return self._build_conjunction(
            read_subschema(schema, parent.resolver)
            for parent in parents
            for schema in select(parent)
        )

    def _get_shapes(self, conjunction: Conjunction) -> list[Shape]:
        if conjunction not in self._shapes:
            shapes = []
            for alternative in self._split_unions(conjunction):
                if alternative not in self._shapes:
                    self._shapes[alternative] = list(self._build_shapes(alternative.subschemas))
                shapes += self._shapes[alternative]
            self._shapes[conjunction] = shapes
        return self._shapes[conjunction]

    def _split_unions(self, conjunction: Conjunction) -> Iterator[Conjunction]:
        """The disjunctive normal form."""
        queue = [conjunction]
        for current in queue:
            self._alternative_count += 1
            require_count_limit(
                self._alternative_count, "combinations of subschemas", MAX_ALTERNATIVES
            )
            unions = (
                (subschema, union) for subschema in current.subschemas for union in subschema.unions
            )
            undecided = [pair for pair in unions if pair[1] not in current.decided_unions]
            if not undecided:
                yield current.drop_unions()
                continue
            owner, union = undecided[0]
            decided_unions = current.decided_unions | {union}
            if len(queue) + len(union.branches) > MAX_PARTS:
                reason = f"it makes more than {MAX_PARTS:,} alternatives"
                self._document.reject_keyword(union.keyword, reason)
                yield current.drop_unions()
                continue
            read_subschema = self._document.read_subschema
            branches = [
                self._build_conjunction(
                    [*current.subschemas, read_subschema(branch, owner.resolver)], decided_unions
                )
                for branch in union.branches
            ]
            queue += branches
            if union.keyword == "oneOf" and self._document.strict:
                self._exclusive_unions.append(branches)

    def _build_shapes(self, subschemas: Sequence[Subschema]) -> Iterator[Shape]:
        types = _intersect_types(subschemas)
        if not types:
            self.conflicts.append("the intersection of the `type` keywords is empty")
        for type in ["enum"] if collect_keyword(subschemas, "enum") else types:
            try:
                match type:
                    case "enum":
                        yield from intersect_constants(subschemas, types)
                    case "null":
                        yield Constant(None)
                    case "boolean":
                        yield from (Constant(True), Constant(False))
                    case "integer":  # `number` implies it
                        yield intersect_numbers(subschemas, "number" not in types)
                    case "string":
                        yield self._build_string(subschemas)
                    case "array":
                        yield self._build_array(subschemas)
                    case "object":
                        yield self._build_object(subschemas)
            except UnsatisfiableError as error:
                self.conflicts.append(str(error))

    def _build_string(self, subschemas: Sequence[Subschema]) -> String:
        string = intersect_strings(subschemas)
        is_regular = string.patterns or string.formats
        error = find_lark_error(build_string_subgrammar(string)) if is_regular else ""
        if "Unsatisfiable" in error:
            raise UnsatisfiableError("no string satisfies `pattern`, `format` and the length")
        if error:
            self._document.reject_keyword("pattern" if string.patterns else "format", error)
            return replace(string, patterns=(), formats=())
        return string

    def _build_array(self, subschemas: Sequence[Subschema]) -> Array:
        def conjoin_item(index: int) -> Conjunction:
            return self._conjoin_children(
                subschemas,
                lambda parent: (
                    parent.keywords.get("prefixItems", [])[index : index + 1]
                    or [parent.keywords.get("items", True)]
                ),
            )

        prefix_length = max(map(len, collect_keyword(subschemas, "prefixItems")), default=0)
        *prefix_items, item = map(conjoin_item, range(prefix_length + 1))
        return Array(prefix_items, item, *intersect_counts(subschemas, "Items"))

    def _build_object(self, subschemas: Sequence[Subschema]) -> Object:
        patterns = _merge_keys(subschemas, "patternProperties")

        def conjoin_value(key: str | None, matched: Sequence[str]) -> Conjunction:
            return self._conjoin_children(
                subschemas, lambda parent: _select_value_schemas(parent, key, matched)
            )

        def conjoin_listed(key: str) -> Conjunction:
            matched = [
                pattern for pattern in patterns if matches_string(String(patterns=(pattern,)), key)
            ]
            return conjoin_value(key, matched)

        listed = _merge_keys(subschemas, "properties")
        required = {key: conjoin_listed(key) for key in _merge_keys(subschemas, "required")}
        optional = {key: conjoin_listed(key) for key in listed if key not in required}
        overlap = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
        unlisted = {
            KeySet(
                matched, tuple(pattern for pattern in patterns if pattern not in matched)
            ): conjoin_value(None, matched)
            for count in range(overlap + 1)
            for matched in combinations(patterns, count)
            if not _is_closed(subschemas)
        }
        min_count, max_count = intersect_counts(subschemas, "Properties")
        if max_count is not None and (max_count := max_count - len(required)) < 0:
            raise UnsatisfiableError("`required` lists more keys than maxProperties")
        return Object(required, optional, unlisted, max(min_count - len(required), 0), max_count)


def _intersect_types(subschemas: Sequence[Subschema]) -> list[str]:
    declared = [
        [*types, "integer"] if "number" in types else types
        for types in collect_keyword(subschemas, "type")
    ]
    if not declared and not collect_keyword(subschemas, "enum"):
        # By the standard, `properties` alone allows any number, which authors don't intend.
        implied = [type for key, type in _IMPLIED_TYPES.items() if collect_keyword(subschemas, key)]
        declared = [implied] if implied else []
    return [type for type in TYPES if all(type in types for types in declared)]


def _is_closed(subschemas: Sequence[Subschema]) -> bool:
    """An object with `properties` is closed by default: a function rejects unknown arguments."""
    is_opened = any(collect_keyword(subschemas, keyword) for keyword in _OPENING_KEYWORDS)
    return bool(collect_keyword(subschemas, "properties")) and not is_opened


def _merge_keys(subschemas: Sequence[Subschema], keyword: str) -> list[str]:
    return list(dict.fromkeys(key for keys in collect_keyword(subschemas, keyword) for key in keys))


def _select_value_schemas(
    parent: Subschema, key: str | None, patterns: Sequence[str]
) -> list[object]:
    """The schemas in `parent` for the value of `key`, which matches `patterns`."""
    by_key, by_pattern = (
        parent.keywords.get(keyword, {}) for keyword in ("properties", "patternProperties")
    )
    schemas = [by_pattern[pattern] for pattern in patterns if pattern in by_pattern]
    schemas += [by_key[key]] if key in by_key else []
    return schemas or [parent.keywords.get("additionalProperties", True)]


def _list_dependencies(shape: Shape) -> list[Conjunction]:
    """The conjunctions whose satisfiability `_has_value` depends on."""
    match shape:
        case Array():
            return [*shape.prefix_items, shape.item][: shape.min_count]
        case Object():
            others = [*shape.optional.values(), *shape.unlisted.values()] if shape.min_count else []
            return [*shape.required.values(), *others]
    return []


def _has_value(shape: Shape, is_satisfiable: Callable[[Conjunction], bool]) -> bool:
    if isinstance(shape, Object) and shape.min_count:
        return all(map(is_satisfiable, shape.required.values())) and (
            any(map(is_satisfiable, shape.unlisted.values()))
            or sum(map(is_satisfiable, shape.optional.values())) >= shape.min_count
        )
    return all(map(is_satisfiable, _list_dependencies(shape)))
