"""The common prefix of two token sequences."""

from collections.abc import Sequence

_SUFFIX_LENGTH = 32


def shared_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the common prefix. Most pairs diverge near the end, so that is tried first."""
    end = min(len(a), len(b))
    start = max(end - _SUFFIX_LENGTH, 0)
    if list(a[:start]) != list(b[:start]):
        start = 0
    return next((index for index in range(start, end) if a[index] != b[index]), end)
