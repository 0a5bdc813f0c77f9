"""The streaming tool call parser.

An unconstrained model may deviate from the syntax, so any whitespace is accepted around
delimiters, and output that does not parse as a call remains content.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from localspec.config.messages import TOOL_NAME_PATTERN, Tool, ToolCall
from localspec.prompting.detokenizer import find_first_marker
from localspec.prompting.tools.arguments import CallArgumentParser, JsonObjectParser
from localspec.prompting.tools.patterns import MAX_WHITESPACE, build_delimiter_pattern, escape_regex
from localspec.prompting.tools.schemas import ArgumentSchema
from localspec.prompting.tools.syntax import CallSyntax, remove_whitespace

MAX_HEAD_LENGTH = 1000
"""How many characters of unconstrained output are buffered as the possible head of a call."""

MAX_IDENTICAL_CALLS = 4
"""Output with more identical calls than this is treated as a repetition loop."""

_UNBOUNDED_WHITESPACE = r"\s*"


@dataclass(frozen=True)
class ToolCallDelta:
    """A streamed chunk of one call's arguments, like a `tool_calls` delta in OpenAI's API."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None
    """`id` and `name` are set only in a call's first delta."""


@dataclass(frozen=True)
class _CallHead:
    """A call's text up to its arguments, which ends at the buffer offset `end`."""

    name: str
    end: int
    arguments: str | None = None
    """Set if the arguments came before the name."""


