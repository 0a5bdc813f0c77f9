"""Grammar expressions for constrained decoding, and their combinators. A plugin compiles them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

ANY_TEXT = r"(?s:.*)"
ANY_WHITESPACE = r"[\s\x1c-\x1f]*"
"""A run of the characters that `str.strip` removes."""


@dataclass(frozen=True)
class Json:
    """A JSON value that matches `schema`, in any layout. Whitespace may precede it only at the
    start of the output, and follow it only at the end."""

    schema: Mapping[str, Any]
    strict: bool = True
    """Whether a keyword that can't be enforced is an error, instead of being skipped."""


@dataclass(frozen=True)
class Regex:
    """Text that matches `pattern` in full."""

    pattern: str


@dataclass(frozen=True)
class Gbnf:
    """Text that matches a grammar in llama.cpp's GBNF."""

    source: str


@dataclass(frozen=True)
class Through:
    """A lazy match: text that matches `skipped`, up to and including the first `marker`.

    Once `marker` has matched, the other choices of an enclosing `Either` are discarded.
    """

    marker: str
    skipped: str = ANY_TEXT


@dataclass(frozen=True)
class Series:
    """Concatenation: each of `parts`, in order."""

    parts: Sequence[Form]


@dataclass(frozen=True)
class Either:
    """Alternation: any one of `choices`."""

    choices: Sequence[Form]


@dataclass(frozen=True)
class Repeated:
    """The Kleene star: `part` zero or more times."""

    part: Form


@dataclass(frozen=True)
class Permutation:
    """Every `required` form and any of the `optional` ones, each at most once, in any order.

    A plugin may limit how many members it tracks. Beyond that, it still enforces `required`.
    """

    required: Sequence[Form]
    optional: Sequence[Form] = ()
    separator: Form = ""


type Form = str | Json | Regex | Gbnf | Through | Series | Either | Repeated | Permutation
"""A grammar expression. A string is a literal."""
