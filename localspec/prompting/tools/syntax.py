"""The delimiters that a model writes around tool calls, and the grammar of its calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from localspec.config.forms import (
    ANY_TEXT,
    ANY_WHITESPACE,
    Either,
    Form,
    Regex,
    Repeated,
    Series,
    Through,
)
from localspec.config.messages import ToolCall
from localspec.prompting.tools.arguments import ArgumentNotation, JsonNotation
from localspec.prompting.tools.patterns import (
    BOUNDED_WHITESPACE,
    NAME_PLACEHOLDER,
    build_delimiter_pattern,
    escape_regex,
)
from localspec.prompting.tools.schemas import ArgumentSchema

_TRIGGER_PATTERN = re.compile(r"<[^>\n]+>?|\[[A-Z_]+\]|[{\[]|to=\w+\.")
_NAME_KEY_PATTERN = re.compile(r'"\w+":\s*"$')
_ARGUMENTS_KEY_PATTERN = re.compile(r'",\s*("\w+":\s*)')


@dataclass(frozen=True)
class CallLayout:
    """The regexes before and after the arguments of a call. One of them matches the name."""

    head: str
    tail: str = ""


@dataclass(frozen=True)
class CallSyntax:
    """A call is name, `middle`, arguments. A block of calls starts with `opening`, has `between`
    from the arguments of one call to the name of the next, and ends with `closing`."""

    opening: str
    middle: str
    between: str | None
    """None if the template renders one call in a message."""
    closing: str
    notation: ArgumentNotation = field(default_factory=JsonNotation)
    aliases: tuple[str, ...] = ()
    """Alternative triggers that the model may generate."""
    middle_pattern: str | None = None
    """A regex that replaces `middle`, where more than its whitespace varies."""
    header_pattern: str = ""
    """A regex of the message header that may precede the trigger."""

    @property
    def trigger(self) -> str:
        """The string that starts a block of calls: a tag, or the first bracket of bare JSON."""
        match = _TRIGGER_PATTERN.match(self.opening)
        return match[0] if match else ""

    @property
    def triggers(self) -> tuple[str, ...]:
        return self.trigger, *self.aliases

    @property
    def markers(self) -> list[str]:
        """All its delimiters, which may contain control tokens."""
        delimiters = [self.opening, self.middle, self.between or "", self.closing]
        return [*delimiters, *self.aliases, *self.notation.markers]

    @property
    def is_bare_json(self) -> bool:
        """Whether calls are JSON with no tag, which is a call only at the start of the output."""
        return len(self.trigger) == 1

    @property
    def separator(self) -> str | None:
        """`between`, unless each call has a block of its own."""
        is_new_block = remove_whitespace(self.between or "") == remove_whitespace(
            self.closing + self.opening
        )
        return None if is_new_block else self.between

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        between = self.between or f"{self.closing}\n{self.opening}"
        parts = (
            call.name + self.middle + self.notation.format_arguments(call.parse_arguments())
            for call in calls
        )
        return self.opening + between.join(parts) + self.closing

    def list_layouts(
        self, name_pattern: str, *, first: bool, whitespace: str = BOUNDED_WHITESPACE
    ) -> list[CallLayout]:
        """The layouts of a call whose name matches `name_pattern`. The head of the `first` call
        of a block starts after the trigger. In a JSON object, the arguments may come first."""
        prefix = self.opening if first else self.separator
        if prefix is None:
            return []

        def build_head(text: str) -> str:
            pattern = build_delimiter_pattern(text, name_pattern, whitespace)
            return (
                pattern.removeprefix(whitespace + escape_regex(self.trigger)) if first else pattern
            )

        if self.middle_pattern:
            return [CallLayout(name_pattern + self.middle_pattern)]
        layouts = [CallLayout(build_head(prefix + NAME_PLACEHOLDER + self.middle))]
        name_key = _NAME_KEY_PATTERN.search(prefix)
        arguments_key = _ARGUMENTS_KEY_PATTERN.fullmatch(self.middle)
        if name_key and arguments_key and not self.is_bare_json:
            tail = build_delimiter_pattern(
                f', {name_key[0]}{NAME_PLACEHOLDER}"', name_pattern, whitespace
            )
            layouts.append(
                CallLayout(build_head(prefix[: name_key.start()] + arguments_key[1]), tail)
            )
        return layouts


class CallGrammar:
    """Builds the form of calls to the tools in `documents`, which maps names to schemas.

    Any text may follow the last call, and the parser ends the output there. If the grammar allowed
    only a stop token or another call, a model that continues in prose would be forced to call
    again.
    """

    def __init__(
        self, syntax: CallSyntax, documents: Mapping[str, ArgumentSchema], *, parallel: bool
    ) -> None:
        self._syntax = syntax
        self._allows_parallel = parallel
        self._argument_forms = {
            name: syntax.notation.build_form(document) for name, document in documents.items()
        }
        closing = Regex(pattern) if (pattern := build_delimiter_pattern(syntax.closing)) else ""
        later_calls = (
            Repeated(self._build_call(first=False)) if parallel and syntax.separator else ""
        )
        self._block_end = Series([later_calls, closing])
        self._block = Series([self._build_call(first=True), self._block_end])

    def build_required(self) -> Form:
        """Calls, with no text before them."""
        return self._build_blocks(
            self._build_block(BOUNDED_WHITESPACE + self._syntax.header_pattern)
        )

    def build_after_text(self) -> Form:
        """Calls after any text. Until a call has begun, this excludes no other form."""
        syntax = self._syntax
        if not syntax.is_bare_json:
            return self._build_blocks(self._build_block(ANY_TEXT))
        # JSON content starts with the same bracket, so a bare call begins only at a tool's name.
        start = ANY_WHITESPACE + escape_regex(syntax.trigger)
        calls = [
            Series([Through("", start + layout.head), arguments])
            for name, arguments in self._argument_forms.items()
            for layout in syntax.list_layouts(escape_regex(name), first=True)
        ]
        return self._build_blocks(Series([Either(calls), self._block_end]))

    def _build_blocks(self, first_block: Form) -> Form:
        later_blocks = Repeated(self._build_block(ANY_WHITESPACE + self._syntax.header_pattern))
        return Series([first_block, later_blocks if self._allows_parallel else "", Regex(ANY_TEXT)])

    def _build_block(self, skipped: str) -> Form:
        triggers = [Through(trigger, skipped) for trigger in self._syntax.triggers]
        return Series([Either(triggers), self._block])

    def _build_call(self, *, first: bool) -> Form:
        return Either(
            [
                Series([Regex(layout.head), arguments, Regex(layout.tail) if layout.tail else ""])
                for name, arguments in self._argument_forms.items()
                for layout in self._syntax.list_layouts(escape_regex(name), first=first)
            ]
        )


def remove_whitespace(text: str) -> str:
    return "".join(text.split())
