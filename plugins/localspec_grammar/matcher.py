"""Adapts llguidance's matcher to the `Grammars` and `Matcher` protocols."""

import re
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from localspec.plugin import (
    Form,
    Gbnf,
    Json,
    Lexicon,
    Mask,
    Matcher,
    Regex,
    UsageError,
)
from localspec_grammar.lark import translate_to_lark
from localspec_grammar.limits import run_with_large_stack
from localspec_grammar.termination import NumberTerminator

_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
"""Higher than llguidance's defaults, because a recursive GBNF is parsed one character at a time,
and the regex for an exact range of numbers is long."""

_FORM_NAMES = {Json: "JSON Schema", Regex: "regex", Gbnf: "grammar"}


class LLGuidanceBackend:
    def check(self, form: Form) -> None:
        failed, messages = _validate_grammar(_translate_form(form))
        if failed:
            raise _build_form_error(form, messages[0])

    def compiler(self, lexicon: Lexicon) -> Callable[[Form], Matcher]:
        return _MatcherFactory(lexicon)


class _MatcherFactory:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._pieces = lexicon.pieces()
        stop_tokens = lexicon.stops()
        if not stop_tokens:
            raise UsageError("this model has no stop token, which constrained decoding requires")
        wrapper = TokenizerWrapper(
            _TokenizerAdapter(self._pieces, stop_tokens[0], self._encode_text)
        )
        self.tokenizer = LLTokenizer(wrapper, eos_token=stop_tokens)
        self.number_terminator = NumberTerminator(self._pieces)

    def __call__(self, form: Form) -> Matcher:
        return _LLGuidanceMatcher(self, _translate_form(form))

    def _encode_text(self, text: str) -> list[int]:
        """Tokens that decode to exactly `text`. The newline prevents a space prefix."""
        tokens = self._lexicon.encode("\n" + text)
        data = text.encode()
        length = 0
        start = len(tokens)
        while length < len(data) and start:
            start -= 1
            length += len(self._pieces[tokens[start]])
        pieces = [self._pieces[token] for token in tokens[start:]]
        is_exact = all(pieces) and b"".join(pieces) == data
        return tokens[start:] if is_exact else self.tokenizer.greedy_tokenize(text)


class _TokenizerAdapter:
    """The interface that TokenizerWrapper requires.

    `encode` is a weak reference, because the garbage collector can't trace a cycle through Rust.
    """

    bos_token_id = None

    def __init__(
        self, pieces: list[bytes], stop_token: int, encode: Callable[[str], list[int]]
    ) -> None:
        self.tokens = pieces
        self.eos_token_id = stop_token
        self._encode_text = weakref.WeakMethod(encode)

    def __call__(self, text: bytes) -> list[int]:
        encode = self._encode_text()
        return encode(text.decode()) if encode and text else []


class _LLGuidanceMatcher:
    def __init__(self, compiler: _MatcherFactory, grammar: str) -> None:
        self._compiler = compiler  # keeps the tokenizer's weak reference alive
        tokenizer = compiler.tokenizer
        self._vocabulary_size = tokenizer.vocab_size
        self._stop_token = tokenizer.eos_token
        self._matcher = run_with_large_stack(
            lambda: LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
        )
        _raise_on_error(self._matcher)

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens and not self._matcher.consume_tokens(list(tokens)):
            _raise_on_error(self._matcher)

    def rewind(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)

    def allowed(self) -> Mask:
        # llguidance caches its last mask across a rollback, which is stale on another branch.
        copy = self._matcher.deep_copy()
        bits = np.frombuffer(copy.compute_bitmask(), np.uint8)
        _raise_on_error(copy)  # in its error state, a matcher allows the stop tokens
        return np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(np.bool_)

    def refine_mask(self, mask: Mask, preferred_token: int, recent_tokens: Sequence[int]) -> Mask:
        return self._compiler.number_terminator.refine_mask(mask, preferred_token, recent_tokens)

    def permits(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def forced(self) -> int | None:
        if self._matcher.is_stopped():
            return self._stop_token
        return next(iter(self._matcher.compute_ff_tokens()), None)


def _translate_form(form: Form) -> str:
    """On a new thread, so that the limit on nesting doesn't depend on the caller's stack depth."""
    try:
        return run_with_large_stack(lambda: translate_to_lark(form))
    except (ValueError, TypeError) as error:
        raise _build_form_error(form, str(error)) from error


def _build_form_error(form: Form, message: str) -> UsageError:
    return UsageError(
        f"can't use the {_FORM_NAMES.get(type(form), 'form')}: {_summarize_error(message)}"
    )


def _raise_on_error(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise UsageError(f"can't enforce the grammar: {_summarize_error(matcher.get_error())}")


@lru_cache(256)
def _validate_grammar(grammar: str) -> tuple[bool, list[str]]:
    """Cached, because every choice of a request and every turn of a chat has the same schemas."""
    return run_with_large_stack(
        lambda: LLMatcher.validate_grammar_with_warnings(grammar, limits=_PARSER_LIMITS)
    )


def _summarize_error(message: str) -> str:
    """Remove the positions in, and excerpts of, the generated Lark text, and truncate."""
    message = re.sub(r"(?m)^\s*(\d+ )?\|.*|^\s*\^+$|at \d+\(\d+\): |<non-verbose/>", "", message)
    message = message.replace("NoExtensionBias", "no text can complete it")
    words = (word if len(word) < 80 else f"{word[:40]}…" for word in message.split())
    return " ".join(words).partition(" <backtrace>")[0][:300]
