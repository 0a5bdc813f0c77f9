"""A JSON Schema's grammar accepts exactly the valid values. The oracle is `jsonschema`."""

import json
import random
import re
from decimal import Decimal
from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from grammars import STOP_TOKEN, compile_acceptor, get_byte_compiler
from localspec import UsageError
from localspec.plugin import Either, Json, Series, find_grammars
from random_schemas import format_value, generate_document, generate_value


def sample_text(rng, form, max_length=2000):
    """Sample bytes from the masks, biased to closing ones. None if `max_length` is reached."""
    matcher = get_byte_compiler()(form)
    data = bytearray()
    while len(data) < max_length:
        allowed = np.flatnonzero(matcher.allowed()).tolist()
        preferred = [token for token in allowed if token in [*b'"}],', STOP_TOKEN]]
        token = rng.choice(preferred if preferred and rng.random() < 0.4 else allowed)
        if token == STOP_TOKEN:
            return data.decode()
        matcher.advance([token])
        data.append(token)
    return None


def has_duplicate_keys(text):
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_accept_exactly_the_valid_values(seed):
    rng = random.Random(seed)
    validity = []
    for _ in range(15):
        schema = generate_document(rng)
        validator = Draft202012Validator(schema)
        values = [generate_value(rng, schema, schema["$defs"]) for _ in range(20)]
        try:
            accepts_text = compile_acceptor(Json(schema))
        except UsageError as error:
            assert "no value satisfies it" in str(error)
            assert not any(map(validator.is_valid, values)), schema
            continue
        for value in values:
            text = format_value(rng, value)
            validity.append(validator.is_valid(value))
            assert accepts_text(text) == validity[-1], (schema, text)
        for _ in range(3):
            text = sample_text(rng, Json(schema))
            if text and not has_duplicate_keys(text):
                assert validator.is_valid(json.loads(text)), (schema, text)
    assert min(validity.count(True), validity.count(False)) >= 20


def test_properties_are_accepted_in_any_order_once_each():
    properties = {"path": {"type": "string"}, "start": {}, "count": {"type": "integer"}}
    accepts_text = compile_acceptor(Json({"properties": properties, "required": ["path"]}))
    members = '"path": "b.txt"', '"start": 100', '"count": 20'
    for order in permutations(members):
        assert accepts_text("{" + ", ".join(order) + "}")
        assert not accepts_text("{" + ", ".join([*order, order[0]]) + "}")
    assert not accepts_text('{"start": 100, "count": 20}')


def test_hundreds_of_properties_are_accepted_in_any_order():
    keys = [f"key{index}" for index in range(300)]
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": keys[250:]}
    accepts_text = compile_acceptor(Json(schema))
    assert accepts_text(json.dumps(dict.fromkeys(keys[:200:-1], 1)))
    assert not accepts_text(json.dumps(dict.fromkeys(keys[200:-1], 1)))


POPULATION = {"properties": {"population": {"type": "integer"}}, "required": ["population"]}
OPEN_OBJECT = {"required": ["z"]}
PATTERNS = {
    "properties": {"x0": {"type": "number"}},
    "patternProperties": {"^x": {"type": "integer"}, "(y$|^z)": {"minimum": 5}},
    "additionalProperties": {"type": "null"},
}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
SHAPES = {
    "oneOf": [
        {"properties": {"kind": {"const": kind}, size: {}}, "required": ["kind"]}
        for kind, size in [("circle", "radius"), ("box", "width")]
    ]
}


def format_unlisted_keys(count):
    return "".join(f'"{index}": 0, ' for index in range(count))


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (
            POPULATION,
            ['{\n  "population": 709037\n}', '\n {"population":1}\n\n'],
            [f'{{"population": {"1" * 33}}}', '{"population": 1\n\n\n\n}', "{" + " " * 200],
        ),
        ({"type": "null"}, [" " * 4 + "null" + "\n" * 4], [" " * 5 + "null", "null" + "\n" * 5]),
        ({"type": "array"}, ["[" + " " * 80 + "1]"], ["[" + " " * 81 + "1]", "[1,]"]),
        (
            {"type": "number"},
            ["-0", "1.50", "10E+3", "0.5e-7", "1.7e308", "5e-324"],
            ["01", "1.", "1e999", "1.8e308", "0." + "1" * 33],
        ),
        ({"type": "integer"}, ["5", "-12"], ["5.5", "5.0", "1e3"]),
        ({"type": "number", "multipleOf": 5}, ["10", "10.0"], ["10.5", "11"]),
        (
            {"enum": [1234567890123456789]},
            ["1234567890123456789"],
            ["1234567890123456768", "1234567890123456789.0"],
        ),
        ({"const": {"id": -(2**70)}}, [f'{{"id": {-(2**70)}}}'], [f'{{"id": {1 - 2**70}}}']),
        (INT64, ["1234567890123456789", f"{2**63 - 1}", f"{-(2**63)}"], [f"{2**63}"]),
        (INT64 | {"exclusiveMinimum": 2**53}, [f"{2**53 + 1}"], [f"{2**53}"]),
        (INT64 | {"maximum": 2**256 - 1}, [f"{2**256 - 1}"], [f"{2**256}"]),
        (INT64 | {"multipleOf": 15}, ["-45", "1234567890123456780"], ["20"]),
        ({"type": "integer", "multipleOf": 86400}, ["0", "-172800"], ["864", "86500"]),
        ({"type": "number", "multipleOf": 0.01}, ["3", "-1.5", "1.25", "1.250"], ["1.255"]),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.99", "9e-1"], ["1.0", "0." + "9" * 20]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, ["1e-05"], ["0", "0.0"]),
        (
            {"type": "string", "maxLength": 2},
            [r'"\u00E9\ud83d\ude42"', r'"\/\u0041"'],
            ['"abc"', r'"\ud83d"', '"\n"', r'"\x41"'],
        ),
        ({"enum": ["é/🙂"]}, ['"é/🙂"', r'"\u00E9\/\ud83d\ude42"'], ['"é/"']),
        ({"enum": ["a1", "b", 1], "pattern": r"\d"}, ['"a1"', "1"], ['"b"']),
        (
            {"anyOf": [{"type": "string", "format": "date"}, {"const": "2nd"}, {"const": "now"}]},
            ['"2031-03-03"', '"2nd"', '"now"'],
            ['"2031"'],
        ),
        (
            PATTERNS,
            ['{"b": null, "xy": 5, "x0": 1, "x1": 1, "ay": "", "za": 6}'],
            ['{"x0": 1.5}', '{"xy": 4}', '{"xy": 5.5}', '{"b": 1}', '{"x0": 1, "x0": 1}'],
        ),
        (
            {"properties": {"a": {"type": "null"}}, "additionalProperties": True},
            ['{"b": 1, "a": null, "\\u00e9": 2}'],
            ['{"a": 1}', r'{"\u0061": 1}'],
        ),
        (
            OPEN_OBJECT,
            [f'{{{format_unlisted_keys(16)}"z": 0, {format_unlisted_keys(99)}"y": 0}}'],
            [f'{{{format_unlisted_keys(17)}"z": 0}}'],
        ),
        (SHAPES, ['{"width": 1, "kind": "box"}'], ['{"radius": 1, "kind": "box"}']),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[]", "[1]"], ["[1, 1]"]),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, ["null"], ["1"]),
        (
            {"items": {"$ref": "#n"}, "$defs": {"n": {"$anchor": "n", "type": "null"}}},
            ["[null]"],
            ["[1]"],
        ),
        (
            {"$id": "https://example.com/a", "items": {"$ref": "https://example.com/a"}},
            ["[[], [[]]]"],
            ["[1]"],
        ),
    ],
)
def test_schema_accepts_valid_and_rejects_invalid_texts(schema, accepted, rejected):
    accepts_text = compile_acceptor(Json(schema))
    assert list(filter(accepts_text, accepted + rejected)) == accepted