class ToolCallParser:
    def __init__(
        self,
        syntax: CallSyntax,
        tools: Iterable[Tool],
        *,
        required: bool = False,
        constrained: bool = False,
        parallel: bool = True,
    ) -> None:
        """With `required`, the output is treated as calls even if it is truncated. With
        `constrained`, it follows a `CallGrammar`, and text after the calls sets `finished`."""
        self.calls: list[ToolCall] = []
        """The calls, up to the last delta that was emitted."""
        self.finished = False
        self._syntax = syntax
        self._is_required = required
        self._is_constrained = constrained
        self._allows_parallel = parallel
        self._documents = {tool.name: ArgumentSchema(tool.schema) for tool in tools}
        tool_names = "|".join(map(escape_regex, self._documents))
        name_pattern = f"(?P<name>{tool_names if constrained else TOOL_NAME_PATTERN})"
        self._layouts = {
            first: syntax.list_layouts(name_pattern, first=first, whitespace=_UNBOUNDED_WHITESPACE)
            for first in (True, False)
        }
        self._closing_pattern = re.compile(
            build_delimiter_pattern(syntax.closing, whitespace=_UNBOUNDED_WHITESPACE)
        )
        self._buffer = ""
        self._has_text = False
        self._in_block = False
        self._parsed_calls: list[ToolCall] = []
        self._argument_parser: CallArgumentParser | None = None
        """None unless the parser is inside a call's arguments."""

    def parse_chunk(self, text: str, *, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Parse a chunk, and return the new content and call deltas. `last` flushes the buffer."""
        self._buffer += text
        content = ""
        state = None
        while not self.finished and state != (state := self._get_state()):
            if self._argument_parser:
                self._parse_arguments(self._argument_parser)
            elif self._in_block:
                self._parse_delimiter()
            elif self._is_constrained and self._parsed_calls:
                self._parse_next_block()
            else:
                content += self._parse_text(last)
        return content, self._emit_deltas(last)

    def _get_state(self) -> tuple[int, bool, bool]:
        return len(self._buffer), self._in_block, self._argument_parser is None

    def _parse_text(self, last: bool) -> str:
        """Trailing whitespace stays in the buffer, because it is dropped if a call follows."""
        text = self._buffer
        syntax = self._syntax
        index = 0
        while (index := find_first_marker(text, syntax.triggers, index)) < len(text):
            if not syntax.is_bare_json or not (self._has_text or text[:index].strip()):
                if head := self._match_block(index):
                    self._start_call(head)
                    return text[:index].rstrip()
                if self._is_incomplete_block(index, last):
                    break
            index += 1
        is_all_text = (
            last and index == len(text) and not self._parsed_calls and not self._is_required
        )
        end = index if is_all_text else len(text[:index].rstrip())
        self._buffer = text[end:]
        self._has_text = self._has_text or end > 0
        return text[:end]

    def _is_incomplete_block(self, index: int, last: bool) -> bool:
        """Whether the buffer from `index` may become a call or, if `last`, is a truncated one."""
        text = self._buffer[index:]
        syntax = self._syntax
        trigger = next(filter(text.startswith, syntax.triggers), None)
        if self._is_required or (trigger and self._is_constrained and not syntax.is_bare_json):
            return True
        if not trigger:
            return not last
        start = index + len(trigger)
        if not last:
            heads = (re.compile(layout.head) for layout in self._layouts[True] if layout.tail)
            return len(text) < MAX_HEAD_LENGTH or any(
                head.match(self._buffer, start) for head in heads
            )
        opening = syntax.opening.removeprefix(syntax.trigger)
        remainder = self._buffer[start:]
        expected_heads = (
            remove_whitespace(opening + name + syntax.middle) for name in self._documents
        )
        return any(head.startswith(remove_whitespace(remainder)) for head in expected_heads)

    def _parse_arguments(self, parser: CallArgumentParser) -> None:
        length, arguments = parser.parse_chunk(self._buffer)
        self._buffer = self._buffer[length:]
        self._parsed_calls[-1] = replace(
            self._parsed_calls[-1], arguments=self._parsed_calls[-1].arguments + arguments
        )
        if parser.is_done:
            self._finish_call()

    def _parse_delimiter(self) -> None:
        syntax = self._syntax
        text = self._buffer
        if head := self._match_head(0, first=False):
            self._start_call(head)
        elif (closing := self._closing_pattern.match(text)) and not self._may_be_separator():
            self._buffer = text[closing.end() :]
            self._in_block = False
        elif not syntax.separator and not syntax.is_bare_json and syntax.trigger in text:
            # The model started a new block without the closing delimiter.
            self._buffer = text[text.index(syntax.trigger) :]
            self._in_block = False

    def _may_be_separator(self) -> bool:
        """In some formats the closing delimiter is a prefix of the separator."""
        separator = remove_whitespace(self._syntax.separator or "")
        closing_length = len(remove_whitespace(self._syntax.closing))
        start = remove_whitespace(self._buffer)[: closing_length + 1]
        return bool(separator) and separator.startswith(start)

    def _parse_next_block(self) -> None:
        remainder = self._buffer.lstrip()
        index = len(self._buffer) - len(remainder)
        if index > MAX_WHITESPACE:
            self.finished = True
        elif self._allows_parallel and (head := self._match_block(index)):
            self._start_call(head)
        elif remainder:
            may_be_call = find_first_marker(remainder, self._syntax.triggers) == 0
            self.finished = not (self._allows_parallel and may_be_call)

    def _match_block(self, index: int) -> _CallHead | None:
        triggers = (
            trigger for trigger in self._syntax.triggers if self._buffer.startswith(trigger, index)
        )
        trigger = next(triggers, None)
        return self._match_head(index + len(trigger), first=True) if trigger else None

    def _match_head(self, index: int, *, first: bool) -> _CallHead | None:
        text = self._buffer
        lookahead = rf"(?=\s*{escape_regex(self._syntax.notation.first_character)})"
        for layout in self._layouts[first]:
            if not (head := re.compile(layout.head + lookahead).match(text, index)):
                continue
            if not layout.tail:
                return _CallHead(head["name"], head.end())
            parser = JsonObjectParser()
            length, arguments = parser.parse_chunk(text[head.end() :])
            if parser.is_done and (
                tail := re.compile(layout.tail).match(text, head.end() + length)
            ):
                return _CallHead(tail["name"], tail.end(), arguments)
        return None

    def _start_call(self, head: _CallHead) -> None:
        self._buffer = self._buffer[head.end :]
        self._in_block = True
        self._has_text = True
        self._parsed_calls.append(ToolCall(head.name, head.arguments or ""))
        if head.arguments is None:
            document = self._documents.get(head.name, ArgumentSchema({"type": "object"}))
            self._argument_parser = self._syntax.notation.create_parser(document)
        else:
            self._finish_call()

    def _finish_call(self) -> None:
        """A repetition loop ends the output, and the calls are deduplicated."""
        self._argument_parser = None
        counts = Counter((call.name, call.arguments) for call in self._parsed_calls)
        if self._is_constrained and max(counts.values()) > MAX_IDENTICAL_CALLS:
            distinct_calls: dict[tuple[str, str], ToolCall] = {}
            for call in self._parsed_calls:
                distinct_calls.setdefault((call.name, call.arguments), call)
            self._parsed_calls = list(distinct_calls.values())
            self.finished = True

    def _emit_deltas(self, last: bool) -> list[ToolCallDelta]:
        """A call that may duplicate an earlier one is buffered, with those after it, because a
        repetition loop would remove it."""
        deltas = []
        for index in range(max(len(self.calls) - 1, 0), len(self._parsed_calls)):
            call = self._parsed_calls[index]
            if index < len(self.calls):
                if arguments := call.arguments[len(self.calls[index].arguments) :]:
                    deltas.append(ToolCallDelta(index, arguments))
                self.calls[index] = call
                continue
            earlier_arguments = (
                emitted.arguments for emitted in self.calls if emitted.name == call.name
            )
            may_repeat = any(
                arguments.startswith(call.arguments) for arguments in earlier_arguments
            )
            if may_repeat and self._is_constrained and not (last or self.finished):
                break
            deltas.append(ToolCallDelta(index, call.arguments, call.id, call.name))
            self.calls.append(call)
        return deltas
