"""Constraints on a raw string: one that has no escapes and ends at a terminator tag.

The terminator starts with `</` or `<|`. A regex must not match a value that contains it while
the value is still invalid, because the parser ends the value there.
"""

import re

from localspec.config.forms import ANY_TEXT, Json
from localspec.errors import UsageError
from localspec.plugin import find_grammars
from localspec.prompting.tools.patterns import escape_regex
from localspec.prompting.tools.schemas import SchemaNode

_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00"
_MONTH_AND_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:[0-9]{{4}}-(?:{_MONTH_AND_DAY})|(?:{_LEAP_YEAR})-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[zZ]|[+-]{_HOUR_AND_MINUTE})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_MAILBOX = r"[A-Za-z0-9!#$%'*+/=?^_`{|}\x26\x7e-]+"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"{_MAILBOX}(?:\.{_MAILBOX})*@{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._:/?#@!$'()*+,;=\x26\x7e-]|%[0-9a-fA-F]{2})*",
    "ipv6": None,
    "duration": None,
}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}


def build_raw_pattern(branch: SchemaNode) -> str | None:
    """The regex of the strings that `branch` allows. None if only `Json` can enforce it, in which
    case the value is written in JSON's quotes."""
    if "enum" in branch:
        return f"(?:{'|'.join(map(escape_regex, branch['enum']))})"
    patterns = []
    if "pattern" in branch and _is_enforceable(branch["pattern"]):
        patterns.append(_translate_pattern(branch["pattern"]))
    if str(branch.get("format")) in _FORMAT_PATTERNS:
        patterns.append(_FORMAT_PATTERNS[branch["format"]])
    min_length, max_length = (branch.get(key) for key in ("minLength", "maxLength"))
    min_length = min_length if isinstance(min_length, int) else 0
    if min_length > 0 or isinstance(max_length, int):
        patterns.append(
            _build_length_pattern(min_length, max_length if isinstance(max_length, int) else None)
        )
    if len(patterns) > 1:
        return None
    return patterns[0] if patterns else ANY_TEXT


def _is_enforceable(pattern: object) -> bool:
    try:
        find_grammars().check(Json({"type": "string", "pattern": pattern}))
    except UsageError:
        return False
    return True


def _translate_pattern(pattern: str) -> str | None:
    """None unless `pattern` is anchored at both ends, and matches no `<` and no newline."""
    atoms = re.findall(r"\[(?:\\.|[^\]\\])*\]|\\.|.", pattern, re.DOTALL)
    if atoms[:1] != ["^"] or atoms[-1:] != ["$"] or {"^", "$"} & set(body := atoms[1:-1]):
        return None
    try:
        if any(re.search(atom, "<\n") for atom in body if atom[0] in "[\\.<\n"):
            return None
    except re.PatternError:
        return None
    text = re.sub(r"\\.", lambda match: _ASCII_CLASSES.get(match[0], match[0]), "".join(body))
    return f"(?:{text})"


def _build_length_pattern(min_length: int, max_length: int | None) -> str:
    """Neither the terminator nor the newline before it may count towards `min_length`."""

    def build_suffix(length: int) -> str:
        return ANY_TEXT if max_length is None else f"(?s:.{{0,{max(max_length - length, 0)}}})"

    if min_length <= 0:
        return build_suffix(0)
    choices = [rf"[^\n<]{build_suffix(min_length)}"]
    if max_length != min_length:
        choices.append(rf"[\n<][^</|]{build_suffix(min_length + 1)}")
    return f"[^<]{{{min_length - 1}}}(?:{'|'.join(choices)})"
