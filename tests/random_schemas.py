"""Seeded random JSON Schemas, values that often satisfy them, and random serializations."""

import json

KEYS = ["a", "ab", "b", "x1", "x2", "é", 'q"/', ""]
STRINGS = ["", "a", "ab", "abc", "x1", "é🙂", 'a"\\/', "\n\t\x00\x7f"]
NUMBERS = [
    0,
    1,
    -1,
    2,
    7,
    10,
    12,
    99,
    100,
    -250,
    0.5,
    -0.25,
    1.5,
    1e-05,
    2.5e-07,
    10**20,
    2**63 - 1,
]
SCALARS = [None, True, False, *STRINGS, *NUMBERS]
WHITESPACE = ["", "", " ", "\n", "\n    ", "\r\n\t", " \n\n  "]


def generate_document(rng):
    """`node` is recursive, through an optional property and through an array."""
    node = generate_object_schema(rng, 1)
    node["properties"] |= {"next": {"$ref": "#/$defs/node"}, "list": {"$ref": "#/$defs/list"}}
    definitions = {"node": node, "list": {"type": "array", "items": {"$ref": "#/$defs/node"}}}
    return {"allOf": [generate_schema(rng, 3, "object")], "$defs": definitions}


def generate_schema(rng, depth, kind=None):
    leaves = ["integer", "number", "string", "enum", "types"]
    containers = ["object", "object", "array", "anyOf", "allOf", "$ref"]
    match kind := kind or rng.choice(leaves + containers if depth > 1 else leaves):
        case "integer" | "number":
            keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
            schema = {key: rng.choice(NUMBERS) for key in rng.sample(keywords, rng.randrange(3))}
            return {"type": kind, **schema}
        case "string":
            options = {"minLength": rng.randrange(3), "maxLength": rng.randrange(4)}
            return {"type": kind, **sample_options(rng, options)}
        case "enum":
            return {"enum": rng.sample([*SCALARS, [1, "a"], {"a": None, "b": []}], 4)}
        case "types":
            return {"type": rng.sample(["null", "boolean", "integer", "string", "array"], 2)}
        case "object":
            return generate_object_schema(rng, depth)
        case "array":
            prefix_items = [generate_schema(rng, depth - 1) for _ in range(rng.randint(1, 2))]
            options = {"minItems": rng.randrange(3), "maxItems": rng.randrange(5)}
            options = sample_options(rng, options | {"prefixItems": prefix_items})
            return {"type": kind, "items": generate_schema(rng, depth - 1), **options}
        case "anyOf":
            return {kind: [generate_schema(rng, depth - 1) for _ in range(3)]}
        case "allOf":
            branch_kind = rng.choice(["object", "number", "array"])
            return {kind: [generate_schema(rng, depth - 1, branch_kind) for _ in range(2)]}
        case "$ref":
            return {kind: "#/$defs/node"}


def generate_object_schema(rng, depth):
    keys = rng.sample(KEYS, rng.randrange(5))
    options = {"minProperties": rng.randrange(3), "maxProperties": rng.randrange(2, 6)}
    return {
        "type": "object",
        "properties": {key: generate_schema(rng, depth - 1) for key in keys},
        "required": rng.sample(keys, rng.randint(0, len(keys))),
        "additionalProperties": rng.choice([False, False, True, {"type": "integer"}]),
        **sample_options(rng, options),
    }


def sample_options(rng, options):
    return {key: value for key, value in options.items() if rng.random() < 0.3}


def generate_value(rng, schema, definitions, depth=5):
    """A value with the structure of `schema`, which may violate any of its keywords."""

    def generate_child(child_schema):
        return generate_value(rng, child_schema, definitions, depth - 1)

    if not depth or not isinstance(schema, dict) or rng.random() < 0.03:
        return rng.choice([*SCALARS, [], {}])
    if "$ref" in schema:
        return generate_child(definitions[schema["$ref"].rpartition("/")[2]])
    if branches := schema.get("anyOf") or schema.get("allOf"):
        return generate_value(rng, rng.choice(branches), definitions, depth)
    match schema.get("type"):
        case "object":
            properties = schema["properties"]
            keys = [
                k for k in properties if rng.random() < (0.97 if k in schema["required"] else 0.4)
            ]
            keys += rng.sample(KEYS, 1 if rng.random() < 0.2 else 0)
            return {key: generate_child(properties.get(key)) for key in keys}
        case "array":
            item_schemas = [*schema.get("prefixItems", []), *[schema["items"]] * 3]
            return [*map(generate_child, item_schemas[: rng.randrange(4)])]
        case "integer" | "number":
            return rng.choice(NUMBERS)
        case "string":
            return rng.choice(STRINGS)
    return rng.choice(schema.get("enum", SCALARS))


def format_value(rng, value):
    """JSON text, with random key order, whitespace and escapes."""

    def pad_text(text):
        return rng.choice(WHITESPACE) + text + rng.choice(WHITESPACE)

    if isinstance(value, dict):
        pairs = rng.sample(list(value.items()), len(value))
        members = (":".join(pad_text(format_value(rng, part)) for part in pair) for pair in pairs)
        return "{" + (",".join(members) or rng.choice(WHITESPACE)) + "}"
    if isinstance(value, list):
        items = (pad_text(format_value(rng, item)) for item in value)
        return "[" + (",".join(items) or rng.choice(WHITESPACE)) + "]"
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    return text.replace("/", rng.choice(["/", "\\/"]))
