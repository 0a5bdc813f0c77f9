# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""Call formats: the grammar must allow every valid variant, and the parser must parse it."""

import json
import random

import jsonschema
import pytest

from localspec import Tool
from localspec.prompting.tools.parser import MAX_IDENTICAL_CALLS
from localspec.prompting.tools.patterns import MAX_WHITESPACE
from schemas import SCHEMAS

pytestmark = pytest.mark.hub

HERMES, QWEN, GLM = "Qwen-Qwen2.5-7B-Instruct", "Qwen3.5-4B", "GLM-4.7-Flash"
GRANITE, LLAMA = "ibm-granite-granite-3.3-2B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"
GEMMA, HARMONY, LFM = "google-gemma-4-31B-it", "openai-gpt-oss-120b", "LFM2.5-Instruct"
R1, V3_1, V4 = (f"deepseek-ai-DeepSeek-{name}" for name in ("R1-Distill-Qwen-32B", "V3.1", "V4"))
MISTRAL, GENERIC = "Mistral-Small-3.2-24B-Instruct-2506", "google-gemma-2-2b-it"

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "number"}, "x": {}}
TOOLS = [Tool("f", parameters={"properties": PROPERTIES}), Tool("fg")]
F, FG = ("f", {"n": 1}), ("fg", {})
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


