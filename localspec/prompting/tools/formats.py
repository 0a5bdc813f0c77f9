# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
"""The call formats that probing can't detect, each with the text that identifies it in a
template's source."""

from localspec.prompting.reasoning import (
    CONTENT_TYPE_PATTERN,
    HARMONY_CHANNEL,
    HARMONY_MESSAGE,
    HARMONY_RECIPIENT,
    NEXT_MESSAGE_PATTERN,
)
from localspec.prompting.tools.literals import LiteralNotation
from localspec.prompting.tools.patterns import BOUNDED_WHITESPACE, escape_regex
from localspec.prompting.tools.syntax import CallSyntax


def _create_block_syntax(opening: str, middle: str, closing: str) -> CallSyntax:
    return CallSyntax(opening, middle, f"{closing}\n{opening}", closing)


def _create_section_syntax(
    start: str, opening: str, middle: str, closing: str, end: str
) -> CallSyntax:
    return CallSyntax(start + opening, middle, closing + opening, closing + end)


HERMES = _create_block_syntax('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
GENERIC = HERMES
"""For a template with no tool support: the most common format in training data."""

_CALL_CHANNEL = f"(?:{escape_regex(HARMONY_CHANNEL)} ?(?:commentary|analysis))?"
HARMONY = CallSyntax(
    HARMONY_RECIPIENT,
    f"{HARMONY_CHANNEL}commentary <|constrain|>json{HARMONY_MESSAGE}",
    None,
    "",
    middle_pattern=f" ?{_CALL_CHANNEL}{CONTENT_TYPE_PATTERN}{escape_regex(HARMONY_MESSAGE)}",
    header_pattern=f"(?:{NEXT_MESSAGE_PATTERN})?{_CALL_CHANNEL}{BOUNDED_WHITESPACE}",
)
"""gpt-oss writes the recipient before or after the channel. Its template renders it before."""

_GRANITE = CallSyntax(
    '<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]", aliases=("<|tool_call|>",)
)
"""Granite 3.1's template specifies `<|tool_call|>`, but the model generates `<tool_call>`."""

_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"
_DEEPSEEK_V3 = _create_section_syntax(
    _DEEPSEEK_CALLS,
    f"{_DEEPSEEK_CALL}function<｜tool▁sep｜>",
    "\n```json\n",
    "\n```<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3_1 = _create_section_syntax(
    _DEEPSEEK_CALLS, _DEEPSEEK_CALL, "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
)
_KIMI = _create_section_syntax(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.",
    ":0<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
_LFM2 = CallSyntax(
    "<|tool_call_start|>[", "", ", ", "]<|tool_call_end|>", LiteralNotation("()", "=")
)

SYNTAX_BY_SOURCE_TEXTS = {
    (_DEEPSEEK_CALLS, "```json"): _DEEPSEEK_V3,
    (_DEEPSEEK_CALLS,): _DEEPSEEK_V3_1,
    ("<|tool_calls_section_begin|>",): _KIMI,
    ("<|tool_call|>",): _GRANITE,
    ("<tool_call>", '"arguments'): HERMES,
    ("List of tools: ",): _LFM2,
}
"""For a template that doesn't render calls: the first entry whose texts are all in its source."""
