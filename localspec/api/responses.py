"""Serializes the engine's events as OpenAI responses. It all runs on the engine's thread."""

import json
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, override

from localspec.api.requests import CompletionRequest, RequestBody
from localspec.config.messages import ToolCall
from localspec.config.request import Request
from localspec.decoding.logprobs import TokenLogprobs
from localspec.engine.engine import Engine
from localspec.engine.outputs import Piece, Result, Stats
from localspec.plugin import get_rule_notice
from localspec.prompting.tools.parser import ToolCallDelta

type JsonDict = dict[str, Any]


def encode_sse_event(value: JsonDict) -> bytes:
    return b"data: %s\n\n" % json.dumps(value).encode()


@dataclass(frozen=True)
class ResponseGenerator:
    body: RequestBody
    requests: Sequence[Request]
    """One for each choice."""
    model_name: str

    def generate_body(self, engine: Engine, cancel: threading.Event) -> Iterator[bytes]:
        """Yield server-sent events if `body.stream` is set, and otherwise one JSON document."""
        is_completion = isinstance(self.body, CompletionRequest)
        builder_class = TextChoiceBuilder if is_completion else ChatChoiceBuilder
        accept = self.requests[0].accept
        rule_notice = get_rule_notice(accept, has_draft=engine.has_draft)
        envelope = {
            "id": builder_class.ID_PREFIX + secrets.token_hex(12),
            "object": builder_class.CHUNK_OBJECT if self.body.stream else builder_class.OBJECT,
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": f"localspec-{engine.quant}-{accept}",
        }
        choices: list[JsonDict] = []
        stats: list[Stats] = []
        for index, request in enumerate(self.requests):
            builder = builder_class(engine, index, request, self.body)
            for event in engine.stream(request, cancel):
                if isinstance(event, Result):
                    result = event
                elif chunk := builder.add_piece(event):
                    yield encode_sse_event(envelope | {"choices": [chunk]})
            if cancel.is_set():
                return
            stats.append(result.stats)
            extensions = {
                "timings": _build_timings(_sum_stats(stats)),
                "localspec": {
                    "quant": engine.quant,
                    "accept": accept,
                    "bit_exact": result.bit_exact,
                    "ignored_fields": self.body.list_ignored_fields(),
                    "notices": [rule_notice] if rule_notice else [],
                },
            }
            if self.body.stream:
                final_chunk = builder.build_final_chunk(result)
                yield encode_sse_event(envelope | {"choices": [final_chunk]} | extensions)
            else:
                choices.append(builder.build_full_choice(result))
        usage = _build_usage(stats, self.body.n)
        response = envelope | {"choices": choices, "usage": usage} | extensions
        if not self.body.stream:
            yield json.dumps(response).encode()
        else:
            include_usage = self.body.stream_options.include_usage
            yield (encode_sse_event(response) if include_usage else b"") + b"data: [DONE]\n\n"


