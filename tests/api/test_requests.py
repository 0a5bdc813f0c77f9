"""From a request body to the engine's request."""

import json
import sys

import pytest

from localspec import Request, Sampling, ToolCall
from localspec.api.requests import ChatCompletionRequest, CompletionRequest

MESSAGES = {"messages": [{"role": "user", "content": "hi"}]}
SCHEMA = {"type": "integer"}


def parse_body(fields):
    return ChatCompletionRequest.model_validate_json(json.dumps(MESSAGES | fields))


def build_request(fields):
    (request,) = parse_body(fields).build_requests(Request(""))
    return request


@pytest.mark.parametrize(
    ("alias", "canonical"),
    [
        ({"repetition_penalty": 1.2}, {"repeat_penalty": 1.2}),
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"guided_json": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"regex": "a", "json": None}}, {"regex": "a"}),
        ({"guided_choice": ['"a"', "é"]}, {"grammar": r'root ::= "\"a\"" | "é"'}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"format": SCHEMA}, {"json_schema": SCHEMA}),
        ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"repeat_last_n": -1}, {"repeat_last_n": sys.maxsize}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        (
            {"options": {"temperature": 0, "num_predict": 7, "seed": 1}},
            {"temperature": 0, "max_tokens": 7, "seed": 1},
        ),
    ],
)
def test_alias_is_equivalent_to_its_canonical_field(alias, canonical):
    assert build_request(alias) == build_request(canonical) != build_request({})
    assert parse_body(alias).list_ignored_fields() == []


def test_a_field_takes_precedence_over_its_alias():
    fields = {"repetition_penalty": 1.5, "repeat_penalty": 1.2}
    assert build_request(fields).sampling == Sampling(repeat_penalty=1.2)
    assert parse_body(fields).list_ignored_fields() == ["repetition_penalty"]


def test_chat_fields_are_ignored_in_a_completion():
    body = CompletionRequest.model_validate(
        {"prompt": "a", "reasoning": {"effort": "low"}, "tools": []}
    )
    assert body.list_ignored_fields() == ["reasoning.effort", "tools"]


def test_template_variables_exclude_reserved_names():
    variables = {"style": {"tone": None}, "messages": [], "bos_token": "a"}
    request = build_request({"chat_template_kwargs": variables, "reasoning_effort": "high"})
    assert request.template_variables == {"style": {"tone": None}, "reasoning_effort": "high"}
    assert request.reasoning is True


def test_strict_flag_is_passed_to_the_tool():
    tools = [{"function": {"name": "a", "strict": True}}, {"function": {"name": "b"}}]
    assert [tool.strict for tool in build_request({"tools": tools}).tools] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ('{"path": "a.t', {"path": "a.t"}),
        ('{"a": 1}{"b": 2}', {"arguments": '{"a": 1}{"b": 2}'}),
        ("a.txt", {"arguments": "a.txt"}),
        ("[" * 1000, {"arguments": "[" * 1000}),
    ],
)
def test_any_arguments_parse_to_an_object(arguments, expected):
    assert ToolCall("read", arguments).parse_arguments() == expected
