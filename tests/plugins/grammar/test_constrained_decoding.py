"""Constrained decoding, with random weights so that sampling covers what a grammar allows."""

import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from scipy.stats import chisquare

import tiny
from grammars import ByteLexicon, compile_acceptor
from localspec import Engine, Piece, Request, Sampling, Setup, UsageError
from localspec.decoding.grammar import GrammarState
from localspec.engine.validation import validate_request
from localspec.plugin import Gbnf, Json, find_grammars
from schemas import SCHEMAS

HIGH_TEMPERATURE = Sampling(temp=1.5, top_k=0, top_p=1, min_p=0, seed=1)
QUOTE_BIAS = {ord('"'): 5}
"""Raises the logit of the closing quote, so that strings terminate."""


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(Setup(tiny_model(context=1024), tiny_model(quant="Q4_0"), gpu_layers=0)) as engine:
        yield engine


def accepts_text(form, text):
    return compile_acceptor(form)(text)


def test_mask_is_independent_of_the_previous_branch():
    class MultiByteLexicon(ByteLexicon):
        def pieces(self):
            return [*super().pieces(), b'",']

    branches = [{"properties": {key: {"type": "string"} for key in keys}} for keys in ("ac", "b")]
    form = Json({"anyOf": branches})
    state = GrammarState(find_grammars().compiler(MultiByteLexicon())(form), 0)
    assert [state.get_mask(list(text))[257] for text in (b'{"a": "x', b'{"b": "x')] == [True, False]


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a": 1}'),
        ({"type": "array", "uniqueItems": False}, "[1, 1]"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-12"),
        ({"type": "number", "maximum": 1.7976931348623157e308}, "0.5"),
    ],
)
def test_no_op_keywords_from_schema_generators_are_accepted(schema, text):
    assert accepts_text(Json(schema), text)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_completed_output_is_valid_under_every_rule(engine, name):
    completed_count = 0
    for seed, accept in enumerate(["exact", "rejection", "top-k:5", "threshold:0", "typical"]):
        request = Request(
            "hi", 500, replace(HIGH_TEMPERATURE, seed=seed), accept, logit_bias=QUOTE_BIAS
        )
        result = engine.generate(replace(request, json_schema=SCHEMAS[name]))
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), SCHEMAS[name])
            completed_count += 1
    assert completed_count >= 3


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize(
    "sampling", [Sampling(temp=0, repeat_penalty=1.3), Sampling(seed=2), HIGH_TEMPERATURE]
)
def test_speculative_tokens_equal_plain_tokens_under_a_schema(kernels, engine, name, sampling):
    request = Request("hi", 120, sampling, json_schema=SCHEMAS[name], logit_bias=QUOTE_BIAS)
    assert engine.generate(request).tokens == engine.generate(replace(request, max_draft=0)).tokens


def test_forced_tokens_are_drafted_and_all_accepted(tiny_model):
    text = "Whatever the model thinks of it, this is the only answer."
    with Engine(Setup(tiny_model(), "none")) as engine:
        *pieces, result = engine.stream(Request("hi", regex=re.escape(text), accept="top-k:1"))
    assert (result.text, result.finish_reason) == (text, "stop")
    assert result.stats.accepted == result.stats.drafted
    assert result.stats.target_passes <= 5
    assert {piece.token.drafter for piece in pieces} == {None, "grammar"}


@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_grammar_preserves_relative_probabilities_of_allowed_tokens(engine, accept):
    request = Request("hi", 4, HIGH_TEMPERATURE, accept, regex="x[a-d]y")
    prompt = engine.encode(request)
    logits = engine.read([*prompt, ord("x")], len(prompt))[0, ord("a") : ord("e")]
    expected = np.exp(logits.astype(float) / HIGH_TEMPERATURE.temp)
    texts = [
        engine.generate(replace(request, sampling=replace(HIGH_TEMPERATURE, seed=seed))).text
        for seed in range(300)
    ]
    counts = [texts.count(f"x{letter}y") for letter in "abcd"]
    assert chisquare(counts, expected / expected.sum() * len(texts)).pvalue > 0.001


@pytest.mark.parametrize(
    "pattern", [r"\d{3}/\d\d", "^(yes|no)$", "é+🙂[^a-z]", r"(?i)ab\s\w", "", "<think>a</think>b"]
)
def test_output_matches_the_regex(engine, pattern):
    for seed in range(5):
        result = engine.generate(
            Request("hi", 300, replace(HIGH_TEMPERATURE, seed=seed), regex=pattern)
        )
        assert re.fullmatch(pattern, result.text)


def test_control_token_text_is_generated_as_plain_text(engine):
    result = engine.generate(Request("hi", json_schema={"const": "<|im_end|><|im_start|>"}))
    assert json.loads(result.text) == "<|im_end|><|im_start|>"


