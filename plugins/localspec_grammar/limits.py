"""The size limits of a constraint.

llguidance follows references recursively with no limit, so a long chain would overflow the stack
and crash the process.
"""

from collections.abc import Callable

from localspec.plugin import run_in_thread

MAX_CHARACTERS = 2**18
MAX_PARTS = 2000
MAX_DEPTH = 128
MAX_RULES = 8000
"""The most Lark rules that one schema or grammar may be translated to."""

STACK_SIZE = 2**26
"""In bytes. Each reference in a chain takes about 5 KB."""


def run_with_large_stack[Result](function: Callable[[], Result]) -> Result:
    return run_in_thread(function, STACK_SIZE)


def require_length_limit(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text


def require_count_limit(count: int, noun: str, limit: int = MAX_PARTS) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} {noun}, and the limit is {limit:,}")


def require_depth_limit(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested too deeply; the recursion limit is {MAX_DEPTH} levels")
