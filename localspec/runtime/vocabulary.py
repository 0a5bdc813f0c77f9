"""A model's vocabulary: tokenization, and the bytes that each token decodes to."""

import re
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_int32, create_string_buffer
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import llama_cpp

from localspec.errors import UsageError
from localspec.system.threads import run_in_thread

_CONTROL_ATTRIBUTES = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_PieceBuffer = c_char * 64
_token_to_piece = llama_cpp.llama_token_to_piece

MAX_WORD_BYTES = 2**19
"""The longest run of text without ASCII whitespace, or of whitespace alone."""

STACK_BYTES_PER_INPUT_BYTE = 2048
"""Some pre-tokenizers use std::regex, which recurses for each character of a match."""

_SHORT_TEXT_BYTES = 256


def run_tokenizer[Result](tokenize: Callable[[], Result], data: bytes) -> Result:
    """Call `tokenize`, which runs llama.cpp's tokenizer on `data`, with a large enough stack."""
    if len(data) <= _SHORT_TEXT_BYTES:
        return tokenize()
    if len(data) > MAX_WORD_BYTES:
        max_length = max(len(word[0]) for word in re.finditer(rb"\S+|\s+", data))
        if max_length > MAX_WORD_BYTES:
            raise UsageError(
                f"the text has a word or a run of whitespace of {max_length:,} bytes, "
                f"and the limit is {MAX_WORD_BYTES:,}"
            )
    stack_mebibytes = 8 + STACK_BYTES_PER_INPUT_BYTE * min(len(data), MAX_WORD_BYTES) // 2**20
    return run_in_thread(tokenize, stack_mebibytes * 2**20)


class StopTokens:
    """The end-of-generation (EOG) tokens."""

    def __init__(self, handle: Any, vocabulary_size: int) -> None:
        self._handle = handle
        self._vocabulary_size = vocabulary_size

    @cached_property
    def ids(self) -> list[int]:
        tokens = range(self._vocabulary_size)
        return [token for token in tokens if llama_cpp.llama_vocab_is_eog(self._handle, token)]

    def __contains__(self, token: object) -> bool:
        return isinstance(token, int) and bool(llama_cpp.llama_vocab_is_eog(self._handle, token))


class Vocabulary:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.size: int = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos: int = llama_cpp.llama_vocab_bos(handle)
        self.eos: int = llama_cpp.llama_vocab_eos(handle)
        self.stop_tokens = StopTokens(handle, self.size)
        count = c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(handle, byref(count))
        self.suppressed_tokens: list[int] = suppressed[: count.value] if suppressed else []
        """The tokens that the GGUF metadata excludes from generation."""

    def encode_text(self, text: str, *, parse_special: bool) -> list[int]:
        """Tokenize. `controls` is llama.cpp's `parse_special`: whether to parse control tokens."""
        data = text.encode(errors="replace")
        # There is at most one token per byte, after SentencePiece expands a space to three bytes.
        # The length is a power of two, because ctypes creates a class for each array length.
        tokens = (llama_cpp.llama_token * 2 ** (3 * len(data) + 8).bit_length())()
        arguments = self._handle, data, len(data), tokens, len(tokens), False, parse_special
        return list(tokens[: run_tokenizer(partial(llama_cpp.llama_tokenize, *arguments), data)])

    def require_tokens(self, tokens: Sequence[int]) -> None:
        """llama.cpp aborts the process on a token ID that is out of range."""
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.size:
                raise UsageError(f"there is no token {token}; the model has {self.size:,}")

    def prepend_bos(self, tokens: list[int]) -> list[int]:
        """Prepend BOS, if the model sets `add_bos_token` and `tokens` don't start with it."""
        needs_bos = llama_cpp.llama_vocab_get_add_bos(self._handle) and self.bos >= 0
        return [self.bos, *tokens] if needs_bos and tokens[:1] != [self.bos] else tokens

    def get_piece(self, token: int) -> bytes:
        """The bytes of `token`, which may be incomplete UTF-8. A control token has none."""
        buffer = _PieceBuffer()
        while (size := _token_to_piece(self._handle, token, buffer, len(buffer), 0, False)) < 0:
            buffer = create_string_buffer(-size)
        return buffer.raw[:size]

    def get_token_text(self, token: int) -> str:
        """The vocabulary's entry for `token`, which for a control token is its name."""
        if token < 0:
            return ""
        token_text: bytes = llama_cpp.llama_vocab_get_text(self._handle, token)
        return token_text.decode(errors="replace")

    def find_control_tokens(self, text: str) -> dict[str, int]:
        """The IDs of the control tokens that occur in `text`, by token text."""
        tokens = set(self.encode_text(text, parse_special=True))
        control_ids = (token for token in tokens if self._has_attribute(token, _CONTROL_ATTRIBUTES))
        ids_by_text = {self.get_token_text(token): token for token in control_ids}
        return {name: token for name, token in ids_by_text.items() if name in text}

    def encode_marked(self, text: str, mark: str) -> list[int]:
        """Tokenize `text` without `mark`. A control token that `mark` splits is plain text."""
        ids_by_text = self.find_control_tokens(text)
        patterns = [
            self._build_control_pattern(token, token_text)
            for token_text, token in sorted(ids_by_text.items(), key=lambda item: -len(item[0]))
        ]
        parts = re.split(f"({'|'.join(patterns)})", text, flags=re.ASCII) if patterns else [text]
        tokens: list[int] = []
        encode_part = cache(self.encode_text)
        for index, part in enumerate(parts):
            tokens += encode_part(part.replace(mark, ""), parse_special=index % 2 == 1)
        return tokens

    def _build_control_pattern(self, token: int, token_text: str) -> str:
        """A regex for `token_text`, with the adjacent whitespace that `token` strips."""
        pattern = re.escape(token_text)
        if self._has_attribute(token, llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP):
            pattern = r"\s*" + pattern
        if self._has_attribute(token, llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP):
            pattern += r"\s*"
        return pattern

    def _has_attribute(self, token: int, attribute: int) -> bool:
        return bool(llama_cpp.llama_vocab_get_attr(self._handle, token) & attribute)


@dataclass(frozen=True)
class TokenDecoder:
    """The output bytes of each token. It implements `plugin.Lexicon`."""

    vocabulary: Vocabulary
    visible_controls: frozenset[int]
    """The control tokens that decode to their text. The others decode to no bytes."""

    def get_piece(self, token: int) -> bytes:
        if token in self.vocabulary.stop_tokens:
            return b""
        if token in self.visible_controls:
            return self.vocabulary.get_token_text(token).encode()
        return self.vocabulary.get_piece(token)

    def pieces(self) -> list[bytes]:
        pieces = list(map(self.vocabulary.get_piece, range(self.vocabulary.size)))
        for token in (*self.visible_controls, *self.stops()):
            pieces[token] = self.get_piece(token)
        return pieces

    def stops(self) -> list[int]:
        return self.vocabulary.stop_tokens.ids

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode_text(text, parse_special=True)
