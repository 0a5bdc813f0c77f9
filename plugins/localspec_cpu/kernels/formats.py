"""The weight types, each with a decoder from its packed block to unsigned quants and scales.

A tile is `lane_count` rows of a weight matrix. Packing interleaves the rows' blocks field by field,
so offset n of ggml's block becomes offset n * lane_count, with one lane for each row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.codegen.language import Operand, Type, Value, Vector, f16, f32, i8, i32

GROUP_SIZE = 32
"""The weights of each row that are decoded at a time, and the activations that share a scale."""

_LOW_4_BITS, _LOW_2_BITS, _LOW_BIT = 0x0F0F0F0F, 0x03030303, 0x01010101
_IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_CODEBOOK = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class PackedBlock:
    """One block of a tile. Each load takes an offset in ggml's block, and fills a lane per row."""

    address: Value
    isa: Isa

    def load_dword(self, offset: Operand) -> Value:
        return self._load_lanes(i32, offset)

    def load_dwords(self, offset: Operand, count: int) -> list[Value]:
        return [self.load_dword(offset + 4 * index) for index in range(count)]

    def load_byte(self, offset: Operand, *, signed: bool = False) -> Value:
        return self._load_lanes(i8, offset).convert_to(i32, signed=signed)

    def load_f16(self, offset: int) -> Value:
        return self._load_lanes(f16, offset).convert_to(f32)

    def _load_lanes(self, element_type: Type, offset: Operand) -> Value:
        lane_count = self.isa.lane_count
        return (self.address + offset * lane_count).load_as(Vector(element_type, lane_count))


@dataclass(frozen=True)
class SubBlock:
    """Consecutive weights with one scale: weight = scale * (quant - zero_point) + offset."""

    quants: list[Value]
    """Four unsigned bytes in each lane of each register."""
    scale: Value
    offset: Value | None = None


@dataclass(frozen=True)
class WeightFormat:
    name: str
    fields: tuple[tuple[int, int], ...]
    """The fields of ggml's block in order, as (size, interleaving unit) in bytes."""
    decoder: Callable[[PackedBlock, Value], list[SubBlock]] | None = field(default=None, repr=False)
    """Decodes the block's nth group. None for a float type, whose block is one group."""
    zero_point: int = 0
    """0 if the sub-blocks have offsets instead."""
    groups_per_block: int = 1
    sub_blocks_per_group: int = 1
    signed: bool = False
    """Whether ggml's quants are signed bytes, to which packing adds 128."""
    quant_bits: int = 8
    """The significant bits of a decoded quant."""
    groups_per_scale: int = 1
    """The groups of activations that share a scale. ggml shares one over a whole block, which
    adds 25% to the KL divergence of SmolLM2-1.7B Q4_K_M."""

    @property
    def block_size(self) -> int:
        """The bytes of ggml's block."""
        return sum(size for size, _ in self.fields)


def _unpack_nibbles(block: PackedBlock, offset: Operand) -> list[Value]:
    """16 bytes hold weights 0 to 15 in their low nibbles, and 16 to 31 in their high nibbles."""
    dwords = block.load_dwords(offset, 4)
    low_nibbles = [dword & _LOW_4_BITS for dword in dwords]
    return low_nibbles + [dword >> 4 & _LOW_4_BITS for dword in dwords]


def _insert_fifth_bits(low: list[Value], bits: Value) -> list[Value]:
    """Bit n of `bits` is the fifth bit of weight n. The product spreads 4 bits over 4 bytes."""
    return [dword | (bits >> 4 * n & 15) * 0x02040810 & 0x10101010 for n, dword in enumerate(low)]


def _decode_q8_0(block: PackedBlock, group: Value) -> list[SubBlock]:
    return [SubBlock(block.load_dwords(2, 8), block.load_f16(0))]


def _decode_q4_0(block: PackedBlock, group: Value) -> list[SubBlock]:
    return [SubBlock(_unpack_nibbles(block, 2), block.load_f16(0))]


def _decode_q4_1(block: PackedBlock, group: Value) -> list[SubBlock]:
    return [SubBlock(_unpack_nibbles(block, 4), block.load_f16(0), block.load_f16(2))]


