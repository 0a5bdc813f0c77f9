"""Attention over an F16 KV cache, for any head size and any grouping of heads.

ggml stores a cache as [cell][head][dimension], so one head's keys are about a page apart. These
kernels also replace the writes, and use the same memory as

    keys    [head][cell // panel_width][dimension][cell % panel_width]
    values  [head][cell][dimension]

Then Q K^T and P V are the same small product over contiguous memory, with no horizontal reduction.
A query's result depends only on its unmasked cells and their order: the softmax uses the global
maximum, its denominator is summed in integers, and a masked cell adds exactly zero.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.codegen.language import (
    FunctionBuilder,
    Operand,
    Value,
    Variable,
    Vector,
    f16,
    f32,
    i32,
    i64,
)
from localspec_cpu.kernels.scheduling import claim_jobs, partition_range, specialize_count
from localspec_cpu.kernels.softmax import apply_soft_cap, emit_softmax
from localspec_cpu.kernels.structs import CUSTOM_OP_PARAMETERS, unpack_custom_op_arguments

PREFETCH_DISTANCE = 4096
"""In bytes of the KV cache."""


def get_panel_width(isa: Isa) -> int:
    """The outputs of Q K^T or P V that are accumulated at once for each query."""
    return 4 * isa.lane_count


def compute_scratch_size(key_size: int, value_size: int, cell_count: int, isa: Isa) -> int:
    return 4 * isa.attention_rows * (key_size + value_size + 2 * cell_count + 4 * isa.lane_count)


def emit_attention(module: Any, key_size: int, value_size: int, isa: Isa) -> None:
    """Emit `store_keys`, `store_values` and `attend`. A job is a block of one KV head's queries."""
    lane_count = isa.lane_count
    panel_width = get_panel_width(isa)
    _emit_cache_store(module, "store_keys", key_size, panel_width)
    _emit_cache_store(module, "store_values", value_size, 1)
    with FunctionBuilder(module, "attend", *CUSTOM_OP_PARAMETERS) as fn:
        node, thread = unpack_custom_op_arguments(fn)
        q, k, v, mask, sinks, cell_lists = map(node.load_src, range(6))
        cell_count = k.view_src.load_ne(1)
        kv_head_count = k.load_ne(2)
        gqa_ratio = q.load_ne(2) // k.load_ne(2)
        # Each query of a job has these five arrays in scratch memory, `stride` bytes apart.
        stride = (cell_count * 2 + (key_size + value_size + 3 * lane_count)) * 4
        queries = thread.scratch
        outputs = thread.scratch + 4 * key_size
        denominators = outputs + 4 * value_size
        scores = denominators + 4 * lane_count
        weights = scores + (cell_count + lane_count) * 4

        # A batch with one sequence per row has several slices, each with its own cell list.
        slice_count = q.load_ne(3)
        queries_per_kv_head = q.load_ne(1) * gqa_ratio
        block_count = (
            queries_per_kv_head.ceil_div(isa.attention_rows)
            .max_with(thread.count.ceil_div(kv_head_count * slice_count))
            .min_with(queries_per_kv_head)
        )
        for job in claim_jobs(thread, kv_head_count * slice_count * block_count):
            kv_head = job // block_count // slice_count
            slice_index = job // block_count % slice_count
            cell_indices = cell_lists.data + slice_index * cell_lists.load_nb(1)
            q_data = q.data + slice_index * q.load_nb(3)
            mask_data = mask.data + slice_index * mask.load_nb(3)
            result_data = node.data + slice_index * node.load_nb(3)
            keys = k.data + kv_head * cell_count * (2 * key_size)
            values = v.data + kv_head * cell_count * (2 * value_size)
            first_query, query_count = partition_range(
                queries_per_kv_head, block_count, job % block_count
            )
            iterate_queries = partial(
                _emit_query_loop, first_query, query_count, kv_head, gqa_ratio, stride
            )
            multiply = partial(_emit_product, stride=stride, query_count=query_count, isa=isa)

            bounds = _UnmaskedBounds(fn, lane_count)
            for offset, row, head in iterate_queries():
                query_address = q_data + row * q.load_nb(1) + head * q.load_nb(2)
                query = query_address.load_as(Vector(f32, key_size))
                (queries + offset).store_value(query * node.custom_params.load_field("scale", f32))
                bounds.include_row(mask_data + row * mask.load_nb(1), cell_indices, mask.load_ne(0))
            column_range = bounds.compute_column_range()
            cell_start, cell_stop = bounds.compute_cell_range()

            for cell in fn.emit_for(
                cell_start // panel_width * panel_width, cell_stop, panel_width
            ):
                key_panel = _F16Matrix(keys + cell * (2 * key_size), 2 * panel_width)
                multiply(queries, key_panel, (0, key_size), scores + cell * 4, panel_width)
                with fn.emit_if((cap := node.custom_params.load_field("soft_cap", f32)) > 0):
                    for offset, _, _ in iterate_queries():
                        address = scores + offset + cell * 4
                        panel_scores = address.load_as(Vector(f32, panel_width))
                        address.store_value(apply_soft_cap(panel_scores, cap))

            for offset, row, head in iterate_queries():
                mask_row = mask_data + row * mask.load_nb(1)
                sink = Variable(fn.make_value(-math.inf, f32))
                with fn.emit_if(sinks.address.is_unequal(0)):
                    sink.value = (sinks.data + head * 4).load_as(f32)
                denominator = emit_softmax(
                    scores + offset,
                    mask_row,
                    cell_indices,
                    weights + offset,
                    column_range,
                    sink.value,
                    lane_count,
                )
                (denominators + offset).store_value(denominator)

            for dimension in range(0, value_size, panel_width):
                value_panel = _F16Matrix(values + 2 * dimension, 2 * value_size, cell_indices)
                width = min(panel_width, value_size - dimension)
                multiply(weights, value_panel, column_range, outputs + 4 * dimension, width)

            for offset, row, head in iterate_queries():
                output = (outputs + offset).load_as(Vector(f32, value_size))
                output /= (denominators + offset).load_as(f32)
                (result_data + head * node.load_nb(1) + row * node.load_nb(2)).store_value(output)


