"""One query's softmax, bit-identical for any placement of masked cells among the visible ones."""

import math
from collections.abc import Callable

from localspec_cpu.codegen.language import Value, Variable, Vector, f16, f32, i32, i64

_FIXED_POINT_ONE = 2.0**30
"""The denominator is summed in fixed point, where addition is associative."""


def emit_softmax(
    scores: Value,
    mask_row: Value,
    cell_indices: Value,
    weights: Value,
    column_range: tuple[Value, Value],
    sink: Value,
    lane_count: int,
) -> Value:
    """Write `weights`, by mask column, from `scores`, by cell. Return the softmax's denominator.

    The weights are unnormalized and at most 1. `sink` is the score of an attention sink, which has
    no value vector and so adds only to the denominator.
    """
    fn = scores.fn
    float_vector = Vector(f32, lane_count)
    start = column_range[0] // lane_count * lane_count
    stop = column_range[1]
    lane_maxima = Variable(sink.broadcast_to(lane_count))
    for column in fn.emit_for(start, stop, lane_count):
        biases = (mask_row + column * 2).load_as(Vector(f16, lane_count)).convert_to(f32)
        cells = (cell_indices + column * 4).load_as(Vector(i32, lane_count))
        first_score = scores + cells[0].max_with(0).convert_to(i64) * 4
        column_scores = Variable(first_score.load_as(float_vector))
        is_noncontiguous = cells.is_unequal(fn.make_iota(lane_count) + cells[0]) & (cells > -1)
        with fn.emit_if(is_noncontiguous.reduce_lanes("or")):
            for index in fn.emit_for(column, column + lane_count):
                cell = (cell_indices + index * 4).load_as(i32).max_with(0).convert_to(i64)
                (weights + index * 4).store_value((scores + cell * 4).load_as(f32))
            column_scores.value = (weights + column * 4).load_as(float_vector)
        masked_scores = (column_scores.value + biases).select_if(biases > -math.inf, -math.inf)
        lane_maxima.value = lane_maxima.value.max_with(masked_scores)
        (weights + column * 4).store_value(masked_scores)

    max_score = _reduce_pairwise(lane_maxima.value, Value.max_with)
    lane_sums = Variable(fn.make_value(0, Vector(i64, lane_count)))
    for column in fn.emit_for(start, stop, lane_count):
        exponentials = _compute_exp((weights + column * 4).load_as(float_vector) - max_score)
        lane_sums.value += _convert_to_fixed_point(exponentials)
        (weights + column * 4).store_value(exponentials)
    denominator = lane_sums.value.reduce_lanes("add")
    denominator += _convert_to_fixed_point(_compute_exp(sink - max_score))
    return denominator.max_with(1).convert_to(f32) * (1 / _FIXED_POINT_ONE)


def apply_soft_cap(x: Value, cap: Value) -> Value:
    """cap * tanh(x / cap)"""
    exponential = _compute_exp(x.apply_intrinsic("fabs") / cap * -2)
    return ((exponential - 1) / (exponential + 1) * cap).apply_intrinsic("copysign", x)


def _convert_to_fixed_point(x: Value) -> Value:
    return (x * _FIXED_POINT_ONE).apply_intrinsic("rint").convert_to(i32).convert_to(i64)


def _reduce_pairwise(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := x.type.count // 2) > 0:
        x = combine(x.shuffle_lanes(range(half)), x.shuffle_lanes(range(half, 2 * half)))
    return x[0]


def _compute_exp(x: Value) -> Value:
    """e^x for x <= 0, as 2^n times a Taylor series. Exactly 0 for x <= -40, as in a masked cell."""
    exponent = x.max_with(-40) * math.log2(math.e)
    n = exponent.apply_intrinsic("rint")
    coefficients = [math.log(2) ** degree / math.factorial(degree) for degree in range(7)]
    series = x.coerce_operand(coefficients.pop())
    for coefficient in reversed(coefficients):
        series = series.multiply_add(exponent - n, coefficient)
    power_of_two = ((n.convert_to(i32) + 127) << 23).bitcast_to(x.type)
    return (series * power_of_two).select_if(x > -40, 0)
