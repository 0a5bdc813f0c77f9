"""Parses a completion or chat completion, streamed or not, in the common server dialects.

`verify` caches replies by field name, so renaming a field invalidates saved replies.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from localspec.config.messages import ToolCall

MIN_LOGPROB = -100
"""Servers write -9999, -inf or null for an unknown logprob."""


@dataclass(frozen=True)
class LogprobEntry:
    """A token and its top logprobs (`rivals`). Tokens are their bytes, decoded as Latin-1."""

    token: str
    rivals: dict[str, float]


@dataclass
class EndpointReply:
    text: str = ""
    reasoning: str = ""
    finish_reason: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    scored: list[LogprobEntry] = field(default_factory=list)
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    chunks: int = 0
    """The number of stream chunks with text."""
    seconds: float = 0.0
    """The time from the first of those chunks to the last."""


class InvalidReplyError(Exception):
    """The reply is incomplete, malformed or an error."""


def parse_reply(parts: Iterable[tuple[float, str]]) -> EndpointReply:
    """`parts` has the arrival time and JSON text of the reply, or of each of its chunks."""
    reply = EndpointReply()
    times = []
    calls = dict[Any, list[str]]()
    for time, text in parts:
        try:
            if _merge_part(reply, calls, json.loads(text)):
                times.append(time)
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise InvalidReplyError("the reply is not in OpenAI's format") from error
    if not reply.finish_reason:
        raise InvalidReplyError("the reply ended with no finish reason")
    reply.calls = [ToolCall(name, arguments, "") for name, arguments in calls.values()]
    reply.chunks = len(times)
    reply.seconds = times[-1] - times[0] if times else 0.0
    return reply


def extract_error_message(text: str) -> str:
    try:
        error = json.loads(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except ValueError, LookupError, TypeError, RecursionError:
        pass
    return " ".join(text.split())


def _merge_part(reply: EndpointReply, calls: dict[Any, list[str]], part: dict[str, Any]) -> bool:
    """Merge `part` into `reply` and `calls`, and return whether it has text."""
    if part.get("error"):
        raise InvalidReplyError(extract_error_message(json.dumps(part)))
    if usage := part.get("usage"):
        counts = (usage.get(key) for key in ("prompt_tokens", "completion_tokens"))
        reply.prompt_tokens, reply.completion_tokens = (int(n) if n else None for n in counts)
    if not (choices := [c for c in part.get("choices") or () if not c.get("index")]):
        return False
    choice = choices[0]
    message = choice.get("message") or choice.get("delta") or {}
    text = choice.get("text") or message.get("content") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    reply.text = _replace_surrogates(reply.text + text)
    reply.reasoning = _replace_surrogates(reply.reasoning + reasoning)
    reply.finish_reason = _replace_surrogates(
        str(choice.get("finish_reason") or reply.finish_reason)
    )[:40]
    reply.scored += _parse_logprobs(choice.get("logprobs") or {})
    for index, call in enumerate(message.get("tool_calls") or ()):
        key = call.get("index", call.get("id")) if "delta" in choice else index
        function = call.get("function") or {}
        parts = calls.setdefault(key, ["", ""])
        arguments = function.get("arguments")
        arguments = json.dumps(arguments) if isinstance(arguments, dict | list) else arguments
        parts[:] = (
            _replace_surrogates(parts[0] or function.get("name") or ""),
            _replace_surrogates(parts[1] + (arguments or "")),
        )
    return bool(text or reasoning)


def _parse_logprobs(logprobs: dict[str, Any]) -> list[LogprobEntry]:
    if "tokens" in logprobs:  # the schema of /v1/completions
        top_logprobs = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        entries = [
            {
                "token": token,
                "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
            }
            for token, top in zip(logprobs["tokens"], top_logprobs, strict=False)
        ]
    else:
        entries = logprobs.get("content") or []
    return [
        LogprobEntry(
            _get_token_bytes(entry),
            {
                _get_token_bytes(alternative): float(alternative["logprob"])
                for alternative in reversed(entry.get("top_logprobs") or ())
                if alternative["logprob"] is not None and MIN_LOGPROB < alternative["logprob"] < 1
            },
        )
        for entry in entries
    ]


def _get_token_bytes(entry: dict[str, Any]) -> str:
    byte_values = entry.get("bytes")
    data = (
        bytes(byte_values)
        if isinstance(byte_values, list)
        else entry["token"].encode(errors="replace")
    )
    return data.decode("latin-1")


def _replace_surrogates(text: str) -> str:
    """JSON allows lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
