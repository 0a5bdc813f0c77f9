"""Tokenizes a request's prompt, and checks that it fits in the context."""

import json
from collections.abc import Sequence
from typing import cast

from localspec.config.messages import Message
from localspec.config.request import Request
from localspec.errors import ContextError, UsageError
from localspec.prompting.template import ChatTemplate
from localspec.prompting.tools.selection import adapt_conversation

MAX_CHARACTERS_PER_TOKEN = 64
"""A prompt with more characters per token of context is rejected before tokenization."""

MAX_MESSAGES = 2048
"""Some templates take time quadratic in the message count, and rendering can't be cancelled."""


def encode_prompt(
    request: Request, template: ChatTemplate, max_context: int, trained_context: int
) -> list[int]:
    """`trained_context` is used only in the error for a prompt that exceeds `max_context`."""
    if request.raw and not isinstance(request.prompt, str):
        tokens = list(cast(Sequence[int], request.prompt))
    else:
        messages = _get_messages(request)
        character_count = _count_characters(request, messages)
        if character_count > max_context * MAX_CHARACTERS_PER_TOKEN:
            raise _build_length_error(
                f"{character_count:,} characters", max_context, trained_context
            )
        tokens = _encode_messages(request, messages, template)
    template.vocabulary.require_tokens([*tokens, *request.logit_bias])
    if not tokens:
        raise UsageError("the prompt is empty")
    if len(tokens) >= max_context:
        raise _build_length_error(f"{len(tokens):,} tokens", max_context, trained_context)
    return tokens


def _get_messages(request: Request) -> Sequence[Message]:
    if isinstance(request.prompt, str):
        return [Message("user", request.prompt)]
    if len(request.prompt) > MAX_MESSAGES:
        raise ContextError(
            f"the prompt has {len(request.prompt):,} messages; the limit is {MAX_MESSAGES:,}"
        )
    return cast(Sequence[Message], request.prompt)


def _count_characters(request: Request, messages: Sequence[Message]) -> int:
    count = sum(message.character_count for message in messages)
    count += sum(len(json.dumps(tool.to_openai_schema())) for tool in request.offered_tools)
    if request.template_variables:
        count += len(json.dumps(dict(request.template_variables), ensure_ascii=False))
    return count


def _encode_messages(
    request: Request, messages: Sequence[Message], template: ChatTemplate
) -> list[int]:
    if request.raw:
        vocabulary = template.vocabulary
        return vocabulary.prepend_bos(
            vocabulary.encode_text(messages[0].content, parse_special=True)
        )
    prefill = request.assistant_prefill
    if prefill and not prefill.character_count:
        messages = messages[:-1]
        prefill = None
    messages, tools = adapt_conversation(template, messages, request.offered_tools)
    return template.encode_messages(
        messages,
        request.reasoning,
        tools,
        variables=request.template_variables,
        continue_final_message=prefill is not None,
    )


def _build_length_error(size: str, max_context: int, trained_context: int) -> ContextError:
    detail = (
        ", which is the model's trained context length" if max_context == trained_context else ""
    )
    return ContextError(
        f"the prompt has {size}, but the context holds {max_context:,} tokens with the answer"
        f"{detail}; shorten the prompt or raise -c"
    )
