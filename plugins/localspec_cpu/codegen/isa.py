"""The tile sizes and intrinsics of each supported instruction set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from localspec_cpu.codegen.language import Value, Vector, i8, i16, i32


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]
    """The required CPU features, by their LLVM names."""
    disabled_features: tuple[str, ...]
    """Host features that LLVM must not use, so that a newer CPU runs this ISA's own code."""
    lane_count: int
    """The 32-bit lanes in a register."""
    tile_count: int
    """The weight tiles that the matmul holds in registers, which together form a panel."""
    matmul_rows: int
    """The activation rows that the matmul interleaves, to hide instruction latency."""
    attention_rows: int
    """The queries that attention accumulates at once, in four registers each."""
    knee: int
    """The approximate batch size at which a quantized matmul becomes compute-bound."""
    lookup_intrinsic: str
    int8_dot_intrinsic: str = ""
    bf16_dot_intrinsic: str = ""

    @property
    def panel_width(self) -> int:
        """The outputs that one matmul job computes for each row."""
        return self.tile_count * self.lane_count

    def accumulate_int8_dot(self, accumulator: Value, unsigned: Value, signed: Value) -> Value:
        """vpdpbusd: add to each lane of `accumulator` the dot product of its four bytes."""
        operands = self._cast_to_bytes(unsigned, signed)
        return accumulator.fn.emit_call(
            self.int8_dot_intrinsic, accumulator.type, accumulator, *operands
        )

    def multiply_byte_pairs(self, unsigned: Value, signed: Value) -> Value:
        """vpmaddubsw, for CPUs without VNNI: two-byte dot products, saturated to 16 bits."""
        type = Vector(i16, 2 * self.lane_count)
        operands = self._cast_to_bytes(unsigned, signed)
        return signed.fn.emit_call("llvm.x86.avx2.pmadd.ub.sw", type, *operands)

    def add_int16_pairs(self, pairs: Value) -> Value:
        """vpmaddwd by 1: add adjacent 16-bit integers into 32-bit lanes."""
        type = Vector(i32, self.lane_count)
        return pairs.fn.emit_call("llvm.x86.avx2.pmadd.wd", type, pairs, pairs.coerce_operand(1))

    def apply_signs(self, x: Value, signs: Value) -> Value:
        """vpsignb: multiply each byte of `x` by the sign of that byte of `signs`."""
        operands = self._cast_to_bytes(x, signs)
        return x.fn.emit_call("llvm.x86.avx2.psign.b", operands[0].type, *operands)

    def accumulate_bf16_dot(self, accumulator: Value, weights: Value, x: Value) -> Value:
        """vdpbf16ps: add to each lane of `accumulator` the dot product of its two BF16 values."""
        operands = accumulator, weights, weights.coerce_operand(x)
        return accumulator.fn.emit_call(self.bf16_dot_intrinsic, accumulator.type, *operands)

    def look_up_bytes(self, table: Sequence[int], indices: Value) -> Value:
        """vpshufb: replace each byte of `indices`, which is below 16, with its entry in `table`."""
        fn = indices.fn
        (index_bytes,) = self._cast_to_bytes(indices)
        tables = Value(fn, index_bytes.type(list(table) * (self.lane_count // 4)))
        entries = fn.emit_call(self.lookup_intrinsic, index_bytes.type, tables, index_bytes)
        return entries.bitcast_to(indices.type)

    def _cast_to_bytes(self, *values: Value) -> list[Value]:
        return [value.bitcast_to(Vector(i8, 4 * self.lane_count)) for value in values]


_AVX2 = Isa(
    name="AVX2",
    features=("avx2", "fma", "f16c"),
    disabled_features=("avx512f", "avxvnni"),
    lane_count=8,
    tile_count=1,
    matmul_rows=4,
    attention_rows=2,
    knee=3,
    lookup_intrinsic="llvm.x86.avx2.pshuf.b",
)
_AVX_VNNI = replace(
    _AVX2,
    name="AVX-VNNI",
    features=(*_AVX2.features, "avxvnni"),
    disabled_features=("avx512f",),
    knee=4,
    int8_dot_intrinsic="llvm.x86.avx512.vpdpbusd.256",
)
_AVX512 = Isa(
    name="AVX-512 VNNI",
    features=("avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"),
    disabled_features=(),
    lane_count=16,
    tile_count=2,
    matmul_rows=3,
    attention_rows=6,
    knee=8,
    lookup_intrinsic="llvm.x86.avx512.pshuf.b.512",
    int8_dot_intrinsic="llvm.x86.avx512.vpdpbusd.512",
)
_AVX512_BF16 = replace(
    _AVX512,
    name="AVX-512 BF16",
    features=(*_AVX512.features, "avx512bf16"),
    bf16_dot_intrinsic="llvm.x86.avx512bf16.dpbf16ps.512",
)
ISAS = (_AVX512_BF16, _AVX512, _AVX_VNNI, _AVX2)
"""In order of preference."""


def list_supported_isas(features: Mapping[str, bool]) -> list[Isa]:
    return [isa for isa in ISAS if all(features.get(name) for name in isa.features)]
