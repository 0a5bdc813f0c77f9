"""Detects a chat template's tool support.

The template renders a conversation with sample calls. The text around their names and arguments
is the model's call syntax.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from localspec.config.messages import Message, Tool, ToolCall
from localspec.errors import ModelError
from localspec.prompting.reasoning import HARMONY_RECIPIENT, REASONING_DELIMITERS
from localspec.prompting.template import ChatTemplate
from localspec.prompting.tools.arguments import ArgumentNotation, JsonNotation
from localspec.prompting.tools.formats import GENERIC, HARMONY, SYNTAX_BY_SOURCE_TEXTS
from localspec.prompting.tools.literals import LiteralNotation
from localspec.prompting.tools.syntax import CallSyntax
from localspec.prompting.tools.tags import TagNotation
from localspec.prompting.turns import serialize_messages


@dataclass(frozen=True)
class ToolSupport:
    """Which parts of tool use a template renders. `inlining` writes the others as message text."""

    syntax: CallSyntax
    is_native: bool = False
    """Whether `syntax` is the model's own format, instead of the generic one."""
    lists_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False


NO_SUPPORT = ToolSupport(GENERIC)

_PROBE_TEXT = "probe_text"
_PROBE_RESULT = "probe_result"
_PROBE_DESCRIPTION = "probe_description"
_PROBE_PARAMETERS = {"properties": {"probe_a": {"type": "string"}, "probe_b": {"type": "integer"}}}
_PROBE_TOOLS = [
    Tool(name, _PROBE_DESCRIPTION, _PROBE_PARAMETERS) for name in ("probe_first", "probe_second")
]
_PROBE_CALLS = [
    ToolCall(tool.name, '{"probe_a": "probe_c", "probe_b": 7531}') for tool in _PROBE_TOOLS
]

_ARGUMENT_PATTERNS = (
    r'\{\s*"probe_a":\s*"probe_c",\s*"probe_b":\s*7531\s*\}',
    r"\{probe_a:(?P<quote><[^<>]+>)probe_c(?P=quote),\s*probe_b:7531\}",
    r"""(?P<python>\()probe_a=["']probe_c["'],\s*probe_b=7531\)""",
    r"\s*(?P<before_key><[^<>]+>?)probe_a(?P<after_key>.+)probe_c(?P<after_value>\s*</[^>]+>)"
    r"(?P<spacing>\s*)(?P=before_key)probe_b(?P<after_json_key>.+?)7531(?P=after_value)",
)


def probe_template(template: ChatTemplate) -> ToolSupport:
    def render_probe(*messages: Message, add_generation_prompt: bool = False) -> str:
        turns = serialize_messages([Message("user", "Hello"), *messages])
        turns[1:2] = [{"reasoning_content": "", **turn} for turn in turns[1:2]]
        try:
            return template.render_prompt(
                turns,
                [tool.to_openai_schema() for tool in _PROBE_TOOLS],
                add_generation_prompt=add_generation_prompt,
            )
        except ModelError:
            return ""

    def extract_calls(text: str) -> str:
        """Remove the `prefix` and `suffix` that the template renders around an assistant's text."""
        text = "".join(_remove_common_prefix(_split_tags(text), _split_tags(prefix)))
        reversed_parts = _remove_common_prefix(_split_tags(text.rstrip())[::-1], suffix_parts[::-1])
        text = "".join(reversed_parts[::-1])
        for token_text, token in template.vocabulary.find_control_tokens(text).items():
            if token in template.vocabulary.stop_tokens:
                text = text.partition(token_text)[0]
        for opener, closer in REASONING_DELIMITERS.items():
            text = text.removeprefix(opener + closer)
        return text.strip()

    prefix, _, suffix = render_probe(Message("assistant", _PROBE_TEXT)).partition(_PROBE_TEXT)
    suffix_parts = _split_tags(suffix.rstrip())
    one_call, two_calls = (
        render_probe(Message("assistant", "", calls)) for calls in (_PROBE_CALLS[:1], _PROBE_CALLS)
    )
    syntax = _infer_syntax(extract_calls(one_call), extract_calls(two_calls))
    # Some templates follow a message that has calls with an empty one.
    has_extra_turn = bool(suffix_parts) and one_call.count(suffix) > prefix.count(suffix) + 1
    if syntax and syntax.trigger == HARMONY_RECIPIENT:
        syntax = HARMONY
    elif syntax and (has_extra_turn or syntax.trigger in suffix):
        syntax = None
    elif syntax and isinstance(notation := syntax.notation, TagNotation):
        array_call = Message("assistant", "", [ToolCall("probe_first", '{"probe_a": ["probe_c"]}')])
        notation = replace(notation, has_python_values="['probe_c']" in render_probe(array_call))
        syntax = replace(syntax, notation=notation)
    renders_calls = syntax is not None
    matching_syntaxes = (
        candidate
        for texts, candidate in SYNTAX_BY_SOURCE_TEXTS.items()
        if all(map(template.contains_text, texts))
    )
    if not (syntax := syntax or next(matching_syntaxes, None)):
        return NO_SUPPORT
    call_message = (
        Message("assistant", "", _PROBE_CALLS[:1])
        if renders_calls
        else Message("assistant", _PROBE_TEXT)
    )
    result_prompt = render_probe(
        call_message,
        Message("tool", _PROBE_RESULT, tool_call_id=_PROBE_CALLS[0].id),
        add_generation_prompt=True,
    )
    lists_tools = _PROBE_DESCRIPTION in render_probe(add_generation_prompt=True)
    return ToolSupport(syntax, True, lists_tools, renders_calls, _PROBE_RESULT in result_prompt)


def _split_tags(text: str) -> list[str]:
    return re.findall(r"<[^<>\s]+>|\[[A-Z_/]+\]|\w+|.", text, re.DOTALL)


def _remove_common_prefix(parts: list[str], other: Sequence[str]) -> list[str]:
    common = takewhile(lambda pair: pair[0] == pair[1], zip(parts, other, strict=False))
    return parts[len(list(common)) :]


def _infer_syntax(one_call: str, two_calls: str) -> CallSyntax | None:
    """Infer the delimiters from the rendered text of one call and of two."""
    patterns = (
        f"(?P<opening>.*?)probe_first(?P<middle>.*?){arguments}(?P<closing>.*)"
        for arguments in _ARGUMENT_PATTERNS
    )
    match = next(
        filter(None, (re.fullmatch(pattern, one_call, re.DOTALL) for pattern in patterns)), None
    )
    if not match or "probe_" in "".join(filter(None, match.groups())):
        return None
    first_call = one_call[: match.start("closing")]
    between, second_name, _ = two_calls.removeprefix(first_call).partition("probe_second")
    is_parallel = two_calls.startswith(first_call) and second_name
    notation = _infer_notation(match.groupdict())
    opening, middle, closing = match.group("opening", "middle", "closing")
    syntax = CallSyntax(opening, middle, between if is_parallel else None, closing, notation)
    is_delimited = not isinstance(notation, TagNotation) or closing.lstrip().startswith("<")
    return syntax if syntax.trigger and is_delimited else None


def _infer_notation(groups: dict[str, str]) -> ArgumentNotation:
    if "quote" in groups:
        return LiteralNotation("{}", ":", groups["quote"])
    if "python" in groups:
        return LiteralNotation("()", "=")
    if "before_key" not in groups:
        return JsonNotation()
    after_key = groups["after_key"]
    after_json_key = groups["after_json_key"]
    return TagNotation(
        groups["spacing"] + groups["before_key"],
        after_key,
        groups["after_value"],
        None if after_json_key == after_key else after_json_key,
    )
