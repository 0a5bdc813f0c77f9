"""An HTTP client with retries. The API key is sent only to its endpoint, and is never saved."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from localspec.api.credentials import select_api_key
from localspec.api.reply_parser import (
    EndpointReply,
    InvalidReplyError,
    extract_error_message,
    parse_reply,
)
from localspec.errors import LocalspecError, UsageError
from localspec.system.hardware import is_loopback

MAX_REPLY_CHARACTERS = 2**26
MAX_RETRY_AFTER_SECONDS = 300
"""A longer Retry-After fails the request instead of blocking the run."""

ReplyParts = Iterator[tuple[float, str]]
"""The arrival time and JSON text of each part of a reply."""


@dataclass(frozen=True)
class RequestFailure:
    cause: str
    status: int | None = None
    retry_after: float = 0.0

    @property
    def is_permanent(self) -> bool:
        """Whether the same request would fail again."""
        return self.status is not None and self.status < 500 and self.status not in (408, 409, 429)


class EndpointClient:
    def __init__(self, url: str, key_variable: str, timeout: float, retries: int) -> None:
        """`key_variable` is the environment variable with this endpoint's API key."""
        self.url = _normalize_base_url(url)
        self._key_variable = key_variable
        self._timeout = timeout
        self._retries = retries
        self._key = select_api_key(self.url, key_variable)
        self._client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=timeout,
            follow_redirects=False,
            trust_env=not is_loopback(httpx.URL(self.url).host),
        )
        self._next_request_time = 0.0

    def fetch_only_model(self, option: str) -> str:
        names = self._send_with_retries("GET", "models", None, _parse_model_names)
        if isinstance(names, RequestFailure):
            raise LocalspecError(
                f"can't list the models at {self.url} ({names.cause}); name one with {option}"
            )
        if len(names) != 1:
            examples = f", such as {', '.join(names[:3])}" if names else ""
            raise UsageError(
                f"{self.url} lists {len(names)} models{examples}; name one with {option}"
            )
        return names[0]

    def send_request(self, route: str, body: Mapping[str, Any]) -> EndpointReply | RequestFailure:
        return self._send_with_retries("POST", route, body, parse_reply)

    def close(self) -> None:
        self._client.close()

    def _send_with_retries[Parsed](
        self, method: str, route: str, body: Any, parse: Callable[[ReplyParts], Parsed]
    ) -> Parsed | RequestFailure:
        for attempt in range(self._retries + 1):
            time.sleep(max(self._next_request_time - time.monotonic(), 0))
            result = self._send_once(method, route, body, parse)
            if (
                not isinstance(result, RequestFailure)
                or result.is_permanent
                or result.retry_after > MAX_RETRY_AFTER_SECONDS
            ):
                break
            # Rate limits apply to the whole endpoint, so the delay blocks every request.
            backoff = min(0.25 * 2**attempt, 30) if attempt < self._retries else 0
            delay = max(result.retry_after, backoff)
            self._next_request_time = max(self._next_request_time, time.monotonic() + delay)
        if isinstance(result, RequestFailure) and result.status == 401:
            problem = "rejected the API key" if self._key else "requires an API key"
            raise LocalspecError(f"{self.url} {problem} ({result.cause}); set {self._key_variable}")
        return result

    def _send_once[Parsed](
        self, method: str, route: str, body: Any, parse: Callable[[ReplyParts], Parsed]
    ) -> Parsed | RequestFailure:
        deadline = time.monotonic() + self._timeout
        try:
            with self._client.stream(method, route, json=body) as response:
                parts = self._read_parts(response, deadline)
                if response.is_success:
                    return parse(parts)
                message = extract_error_message("".join(text for _, text in parts))[:200]
                cause = f"HTTP {response.status_code}: {message}".removesuffix(": ")
                return RequestFailure(
                    cause, response.status_code, _parse_retry_after(response.headers)
                )
        except httpx.TimeoutException:
            return RequestFailure(f"no complete reply within {self._timeout:g} s")
        except (httpx.HTTPError, InvalidReplyError) as error:
            return RequestFailure(self._redact_key(str(error))[:200] or type(error).__name__)

    def _read_parts(self, response: httpx.Response, deadline: float) -> ReplyParts:
        """The data of each server-sent event, or else the whole body."""
        streamed = "event-stream" in response.headers.get("content-type", "")
        buffer = ""
        size = 0
        for text in response.iter_text():
            if (now := time.monotonic()) > deadline:
                raise httpx.ReadTimeout("")
            if (size := size + len(text)) > MAX_REPLY_CHARACTERS:
                raise InvalidReplyError(
                    f"the reply is longer than {MAX_REPLY_CHARACTERS:,} characters"
                )
            buffer += text
            if streamed:
                *lines, buffer = buffer.split("\n")
                yield from (
                    (now, self._redact_key(data)) for data in map(_parse_event_data, lines) if data
                )
        if remainder := _parse_event_data(buffer) if streamed else buffer:
            yield time.monotonic(), self._redact_key(remainder)

    def _redact_key(self, text: str) -> str:
        """Some servers echo the key. A short key is a placeholder that may occur in normal text."""
        encodings = (self._key, self._key.replace("/", "\\/")) if len(self._key) >= 8 else ()
        for encoded_key in encodings:
            text = text.replace(encoded_key, "[the key]")
        return text


def _parse_event_data(line: str) -> str:
    data = line.removeprefix("data:").strip() if line.startswith("data:") else ""
    return "" if data == "[DONE]" else data


def _parse_model_names(parts: ReplyParts) -> list[str]:
    try:
        return [str(model["id"]) for model in json.loads(next(parts)[1])["data"]]
    except (ValueError, LookupError, TypeError, RecursionError, StopIteration) as error:
        raise InvalidReplyError("the reply is not a list of models") from error


def _normalize_base_url(text: str) -> str:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        raise UsageError("the URL is not valid") from None
    if url.userinfo or url.query or url.fragment:
        raise UsageError("the URL must have no password or query; keys come from the environment")
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError("the URL must start with http:// or https://, and name a host")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
    return str(url.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1"))


def _parse_retry_after(headers: httpx.Headers) -> float:
    """The header is a number of seconds or an HTTP date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0.0)
    return 0.0
