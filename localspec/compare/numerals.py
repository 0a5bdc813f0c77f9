"""Parses numbers as models, spreadsheets and locales write them."""

import re
import unicodedata
from decimal import Decimal
from typing import Literal

type DecimalMark = Literal[".", ","]

_NUMBER = re.compile(
    r"""
    (?P<sign>(?<![\w)])-[$€£¥]?)?
    (?:
        (?<!\d[.,])(?P<comma>                                 # with a decimal comma
            [1-9]\d{0,2}(?:\.\d{3}){2,}(?:,\d+)?              # 1.234.567
          | [1-9]\d{0,2}(?:\.\d{3}|(?:[ ']\d{3})+),\d+        # 1.234,5 and 1 234,5
          | (?![1-9]\d{0,2},\d{3}(?!\d))\d+,\d+               # 2,5 but not 2,500
        )(?![.,]?\d)
      | (?P<point>                                            # with a decimal point
            (?:
                [1-9]\d{0,2}(?:(?:,\d{3})+|(?:[ ']\d{3})+|(?:,\d\d){1,4},\d{3})(?!\d)
              | \d+
            )(?:\.\d+)?
          | (?<![\w.])\.\d+
        )
    )
    (?:
        (?:[eE]|\ ?(?:[x*\N{MULTIPLICATION SIGN}·]|\\times|\\cdot)\ ?10\^[{(]?)
        (?P<exponent>[-+]?\d{1,4})(?!\d)[})]?
    )?
    """,
    re.VERBOSE,
)
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SUPERSCRIPT = re.compile(r"(?<=10)[⁻⁺]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_FULLWIDTH_OFFSET = 0xFEE0
_TO_ASCII = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | {chr(ord(c) + _FULLWIDTH_OFFSET): c for c in "-+.%0123456789"}
)


def normalize_numerals(text: str) -> str:
    """Converts typographic signs, digits, separators and powers of ten to ASCII."""
    text = _SUPERSCRIPT.sub(lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    return text.translate(_TO_ASCII).replace("{,}", ",")  # LaTeX writes 1{,}200


def parse_number(text: str) -> Decimal | None:
    """The value of a `text` that is one number, apart from a currency or percent sign.

    1,234 and 1.234 are read with a decimal point.
    """
    match = _NUMBER.fullmatch(_strip_symbols(text))
    return _convert_match(match) if match else None


def find_last_number(text: str) -> Decimal | None:
    matches = list(_NUMBER.finditer(normalize_numerals(text)))
    return _convert_match(matches[-1]) if matches else None


def is_ambiguous(text: str) -> bool:
    """Whether the value of `text` depends on the decimal mark, as that of 1,234 and 1.234 does."""
    return bool(_AMBIGUOUS.fullmatch(_strip_symbols(text)))


def detect_decimal_mark(text: str) -> DecimalMark | None:
    """The decimal mark that `text` implies, if it is a number that implies one."""
    if is_ambiguous(text) or not (match := _NUMBER.fullmatch(_strip_symbols(text))):
        return None
    return "," if match["comma"] else "." if re.search("[.,]", match["point"]) else None


def convert_decimal_comma(text: str) -> str:
    """Rewrites an ambiguous number that uses a decimal comma, so that it uses a decimal point."""
    return _strip_symbols(text).replace(".", "").replace(",", ".")


def _strip_symbols(text: str) -> str:
    """Also moves a trailing minus to the front, and drops a spreadsheet's leading apostrophe."""
    stripped = re.sub("[$€£¥%]", "", normalize_numerals(text)).lstrip("'+ ").rstrip(". ")
    is_negative = stripped.startswith("-") != stripped.endswith("-")
    return "-" + stripped.strip("- ") if is_negative else stripped


def _convert_match(match: re.Match[str]) -> Decimal:
    digits = match["point"] or match["comma"].replace(".", "").replace(",", ".")
    sign = "-" if match["sign"] else ""
    mantissa = re.sub("[, ']", "", digits)
    return Decimal(f"{sign}{mantissa}e{match['exponent'] or 0}")
