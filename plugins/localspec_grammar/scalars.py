"""The numbers, strings and constants that satisfy all of several subschemas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from localspec_grammar.numbers import MAX_NUMBER, Number
from localspec_grammar.schema import Subschema
from localspec_grammar.strings import String, matches_string


class UnsatisfiableError(ValueError):
    """No value satisfies the keywords that the message names."""


@dataclass(frozen=True)
class Constant:
    value: str | bool | None


def collect_keyword(subschemas: Sequence[Subschema], keyword: str) -> list[Any]:
    return [
        subschema.keywords[keyword] for subschema in subschemas if keyword in subschema.keywords
    ]


def intersect_counts(subschemas: Sequence[Subschema], noun: str) -> tuple[int, int | None]:
    """The range of `min{noun}` and `max{noun}`."""
    minimum = max(map(int, collect_keyword(subschemas, f"min{noun}")), default=0)
    maximum = min(map(int, collect_keyword(subschemas, f"max{noun}")), default=None)
    if maximum is not None and minimum > maximum:
        raise UnsatisfiableError(f"min{noun} ({minimum}) is greater than max{noun} ({maximum})")
    return minimum, maximum


def intersect_strings(subschemas: Sequence[Subschema]) -> String:
    patterns, formats = (tuple(collect_keyword(subschemas, key)) for key in ("pattern", "format"))
    return String(*intersect_counts(subschemas, "Length"), patterns, formats)


def intersect_numbers(subschemas: Sequence[Subschema], is_integer: bool) -> Number:
    steps = [*map(_to_fraction, collect_keyword(subschemas, "multipleOf"))]
    steps += [Fraction(1)] if is_integer else []
    step = reduce(_compute_lcm, steps) if steps else None
    minimum = _compute_lower_bound(subschemas, "minimum", "exclusiveMinimum", 1, step)
    maximum = -_compute_lower_bound(subschemas, "maximum", "exclusiveMaximum", -1, step)
    if minimum > maximum:
        kind = "integer" if step == 1 else f"multiple of {float(step):g}" if step else "number"
        raise UnsatisfiableError(f"no {kind} lies between minimum and maximum")
    return Number(minimum, maximum, step, is_integer)


def _compute_lower_bound(
    subschemas: Sequence[Subschema],
    inclusive: str,
    exclusive: str,
    sign: int,
    step: Fraction | None,
) -> Fraction:
    """The least allowed value of `sign` times the number."""
    bounds = [_to_fraction(sign * value) for value in collect_keyword(subschemas, inclusive)]
    for value in collect_keyword(subschemas, exclusive):
        bound = _to_fraction(sign * value)
        if step:
            bound = (bound // step + 1) * step
        elif abs(bound) < MAX_NUMBER:
            # A decimal that is nearer than the next double would be parsed as the bound itself.
            bound = _to_fraction(math.nextafter(bound, math.inf))
        bounds.append(bound)
    bound = max([-MAX_NUMBER, *bounds])
    return math.ceil(bound / step) * step if step and bound > -MAX_NUMBER else bound


def intersect_constants(
    subschemas: Sequence[Subschema], types: Sequence[str]
) -> list[Constant | Number]:
    """The scalars that are in every `enum` and satisfy the other keywords."""
    first, *others = map(index_constants, collect_keyword(subschemas, "enum"))
    values = [value for key, value in first.items() if all(key in other for other in others)]
    shapes: list[Constant | Number] = []
    for value in values:
        try:
            shapes += _filter_constant(value, subschemas, types)
        except UnsatisfiableError:
            continue
    if not shapes:
        raise UnsatisfiableError("`enum`, `const`, `not` or a false schema leaves no value")
    return shapes


def index_constants(values: Sequence[Any]) -> dict[tuple[bool, Any], Any]:
    """Key `values` by JSON equality, in which 1 equals 1.0 but not true."""
    return {(isinstance(value, bool), value): value for value in values}


def _filter_constant(
    value: Any, subschemas: Sequence[Subschema], types: Sequence[str]
) -> list[Constant | Number]:
    if value is None or isinstance(value, bool):
        return [Constant(value)] if ("null" if value is None else "boolean") in types else []
    if isinstance(value, str):
        is_allowed = "string" in types and matches_string(intersect_strings(subschemas), value)
        return [Constant(value)] if is_allowed else []
    if "integer" not in types:
        return []
    fraction = _to_fraction(value)
    number_range = intersect_numbers(subschemas, "number" not in types)
    if not number_range.minimum <= fraction <= number_range.maximum:
        return []
    if number_range.step and fraction % number_range.step:
        return []
    is_integer = isinstance(value, int) or number_range.is_integer
    return [Number(fraction, fraction, Fraction(1) if is_integer else None, is_integer)]


def _to_fraction(value: float) -> Fraction:
    """The decimal value in the schema's text, so that 0.1 is exactly 1/10."""
    return Fraction(repr(value))


def _compute_lcm(left: Fraction, right: Fraction) -> Fraction:
    numerator = math.lcm(left.numerator, right.numerator)
    return Fraction(numerator, math.gcd(left.denominator, right.denominator))
