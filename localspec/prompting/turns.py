"""Serializes messages and tool calls into the dicts that chat templates take."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from localspec.config.messages import Message


def merge_consecutive_messages(messages: Sequence[Message]) -> list[Message]:
    """Join consecutive messages of one role, as many templates require, except those with tools."""
    groups = groupby(messages, lambda message: object() if message.uses_tools else message.role)
    runs = (list(run) for _, run in groups)
    return [
        replace(run[0], content="\n\n".join(message.content for message in run)) for run in runs
    ]


def format_call_id(number: int) -> str:
    """The ID that replaces a call's own in a prompt. Mistral's templates require 9 characters."""
    return f"call{number:05}"


def serialize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Convert `messages` to OpenAI-style dicts, with parsed arguments and sequential call IDs."""
    result_fields: dict[str, dict[str, str]] = {}
    turns = []
    call_count = 0
    for message in messages:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            turn["reasoning_content"] = message.reasoning
        for call in message.tool_calls:
            call_count += 1
            call_id = format_call_id(call_count)
            result_fields[call.id] = {"tool_call_id": call_id, "name": call.name}
            function = {"name": call.name, "arguments": call.parse_arguments()}
            turn.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
        if message.role == "tool":
            turn |= result_fields.get(
                message.tool_call_id, {"tool_call_id": format_call_id(call_count)}
            )
        turns.append(turn)
    return turns
