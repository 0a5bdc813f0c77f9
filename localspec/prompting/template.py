"""Renders and tokenizes a conversation with the Jinja chat template in the model's file."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from localspec.config.messages import Message, Tool
from localspec.errors import ModelError
from localspec.prompting.history import PROBE_PARAMETER, PROBE_TOOL, History, HistoryAdapter
from localspec.prompting.sandbox import render_template, to_json
from localspec.prompting.turns import serialize_messages
from localspec.runtime.model import Tokenizer, load_tokenizer
from localspec.runtime.vocabulary import Vocabulary

MAX_ADDED_CHARACTERS = 1_000_000
"""How many characters a template may add to the messages."""

_PROBE_SCHEMA = {"properties": {PROBE_PARAMETER: {"type": "string", "description": "A value"}}}
_PROBE_TOOL = Tool(PROBE_TOOL, "A tool", _PROBE_SCHEMA)
_PROBE_MESSAGE = Message("user", "Hello")
_PREFILL_MARKER = "localspec_prefill_marker"


class ChatTemplate:
    """Templates are untrusted code, so they run in a sandbox, and are compiled on first use."""

    def __init__(
        self, source: str | None, vocabulary: Vocabulary, tool_use_source: str | None = None
    ) -> None:
        """`tool_use_source` is a second template that some models have for tool use."""
        self._source = source
        self._tool_use_source = tool_use_source or source
        self.vocabulary = vocabulary
        self._adapters: dict[tuple[bool, bool], HistoryAdapter] = {}

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> ChatTemplate:
        return cls(tokenizer.chat_template, tokenizer.vocabulary, tokenizer.tool_use_template)

    def contains_text(self, text: str) -> bool:
        return text in (self._source or "")

    def encode_messages(
        self,
        messages: Sequence[Message],
        reasoning: bool | None = None,
        tools: Sequence[Tool] = (),
        *,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Render and tokenize `messages`. Only the template itself can emit control tokens.

        With `continue_final_message`, the prompt ends with the last message's content.
        """
        variables = self._expand_variables(variables or {})
        suffix = ""
        if continue_final_message:  # templates trim content, so it is appended after rendering
            *history, final = messages
            messages = [*history, replace(final, content=_PREFILL_MARKER)]
            suffix = final.content
        options: dict[str, Any] = {
            "reasoning": reasoning,
            "add_generation_prompt": not continue_final_message,
        }
        messages = self._adapt_history(messages, bool(tools), variables=variables, **options)
        turns = self._convert_to_turns(messages)
        inputs = [turns, [tool.to_openai_schema() for tool in tools], variables, suffix]
        inputs, separator = self._escape_control_tokens(inputs)

        def render_inputs(turns: Any, tools: Any, variables: Any, suffix: str) -> str:
            variables = {
                name: _isolate_variable(value, separator) for name, value in variables.items()
            }
            text = self.render_prompt(turns, tools, variables=variables, **options)
            return text.rpartition(_PREFILL_MARKER)[0] + suffix if continue_final_message else text

        text = self._render_without_assembled_controls(render_inputs, inputs, separator)
        return self.vocabulary.prepend_bos(self.vocabulary.encode_marked(text, separator))

    def render_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        reasoning: bool | None = None,
        *,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """With `add_generation_prompt`, the text ends with the header of the assistant's turn."""
        has_calls = any("tool_calls" in message for message in messages)
        if not (source := self._tool_use_source if tools or has_calls else self._source):
            raise ModelError("this model has no chat template; pass plain text with --raw")
        try:
            context = {
                "enable_thinking": reasoning is not False,  # llama-server's default too
                "datetime": date.today().strftime("%b %d %Y"),
                "functions": to_json(tools, indent=2),  # FireFunction's name for the tools
                **(variables or {}),
                "messages": messages,
                "add_generation_prompt": add_generation_prompt,
                "bos_token": self.vocabulary.get_token_text(self.vocabulary.bos),
                "eos_token": self.vocabulary.get_token_text(self.vocabulary.eos),
                **({"tools": tools} if tools else {}),
            }
            text = render_template(source, context)
            if len(text) > MAX_ADDED_CHARACTERS + 4 * len(to_json([messages, tools, variables])):
                raise OverflowError(f"it rendered {len(text):,} characters")
        except ModelError:
            raise
        except Exception as error:  # template code can raise any exception
            cause = " ".join(str(error).split()) or type(error).__name__
            raise ModelError(f"the chat template failed ({cause}); --raw skips it") from error
        return text

    def _adapt_history(self, messages: History, has_tools: bool, **options: Any) -> History:
        """`options` are passed to `render_prompt`."""
        tools = [_PROBE_TOOL.to_openai_schema()] if has_tools else []

        def render_history(history: History, **options: Any) -> str:
            return self.render_prompt(self._convert_to_turns(history), tools, **options)

        uses_tools = has_tools or any(message.uses_tools for message in messages)
        adapter = self._adapters.setdefault(
            (has_tools, uses_tools), HistoryAdapter(render_history, has_tools=uses_tools)
        )
        return adapter.adapt_history(messages, partial(render_history, **options))

    def _convert_to_turns(self, messages: History) -> list[dict[str, Any]]:
        """Templates differ in the key for reasoning, and some require it in every turn."""
        turns = serialize_messages(messages)
        for turn in (turn for turn in turns if turn["role"] == "assistant"):
            if "reasoning_content" in turn and not self.contains_text("reasoning_content"):
                turn["thinking"] = turn["reasoning_content"]
            if self._requires_reasoning:
                turn.setdefault("reasoning_content", "")
        return turns

    @cached_property
    def _requires_reasoning(self) -> bool:
        probe = [_PROBE_MESSAGE, Message("assistant", "probe_text"), _PROBE_MESSAGE]
        return "probe_text" not in self._try_render(probe)

    @cached_property
    def _supports_effort_none(self) -> bool:
        """Whether the template treats the reasoning_effort "none" unlike an unknown level."""
        none_prompt, unknown_prompt = (
            self._try_render([_PROBE_MESSAGE], reasoning_effort=level)
            for level in ("none", "probe_level")
        )
        return bool(none_prompt) and none_prompt != unknown_prompt.replace("probe_level", "none")

    def _try_render(self, messages: History, **variables: Any) -> str:
        """The prompt, or an empty string if the template fails."""
        try:
            return self.render_prompt(serialize_messages(messages), variables=variables)
        except ModelError:
            return ""

    def _expand_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Add the other names that llama-server sets for a variable."""
        variables = dict(variables)
        aliases = {}
        if variables.get("reasoning_effort") == "none" and not self._supports_effort_none:
            del variables["reasoning_effort"]
        if "reasoning_effort" in variables:
            aliases["reasoning_strength"] = variables["reasoning_effort"]
        if isinstance(preserve := variables.get("preserve_reasoning"), bool):
            negated_names = "clear_thinking", "truncate_history_thinking", "drop_thinking"
            aliases |= {"preserve_thinking": preserve, **dict.fromkeys(negated_names, not preserve)}
        return aliases | variables

    def _escape_control_tokens(self, value: Any) -> tuple[Any, str]:
        """Split each control token's text in `value` with a separator that `value` lacks.

        Return the escaped value and the separator.
        """
        used_characters = set(to_json(value))
        candidates = map(chr, itertools.count(0xF0000))  # a private use area
        separator = next(itertools.filterfalse(used_characters.__contains__, candidates))
        while True:
            controls = self.vocabulary.find_control_tokens(separator.join(_iterate_strings(value)))
            if not (splittable := [control for control in controls if len(control) > 1]):
                return value, separator
            value = _insert_separator(value, splittable, separator)

    def _render_without_assembled_controls(
        self, render_inputs: Callable[..., str], inputs: Sequence[Any], separator: str
    ) -> str:
        """A template that deletes or joins text can assemble a control token out of `inputs`.

        `separator` after each opening delimiter, such as "<", prevents that. It also hides ordinary
        tags from the template, so that rendering is used only if its control tokens differ.
        """
        text = render_inputs(*inputs)
        controls = self.vocabulary.find_control_tokens(text)
        delimiters = {control[0] for control in controls if not control[0].isalnum()}
        if not any(
            delimiter in string for string in _iterate_strings(inputs) for delimiter in delimiters
        ):
            return text
        escaped_text = render_inputs(*_insert_separator(inputs, list(delimiters), separator))
        find_controls = re.compile("|".join(map(re.escape, controls))).findall
        return text if find_controls(text) == find_controls(escaped_text) else escaped_text


@contextmanager
def load_chat_template(path: Path) -> Iterator[ChatTemplate]:
    """A model's template and vocabulary, with none of its weights loaded."""
    with load_tokenizer(path) as tokenizer:
        yield ChatTemplate.from_tokenizer(tokenizer)


def _isolate_variable(value: Any, separator: str) -> Any:
    """Templates concatenate variables, so two of them could each hold half of a control token."""
    if isinstance(value, str) and re.search(r"[<>\[\]]", value):
        return separator + value + separator
    return value


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


def _insert_separator(value: Any, substrings: Sequence[str], separator: str) -> Any:
    """Insert `separator` after the first character of each of `substrings`, throughout `value`."""
    if isinstance(value, Mapping):
        return dict(_insert_separator(list(value.items()), substrings, separator))
    if isinstance(value, list | tuple):
        return [_insert_separator(item, substrings, separator) for item in value]
    for substring in substrings if isinstance(value, str) else ():
        value = value.replace(substring, substring[0] + separator + substring[1:])
    return value
