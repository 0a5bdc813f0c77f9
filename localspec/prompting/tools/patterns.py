"""Regexes that the grammar and the parser share, valid in both Rust's and Python's syntax.

The grammar's lexer is greedy and never backtracks. Whitespace is therefore the prefix of the
delimiter that follows it, in one regex, wherever two delimiters can follow.
"""

import re

from localspec.prompting.turns import format_call_id

MAX_WHITESPACE = 40
BOUNDED_WHITESPACE = rf"[ \t\r\n]{{0,{MAX_WHITESPACE}}}"
NAME_PLACEHOLDER = "\ue000"
"""The placeholder for the tool's name in a delimiter."""

_CALL_ID_PATTERN = format_call_id(1)[:-1] + r"\d"
_OPTIONAL_ID_PATTERN = re.compile(
    rf'(,\s*"id":\s*"{_CALL_ID_PATTERN}"|\[CALL_ID\]{_CALL_ID_PATTERN})'
)
_ATOM_PATTERN = re.compile(rf'<[^<>\n]*>|"[^"]*"|\[[A-Z_]+\]|`+\w*|[\w.{NAME_PLACEHOLDER}]+|\S')


def escape_regex(text: str) -> str:
    """`re.escape`, with whitespace as hexadecimal, which survives the grammar's own quoting."""
    return re.sub(r"\\([ \t-\r])", lambda match: rf"\x{ord(match[1]):02x}", re.escape(text))


def build_delimiter_pattern(
    delimiter: str, name_pattern: str = "", whitespace: str = BOUNDED_WHITESPACE
) -> str:
    """A regex for `delimiter`, with `whitespace` before each tag, word and bracket, `name_pattern`
    for NAME_PLACEHOLDER, and any call ID or index. An ID that has its own marker is optional."""

    def build_atom(atom: str) -> str:
        parts = re.split(rf"({_CALL_ID_PATTERN}|\b\d\b)", atom)
        parts[::2] = map(escape_regex, parts[::2])
        parts[1::2] = ["[A-Za-z0-9_-]{1,64}"] * (len(parts) // 2)
        return whitespace + "".join(parts).replace(NAME_PLACEHOLDER, name_pattern)

    parts = [
        "".join(map(build_atom, _ATOM_PATTERN.findall(part)))
        for part in _OPTIONAL_ID_PATTERN.split(delimiter)
    ]
    parts[1::2] = [f"(?:{part})?" for part in parts[1::2]]
    return "".join(parts)


def build_exclusion_pattern(words: set[str], forbidden: str) -> str:
    """A regex for any text without the `forbidden` characters, except `words`."""
    initials = "".join(sorted({word[0] for word in words if word}))
    choices = [f"[^{escape_regex(forbidden + initials)}][^{escape_regex(forbidden)}]*"]
    for initial in (initial for initial in initials if initial not in forbidden):
        suffixes = {word[1:] for word in words if word.startswith(initial)}
        choices.append(escape_regex(initial) + build_exclusion_pattern(suffixes, forbidden))
    return f"(?:{'|'.join(choices)}){'' if '' in words else '?'}"
