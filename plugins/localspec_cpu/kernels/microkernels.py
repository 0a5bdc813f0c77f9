"""The matmul's innermost step: weights in registers times a few rows of activations.

Activations are converted to int8 for quantized weights and to BF16 for BF16 weights, and otherwise
stay F32. A record holds one converted group of GROUP_SIZE activations.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Protocol

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.codegen.language import Value, Vector, f32, i8, i16, i32
from localspec_cpu.kernels.formats import GROUP_SIZE, PackedBlock, SubBlock, WeightFormat

type Accumulators = dict[tuple[int, int], Value]
"""A register for each (row, tile)."""

type Accumulate = Callable[[Accumulators, Sequence[Value]], Accumulators]
"""Adds the products of each tile's decoded weights and each row's record to the accumulators."""

_WEIGHT_REGISTERS_PER_TILE = 8
_HIGH_16_BITS = 0xFFFF0000
_SCALE_OFFSET = GROUP_SIZE
_CORRECTIONS_OFFSET = _SCALE_OFFSET + 4


class Microkernel(Protocol):
    @property
    def record_size(self) -> int:
        """The bytes of a record."""

    def quantize_group(self, x: Value, record: Value, scale_groups: Sequence[Value]) -> None:
        """Write `record` for the activations `x`, with one scale for all of `scale_groups`."""

    def decode_weights(self, blocks: Sequence[PackedBlock], group: Value) -> Iterator[Accumulate]:
        """Decode `group` of each tile's block, in steps that fit in the registers."""


def select_microkernel(format: WeightFormat, isa: Isa) -> Microkernel:
    if format.decoder:
        return Int8Microkernel(format, isa)
    if format.name == "BF16" and isa.bf16_dot_intrinsic:
        return Bf16Microkernel(isa)
    return F32Microkernel(format.name)


@dataclass(frozen=True)
class Int8Microkernel:
    """A record is 32 signed bytes, their scale, and a correction term for each sub-block."""

    format: WeightFormat
    isa: Isa

    @property
    def record_size(self) -> int:
        return _CORRECTIONS_OFFSET + 4 * self.format.sub_blocks_per_group

    def quantize_group(self, x: Value, record: Value, scale_groups: Sequence[Value]) -> None:
        """A correction is the sum of the quants, times -zero_point if the format has one."""
        # Non-negative floats have the same order as their bit patterns.
        magnitudes = (
            group.apply_intrinsic("fabs").bitcast_to(Vector(i32, GROUP_SIZE))
            for group in scale_groups
        )
        absmax = reduce(Value.max_with, magnitudes).reduce_lanes("smax").bitcast_to(f32)
        scale = absmax * (1 / 127)
        inverse_scale = absmax.coerce_operand(127) / absmax.max_with(1e-30)
        quants = (x * inverse_scale).apply_intrinsic("rint").convert_to(i32)
        record.store_value(quants.convert_to(i8))
        (record + _SCALE_OFFSET).store_value(scale)
        zero_point = self.format.zero_point
        length = GROUP_SIZE // self.format.sub_blocks_per_group
        for index in range(self.format.sub_blocks_per_group):
            sub_block_quants = quants.shuffle_lanes(range(index * length, (index + 1) * length))
            quant_sum = sub_block_quants.reduce_lanes("add")
            correction = quant_sum * -zero_point if zero_point else quant_sum.convert_to(f32)
            (record + _CORRECTIONS_OFFSET + 4 * index).store_value(correction)

    def decode_weights(self, blocks: Sequence[PackedBlock], group: Value) -> Iterator[Accumulate]:
        assert self.format.decoder
        tiles = [self.format.decoder(block, group) for block in blocks]
        yield partial(self._accumulate_sub_blocks, tiles)

    def _accumulate_sub_blocks(
        self,
        tiles: Sequence[Sequence[SubBlock]],
        accumulators: Accumulators,
        records: Sequence[Value],
    ) -> Accumulators:
        group_sums: Accumulators = {}
        length = GROUP_SIZE // self.format.sub_blocks_per_group
        for index, sub_blocks in enumerate(zip(*tiles, strict=True)):
            corrections = [record + (_CORRECTIONS_OFFSET + 4 * index) for record in records]
            rows = [record + index * length for record in records]
            for (row, tile), dot in self._compute_dots(sub_blocks, rows, corrections).items():
                sub_block = sub_blocks[tile]
                if (row, tile) in group_sums:
                    term = dot.convert_to(f32).multiply_add(sub_block.scale, group_sums[row, tile])
                else:
                    term = dot.convert_to(f32) * sub_block.scale
                if sub_block.offset is not None:
                    term = sub_block.offset.multiply_add(corrections[row].load_as(f32), term)
                group_sums[row, tile] = term
        return {
            (row, tile): group_sum.multiply_add(
                (records[row] + _SCALE_OFFSET).load_as(f32), accumulators[row, tile]
            )
            for (row, tile), group_sum in group_sums.items()
        }

    def _compute_dots(
        self, sub_blocks: Sequence[SubBlock], rows: Sequence[Value], corrections: Sequence[Value]
    ) -> Accumulators:
        """The dot product of each row and each (quants - zero_point). It is exact on every ISA."""
        isa = self.isa
        dword_count = len(sub_blocks[0].quants)
        # Unsigned 8-bit quants would saturate vpmaddubsw, so their signs move to the activations.
        transfers_signs = self.format.quant_bits == 8 and not isa.int8_dot_intrinsic
        # This many results of vpmaddubsw can be added without overflowing 16 bits.
        widening_interval = min(2 ** max(7 - self.format.quant_bits, 0), dword_count)
        if self.format.zero_point and not transfers_signs:
            initial_values = [correction.load_as(i32) for correction in corrections]
        else:
            initial_values = [row.fn.make_value(0, i32) for row in rows]
        dots = {
            (row, tile): initial_values[row].broadcast_to(isa.lane_count)
            for row, tile in product(range(len(rows)), range(len(sub_blocks)))
        }
        int16_sums: Accumulators = {}
        for index in range(dword_count):
            inputs = [(row + 4 * index).load_as(i32).broadcast_to(isa.lane_count) for row in rows]
            for key in dots:
                x = inputs[key[0]]
                quants = sub_blocks[key[1]].quants[index]
                if isa.int8_dot_intrinsic:
                    dots[key] = isa.accumulate_int8_dot(dots[key], quants, x)
                    continue
                if transfers_signs:
                    quants ^= 0x80808080  # subtracts the zero point, 128
                    x = isa.apply_signs(x, quants)
                    quants = isa.apply_signs(quants, quants)
                products = isa.multiply_byte_pairs(quants, x)
                int16_sums[key] = int16_sums[key] + products if key in int16_sums else products
                if (index + 1) % widening_interval == 0:
                    dots[key] += isa.add_int16_pairs(int16_sums.pop(key))
        return dots


