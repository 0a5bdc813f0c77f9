"""JSON numbers in a range, as a Lark terminal. Bounds are exact, where llguidance's are doubles."""

import json
import math
import sys
from dataclasses import dataclass
from fractions import Fraction

MAX_DIGITS = 32
"""On each side of the decimal point, so that every number ends."""

MAX_STEP_DIGITS = 4
"""The significant digits of a `multipleOf`."""

MAX_NUMBER = Fraction(repr(sys.float_info.max))
_MIN_MAGNITUDE = Fraction(repr(math.ulp(0)))
_MAX_INTENDED_BOUND = 2**256
"""A bound up to this raises MAX_DIGITS. A greater one is treated as a placeholder for no bound."""

_ZEROS = f"0{{1,{MAX_DIGITS}}}"
_DECIMALS = rf"(\.[0-9]{{1,{MAX_DIGITS}}})?"


@dataclass(frozen=True)
class Number:
    """From `minimum` to `maximum` inclusive, in multiples of `step` if there is one."""

    minimum: Fraction
    maximum: Fraction
    step: Fraction | None
    is_integer: bool
    """If true, only digits are allowed. Parsers read `1.0` as a float, and a model that emits the
    point of `1.5` could only continue with zeros."""


def build_number_terminal(number: Number) -> str:
    minimum, maximum = number.minimum, number.maximum
    zero = Fraction(0)
    choices = _build_magnitudes(number, max(minimum, zero), maximum) if maximum >= 0 else []
    if minimum < 0:
        negative = _build_magnitudes(number, max(-maximum, zero), -minimum)
        choices.append(f'"-" ({" | ".join(negative)})')
    return " | ".join(choices)


def build_multiple_terminal(step: Fraction) -> str:
    if step.denominator != 1:
        return f"%regex {json.dumps({'type': 'number', 'multipleOf': float(step)})}"
    # The lexer has a state for each remainder, so trailing zeros are matched as text.
    digits = str(step).rstrip("0")
    multiples = json.dumps({"type": "integer", "multipleOf": int(digits)})
    return f'("0" | %regex {multiples} "{str(step).removeprefix(digits)}")'


def _build_magnitudes(number: Number, low: Fraction, high: Fraction) -> list[str]:
    """The unsigned notations of the numbers from `low` to `high`."""
    digit_count = max(MAX_DIGITS, len(str(int(high if high <= _MAX_INTENDED_BOUND else low))))
    integer_part = f"(0|[1-9][0-9]{{0,{digit_count - 1}}})"
    step = number.step
    multiple = f" & {build_multiple_terminal(step)}" if step and step != 1 else ""
    if step and step.denominator == 1:
        integer = f"({_build_range(integer_part, low, high)}{multiple})"
        return [integer if number.is_integer else rf"{integer} /\.{_ZEROS}/?"]
    decimal = _build_range(integer_part + _DECIMALS, low, high)
    if multiple:  # which allows no more decimals than `step` has, not even zeros
        return [f"({decimal}{multiple})", rf"({decimal}{multiple} & /.*\..*/) /{_ZEROS}/"]
    choices = [decimal, *_build_scientific(max(low, _MIN_MAGNITUDE), high)]
    if not low and high == MAX_NUMBER:
        choices.append(f"/{integer_part}{_DECIMALS}[eE][+-]?[0-9]{{1,2}}/")
    return choices


def _build_scientific(low: Fraction, high: Fraction) -> list[str]:
    """With one digit before the point, a number is ordered by exponent and then by mantissa."""
    if low > high:
        return []
    first, last = _compute_exponent(low), _compute_exponent(high)
    choices = []
    for start, end in sorted({(first, first), (first + 1, last - 1), (last, last)}):
        if start <= end:
            min_mantissa = max(low / Fraction(10) ** start, Fraction(1))
            max_mantissa = min(high / Fraction(10) ** end, Fraction(10))
            mantissas = _build_range(f"[1-9]{_DECIMALS}", min_mantissa, max_mantissa)
            choices.append(f"{mantissas} /[eE]/ ({_build_exponents(start, end)})")
    return choices


def _compute_exponent(value: Fraction) -> int:
    exponent = len(str(value.numerator)) - len(str(value.denominator))
    return exponent - 1 if value < Fraction(10) ** exponent else exponent


def _build_exponents(start: int, end: int) -> str:
    signed_ranges = (r"\+?", max(start, 0), end), ("-", max(-end, 0), -start)
    return " | ".join(
        f"/{sign}0{{0,2}}/ {_build_range('0|[1-9][0-9]{0,2}', Fraction(low), Fraction(high))}"
        for sign, low, high in signed_ranges
        if low <= high
    )


def _build_range(pattern: str, low: Fraction, high: Fraction) -> str:
    """The decimals that match `pattern` and lie from `low` to `high`."""
    scale = 10**MAX_DIGITS
    scaled_low, scaled_high = math.ceil(low * scale), math.floor(high * scale)
    terms = [f"/{pattern}/"]
    if scaled_low == scaled_high:
        integer_part, decimals = _split_digits(scaled_low)
        terms.append(
            rf"/{integer_part}\.{decimals}0*/" if decimals else rf"/{integer_part}(\.0*)?/"
        )
    else:
        if scaled_low:
            terms.append(f"/{_build_greater_regex(scaled_low, inclusive=True)}/")
        if high < MAX_NUMBER:
            terms.append(f"~/{_build_greater_regex(scaled_high, inclusive=False)}/")
    return f"({' & '.join(terms)})"


def _build_greater_regex(scaled_bound: int, *, inclusive: bool) -> str:
    """A greater decimal has a longer integer part, or a greater digit after a common prefix."""
    integer_part, decimals = _split_digits(scaled_bound)
    prefixes = [f"[0-9]{{{len(integer_part) + 1}}}"]
    prefixes += [
        f"{integer_part[:index]}[{int(digit) + 1}-9][0-9]{{{len(integer_part) - index - 1}}}"
        for index, digit in enumerate(integer_part)
        if digit != "9"
    ]
    prefixes += [
        rf"{integer_part}\.{decimals[:index]}[{int(digit) + 1}-9]"
        for index, digit in enumerate(decimals)
        if digit != "9"
    ]
    if inclusive:
        prefixes.append(rf"{integer_part}\.{decimals}" if decimals else integer_part)
    else:
        prefixes.append(rf"{integer_part}\.{decimals}0*[1-9]")
    return f"({'|'.join(prefixes)})[0-9.]*"


def _split_digits(scaled_value: int) -> tuple[str, str]:
    integer_part, decimals = divmod(scaled_value, 10**MAX_DIGITS)
    return str(integer_part), f"{decimals:0{MAX_DIGITS}}".rstrip("0")
