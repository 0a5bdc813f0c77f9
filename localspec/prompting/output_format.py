"""The structure of a request's output, for its grammar and its parsers: optional reasoning, then
content or tool calls."""

from collections.abc import Sequence

from localspec.config.forms import ANY_TEXT, ANY_WHITESPACE, Either, Form, Regex, Series, Through
from localspec.config.request import Request
from localspec.prompting.reasoning import (
    CONTENT_TYPE_PATTERN,
    HARMONY_CHANNEL,
    HARMONY_MESSAGE,
    REASONING_DELIMITERS,
    REASONING_MARKERS,
    REASONING_OPENING_TAGS,
    find_reasoning_closer,
)
from localspec.prompting.template import ChatTemplate
from localspec.prompting.tools.patterns import BOUNDED_WHITESPACE, escape_regex
from localspec.prompting.tools.schemas import ArgumentSchema
from localspec.prompting.tools.selection import select_syntax
from localspec.prompting.tools.syntax import CallGrammar
from localspec.prompting.tools.tags import TagNotation
from localspec.runtime.vocabulary import TokenDecoder

_FINAL_HEADER = Regex(
    f"{escape_regex(HARMONY_CHANNEL)} ?final{CONTENT_TYPE_PATTERN}{escape_regex(HARMONY_MESSAGE)}"
)
_PROMPT_END_TOKEN_COUNT = 32


class OutputFormat:
    def __init__(self, request: Request, template: ChatTemplate, prompt: Sequence[int]) -> None:
        self._request = request
        self._constraint = request.constraint
        tools = request.offered_tools
        self.syntax = syntax = select_syntax(template, tools) if tools else None
        markers = [*([] if request.raw else REASONING_MARKERS), *(syntax.markers if syntax else [])]
        visible_tokens = template.vocabulary.find_control_tokens(" ".join(markers))
        self.token_decoder = TokenDecoder(template.vocabulary, frozenset(visible_tokens.values()))

        pieces = map(self.token_decoder.get_piece, prompt[-_PROMPT_END_TOKEN_COUNT:])
        prompt_end = b"".join(pieces).decode(errors="replace")
        self._reasoning_closer = None if request.raw else find_reasoning_closer(prompt_end)
        self._is_harmony = not request.raw and template.contains_text(
            f"{HARMONY_CHANNEL}final{HARMONY_MESSAGE}"
        )
        # A harmony prompt always ends with the marker that also closes the reasoning.
        is_reasoning_closed = not self._is_harmony and prompt_end.rstrip().endswith(
            tuple(REASONING_DELIMITERS.values())
        )
        may_reason = not request.raw and request.reasoning is not False and not is_reasoning_closed
        self.openers = [
            opener
            for opener in REASONING_OPENING_TAGS
            if may_reason
            and (
                template.contains_text(opener)
                or template.contains_text(REASONING_DELIMITERS[opener])
            )
        ]
        """The markers with which the output may open its reasoning."""
        has_markers = self._reasoning_closer or self.openers or self._is_harmony
        is_verbatim = request.raw or (self._constraint and not has_markers)
        self.prompt_end = None if is_verbatim else prompt_end
        """None if all output is content, even text that matches a reasoning marker."""
        self.call_triggers = (
            syntax.triggers if syntax and isinstance(syntax.notation, TagNotation) else ()
        )
        """Strings that start a call even inside the reasoning: tag formats may omit the closer."""
        self._is_free_text = not self._constraint and request.tool_choice == "auto"
        self.constrains_calls = bool(syntax) and (request.constrain_tools or not self._is_free_text)
        self.allows_parallel_calls = request.parallel_calls and not request.named_tool

    def build_form(self) -> Form | None:
        """The grammar of the whole output; None if it is unconstrained."""
        call_grammar = self._create_call_grammar()
        if not (body := self._build_body(call_grammar)):
            return None

        def build_reasoning(closer: str) -> Form:
            whitespace = "" if self._is_free_text else Regex(BOUNDED_WHITESPACE)
            closed_reasoning = Series([Through(closer), whitespace, body])
            if call_grammar and self.call_triggers:
                return Either([closed_reasoning, call_grammar.build_after_text()])
            return closed_reasoning

        if self._reasoning_closer:
            return build_reasoning(self._reasoning_closer)
        skipped = ANY_WHITESPACE if self._is_free_text else BOUNDED_WHITESPACE
        reasoning_forms = (
            Series([Through(opener, skipped), build_reasoning(REASONING_DELIMITERS[opener])])
            for opener in self.openers
        )
        return Either([body, *reasoning_forms])

    def _build_body(self, call_grammar: CallGrammar | None) -> Form | None:
        content = self._constraint
        if content and self._is_harmony:
            content = Series([Either([_FINAL_HEADER, ""]), content])
        if not call_grammar:
            return content
        if self._is_free_text:
            return Either([Regex(ANY_TEXT), call_grammar.build_after_text()])
        if content and self._request.tool_choice == "auto":
            return Either([content, call_grammar.build_required()])
        return call_grammar.build_required()

    def _create_call_grammar(self) -> CallGrammar | None:
        request = self._request
        if not (self.syntax and self.constrains_calls):
            return None
        any_object = ArgumentSchema({"type": "object"})
        documents = {
            tool.name: ArgumentSchema(tool.schema, tool.strict)
            if request.constrain_tools
            else any_object
            for tool in ([request.named_tool] if request.named_tool else request.tools)
        }
        return CallGrammar(self.syntax, documents, parallel=self.allows_parallel_calls)