def _emit_query_loop(
    start: Value, count: Value, kv_head: Value, gqa_ratio: Value, stride: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over `count` queries of `kv_head`, as (scratch offset, batch row, query head)."""
    for n in stride.fn.emit_for(0, count):
        yield n * stride, (start + n) // gqa_ratio, kv_head * gqa_ratio + (start + n) % gqa_ratio


def _emit_cache_store(module: Any, name: str, head_size: int, panel_width: int) -> None:
    """Replaces SET_ROWS, and writes [head][cell // panel_width][dimension][cell % panel_width]."""
    with FunctionBuilder(module, name, *CUSTOM_OP_PARAMETERS) as fn:
        cache, thread = unpack_custom_op_arguments(fn)
        new_rows = cache.load_src(0)
        cell_indices = cache.load_src(1).data
        total_job_count = cache.load_ne(0) // head_size * new_rows.load_ne(1)
        first_job, job_count = partition_range(total_job_count, thread.count, thread.index)
        for job in fn.emit_for(first_job, first_job + job_count):
            head, row = job // new_rows.load_ne(1), job % new_rows.load_ne(1)
            cell = (cell_indices + row * 8).load_as(i64)
            lane = cell % panel_width
            destination = (
                cache.data + ((head * cache.load_ne(1) + cell - lane) * head_size + lane) * 2
            )
            source = new_rows.data + row * new_rows.load_nb(1) + head * (4 * head_size)
            for start in fn.emit_for(0, head_size, 8):
                elements = (source + start * 4).load_as(Vector(f32, 8)).convert_to(f16)
                for n in range(8):
                    (destination + (start + n) * (2 * panel_width)).store_value(elements[n])


class _UnmaskedBounds:
    """The ranges of mask columns and of KV cells that any query of a job attends to."""

    def __init__(self, fn: FunctionBuilder, lane_count: int) -> None:
        self._fn = fn
        self._lane_count = lane_count
        # Index 0 is for columns and index 1 for cells.
        self._minima = [
            Variable(fn.make_value(2**30, i32).broadcast_to(lane_count)) for _ in range(2)
        ]
        self._maxima = [Variable(fn.make_value(-1, i32).broadcast_to(lane_count)) for _ in range(2)]

    def include_row(self, mask_row: Value, cell_indices: Value, column_count: Value) -> None:
        lane_count = self._lane_count
        for column in self._fn.emit_for(0, column_count, lane_count):
            biases = (mask_row + column * 2).load_as(Vector(f16, lane_count)).convert_to(f32)
            is_unmasked = biases > -math.inf
            cells = (cell_indices + column * 4).load_as(Vector(i32, lane_count))
            columns = self._fn.make_iota(lane_count) + column.convert_to(i32)
            for low, high, index in zip(self._minima, self._maxima, (columns, cells), strict=True):
                low.value = low.value.min_with(index).select_if(is_unmasked, low.value)
                high.value = high.value.max_with(index).select_if(is_unmasked, high.value)

    def compute_column_range(self) -> tuple[Value, Value]:
        return self._reduce_range(0)

    def compute_cell_range(self) -> tuple[Value, Value]:
        return self._reduce_range(1)

    def _reduce_range(self, index: int) -> tuple[Value, Value]:
        low = self._minima[index].value.reduce_lanes("smin")
        high = self._maxima[index].value.reduce_lanes("smax")
        return low.convert_to(i64), high.convert_to(i64) + 1


class _F16Matrix:
    """Indexing gives the address of a matrix row, indirectly through `row_indices` if it is set."""

    def __init__(self, data: Value, stride: int, row_indices: Value | None = None) -> None:
        self._data = data
        self._stride = stride
        self._row_indices = row_indices

    def __getitem__(self, index: Value) -> Value:
        if self._row_indices is not None:
            index = (self._row_indices + index * 4).load_as(i32).max_with(0).convert_to(i64)
        return self._data + index * self._stride


def _emit_product(
    left: Value,
    right: _F16Matrix,
    index_range: tuple[Operand, Operand],
    output: Value,
    width: int,
    *,
    stride: Value,
    query_count: Value,
    isa: Isa,
) -> None:
    """output[n][:width] = sum(left[n][i] * right[i][:width] for i in `index_range`).

    n is in range(`query_count`), and advances `left` and `output` by `stride` bytes.
    """
    fn = left.fn
    for count in specialize_count(fn, query_count, isa.attention_rows):
        accumulators = [Variable(fn.make_value(0, Vector(f32, width))) for _ in range(count)]
        for index in fn.emit_for(*index_range):
            for line_offset in range(0, 2 * width, 64):
                (right[index] + (PREFETCH_DISTANCE + line_offset)).prefetch_line()
            right_row = right[index].load_as(Vector(f16, width)).convert_to(f32)
            for n, accumulator in enumerate(accumulators):
                factor = (left + stride * n + index * 4).load_as(f32)
                accumulator.value = right_row.multiply_add(factor, accumulator.value)
        for n, accumulator in enumerate(accumulators):
            (output + stride * n).store_value(accumulator.value)