def test_number_bounds_are_exact_in_every_notation():
    rng = random.Random(0)

    def generate_decimal():
        return Decimal(rng.randint(-120, 120)).scaleb(rng.randint(-6, 6))

    for _ in range(30):
        low, high = sorted([generate_decimal(), generate_decimal()])
        schema = {"type": "number", "minimum": float(low), "maximum": float(high)}
        accepts_text = compile_acceptor(Json(schema))
        neighbors = [end + Decimal(step).scaleb(-9) for end in (low, high) for step in (-1, 0, 1)]
        for value in filter(None, [*neighbors, *(generate_decimal() for _ in range(6))]):
            for text in (f"{value:f}", f"{value:e}"):
                assert accepts_text(text) == (low <= Fraction(text) <= high), (schema, text)


def test_whitespace_next_to_a_value_belongs_to_the_adjacent_form():
    value = Json({"type": "integer"})
    accepts_text = compile_acceptor(Either([value, Series(["<a>\n", value, "\n", "</a>"])]))
    assert all(map(accepts_text, ["\n1\n", "<a>\n1\n</a>"]))


@pytest.mark.parametrize(
    ("keyword", "schema", "accepted", "rejected"),
    [
        ("pattern", {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 2}, "-a", "abc"),
        ("pattern", {"type": "string", "pattern": r"(a)\1", "format": "ipv4"}, "1.2.3.4", "aa"),
        ("uniqueItems", {"items": {"type": "string"}, "uniqueItems": True}, ["a", "a"], [1]),
        ("contains", {"contains": {"const": 1}, "minItems": 1}, [2], []),
        ("not", {"type": "integer", "not": {"const": 1}}, 1, "a"),
        ("if", {"properties": {"a": {"const": 1}}, "if": {}, "then": {}}, {"b": 1}, {"a": 2}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, "a"),
        ("oneOf", {"oneOf": [{"required": ["a"]}, {"properties": {"a": False}}]}, 1, None),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}, {"ab": 1}, []),
        ("dependentRequired", {"required": ["a"], "dependentRequired": {}}, {"a": 1}, {}),
        ("$ref", {"type": "string", "$ref": "other.json"}, "a", 1),
        ("type", {"type": "str", "maxLength": 1}, 1, "ab"),
        ("required", {"type": "string", "required": True}, "a", 1),
        ("multipleOf", {"type": "number", "multipleOf": 1e-30}, 1, "a"),
        (
            "patternProperties",
            {"patternProperties": {"^(?!a)": {}, "^a": False}, "additionalProperties": False},
            {"b": 1},
            {"a": 1},
        ),
        ("minimum", {"type": "integer", "minimum": 2, "maximum": 1}, 1, None),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_skipped_unless_strict(
    keyword, schema, accepted, rejected
):
    schema = {"properties": {"value": schema}, "required": ["value"]}
    with pytest.raises(UsageError, match=re.escape(keyword)):
        find_grammars().check(Json(schema))
    find_grammars().check(Json(schema, strict=False))
    accepts_text = compile_acceptor(Json(schema, strict=False))
    assert accepts_text(json.dumps({"value": accepted}))
    assert not accepts_text("[]" if rejected is None else json.dumps({"value": rejected}))


def test_nesting_is_limited_to_128_levels():
    schema = {}
    for _ in range(127):
        schema = {"items": schema}
    assert compile_acceptor(Json(schema))("[" * 127 + "]" * 127)
    with pytest.raises(UsageError, match="128 levels"):
        find_grammars().check(Json({"items": schema}))