def list_calls(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def format_gemma_call(arguments):
    return "<|tool_call>call:f{" + arguments.replace("`", '<|"|>') + "}<tool_call|>"


def format_qwen_call(**parameters):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in parameters.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def format_dsml_call(key, is_string, text):
    parameter = f'<｜DSML｜parameter name="{key}" string="{is_string}">{text}</｜DSML｜parameter>'
    invoke = f'<｜DSML｜invoke name="f">\n{parameter}\n</｜DSML｜invoke>'
    return f"\n\n<｜DSML｜tool_calls>\n{invoke}\n</｜DSML｜tool_calls>"


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (GENERIC, f"\n\n{CALL}\n", [F]),
        (GENERIC, '<tool_call>{"name":"f","arguments":{"n":1}}</tool_call>', [F]),
        (HERMES, '<tool_call> {\n  "name" : "f",\n  "arguments": {"n": 1}\n}\n\n</tool_call>', [F]),
        (HERMES, f'{CALL}\n\n<tool_call>{{"arguments": {{}}, "name": "fg"}}</tool_call>', [F, FG]),
        (HERMES, f"{CALL}{CALL}", [F, F]),
        (GRANITE, '<tool_call>[{"name": "f", "arguments": {"n": 1}}]', [F]),
        (
            GRANITE,
            '<|tool_call|> [\n{"arguments": {"n": 1}, "name": "f"},\n'
            '{"name": "fg", "arguments": {}}]\n',
            [F, FG],
        ),
        (LLAMA, ' { "name": "f", "parameters": {"n": 1} }\n', [F]),
        (MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"n": 1}[TOOL_CALLS]fg[ARGS]{}', [F, FG]),
        (QWEN, format_qwen_call(n=1, s=" a\n</b>\n"), [("f", {"n": 1, "s": " a\n</b>\n"})]),
        (
            QWEN,
            "<tool_call><function=f> <parameter=s>a</parameter></function></tool_call>",
            [("f", {"s": "a"})],
        ),
        (GLM, "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", [F]),
        (GLM, "<tool_call>fg</tool_call>", [FG]),
        (GEMMA, format_gemma_call("n:1") + "<|tool_call>call:fg{}<tool_call|>", [F, FG]),
        (
            GEMMA,
            format_gemma_call('s:`a, "b"}\n\\`, n: -1.5e10'),
            [("f", {"s": 'a, "b"}\n\\', "n": -1.5e10})],
        ),
        (
            GEMMA,
            format_gemma_call("x:[`a`,true,null,[],{}]"),
            [("f", {"x": ["a", True, None, [], {}]})],
        ),
        (
            GEMMA,
            format_gemma_call("x:{`a:b`:1,'c-d':{e:false},\"f g\":2}"),
            [("f", {"x": {"a:b": 1, "c-d": {"e": False}, "f g": 2}})],
        ),
        (
            LFM,
            "<|tool_call_start|>[f(x={'a': None}, s='it\\'s \"so\"'), fg()]<|tool_call_end|>",
            [("f", {"x": {"a": None}, "s": 'it\'s "so"'}), FG],
        ),
        (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"n": 1}', [F]),
        (HARMONY, ' to=functions.f<|channel|>analysis <|constrain|>json<|message|>{"n": 1}', [F]),
        (HARMONY, "<|channel|>analysis to=functions.fg<|message|>{}", [FG]),
        (HARMONY, f"{ANALYSIS} to=functions.fg<|channel|>commentary<|message|>{{}}", [FG]),
        (
            HARMONY,
            f'{ANALYSIS}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"n":1}}',
            [F],
        ),
        (
            R1,
            "Hm</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
            '```json\n{"n": 1}```<｜tool▁call▁end｜>\n'
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>fg\n"
            "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            [F, FG],
        ),
        (
            V3_1,
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"n": 1}<｜tool▁call▁end｜>'
            "<｜tool▁calls▁end｜>",
            [F],
        ),
        (V4, format_dsml_call("x", "true", "1"), [("f", {"x": "1"})]),
        (V4, format_dsml_call("x", "false", "1"), [("f", {"x": 1})]),
    ],
)
def test_valid_calls_are_allowed_and_parsed(create_decoder, name, text, expected, tool_choice):
    options = {"tools": TOOLS, "tool_choice": tool_choice, "reasoning": name in (HARMONY, R1)}
    assert create_decoder(name, **options).allows_text(text)
    for constrain_tools in (True, False):
        result = create_decoder(name, constrain_tools=constrain_tools, **options).parse_text(text)
        assert (list_calls(result), result.text) == (expected, "")
        assert result.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (HERMES, f"Let me see.\n\n{CALL}", ("", "Let me see.", [F])),
        (HERMES, "a < b, and {c}\n", ("", "a < b, and {c}\n", [])),
        (LLAMA, '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        (
            LLAMA,
            'Say {"name": "f", "parameters": 1}',
            ("", 'Say {"name": "f", "parameters": 1}', []),
        ),
        ("Qwen-Qwen3-0.6B", f"<think><tool_call>?</think>\n{CALL}", ("<tool_call>?", "", [F])),
        (QWEN, f"Hm{format_qwen_call(n=1)}", ("Hm", "", [F])),
        (V4, f"Hm{format_dsml_call('n', 'false', 1)}", ("Hm\n\n", "", [F])),
        (
            GEMMA,
            f"<|channel>thought\nHm<channel|>Wait.{format_gemma_call('n:1')}",
            ("Hm", "Wait.", [F]),
        ),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Yes", ("Hm", "Yes", [])),
        (
            HARMONY,
            f"{ANALYSIS} to=python<|channel|>commentary<|message|>1",
            ("Hm1", "", []),
        ),
        (
            HARMONY,
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.fg<|message|>{}",
            ("Hm", "Wait.", [FG]),
        ),
    ],
)
def test_reasoning_and_content_are_unconstrained_under_auto(create_decoder, name, text, expected):
    decoder = create_decoder(name, tools=TOOLS, reasoning=True)
    result = decoder.parse_text(text)
    assert decoder.allows_text(text)
    assert (result.reasoning, result.text, list_calls(result)) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (HERMES, "First: " + CALL.replace('"f"', '"g"')),
        (HERMES, CALL + CALL.replace("1", '"1"')),
        (HERMES, CALL.replace("\n", " " * (MAX_WHITESPACE + 1), 1)),
        (HERMES, '<tool_call>{"arguments": {"n": 1}, "name": "fg"}</tool_call>'),
        (LLAMA, '{"name": "fg", "parameters": {"n": 1}}'),
        (QWEN, format_qwen_call(n="one")),
        (QWEN, format_qwen_call(n=1, m=2).replace("=m", "=n")),
        (GEMMA, format_gemma_call("s:1")),
        (HARMONY, "<|channel|>commentary to=functions.g<|message|>{}"),
        (V4, format_dsml_call("n", "true", "1")),
    ],
)
def test_the_grammar_rejects_invalid_calls(create_decoder, name, text):
    assert not create_decoder(name, tools=TOOLS).allows_text(text)


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "values", "invalid"),
    [
        ({"type": ["string", "null"]}, {"null": None, "None": None, "7": "7", "True": "True"}, []),
        (NULLABLE, {"null": None, "None": None, "nullable": "nullable", '"a"': '"a"'}, []),
        ({"type": "string"}, {"null": "null", "": "", "[1]": "[1]"}, []),
        ({"type": "boolean"}, {"True": True, "false": False}, ["yes"]),
        ({"type": ["integer", "null"]}, {"None": None, "3": 3}, ["3.5"]),
        ({"type": ["string", "number", "array"]}, {"1": 1, "['a']": ["a"], "[a]": "[a]"}, []),
        ({"enum": ["none", "None", None]}, {"none": "none", "None": "None", "null": None}, ["no"]),
        ({"type": "string", "minLength": 3}, {"123": "123", "abc</c>": "abc</c>"}, ["ab"]),
        (
            {"type": "string", "minLength": 1, "maxLength": 4},
            {"<b>": "<b>"},
            ["", "abcde"],
        ),
        ({"type": "string", "pattern": r"^\d{2}$"}, {"12": "12"}, ["123"]),
        ({"type": "string", "pattern": "^(?!-)[a-z-]+$"}, {"a-b": "a-b"}, []),
        ({"type": "string", "pattern": "a.c"}, {'"abc"': "abc"}, ['"ab"']),
        ({"type": "string", "format": "date"}, {"2024-02-29": "2024-02-29"}, ["2023-02-29"]),
        ({"type": "array", "uniqueItems": True}, {'["</parameter>"]': ["</parameter>"]}, ["1"]),
        ({"$ref": "#"}, {'{"a": {}}': {"a": {}}}, ['{"a": 1}']),
    ],
)
def test_tagged_values_take_their_schemas_type(create_decoder, schema, values, invalid):
    decoder = create_decoder(QWEN, tools=[Tool("f", parameters={"properties": {"a": schema}})])
    for text, expected in values.items():
        assert decoder.allows_text(format_qwen_call(a=text)), text
        assert list_calls(decoder.parse_text(format_qwen_call(a=text))) == [("f", {"a": expected})]
    assert not any(decoder.allows_text(format_qwen_call(a=text)) for text in invalid)