def _look_up_codebook(
    block: PackedBlock, offset: Operand, codebook: Sequence[int], zero_point: int
) -> list[Value]:
    table = [entry + zero_point for entry in codebook]
    return [block.isa.look_up_bytes(table, dword) for dword in _unpack_nibbles(block, offset)]


def _decode_mxfp4(block: PackedBlock, group: Value) -> list[SubBlock]:
    """A byte holds the scale's exponent. The codebook is doubled, so the scale is halved."""
    scale = ((block.load_byte(0) - 1).max_with(0) << 23).bitcast_to(
        Vector(f32, block.isa.lane_count)
    )
    return [SubBlock(_look_up_codebook(block, 1, _FP4_CODEBOOK, 12), scale)]


def _decode_iq4_nl(block: PackedBlock, group: Value) -> list[SubBlock]:
    return [SubBlock(_look_up_codebook(block, 2, _IQ4_CODEBOOK, 128), block.load_f16(0))]


def _decode_iq4_xs(block: PackedBlock, group: Value) -> list[SubBlock]:
    """Six bytes hold eight 6-bit scales: their high 2 bits, then their low 4 bits."""
    high = block.load_byte(group // 4 + 2) >> (group % 4 * 2).convert_to(i32) & 3
    low = block.load_byte(group // 2 + 4) >> (group % 2 * 4).convert_to(i32) & 15
    scale = block.load_f16(0) * ((low | high << 4) - 32).convert_to(f32)
    return [SubBlock(_look_up_codebook(block, group * 16 + 8, _IQ4_CODEBOOK, 128), scale)]


def _decode_q5_0(block: PackedBlock, group: Value) -> list[SubBlock]:
    return [
        SubBlock(
            _insert_fifth_bits(_unpack_nibbles(block, 6), block.load_dword(2)), block.load_f16(0)
        )
    ]


def _decode_q5_1(block: PackedBlock, group: Value) -> list[SubBlock]:
    return [
        SubBlock(
            _insert_fifth_bits(_unpack_nibbles(block, 8), block.load_dword(4)),
            block.load_f16(0),
            block.load_f16(2),
        )
    ]


def _attach_k_scales(block: PackedBlock, group: Value, quants: list[Value]) -> list[SubBlock]:
    """Twelve bytes hold a 6-bit scale and minimum for each of eight groups."""
    scale, minimum, extra_bits = (block.load_byte(group % 4 + offset) for offset in (4, 8, 12))
    scale = (scale & 63).select_if(group < 4, extra_bits & 15 | scale >> 6 << 4)
    minimum = (minimum & 63).select_if(group < 4, extra_bits >> 4 | minimum >> 6 << 4)
    return [
        SubBlock(
            quants,
            block.load_f16(0) * scale.convert_to(f32),
            block.load_f16(2) * minimum.convert_to(f32) * -1,
        )
    ]


def _unpack_k_nibbles(block: PackedBlock, group: Value, offset: int) -> list[Value]:
    shift = (group % 2 * 4).convert_to(i32)
    return [
        dword >> shift & _LOW_4_BITS for dword in block.load_dwords(group // 2 * 32 + offset, 8)
    ]


def _unpack_k_2_bits(block: PackedBlock, group: Value, offset: int) -> list[Value]:
    shift = (group % 4 * 2).convert_to(i32)
    return [
        dword >> shift & _LOW_2_BITS for dword in block.load_dwords(group // 4 * 32 + offset, 8)
    ]


def _decode_q2_k(block: PackedBlock, group: Value) -> list[SubBlock]:
    """A byte holds the 4-bit scale and minimum of 16 weights."""
    quants = _unpack_k_2_bits(block, group, 16)
    scale_bytes = [block.load_byte(group * 2 + n) for n in range(2)]
    scales = [block.load_f16(80) * (byte & 15).convert_to(f32) for byte in scale_bytes]
    offsets = [block.load_f16(82) * (byte >> 4).convert_to(f32) * -1 for byte in scale_bytes]
    return [SubBlock(quants[4 * n : 4 * n + 4], scales[n], offsets[n]) for n in range(2)]


def _decode_q3_k(block: PackedBlock, group: Value) -> list[SubBlock]:
    """Twelve bytes hold sixteen 6-bit scales: their low 4 bits, then their high 2 bits."""
    pairs = zip(_unpack_k_2_bits(block, group, 32), block.load_dwords(0, 8), strict=True)
    quants = [low | (high >> group.convert_to(i32) & _LOW_BIT) << 2 for low, high in pairs]
    sub_blocks = []
    for n in range(2):
        index = group * 2 + n
        low = block.load_byte(index % 8 + 96) >> (index // 8 * 4).convert_to(i32) & 15
        high = block.load_byte(index % 4 + 104) >> (index // 4 * 2).convert_to(i32) & 3
        scale = ((low | high << 4) - 32).convert_to(f32)
        sub_blocks.append(SubBlock(quants[4 * n : 4 * n + 4], block.load_f16(108) * scale))
    return sub_blocks


def _decode_q4_k(block: PackedBlock, group: Value) -> list[SubBlock]:
    return _attach_k_scales(block, group, _unpack_k_nibbles(block, group, 16))


def _decode_q5_k(block: PackedBlock, group: Value) -> list[SubBlock]:
    pairs = zip(_unpack_k_nibbles(block, group, 48), block.load_dwords(16, 8), strict=True)
    quants = [low | (high >> group.convert_to(i32) & _LOW_BIT) << 4 for low, high in pairs]
    return _attach_k_scales(block, group, quants)


def _decode_q6_k(block: PackedBlock, group: Value) -> list[SubBlock]:
    half, quarter = group // 4, group % 4
    low_dwords = block.load_dwords(half * 64 + quarter % 2 * 32, 8)
    shift = (quarter // 2 * 4).convert_to(i32)
    pairs = zip(low_dwords, _unpack_k_2_bits(block, group, 128), strict=True)
    quants = [low >> shift & _LOW_4_BITS | high << 4 for low, high in pairs]
    scales = [block.load_byte(group * 2 + 192 + n, signed=True).convert_to(f32) for n in range(2)]
    return [SubBlock(quants[4 * n : 4 * n + 4], block.load_f16(208) * scales[n]) for n in range(2)]


FORMATS = {
    format.name: format
    for format in (
        WeightFormat("F32", ((128, 4),)),
        WeightFormat("F16", ((64, 2),)),
        WeightFormat("BF16", ((64, 4),)),
        WeightFormat("Q8_0", ((2, 2), (32, 4)), _decode_q8_0, zero_point=128, signed=True),
        WeightFormat("Q4_0", ((2, 2), (16, 4)), _decode_q4_0, zero_point=8, quant_bits=4),
        WeightFormat("Q4_1", ((4, 2), (16, 4)), _decode_q4_1, quant_bits=4),
        WeightFormat("IQ4_NL", ((2, 2), (16, 4)), _decode_iq4_nl, zero_point=128),
        WeightFormat(
            "IQ4_XS", ((2, 2), (6, 1), (128, 4)), _decode_iq4_xs, zero_point=128, groups_per_block=8
        ),
        WeightFormat("MXFP4", ((1, 1), (16, 4)), _decode_mxfp4, zero_point=12, quant_bits=5),
        WeightFormat("Q5_0", ((2, 2), (20, 4)), _decode_q5_0, zero_point=16, quant_bits=5),
        WeightFormat("Q5_1", ((4, 2), (20, 4)), _decode_q5_1, quant_bits=5),
        WeightFormat(
            "Q2_K",
            ((16, 1), (64, 4), (4, 2)),
            _decode_q2_k,
            groups_per_block=8,
            sub_blocks_per_group=2,
            quant_bits=2,
        ),
        WeightFormat(
            "Q3_K",
            ((96, 4), (12, 1), (2, 2)),
            _decode_q3_k,
            zero_point=4,
            groups_per_block=8,
            sub_blocks_per_group=2,
            quant_bits=3,
        ),
        WeightFormat(
            "Q4_K", ((4, 2), (12, 1), (128, 4)), _decode_q4_k, groups_per_block=8, quant_bits=4
        ),
        WeightFormat(
            "Q5_K", ((4, 2), (12, 1), (160, 4)), _decode_q5_k, groups_per_block=8, quant_bits=5
        ),
        WeightFormat(
            "Q6_K",
            ((192, 4), (16, 1), (2, 2)),
            _decode_q6_k,
            zero_point=32,
            groups_per_block=8,
            sub_blocks_per_group=2,
            quant_bits=6,
        ),
    )
}