class ChoiceBuilder(ABC):
    """Builds one element of `choices`, as streamed chunks or in full."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, engine: Engine, index: int, request: Request, body: RequestBody) -> None:
        self._engine = engine
        self._index = index
        self._request = request
        self._body = body
        self._logprobs: list[tuple[bytes, TokenLogprobs]] = []
        self._is_first_chunk = True

    def add_piece(self, piece: Piece) -> JsonDict | None:
        """Return the chunk for `piece`; None if it would be empty or `body.stream` is false."""
        start = len(self._logprobs)
        if (token := piece.token) and token.odds and (token_bytes := self._engine.piece(token.id)):
            self._logprobs.append((token_bytes, token.odds))
        has_output = piece.text or piece.reasoning or piece.calls or len(self._logprobs) > start
        return self._build_chunk(piece, start, None) if has_output and self._body.stream else None

    def build_final_chunk(self, result: Result) -> JsonDict:
        return self._build_chunk(Piece(None, "", ""), len(self._logprobs), result.finish_reason)

    def build_full_choice(self, result: Result) -> JsonDict:
        return self._build_choice(self._build_content(result), 0, result.finish_reason)

    def _build_chunk(self, piece: Piece, start: int, finish_reason: str | None) -> JsonDict:
        chunk = self._build_choice(self._build_delta(piece), start, finish_reason)
        self._is_first_chunk = False
        return chunk

    def _build_choice(self, content: JsonDict, start: int, finish_reason: str | None) -> JsonDict:
        return {
            "index": self._index,
            **content,
            "logprobs": self._build_logprobs(start) if self._request.odds else None,
            "finish_reason": finish_reason,
        }

    def _list_top_logprobs(self, logprobs: TokenLogprobs) -> list[tuple[bytes, str, float]]:
        """The bytes, display text and logprob of each of the most probable tokens."""
        return [
            (self._engine.piece(token), self._engine.spell(token), logprob)
            for token, logprob in logprobs.rivals.items()
        ]

    @abstractmethod
    def _build_delta(self, piece: Piece) -> JsonDict: ...

    @abstractmethod
    def _build_content(self, result: Result) -> JsonDict: ...

    @abstractmethod
    def _build_logprobs(self, start: int) -> JsonDict:
        """The `logprobs` field for `self._logprobs[start:]`."""


class ChatChoiceBuilder(ChoiceBuilder):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    @override
    def _build_delta(self, piece: Piece) -> JsonDict:
        delta: JsonDict = {"role": "assistant"} if self._is_first_chunk else {}
        calls = [{"index": call.index} | _serialize_tool_call(call) for call in piece.calls]
        text, reasoning = piece.text, piece.reasoning
        if self._body.echo and self._is_first_chunk:
            text, reasoning = self._prepend_prefill(text, reasoning)
        parts = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        return {"delta": delta | {key: value for key, value in parts.items() if value}}

    @override
    def _build_content(self, result: Result) -> JsonDict:
        text, reasoning = self._prepend_prefill(result.text, result.reasoning)
        content = text or (None if result.tool_calls else "")
        message: JsonDict = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if result.tool_calls:
            message["tool_calls"] = list(map(_serialize_tool_call, result.tool_calls))
        return {"message": message}

    def _prepend_prefill(self, text: str, reasoning: str) -> tuple[str, str]:
        """As in llama-server, a response repeats the assistant prefill; a stream needs `echo`."""
        if prefill := self._request.assistant_prefill:
            return prefill.content + text, prefill.reasoning + reasoning
        return text, reasoning

    @override
    def _build_logprobs(self, start: int) -> JsonDict:
        def build_entry(token_bytes: bytes, text: str, logprob: float) -> JsonDict:
            return {"token": text, "bytes": list(token_bytes), "logprob": logprob}

        content = [
            build_entry(token_bytes, _decode_token(token_bytes), logprobs.log_probability)
            | {"top_logprobs": [build_entry(*top) for top in self._list_top_logprobs(logprobs)]}
            for token_bytes, logprobs in self._logprobs[start:]
        ]
        return {"content": content}


class TextChoiceBuilder(ChoiceBuilder):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"
    _character_count = 0
    """The length of the tokens that `_build_logprobs` has returned."""

    @override
    def _build_delta(self, piece: Piece) -> JsonDict:
        return {"text": (self._get_echo_text() if self._is_first_chunk else "") + piece.text}

    @override
    def _build_content(self, result: Result) -> JsonDict:
        return {"text": self._get_echo_text() + result.text}

    def _get_echo_text(self) -> str:
        return str(self._request.prompt) if self._body.echo else ""

    @override
    def _build_logprobs(self, start: int) -> JsonDict:
        prompt_length = len(prompt) if isinstance(prompt := self._request.prompt, str) else 0
        entries = self._logprobs[start:]
        offsets = []
        for token_bytes, _ in entries:
            offsets.append(prompt_length + self._character_count)
            # A token may split a character, so count the bytes that aren't UTF-8 continuations.
            self._character_count += sum(byte & 0xC0 != 0x80 for byte in token_bytes)
        return {
            "tokens": [_decode_token(token_bytes) for token_bytes, _ in entries],
            "token_logprobs": [logprobs.log_probability for _, logprobs in entries],
            "top_logprobs": [
                {text: logprob for _, text, logprob in self._list_top_logprobs(logprobs)}
                | {_decode_token(token_bytes): logprobs.log_probability}
                for token_bytes, logprobs in entries
            ],
            "text_offset": offsets,
        }


def _decode_token(token_bytes: bytes) -> str:
    return token_bytes.decode(errors="backslashreplace")


def _serialize_tool_call(call: ToolCall | ToolCallDelta) -> JsonDict:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _sum_stats(stats: Sequence[Stats]) -> Stats:
    return Stats(*(sum(getattr(item, field.name) for item in stats) for field in fields(Stats)))


def _build_usage(stats: Sequence[Stats], choices_per_prompt: int) -> JsonDict:
    """A prompt's tokens count once for all of its choices."""
    prompt_stats = _sum_stats(stats[::choices_per_prompt])
    completion_tokens = _sum_stats(stats).generated_tokens
    return {
        "prompt_tokens": prompt_stats.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_stats.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": prompt_stats.cached_tokens},
    }


def _build_timings(stats: Stats) -> JsonDict:
    """llama-server's `timings`. As there, the decode rate excludes the first token."""
    prefill_count = stats.prompt_tokens - stats.cached_tokens
    timings: JsonDict = {"cache_n": stats.cached_tokens}
    for phase, token_count, timed_count, seconds in (
        ("prompt", prefill_count, prefill_count, stats.prompt_seconds),
        ("predicted", stats.generated_tokens, stats.generated_tokens - 1, stats.decode_seconds),
    ):
        timings |= {
            f"{phase}_n": token_count,
            f"{phase}_ms": 1000 * seconds,
            f"{phase}_per_token_ms": 1000 * seconds / max(timed_count, 1),
            f"{phase}_per_second": timed_count / seconds if seconds else 0.0,
        }
    return timings | {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted}
