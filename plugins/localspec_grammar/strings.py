"""JSON strings and object keys, as Lark expressions."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from llguidance import LLMatcher, regex_to_lark

from localspec_grammar.limits import require_depth_limit

FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
"""Those that llguidance enforces. To the standard, any other is only an annotation."""

_UNESCAPED = r'[^"\\\x00-\x1f]'
_SHORT_ESCAPE = r'\\["\\\/bfnrt]'
_SURROGATE_PAIR = r"d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}"
_NOT_PRINTABLE_ASCII = (
    r"(00[0189a-f]|0[1-9a-f][0-9a-f]|[1-9a-cef][0-9a-f]{2}|d[0-7][0-9a-f])[0-9a-f]|007f"
)
_KEY_CHARACTER = rf"{_UNESCAPED}|{_SHORT_ESCAPE}|\\u(?i:{_NOT_PRINTABLE_ASCII}|{_SURROGATE_PAIR})"
"""It has the escapes of a literal and no others, so no unlisted key decodes to a listed one."""
_CHARACTER = rf"{_KEY_CHARACTER}|\\u00[2-7][0-9a-fA-F]"

_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|.", re.DOTALL)


@dataclass(frozen=True)
class String:
    min_length: int = 0
    max_length: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class KeySet:
    """The keys that match all of `patterns` and none of `excluded_patterns`."""

    patterns: tuple[str, ...]
    excluded_patterns: tuple[str, ...]


def build_string_terminal(string: String) -> str:
    """For a string with no pattern or format."""
    max_length = "" if string.max_length is None else string.max_length
    return f'/"({_CHARACTER}){{{string.min_length},{max_length}}}"/'


def build_string_subgrammar(string: String, constant: str | None = None) -> str:
    """llguidance applies patterns and formats to the decoded text."""
    parts: list[dict[str, object]] = [{"type": "string", "minLength": string.min_length}]
    parts += [{"maxLength": string.max_length}] if string.max_length is not None else []
    parts += [{"const": constant}] if constant is not None else []
    parts += [{"pattern": pattern} for pattern in string.patterns]
    parts += [{"format": name} for name in string.formats]
    return f"%json {json.dumps({'allOf': parts, 'x-guidance': {'whitespace_flexible': False}})}"


def matches_string(string: String, text: str) -> bool:
    if string.patterns or string.formats:
        return not find_lark_error(build_string_subgrammar(string, text))
    return string.min_length <= len(text) and (
        string.max_length is None or len(text) <= string.max_length
    )


def build_literal_terminal(text: str) -> str:
    """Each character may be escaped, except that printable ASCII has no \\u escape."""
    parts = []
    for plain, character in re.findall(r'([^"\\/\x00-\x1f\x7f-\U0010ffff]+)|(.)', text, re.DOTALL):
        parts.append(json.dumps(plain) if plain else _build_character(character))
    return " ".join([r'"\""', *parts, r'"\""'])


def _build_character(character: str) -> str:
    encodings = [json.dumps(json.dumps(character, ensure_ascii=False)[1:-1])]
    if character == "/":
        encodings.append(r'"\\/"')
    if not " " <= character <= "~":
        code_units = character.encode("utf-16-be").hex(" ", 2).split()
        encodings.append("/" + "".join(rf"\\u(?i:{unit})" for unit in code_units) + "/")
    return f"({' | '.join(encodings)})"


def build_key_terminal(keys: KeySet, excluded_keys: Iterable[str]) -> str:
    """Patterns match the undecoded key, so a key with patterns may have no escapes."""
    character = _UNESCAPED if keys.patterns or keys.excluded_patterns else _KEY_CHARACTER
    terms = [
        f'/"({character})*"/',
        *(f"({build_search_terminal(pattern)})" for pattern in keys.patterns),
    ]
    excluded = [*map(build_search_terminal, keys.excluded_patterns)]
    excluded += map(build_literal_terminal, excluded_keys)
    return " & ".join([*terms, f"~({' | '.join(excluded)})"] if excluded else terms)


def build_search_terminal(pattern: str) -> str:
    """Quoted text that contains a match of `pattern`."""
    return f'/"({regex_to_lark(_build_full_match(_REGEX_TOKEN.findall(pattern)), "dw")})"/'


def _build_full_match(tokens: list[str]) -> str:
    """A Lark regex must match all of its text, and has no anchors inside."""
    depths = list(accumulate((token == "(") - (token == ")") for token in tokens))
    require_depth_limit(max(depths, default=0))
    alternation_indexes = [
        index for index, token in enumerate(tokens) if token == "|" and not depths[index]
    ]
    if alternation_indexes:
        ranges = pairwise([-1, *alternation_indexes, len(tokens)])
        return "|".join(_build_full_match(tokens[start + 1 : end]) for start, end in ranges)
    if tokens[:1] == ["("] and tokens[1:2] != ["?"] and tokens[-1] == ")" and all(depths[:-1]):
        return _build_full_match(tokens[1:-1])
    tokens = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
    return "".join(tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"])


@lru_cache(1024)
def find_lark_error(expression: str) -> str:
    """Why llguidance can't compile `expression`, or "" if it can."""
    return LLMatcher.validate_grammar(f"start: {expression}")
