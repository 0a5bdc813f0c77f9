"""Rewrites a conversation so that a chat template renders the text of every message.

Templates reject or silently omit many valid histories. No template is special-cased: each rule
renders short probe histories, and rewrites a pattern only if the template loses text in them. The
choice depends on the template and not on later messages, so the prompt's prefix stays stable.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise, takewhile

from localspec.config.messages import Message, ToolCall
from localspec.errors import ModelError
from localspec.prompting.turns import merge_consecutive_messages

PROBE_TOOL = "probe_tool"
"""The name of the tool that probe histories call."""
PROBE_PARAMETER = "probe_parameter"
"""The name of its string parameter."""

type History = Sequence[Message]
type Renderer = Callable[[History], str]
type Rewrite = Callable[[History], History]


class HistoryAdapter:
    """Adapts histories to one template, and caches the rewrite that each rule needs."""

    def __init__(self, render_probe: Renderer, *, has_tools: bool) -> None:
        self._render_probe = render_probe
        self._has_tools = has_tools
        self._rewrites: dict[_RewriteRule, Rewrite] = {}

    def adapt_history(self, messages: History, render_history: Renderer) -> History:
        """Return a history whose text `render_history` renders in full, or raise ModelError."""
        messages = [
            replace(message, role="system") if message.role == "developer" else message
            for message in messages
        ]
        adapted: History = messages
        for rule in _REWRITE_RULES:
            if rule.rewrites[0](adapted) != adapted:
                adapted = self._select_rewrite(rule)(adapted)
        flattened = _flatten_history(messages)
        if adapted != flattened:
            with suppress(ModelError):
                if all(offset >= 0 for _, offset in _locate_texts(adapted, render_history)):
                    return adapted
        for role, offset in _locate_texts(flattened, render_history):
            if offset < 0:
                raise ModelError(
                    f"the chat template omits the text of a message with the role {role}; "
                    "--raw skips it"
                )
        return flattened

    def _select_rewrite(self, rule: _RewriteRule) -> Rewrite:
        if rule not in self._rewrites:
            probes = [
                _build_probe(pattern)
                for pattern in rule.probes
                if self._renders_calls or "call" not in pattern
            ]
            *candidates, fallback = list, *rule.rewrites
            valid_rewrites = (
                rewrite
                for rewrite in candidates
                if all(self._is_rendered(rewrite(probe)) for probe in probes)
            )
            self._rewrites[rule] = next(valid_rewrites, fallback)
        return self._rewrites[rule]

    @cached_property
    def _renders_calls(self) -> bool:
        return self._has_tools and self._is_rendered(_build_probe("user call"))

    def _is_rendered(self, probe: History) -> bool:
        """Whether all text appears, in order. A template may move system messages."""
        try:
            locations = list(_locate_texts(probe, self._render_probe))
        except ModelError:
            return False
        offsets = [offset for role, offset in locations if role != "system"]
        return all(offset >= 0 for _, offset in locations) and offsets == sorted(offsets)


def _locate_texts(messages: History, render_history: Renderer) -> Iterator[tuple[str, int]]:
    """Yield the role and the prompt offset of each content and call; -1 if it is omitted.

    Templates trim and escape text, so this renders a unique marker in place of each.
    """
    roles: dict[str, str] = {}

    def create_marker(role: str) -> str:
        roles[marker := f"probe_text_{len(roles)}_"] = role
        return marker

    def mask_call(call: ToolCall) -> ToolCall:
        marker = create_marker("assistant")
        return ToolCall(PROBE_TOOL, f'{{"{PROBE_PARAMETER}": "{marker}"}}', call.id)

    def mask_message(message: Message) -> Message:
        content = message.content and create_marker(message.role)
        calls = list(map(mask_call, message.tool_calls))
        reasoning = message.reasoning and "probe_reasoning"
        return replace(message, content=content, tool_calls=calls, reasoning=reasoning)

    prompt = render_history(list(map(mask_message, _skip_repeated_exchanges(messages))))
    offsets = {match[0]: match.start() for match in re.finditer(r"probe_text_\d+_", prompt)}
    return ((role, offsets.get(marker, -1)) for marker, role in roles.items())


def _skip_repeated_exchanges(messages: History) -> History:
    """Keep the first of each shape of exchange, and the last two, to bound the cost of a check.

    An exchange starts at a user message that follows an assistant's text.
    """
    exchanges = [list(messages[:1])]
    for previous, message in pairwise(messages):
        if (previous.role, message.role) == ("assistant", "user") and not previous.tool_calls:
            exchanges.append([])
        exchanges[-1].append(message)
    by_shape: dict[object, History] = {}
    for exchange in exchanges[:-2]:
        shape = tuple(
            (message.role, bool(message.content), len(message.tool_calls)) for message in exchange
        )
        by_shape.setdefault(shape, exchange)
    return [message for exchange in (*by_shape.values(), *exchanges[-2:]) for message in exchange]


def _build_probe(pattern: str) -> History:
    """Each word is a role, or an assistant's calls and their results, as in "text+call+call"."""
    messages = []
    for index, word in enumerate(pattern.split()):
        call_ids = (f"{index}.{call_index}" for call_index in range(word.count("call")))
        calls = [ToolCall(PROBE_TOOL, "{}", call_id) for call_id in call_ids]
        content = "text" if "text" in word or not calls else ""
        messages.append(Message("assistant" if calls else word, content, calls))
        messages += [Message("tool", "text", tool_call_id=call.id) for call in calls]
    return messages


def _join_messages(messages: History, role: str) -> Message:
    """Concatenate `messages` into one with `role`. Only the last may have calls."""
    content = "\n\n".join(message.content for message in messages if message.content)
    return replace(messages[-1], role=role, content=content)


