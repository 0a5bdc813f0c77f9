"""Drops a chat's oldest messages from the prompt when they don't fit the context."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from math import inf

from localspec.chat.protocol import ChatJob
from localspec.config.messages import Message
from localspec.config.request import Request
from localspec.engine.engine import Engine
from localspec.errors import ContextError

RESERVED_OUTPUT_TOKENS = 1024
"""Old messages are dropped when fewer tokens than this would be left for the answer."""

RETAINED_FRACTION = 0.6
"""Dropping a message invalidates the cached prefix. So truncation shrinks the prompt to this
fraction of its limit, and the next turns reuse the KV cache."""


def truncate_history(engine: Engine, request: Request, job: ChatJob) -> tuple[int, Request]:
    """Return the index of the oldest message in the prompt, and `request` with that prompt."""

    def build_request(start: int) -> Request:
        messages = [Message("system", job.system)] if job.system else []
        return replace(request, prompt=[*messages, *job.messages[start:]])

    @cache
    def count_tokens(start: int) -> float:
        try:
            return len(engine.encode(build_request(start)))
        except ContextError:
            return inf

    reserved_count = RESERVED_OUTPUT_TOKENS if request.max_tokens is None else request.max_tokens
    prompt_limit = engine.context - min(reserved_count, engine.context // 4)
    first_index = 0 if engine.context > job.previous_max_context else job.first_index
    if count_tokens(first_index) > prompt_limit:
        user_indices = [
            index
            for index in range(first_index, len(job.messages))
            if job.messages[index].role == "user"
        ]
        max_length = RETAINED_FRACTION * prompt_limit
        position = bisect_left(
            user_indices, True, key=lambda index: count_tokens(index) <= max_length
        )
        first_index = user_indices[min(position, len(user_indices) - 1)]
    return first_index, build_request(first_index)