@dataclass(frozen=True)
class F32Microkernel:
    """F32 weights, or F16 or BF16 weights widened to F32."""

    weight_type: str
    record_size = 4 * GROUP_SIZE

    def quantize_group(self, x: Value, record: Value, scale_groups: Sequence[Value]) -> None:
        record.store_value(_round_to_bf16(x) if self.weight_type == "BF16" else x)

    def decode_weights(self, blocks: Sequence[PackedBlock], group: Value) -> Iterator[Accumulate]:
        for start in range(0, GROUP_SIZE, _WEIGHT_REGISTERS_PER_TILE):
            indices = range(start, start + _WEIGHT_REGISTERS_PER_TILE)
            tiles = [[self._load_weight(block, index) for index in indices] for block in blocks]
            yield partial(_accumulate_products, self._multiply_add, tiles, start)

    def _load_weight(self, block: PackedBlock, index: int) -> Value:
        float_vector = Vector(f32, block.isa.lane_count)
        if self.weight_type == "F32":
            return block.load_dword(4 * index).bitcast_to(float_vector)
        if self.weight_type == "F16":
            return block.load_f16(2 * index)
        pair = block.load_dword(index // 2 * 4)
        return (pair & _HIGH_16_BITS if index % 2 else pair << 16).bitcast_to(float_vector)

    @staticmethod
    def _multiply_add(accumulator: Value, weight: Value, x: Value) -> Value:
        return weight.multiply_add(x.bitcast_to(f32), accumulator)


@dataclass(frozen=True)
class Bf16Microkernel:
    """BF16 weights, on an ISA with a BF16 dot product instruction."""

    isa: Isa
    record_size = 2 * GROUP_SIZE

    def quantize_group(self, x: Value, record: Value, scale_groups: Sequence[Value]) -> None:
        record.store_value((_round_to_bf16(x) >> 16).convert_to(i16))

    def decode_weights(self, blocks: Sequence[PackedBlock], group: Value) -> Iterator[Accumulate]:
        for start in range(0, GROUP_SIZE // 2, _WEIGHT_REGISTERS_PER_TILE):
            tiles = [block.load_dwords(4 * start, _WEIGHT_REGISTERS_PER_TILE) for block in blocks]
            yield partial(_accumulate_products, self.isa.accumulate_bf16_dot, tiles, start)


def _accumulate_products(
    multiply_add: Callable[[Value, Value, Value], Value],
    tiles: Sequence[Sequence[Value]],
    start: int,
    accumulators: Accumulators,
    records: Sequence[Value],
) -> Accumulators:
    """Accumulate the weights in `tiles` times the dwords of `records` from index `start`."""
    for index, weights in enumerate(zip(*tiles, strict=True), start):
        inputs = [(record + 4 * index).load_as(i32) for record in records]
        accumulators = {
            (row, tile): multiply_add(accumulator, weights[tile], inputs[row])
            for (row, tile), accumulator in accumulators.items()
        }
    return accumulators


def _round_to_bf16(x: Value) -> Value:
    """The bits of each F32 in `x`, rounded to the high 16 with ties to even."""
    bits = x.bitcast_to(Vector(i32, GROUP_SIZE))
    return (bits + 0x7FFF + (bits >> 16 & 1)) & _HIGH_16_BITS
