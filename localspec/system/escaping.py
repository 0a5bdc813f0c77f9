"""Makes untrusted text safe to print on a terminal."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Replace control characters with backslash escapes, so a terminal can't interpret them."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))
