"""Metrics of an answer that need no model: correctness, repetition and first divergence."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from localspec.compare.numerals import find_last_number, normalize_numerals, parse_number
from localspec.decoding.prefix import shared_prefix

NGRAM_SIZE = 4
"""The n-gram length of the repetition metric."""

DEFAULT_LETTERS = "ABCDEFGH"
"""The choices of a prompt that lists them in its own text."""

# A and I before a lower-case word are the article and the pronoun.
_LETTER = re.compile(r"\b(?![AI](?: (?!is\b)|')[a-z])[A-Z]\b")


def is_correct(text: str, expected: Sequence[str], choices: Sequence[str] = ()) -> bool:
    """With `choices`, `expected` alternates the letter and the text of the correct ones."""
    text = normalize_numerals(text)
    if choices:
        return _find_choice(text, choices) in expected[::2]
    return any(_matches_answer(text, normalize_numerals(answer)) for answer in expected)


def _matches_answer(text: str, answer: str) -> bool:
    """A number must be the last in `text`, and an option letter the first. Words may occur
    anywhere, in order."""
    if len(letter := answer.upper().strip("().")) == 1 and letter in DEFAULT_LETTERS:
        return _find_letter(text, DEFAULT_LETTERS) == letter
    return _contains_answer(text, answer)


def _contains_answer(text: str, answer: str) -> bool:
    if (number := parse_number(answer)) is not None:
        return find_last_number(text) == number
    if not re.search(r"[^\W\d_]", answer):  # such as 1/2 or !=
        return bool(re.search(rf"(?<![\d-]){re.escape(answer)}(?!\d)", text))
    return _normalize_words(answer) in _normalize_words(text)


def _find_letter(text: str, letters: str) -> str | None:
    return next((letter for letter in _LETTER.findall(text) if letter in letters), None)


def _find_choice(text: str, choices: Sequence[str]) -> str | None:
    """The first option letter in `text`, or else the letter of the only option that it contains."""
    options = dict(zip(ascii_uppercase, map(normalize_numerals, choices), strict=False))
    remainder = text
    for option in options.values():
        if len(option) > 1:  # the C of "vitamin C" is not an option letter
            remainder = re.sub(rf"(?i)\b{re.escape(option)}\b", "?", remainder)
    if letter := _find_letter(remainder, "".join(options)):
        return letter
    mentioned = {
        key: option for key, option in options.items() if option and _contains_answer(text, option)
    }
    longest = max(mentioned, key=lambda key: len(mentioned[key]), default=None)
    # "Dark red" also contains the option "red".
    is_unique = longest and all(
        _contains_answer(mentioned[longest], option) for option in mentioned.values()
    )
    return longest if is_unique else None


def count_repeated_ngrams(tokens: Sequence[int]) -> tuple[int, int]:
    """The counts of repeated n-grams and of all n-grams in `tokens`."""
    ngrams = [
        tuple(tokens[start : start + NGRAM_SIZE]) for start in range(len(tokens) - NGRAM_SIZE + 1)
    ]
    return len(ngrams) - len(set(ngrams)), len(ngrams)


def find_first_divergence(tokens: Sequence[int], other_tokens: Sequence[int]) -> int | None:
    """The index of the first differing token, or None if the sequences are equal."""
    prefix_length = shared_prefix(tokens, other_tokens)
    return None if prefix_length == len(tokens) == len(other_tokens) else prefix_length


def _normalize_words(text: str) -> str:
    """Chinese and Japanese are written without spaces, so there each character is a word."""
    words = re.findall(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", text.casefold())
    return f" {' '.join(words)} "
