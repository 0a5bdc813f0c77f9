"""The grade of one answer to a request with tools."""

import pytest

from localspec.config.messages import ToolCall
from localspec.evaluation.tool_metrics import ToolCase

TOOLS = [
    {"function": {"name": "f", "parameters": {"properties": {"n": {"type": "number"}}}}},
    {"function": {"name": "g", "parameters": {"properties": {"n": {"$ref": "#/missing"}}}}},
]
ONLY_G = {"type": "function", "function": {"name": "g"}}
ALLOWED_G = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [ONLY_G]}}


@pytest.mark.parametrize("finish_reason", ["tool_calls", "stop", "eos"])
@pytest.mark.parametrize(
    ("tool_choice", "name", "arguments", "fault"),
    [
        ("auto", "f", '{"n": 1}', None),
        ("auto", "f", '{"n": "one"}', "breaks the schema"),
        ("auto", "f", "[1]", "breaks the schema"),
        ("auto", "f", '{"n": NaN}', "not JSON"),
        ("auto", "f", '{"m": ' + "[" * 500 + "]" * 500 + "}", "not JSON"),
        ("auto", "h", "{}", "unknown tool"),
        ("auto", "g", '{"n": 1}', None),
        ("none", "f", "{}", "ignores tool_choice"),
        (ONLY_G, "f", "{}", "ignores tool_choice"),
        (ALLOWED_G, "f", "{}", "ignores tool_choice"),
        (ONLY_G, "g", "{}", None),
        (ALLOWED_G, "g", "{}", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_call_is_graded_under_any_finish_reason(
    finish_reason, tool_choice, name, arguments, fault
):
    case = ToolCase(1, {"tools": TOOLS, "tool_choice": tool_choice})
    outcome = case.grade_answer(finish_reason, [ToolCall(name, arguments)], "")
    assert (outcome.called, outcome.fault) == (True, fault)


@pytest.mark.parametrize(
    ("tool_choice", "text", "fault"),
    [
        ("auto", 'I could call f, or write {"name": "Ada"}.', None),
        ("required", "It is sunny.", "no call"),
        (ONLY_G, "It is sunny.", "no call"),
        ("auto", '{"name": "f", "parameters": {"n": 1}}', "unparsed call"),
        ("auto", "Sure. <tool_call>\n{f}", "unparsed call"),
        ("auto", "<|tool_calls_section_begin|>", "unparsed call"),
        ("auto", "<\uff5ctool\u2581calls\u2581begin\uff5c>", "unparsed call"),
        ("auto", "[TOOL_CALLS]f[ARGS]{", "unparsed call"),
        ("auto", "<function=f>", "unparsed call"),
    ],
)
def test_missing_and_unparsed_calls_are_faults(tool_choice, text, fault):
    case = ToolCase(1, {"tools": TOOLS, "tool_choice": tool_choice})
    assert case.grade_answer("stop", [], text).fault == fault
    assert case.grade_answer("length", [], text).fault is None
