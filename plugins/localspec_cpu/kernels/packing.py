"""Packs a weight matrix into tiles, once, when a model loads."""

from typing import Any

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.codegen.language import FunctionBuilder, Value, Vector, i8, i16, i32, ptr
from localspec_cpu.kernels.formats import GROUP_SIZE, WeightFormat
from localspec_cpu.kernels.structs import Tensor, TensorPointer

_UNIT_TYPES = {1: i8, 2: i16, 4: i32}
_TRANSPOSE_BYTES = 32
"""The most bytes of each row that are transposed together."""


def compute_packed_size(weights: Tensor, isa: Isa) -> int:
    """The bytes of the packed `weights`, padded to whole panels and whole cache lines."""
    row_count = weights.ne[1] * weights.ne[2]
    size = (row_count + -row_count % isa.panel_width) * weights.nb[1]
    return int(size + -size % 64)


def emit_pack(module: Any, format: WeightFormat, isa: Isa) -> None:
    """Emit `pack(weights: *ggml_tensor, packed: *u8)`. The last row pads the last panel."""
    with FunctionBuilder(module, "pack", ptr, ptr) as fn:
        weights = TensorPointer(fn.arguments[0])
        packed = fn.arguments[1]
        data = weights.data
        row_count = weights.load_ne(1) * weights.load_ne(2)
        stride = weights.load_nb(1)
        block_count = weights.load_ne(0) // (GROUP_SIZE * format.groups_per_block)
        padded_row_count = row_count.ceil_div(isa.panel_width) * isa.panel_width
        for first_row in fn.emit_for(0, padded_row_count, isa.lane_count):
            rows = [
                data + (first_row + lane).min_with(row_count - 1) * stride
                for lane in range(isa.lane_count)
            ]
            for block in fn.emit_for(0, block_count):
                offset = block * format.block_size
                for field_size, unit in format.fields:
                    for remaining_size in range(field_size, 0, -_TRANSPOSE_BYTES):
                        size = min(remaining_size, _TRANSPOSE_BYTES)
                        type = Vector(_UNIT_TYPES[unit], size // unit)
                        lanes = _interleave_rows([(row + offset).load_as(type) for row in rows])
                        if format.signed and unit == 4:
                            lanes ^= 0x80808080
                        (packed + first_row * stride + offset * isa.lane_count).store_value(lanes)
                        offset += size


def _interleave_rows(rows: list[Value]) -> Value:
    """Transpose `rows` into one vector: every row's first element, then every second one, etc."""
    while (half := len(rows) // 2) > 0:
        length = rows[0].type.count
        indices = [lane + length * operand for lane in range(length) for operand in (0, 1)]
        rows = [a.shuffle_lanes(indices, b) for a, b in zip(rows[:half], rows[half:], strict=True)]
    return rows[0]