def _count_leading_system(messages: History) -> int:
    return len(list(takewhile(lambda message: message.role == "system", messages)))


def _merge_leading_system(messages: History) -> History:
    count = _count_leading_system(messages)
    return [_join_messages(messages[:count], "system"), *messages[count:]] if count else messages


def _convert_system_to_user(messages: History) -> History:
    """Merge each system message with the adjacent user messages."""
    converted = []
    for _, group in groupby(messages, lambda message: message.role in ("system", "user")):
        run = list(group)
        converted += (
            [_join_messages(run, "user")]
            if any(message.role == "system" for message in run)
            else run
        )
    return converted


def _convert_late_system(messages: History) -> History:
    count = _count_leading_system(messages)
    return [*messages[:count], *_convert_system_to_user(messages[count:])]


def _convert_system_without_user(messages: History) -> History:
    has_other_role = any(message.role != "system" for message in messages)
    return messages if has_other_role else _convert_system_to_user(messages)


def _convert_orphan_results(messages: History) -> History:
    """A result that does not follow its call becomes a user message."""
    converted = []
    pending_count = 0
    for message in messages:
        is_orphan = message.role == "tool" and pending_count <= 0
        pending_count = pending_count - 1 if message.role == "tool" else len(message.tool_calls)
        converted.append(_describe_tool_use(message) if is_orphan else message)
    return converted


def _merge_repeated_roles(messages: History) -> History:
    """Join consecutive user messages, and assistant text with the assistant message after it."""
    runs: list[list[Message]] = []
    for message in messages:
        previous = runs[-1][-1] if runs else None
        if not previous or previous.uses_tools or not previous.role == message.role != "system":
            runs.append([])
        runs[-1].append(message)
    return [_join_messages(run, run[0].role) for run in runs]


def _insert_first_user(messages: History) -> History:
    count = _count_leading_system(messages)
    if count == len(messages) or messages[count].role == "user":
        return messages
    return [*messages[:count], Message("user", ""), *messages[count:]]


def _insert_assistant_after_results(messages: History) -> History:
    completed = list(messages[:1])
    for previous, message in pairwise(messages):
        if (previous.role, message.role) == ("tool", "user"):
            completed.append(Message("assistant", " "))  # some templates reject empty content
        completed.append(message)
    return completed


def _group_results(messages: History) -> list[tuple[Message, list[Message]]]:
    """Pair each message with the results that follow it."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _split_parallel_calls(messages: History) -> History:
    """Each of a message's parallel calls becomes a message, followed by its result."""
    sequential = []
    for message, results in _group_results(messages):
        calls = message.tool_calls
        if not 1 < len(calls) == len(results):
            sequential += [message, *results]
            continue
        call_indexes = {call.id: index for index, call in enumerate(calls)}
        results.sort(key=lambda result: call_indexes.get(result.tool_call_id, len(calls)))
        for index, (call, result) in enumerate(zip(calls, results, strict=True)):
            base = Message("assistant", "") if index else message
            sequential += [replace(base, tool_calls=[call]), result]
    return sequential


def _split_text_from_calls(messages: History) -> History:
    split = []
    for message in messages:
        if message.content and message.tool_calls:
            split += [Message("assistant", message.content), replace(message, content="")]
        else:
            split.append(message)
    return split


def _move_text_to_result(messages: History) -> History:
    moved = []
    for message, results in _group_results(messages):
        if message.content and message.tool_calls and results:
            prefix = f"(The assistant wrote before this call: {message.content})\n"
            results[0] = replace(results[0], content=prefix + results[0].content)
            message = replace(message, content="")
        moved += [message, *results]
    return moved


def _describe_tool_use(message: Message) -> Message:
    """The same message as plain text, with the role user or assistant."""
    if message.role == "tool":
        return Message("user", f"The tool's result:\n{message.content}")
    calls = (f"Called the tool {call.name} with {call.arguments}" for call in message.tool_calls)
    content = "\n".join(filter(None, [message.content, *calls]))
    role = "assistant" if message.role == "assistant" else "user"
    return Message(role, content, reasoning=message.reasoning)


def _flatten_history(messages: History) -> History:
    """The fallback: user and assistant text in strict alternation."""
    return _insert_first_user(merge_consecutive_messages(list(map(_describe_tool_use, messages))))


@dataclass(frozen=True)
class _RewriteRule:
    probes: tuple[str, ...]
    """Patterns for `_build_probe`. Those with calls apply only if tools are used and rendered."""
    rewrites: tuple[Rewrite, ...]
    """In order of preference. No rewrite applies if the template renders the probes unchanged."""


_REWRITE_RULES = (
    _RewriteRule(("system system user",), (_merge_leading_system,)),
    _RewriteRule(
        ("system user assistant system user", "system user system", "user call system"),
        (_convert_late_system,),
    ),
    _RewriteRule(("system user", "system user call"), (_convert_system_to_user,)),
    _RewriteRule(("system",), (_convert_system_without_user,)),
    _RewriteRule(
        ("user tool", "user assistant tool", "user call tool"), (_convert_orphan_results,)
    ),
    _RewriteRule(
        ("user user", "user assistant assistant user", "user assistant call assistant user"),
        (_merge_repeated_roles,),
    ),
    _RewriteRule(("assistant user", "call"), (_insert_first_user,)),
    _RewriteRule(("user call user",), (_insert_assistant_after_results,)),
    _RewriteRule(("user call+call",), (_split_parallel_calls,)),
    _RewriteRule(
        ("user text+call", "user text+call assistant user"),
        (_split_text_from_calls, _move_text_to_result),
    ),
)
