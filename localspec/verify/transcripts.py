"""Converts an endpoint's replies to the tokens of a local model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from localspec.api.reply_parser import EndpointReply
from localspec.config.request import Request
from localspec.prompting.encoder import encode_prompt
from localspec.prompting.output_format import OutputFormat
from localspec.prompting.reasoning import find_reasoning_closer
from localspec.prompting.template import ChatTemplate
from localspec.verify.caching_client import COMPLETIONS_PATH, CompletionRoute

MAX_TRANSCRIPT_TOKENS = 1024
"""The limit on a prompt plus the scored part of its answer."""


@dataclass(frozen=True)
class Transcript:
    prompt: Sequence[int]
    tokens: Sequence[int]
    top_logprobs: Sequence[Mapping[int, float]]
    """The endpoint's top logprobs at each token. They may be empty."""
    is_retokenized: bool
    """Whether the text was tokenized locally, which may differ from the endpoint's tokens."""


class Transcriber:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._vocabulary = template.vocabulary

    def build_prompt_tokens(
        self, route: CompletionRoute, prompt_text: str, reply: EndpointReply
    ) -> list[int]:
        """Servers differ in adding a BOS to a raw prompt; `reply.prompt_tokens` identifies
        which."""
        raw = route.path == COMPLETIONS_PATH
        bos = self._vocabulary.bos
        tokens = encode_prompt(
            Request(route.build_prompt(prompt_text), raw=raw),
            self._template,
            MAX_TRANSCRIPT_TOKENS,
            0,
        )
        alternative = tokens[1:] if tokens[0] == bos else [bos, *tokens]
        return (
            alternative if raw and bos >= 0 and reply.prompt_tokens == len(alternative) else tokens
        )

    def has_same_prompt(
        self, route: CompletionRoute, prompt_text: str, reply: EndpointReply
    ) -> bool:
        """Whether the endpoint's prompt tokens can be assumed to equal the local ones."""
        if reply.prompt_tokens is None:
            return route.path == COMPLETIONS_PATH
        return reply.prompt_tokens == len(self.build_prompt_tokens(route, prompt_text, reply))

    def has_other_vocabulary(self, replies: Sequence[EndpointReply]) -> bool:
        """Whether over 3% of the alphabetic tokens in `replies` are not in the local vocabulary."""
        pieces = {
            t for reply in replies for entry in reply.scored for t in entry.rivals if t.isascii()
        }
        pieces = {token for token in pieces if token.strip().isalpha()}
        return len(pieces) >= 100 and len(pieces - self._token_ids.keys()) > 0.03 * len(pieces)

    def build_transcript(
        self, route: CompletionRoute, prompt_text: str, reply: EndpointReply
    ) -> Transcript:
        prompt = self.build_prompt_tokens(route, prompt_text, reply)
        max_length = MAX_TRANSCRIPT_TOKENS - len(prompt)
        tokens = []
        top_logprobs = []
        text = reply.text.encode().decode("latin-1").lstrip(" \n")
        decoded = ""
        for entry in reply.scored[:max_length]:
            decoded += entry.token
            matches_text = reply.reasoning or text.startswith(decoded.lstrip(" \n"))
            if entry.token not in self._token_ids or not matches_text:
                break
            tokens.append(self._token_ids[entry.token])
            top_logprobs.append(
                {self._token_ids[t]: p for t, p in entry.rivals.items() if t in self._token_ids}
            )
        if tokens:
            return Transcript(prompt, tokens, top_logprobs, is_retokenized=False)
        tokens = self._tokenize_reply(prompt, reply)[:max_length]
        return Transcript(prompt, tokens, [{}] * len(tokens), is_retokenized=True)

    def _tokenize_reply(self, prompt: Sequence[int], reply: EndpointReply) -> list[int]:
        """Restores the reasoning's opening marker. A short answer has only reasoning."""
        text = reply.text
        if reply.reasoning:
            output_format = OutputFormat(Request(""), self._template, prompt)
            with_marker = f"{next(iter(output_format.openers), '')}\n{reply.reasoning.lstrip()}"
            text = (
                reply.reasoning
                if find_reasoning_closer(output_format.prompt_end or "")
                else with_marker
            )
        tokens = self._vocabulary.encode_text(text, parse_special=False)
        # SentencePiece tokenizers prepend a space.
        if b"".join(map(self._vocabulary.get_piece, tokens)) != text.encode():
            tokens = self._vocabulary.encode_text(text.removeprefix(" "), parse_special=False)
        return tokens[:-1]  # the token limit may have truncated the last word

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        """If a byte token and a normal token have one piece, the normal token's later ID wins."""
        pieces = map(self._vocabulary.get_piece, range(self._vocabulary.size))
        return {piece.decode("latin-1"): token for token, piece in enumerate(pieces) if piece}