def test_tags_express_unions_and_additional_properties(create_decoder):
    by_id = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}
    by_name = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    schema = {"anyOf": [by_id, {**by_name, "additionalProperties": {"type": "boolean"}}]}
    decoder = create_decoder(QWEN, tools=[Tool("f", parameters=schema)])
    for arguments in ({"id": 1}, {"names": True, "nam": False, "name": "1"}):
        assert decoder.allows_text(format_qwen_call(**arguments))
        assert list_calls(decoder.parse_text(format_qwen_call(**arguments))) == [("f", arguments)]
    assert not decoder.allows_text(format_qwen_call())
    assert not decoder.allows_text(format_qwen_call(name="a", other=1))


@pytest.mark.parametrize("seed", range(10))
def test_tagged_parameters_are_allowed_in_any_order(create_decoder, seed):
    rng = random.Random(seed)
    keys = list("abcdef")
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": keys[:2]}
    decoder = create_decoder(QWEN, tools=[Tool("f", parameters=schema)])
    arguments = dict.fromkeys(rng.sample(keys, rng.randint(3, 6)), 1)
    assert decoder.allows_text(format_qwen_call(**arguments)) == ({"a", "b"} <= arguments.keys())


@pytest.mark.parametrize("name", [GRANITE, GLM, GEMMA, LFM])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_call_that_the_grammar_allows_is_valid(create_decoder, name, schema):
    tool = Tool(schema, parameters=SCHEMAS[schema])
    decoder = create_decoder(name, tools=[tool], tool_choice=tool)
    results = [
        result
        for result in map(decoder.sample_output, range(2))
        if result.finish_reason != "length"
    ]
    assert results
    for result in results:
        ((_, arguments),) = list_calls(result)
        jsonschema.validate(arguments, SCHEMAS[schema], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("tool_choice", ["auto", "required", TOOLS[0]])
@pytest.mark.parametrize(
    "trailing_text", ["\n\nThe weather is fine.", "\n<tool_response>", " " * 1000]
)
def test_text_after_the_calls_ends_the_output(create_decoder, tool_choice, trailing_text):
    """A grammar that allowed only another call after the newline would make the model loop."""
    decoder = create_decoder(GENERIC, tools=TOOLS, tool_choice=tool_choice)
    result = decoder.parse_text(CALL + trailing_text, stop=False)
    assert decoder.allows_text(CALL + trailing_text)
    assert (list_calls(result), result.text, result.finish_reason) == ([F], "", "tool_calls")
    assert len(result.tokens) < len(CALL) + MAX_WHITESPACE


def test_without_parallel_calls_the_first_call_ends_the_output(create_decoder):
    result = create_decoder(HERMES, tools=TOOLS, parallel_calls=False).parse_text(
        CALL * 2, stop=False
    )
    assert (list_calls(result), result.finish_reason) == ([F], "tool_calls")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_repetition_loop_ends_the_output_and_is_deduplicated(create_decoder, tool_choice):
    decoder = create_decoder(HERMES, tools=TOOLS, tool_choice=tool_choice)
    result = decoder.parse_text((CALL + CALL.replace("1", "12")) * 50, stop=False)
    assert (list_calls(result), result.finish_reason) == ([F, ("f", {"n": 12})], "tool_calls")
    assert list_calls(decoder.parse_text(CALL * MAX_IDENTICAL_CALLS)) == [F] * MAX_IDENTICAL_CALLS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (HERMES, CALL.replace('"n": 1', '"s": "abc"')),
        (QWEN, format_qwen_call(s="abc")),
        (GEMMA, format_gemma_call("s:`abc`")),
    ],
)
def test_a_call_streams_and_can_be_truncated_at_any_token(create_decoder, name, text):
    decoder = create_decoder(name, tools=TOOLS, tool_choice="required")
    partial_arguments = set()
    tokens = decoder.output_format.token_decoder.encode(text)
    for length in range(len(tokens)):
        result = decoder.parse_tokens(tokens[:length])
        assert (result.finish_reason, result.text) == ("length", "")
        partial_arguments |= {call.arguments for call in result.tool_calls}
    assert '{"s": "ab' in partial_arguments
    assert all('{"s": "abc"}'.startswith(arguments) for arguments in partial_arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Qwen-Qwen3-0.6B", '\n<think>Hm</think> \r\n\n\n{"a": 1}'),
        (QWEN, 'Hm</think>{"a": 1}'),
        (HARMONY, ANALYSIS + '<|channel|>final <|constrain|>json<|message|>{"a": 1}'),
    ],
)
def test_bounded_whitespace_is_allowed_before_constrained_content(create_decoder, name, text):
    decoder = create_decoder(name, json_schema={"type": "object"}, reasoning=True)
    assert decoder.allows_text(text)
    assert (decoder.parse_text(text).reasoning, decoder.parse_text(text).text) == ("Hm", '{"a": 1}')
    assert not decoder.allows_text(text.replace("{", " " * 200 + "{"))