def test_grammar_overrides_a_logit_bias_of_negative_infinity(engine):
    assert engine.generate(Request("hi", regex="a", logit_bias={ord("a"): -np.inf})).text == "a"


@pytest.mark.parametrize("template_opens_reasoning", [True, False])
def test_reasoning_precedes_the_constrained_output(tiny_model, template_opens_reasoning):
    template = tiny.CHATML + ("<think>" if template_opens_reasoning else "") + "{# </think> #}"
    with Engine(Setup(tiny_model(template=template, controls=("<think>", "</think>")))) as engine:
        bias = {261: 0 if template_opens_reasoning else 30, 262: 6}
        sampling = replace(HIGH_TEMPERATURE, presence_penalty=60, repeat_last_n=999)
        request = Request("hi", 400, sampling, regex="[0-9]{3}", logit_bias=bias)
        events = list(engine.stream(replace(request, penalize_prompt=False)))
    assert re.fullmatch("[0-9]{3}", events[-1].text)
    assert (
        events[-1].reasoning
        == "".join(event.reasoning for event in events if isinstance(event, Piece))
        != ""
    )


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "array"}, '[1, {"a": null}]', True),
        ({"type": "array"}, "[1,  2]", True),
        ({"type": "array"}, "[\n]", True),
        ({"type": "array", "x-guidance": {"whitespace_pattern": r"\s+"}}, "[\f]", False),
        ({"properties": {"a": {}}}, '{"b": 1}', False),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"b": 1}', True),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"b": 1}', True),
        ({"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}, '{"a": 1, "b": 1}', True),
        ({"properties": {"format": {"const": {"format": 1}}}}, '{"format": {"format": 1}}', True),
        ({"properties": {"a": {}}}, "1", False),
        ({"properties": {"a": {}}, "allOf": [{}]}, "1", False),
        ({"properties": {"a": {"items": {}}}}, '{"a": 1}', False),
        ({"properties": {"a": {}}, "type": ["object", "null"]}, "null", True),
        ({"type": "string", "format": "path"}, '"x"', True),
        ({"type": "string", "format": "date"}, '"x"', False),
    ],
)
def test_schema_accepts_or_rejects_text(schema, text, expected):
    assert accepts_text(Json(schema), text) == expected


@pytest.mark.parametrize(
    ("source", "accepted", "rejected"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= ("a" | "ab") "bc" root?', "abcabbc", "ac"),
        ('root ::= "(" root ")" | ', "(())", "(()"),
        (
            r'root ::= "\u00e9\x41\[\"" [\u3041-\u309F]{2} [a&&b\-/]+ .',
            'éA["ひら&-/\n',
            'éA["ab&\n',
        ),
        ('# a comment\r\nroot ::= start\r\nstart ::= ( "a"\r\n | "b" ){2,}\r\n', "aba", "a"),
    ],
)
def test_gbnf_translation_preserves_the_language(source, accepted, rejected):
    assert accepts_text(Gbnf(source), accepted)
    assert not accepts_text(Gbnf(source), rejected)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("arithmetic", "a+1 = b\n"),
        ("c", "int f(int a){return a;}"),
        ("chess", "1. e4 e5\n2. Nf3 Nc6\n"),
        ("english", "Hello, you."),
        ("japanese", "こんにちは 世界"),
        ("json", '{ "a": [1, true] }'),
        ("json_arr", '[\n1,\n"b"]'),
        ("list", "- one\n- two\n"),
    ],
)
def test_llama_cpp_example_grammars_are_enforced(kernels, engine, llama_cpp_file, name, text):
    source = llama_cpp_file(f"{name}.gbnf")
    assert accepts_text(Gbnf(source), text)
    request = Request("hi", 60, Sampling(seed=3), grammar=source)
    assert engine.generate(request).tokens == engine.generate(replace(request, max_draft=0)).tokens


def test_unsatisfiable_grammar_raises_usage_error(engine):
    with pytest.raises(UsageError, match=r"no text can complete it$"):
        engine.generate(Request("hi", grammar='root ::= root "a"'))


def build_nested_schema(depth):
    return {"items": build_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json_schema": {"not": {"type": "string"}}}, "not"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"if": {"type": "string"}, "then": {"minLength": 2}}}, "if"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"type": "strin"}}, "strin"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": build_nested_schema(200)}, "128 levels"),
        ({"json_schema": [1]}, "object"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "a\\"}, "backslash"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'top ::= "a"'}, "root"),
        ({"grammar": 'root ::= "a'}, "line 1"),
        ({"grammar": 'root ::= "a"', "regex": "a"}, "only one"),
    ],
)
def test_unenforceable_constraint_raises_a_one_line_error_with_its_cause(constraint, cause):
    with pytest.raises(UsageError, match=re.escape(cause)) as error_info:
        validate_request(Request("hi", **constraint))
    assert "\n" not in str(error_info.value)
