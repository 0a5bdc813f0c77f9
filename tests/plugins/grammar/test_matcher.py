"""With real vocabularies and a real model, a schema does not alter output that is valid."""

import json
import random
from dataclasses import replace

import pytest
from jsonschema import Draft202012Validator

from localspec import Engine, Request, Sampling, Setup
from localspec.plugin import Json, find_grammars
from localspec.prompting.template import load_chat_template
from localspec.runtime.vocabulary import TokenDecoder

pytestmark = pytest.mark.hub

WORDS = [
    *("name", "names", "temp", "tempo", "temperature", "dry_run", "dry-run", "isSuspect", "_id"),
    *(
        "$ref",
        "first name",
        "x1",
        "12345",
        "3.14",
        "français",
        "日本語",
        "it's",
        "a/b",
        "C++",
        "(a)",
    ),
]
LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t", "ensure_ascii": False}]


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "gemma-4"])
def test_masks_and_forced_tokens_follow_the_tokenizer(llama_cpp_files, name):
    rng = random.Random(0)
    forced_count = 0
    with load_chat_template(llama_cpp_files / f"ggml-vocab-{name}.gguf") as template:
        lexicon = TokenDecoder(template.vocabulary, frozenset())
        compile_form = find_grammars().compiler(lexicon)
        for _ in range(40):
            value = {key: rng.choice([*WORDS, 1234567, True, None]) for key in rng.sample(WORDS, 4)}
            properties = {key: {"enum": [item, rng.choice(WORDS)]} for key, item in value.items()}
            matcher = compile_form(Json({"properties": properties, "required": list(value)}))
            text = json.dumps(dict(reversed(value.items())), **rng.choice(LAYOUTS))
            for token in lexicon.encode(text):
                assert matcher.allowed()[token], (text, lexicon.get_piece(token))
                assert matcher.forced() in (None, token), (text, lexicon.get_piece(token))
                forced_count += matcher.forced() is not None
                matcher.advance([token])
            assert matcher.allowed()[lexicon.stops()].all()
    assert forced_count


@pytest.fixture(scope="module")
def engine():
    with Engine(Setup("smollm2-360m", "none", gpu_layers=0)) as loaded:
        yield loaded


def build_schema(**types):
    properties = {key: {"type": type} for key, type in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


def test_valid_unconstrained_output_is_unchanged(engine):
    cases = [
        ('{"name": "Ann", "age": 31}', "Bob is 45.", build_schema(age="integer", name="string")),
        (
            '{"item":"tea","price":2.5}',
            "Milk costs 1.20.",
            build_schema(price="number", item="string"),
        ),
        (
            '{\n  "x": 1,\n  "y": 2\n}',
            "x is 30 and y is 7.",
            build_schema(y="integer", x="integer"),
        ),
    ]
    valid_count = 0
    for example, fact, schema in cases:
        prompt = f"{fact} Answer with JSON only, like this:\n{example}"
        request = Request(prompt, 40, Sampling(temp=0))
        try:
            expected = json.loads(engine.generate(request).text)
        except ValueError:
            continue
        if Draft202012Validator(schema).is_valid(expected):
            valid_count += 1
            assert (
                json.loads(engine.generate(replace(request, json_schema=schema)).text) == expected
            )
    assert valid_count


def test_number_in_the_last_property_terminates(engine):
    schema = build_schema(name="string", population="integer")
    request = Request("Largest city in Norway? JSON", 100, Sampling(temp=0), json_schema=schema)
    result = engine.generate(request)
    assert result.finish_reason == "stop"
    assert json.loads(result.text)["population"] < 10**10
