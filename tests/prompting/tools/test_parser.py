"""The tool call parser, on text that no grammar has constrained."""

import random

import pytest

from localspec import Tool, ToolCall
from localspec.prompting.tools.formats import GENERIC
from localspec.prompting.tools.literals import LiteralNotation
from localspec.prompting.tools.parser import ToolCallParser
from localspec.prompting.tools.syntax import CallSyntax
from localspec.prompting.tools.tags import TagNotation

BARE = CallSyntax('{"name": "', '", "parameters": ', None, "}")
TAGGED = CallSyntax(
    "<call=", ">", "</call><call=", "</call>", TagNotation("\n<p=", ">\n", "\n</p>")
)
PYTHON = CallSyntax("<calls>[", "", ", ", "]</calls>", LiteralNotation("()", "="))

PROPERTIES = {"a": {"type": "string"}, "n": {"type": "integer"}, "list": {"type": "array"}}
TOOLS = [Tool("f", parameters={"properties": PROPERTIES}), Tool("g")]
F_CALL = ToolCall("f", '{"a": "}\\"</tool_call>\\n", "n": 12, "list": ["</p>", {"c": "\\\\"}]}')
G_CALL = ToolCall("g", "{}")
UNKNOWN_CALL = ToolCall("h", '{"k": [true], "s": "text"}')


def parse_in_random_chunks(syntax, text, seed):
    parser = ToolCallParser(syntax, TOOLS)
    rng = random.Random(seed)
    content = ""
    while text:
        size = rng.randint(1, 9)
        content += parser.parse_chunk(text[:size], last=False)[0]
        text = text[size:]
    content += parser.parse_chunk("", last=True)[0]
    return content, [(call.name, call.arguments) for call in parser.calls]


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        (
            GENERIC,
            GENERIC.format_calls([F_CALL, G_CALL, UNKNOWN_CALL]),
            "",
            [F_CALL, G_CALL, UNKNOWN_CALL],
        ),
        (GENERIC, GENERIC.format_calls([G_CALL] * 9), "", [G_CALL] * 9),
        (GENERIC, f"Let me see.\n\n{GENERIC.format_calls([G_CALL])}\n", "Let me see.", [G_CALL]),
        (GENERIC, '<tool_call>{ "name":"g","arguments":{} }</tool_call> Done', " Done", [G_CALL]),
        (
            GENERIC,
            f"{GENERIC.format_calls([G_CALL])} and {GENERIC.format_calls([F_CALL])}",
            " and",
            [G_CALL, F_CALL],
        ),
        (
            GENERIC,
            GENERIC.format_calls([G_CALL, F_CALL]).replace("\n</tool_call>", ""),
            "",
            [G_CALL, F_CALL],
        ),
        (GENERIC, "a < b <tool_call> is a tag \n", None, []),
        (GENERIC, "<tool_call>[1]" + "x" * 1200, None, []),
        (GENERIC, "a <", None, []),
        (GENERIC, 'Now <tool_call>\n{"na', "Now", []),
        (
            TAGGED,
            "Well.\n" + TAGGED.format_calls([F_CALL, G_CALL, UNKNOWN_CALL]),
            "Well.",
            [F_CALL, G_CALL, UNKNOWN_CALL],
        ),
        (TAGGED, "<call=f><p=n>many</p></call>", "", [ToolCall("f", '{"n": "many"}')]),
        (
            PYTHON,
            PYTHON.format_calls([G_CALL, F_CALL, UNKNOWN_CALL]),
            "",
            [G_CALL, F_CALL, UNKNOWN_CALL],
        ),
        (BARE, " " + BARE.format_calls([F_CALL]), "", [F_CALL]),
        (BARE, "Say " + BARE.format_calls([G_CALL]), None, []),
        (BARE, '{"name": "Ada", "age": 36}', None, []),
    ],
)
def test_the_result_does_not_depend_on_chunk_boundaries(syntax, text, content, calls):
    expected = text if content is None else content, [(call.name, call.arguments) for call in calls]
    for seed in range(20):
        assert parse_in_random_chunks(syntax, text, seed) == expected
