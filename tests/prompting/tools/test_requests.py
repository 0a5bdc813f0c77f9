"""Requests with tools, on an engine."""

import json
from dataclasses import replace

import pytest

import tiny
from localspec import Engine, Message, Request, Sampling, Setup, Tool, ToolCall, UsageError
from localspec.prompting.template import load_chat_template
from localspec.prompting.tools.formats import GENERIC

CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("get_weather", "The weather", CITY), Tool("ping")]
GREEDY = Sampling(temp=0)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(Setup(tiny_model(context=4096))) as engine:
        yield engine


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("trailing_pieces", [(), (b"\n\n",), (b"\n\n", b"It is sunny.")])
def test_a_model_makes_the_call_that_it_would_make_unconstrained(
    tiny_model, tool_choice, trailing_pieces
):
    call_pieces = (
        b" <tool_call>",
        b'{"arguments":{"city":',
        b'"Oslo"},"name":"get_weather"}',
        b"</tool_call>",
    )
    request = Request("hi", 50, GREEDY, tools=TOOLS, tool_choice=tool_choice, stop="Oslo")
    with Engine(Setup(tiny_model(script=(*call_pieces, *trailing_pieces), context=4096))) as engine:
        result = engine.generate(request)
    assert (result.finish_reason, result.text) == ("tool_calls", "")
    assert [(call.name, json.loads(call.arguments)) for call in result.tool_calls] == [
        ("get_weather", {"city": "Oslo"})
    ]


def test_tool_choice_none_omits_the_tools_from_the_prompt(engine):
    request = Request("hi", tools=TOOLS, tool_choice="none")
    assert engine.encode(request) == engine.encode(Request("hi"))


def test_tool_choice_none_renders_earlier_calls_without_call_syntax(engine):
    turns = [Message("user", "hi"), Message("assistant", "", [ToolCall("ping", "{}")])]
    request = Request([*turns, Message("tool", "up")], tools=TOOLS, tool_choice="none")
    text = b"".join(map(engine.piece, engine.encode(request))).decode()
    assert "ping" in text
    assert GENERIC.trigger not in text


def test_an_unconstrained_call_can_violate_its_schema(engine):
    request = Request("hi", 900, GREEDY, tools=TOOLS, tool_choice=TOOLS[0], constrain_tools=False)
    bias = {ord("}"): 100, **{ord(space): -100 for space in " \t\r\n"}}
    result = engine.generate(replace(request, logit_bias=bias))
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("get_weather", "{}")]


@pytest.mark.parametrize(
    "schema",
    [{"type": "string", "pattern": "^(?!-)[a-z-]+$"}, {"type": "array", "uniqueItems": True}],
)
def test_only_a_strict_tool_is_rejected_for_an_unenforceable_keyword(engine, schema):
    tool = Tool("save", parameters={"properties": {"value": schema}})
    assert engine.generate(Request("Hi", 1, tools=[tool])).stats.generated_tokens == 1
    with pytest.raises(UsageError, match="the tool save"):
        engine.generate(Request("Hi", 1, tools=[replace(tool, strict=True)]))


def test_the_tool_use_template_renders_a_prompt_with_tools(tmp_path):
    templates = [{"name": name, "template": name + tiny.CHATML} for name in ("default", "tool_use")]
    with load_chat_template(
        tiny.write_model(tmp_path / "two.gguf", template=templates)
    ) as template:
        assert template.render_prompt([]).startswith("default")
        assert template.render_prompt([], [TOOLS[0].to_openai_schema()]).startswith("tool_use")


@pytest.mark.parametrize(("tool_choice", "expected_count"), [("auto", 1), ("none", 0)])
def test_a_generic_tool_result_warns_against_a_repeat(engine, tool_choice, expected_count):
    turns = [Message("user", "hi"), Message("assistant", "", [ToolCall("ping", "{}")])]
    request = Request([*turns, Message("tool", "up")], tools=TOOLS, tool_choice=tool_choice)
    text = b"".join(map(engine.piece, engine.encode(request))).decode()
    assert text.count("up\n\nDo not repeat that call.") == expected_count
