"""Sends the requests to one endpoint. Each reply is cached on arrival, so none is repeated."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from localspec.api.client import MAX_RETRY_AFTER_SECONDS, EndpointClient, RequestFailure
from localspec.api.reply_parser import EndpointReply
from localspec.config.messages import Message
from localspec.evaluation.output_directory import OutputDirectory
from localspec.prompting.turns import serialize_messages
from localspec.system.progress import Progress
from localspec.verify.results import RequestCounts

CHAT_PATH = "chat/completions"
COMPLETIONS_PATH = "completions"
TOP_LOGPROB_COUNT = 5
"""The largest `top_logprobs` that every provider supports."""

MAX_CONSECUTIVE_FAILURES = 5
"""After this many consecutive requests exhaust their retries, no more are sent."""


@dataclass(frozen=True)
class CompletionRoute:
    """An API path, with or without logprobs. /v1/completions avoids the chat template."""

    path: str
    logprobs: bool

    def build_prompt(self, text: str) -> str | list[Message]:
        """An explicit system message suppresses the template's default one."""
        chat = [Message("system", "Continue the user's text."), Message("user", text)]
        return chat if self.path == CHAT_PATH else text

    def build_body(self, text: str, max_tokens: int, temp: float) -> dict[str, Any]:
        body: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temp}
        if isinstance(prompt := self.build_prompt(text), str):
            return (
                body
                | {"prompt": prompt}
                | ({"logprobs": TOP_LOGPROB_COUNT} if self.logprobs else {})
            )
        logprob_options = (
            {"logprobs": True, "top_logprobs": TOP_LOGPROB_COUNT} if self.logprobs else {}
        )
        return body | {"messages": serialize_messages(prompt)} | logprob_options


ROUTES = [
    CompletionRoute(path, logprobs)
    for logprobs in (True, False)
    for path in (COMPLETIONS_PATH, CHAT_PATH)
]
"""In order of preference."""


@dataclass(frozen=True)
class RequestSample:
    url: str
    task: str
    request: Mapping[str, Any]
    reply: EndpointReply | None
    failure: str | None


class CachingEndpointClient:
    def __init__(
        self,
        endpoint: EndpointClient,
        model: str,
        directory: OutputDirectory | None,
        parallel: int,
        progress: Progress,
    ) -> None:
        self.model = model
        self.url = endpoint.url
        self.samples: list[RequestSample] = []
        self._endpoint = endpoint
        self._directory = directory
        self._parallel = parallel
        self._progress = progress
        self._counts = Counter[str]()
        self._causes = Counter[str]()
        self._lock = threading.Lock()
        self._consecutive_failures = 0

    @property
    def request_counts(self) -> RequestCounts:
        counts = {name: self._counts[name] for name in ("answered", "reused", "failed", "unsent")}
        return RequestCounts(
            self.url, self.model, **counts, causes=dict(self._causes.most_common(10))
        )

    def send_requests(
        self, task: str, path: str, bodies: Sequence[Mapping[str, Any]], *, serially: bool = False
    ) -> list[EndpointReply | None]:
        """None for each failed request. Timed requests are sent `serially`.

        `task` is part of the cache key, so changing its text invalidates saved replies.
        """
        replies: list[EndpointReply | None] = []
        with ThreadPoolExecutor(1 if serially else self._parallel) as pool:
            futures = [
                pool.submit(self._send_cached, (task, n), path, body)
                for n, body in enumerate(bodies)
            ]
            try:
                for body, future in zip(bodies, futures, strict=True):
                    result = future.result()
                    replies.append(result if isinstance(result, EndpointReply) else None)
                    failure = result.cause if isinstance(result, RequestFailure) else None
                    self.samples.append(RequestSample(self.url, task, body, replies[-1], failure))
                    self._progress(task, len(replies) / len(bodies))
            finally:
                pool.shutdown(cancel_futures=True)
        return replies

    def probe_route(
        self, route: CompletionRoute, text: str
    ) -> EndpointReply | RequestFailure | None:
        """An unsupported route does not count as a failure."""
        return self._send_cached("routes", route.path, route.build_body(text, 4, 0), optional=True)

    def _send_cached(
        self, request_id: object, path: str, body: Mapping[str, Any], *, optional: bool = False
    ) -> EndpointReply | RequestFailure | None:
        body = {**body, "model": self.model}
        key = hashlib.sha256(json.dumps([self.url, request_id, path, body]).encode()).hexdigest()[
            :24
        ]
        if self._directory and (cached := self._directory.load_cell(key, EndpointReply)):
            return self._record_result("reused", cached)
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            return self._record_result("unsent", None)
        result = self._endpoint.send_request(path, body)
        if isinstance(result, EndpointReply):
            if self._directory:
                self._directory.save_cell(key, EndpointReply, result)
            return self._record_result("answered", result)
        if optional and (result.is_permanent or result.status == 501):
            return result
        return self._record_result("failed", result)

    def _record_result(
        self, counter_name: str, result: EndpointReply | RequestFailure | None
    ) -> EndpointReply | RequestFailure | None:
        with self._lock:
            self._counts[counter_name] += 1
            if isinstance(result, RequestFailure):
                self._causes[result.cause] += 1
                if result.retry_after > MAX_RETRY_AFTER_SECONDS:
                    self._consecutive_failures += MAX_CONSECUTIVE_FAILURES
                elif not result.is_permanent:
                    self._consecutive_failures += 1
            elif counter_name == "answered":
                self._consecutive_failures = 0
        return result
