"""Members in any order, as llguidance's parametric rules.

A rule's 64-bit parameter has one bit for each member that has been written. With more members than
bits, the remaining required members keep their relative order, and the remaining optional ones may
repeat.
"""

from collections.abc import Sequence
from functools import reduce

PARAMETER_BITS = 64

MAX_EARLY_REPEATS = 16
"""The most repeatable members before the last required one. Without this limit, a model that never
emits a required member would emit others up to the token limit."""


def build_permutation_rules(
    name: str,
    required: Sequence[str],
    optional: Sequence[str],
    separator: str,
    *,
    repeatable: Sequence[str] = (),
    min_count: int = 0,
    max_count: int | None = None,
) -> list[str]:
    """Define the rule `name`. Members and `separator` are Lark expressions. `min_count` and
    `max_count` bound the number of members that are not required."""
    if max_count == 0:
        optional = repeatable = ()
    if not (required or optional or repeatable):
        return [f'{name}: ""']

    # From the top, the parameter holds a counter of the members that are not required, an index
    # into the required members that have no bit, and the bits. Unused fields have no width.
    early_limit = len(optional) + MAX_EARLY_REPEATS
    overflows = len(required) + len(optional) > PARAMETER_BITS
    is_counted = bool(repeatable or min_count or max_count or overflows)
    counter_limit = max(early_limit + 1, min_count, max_count or 0) if is_counted else 0
    counter_width = counter_limit.bit_length()
    counter_start = PARAMETER_BITS - counter_width
    bit_count = counter_start - (len(required).bit_length() if len(required) > counter_start else 0)
    counter = f"[{counter_start}:{PARAMETER_BITS}]"
    index = f"[{bit_count}:{counter_start}]"
    required, ordered = required[:bit_count], required[bit_count:]
    spare_bit_count = bit_count - len(required)
    optional, repeatable = optional[:spare_bit_count], [*optional[spare_bit_count:], *repeatable]

    has_required = _join_conditions(
        f"is_ones([0:{len(required)}])" if required else None,
        f"eq({index}, {len(ordered)})" if ordered else None,
    )
    # Not "true": llguidance drops the argument from a rule that is one unconditional call.
    has_capacity = f"lt({counter}, {max_count})" if max_count else "ge(_, 0)"
    all_written = f"is_ones([0:{len(required) + len(optional)}])"
    has_unwritten = "true" if repeatable else f"not({all_written})"
    may_end = _join_conditions(has_required, f"ge({counter}, {min_count})" if min_count else None)
    may_continue = f"or(not({has_required}), and({has_capacity}, {has_unwritten}))"
    may_repeat = f"or({has_required}, le({counter}, {early_limit}))"  # counting this one

    def build_single_use_choices(members: Sequence[str], first_bit: int) -> list[str]:
        return [
            f"{member} {name}_tail::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members, first_bit)
        ]

    members = build_single_use_choices(required, 0)
    members += [
        f"{member} {name}_tail::incr({index}) %if eq({index}, {position})"
        for position, member in enumerate(ordered)
    ]
    non_required = build_single_use_choices(optional, len(required))
    if repeatable:
        non_required.append(f"({' | '.join(repeatable)}) {name}_tail::_ %if {may_repeat}")
    if non_required:
        parameter = f"incr({counter})" if is_counted else "_"
        members.append(f"{name}_other::{parameter} %if {has_capacity}")
    return [
        f"{name}: {name}_member::0" + ("" if required or min_count else ' | ""'),
        f"{name}_member::_: {' | '.join(members)}",
        f'{name}_tail::_: "" %if {may_end} | {separator} {name}_member::_ %if {may_continue}',
        *([f"{name}_other::_: {' | '.join(non_required)}"] if non_required else []),
    ]


def _join_conditions(*conditions: str | None) -> str:
    return reduce(lambda left, right: f"and({left}, {right})", filter(None, conditions), "true")
