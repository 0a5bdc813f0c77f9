"""The matmul: packed weights of any format times rows of activations.

Each lane is one output, so there is no horizontal reduction, and an output is the same sequence of
operations for any number of rows or threads. A group of weights is decoded into registers once and
multiplied by all the rows. So the weights stream at a constant rate, and additional rows cost
little while the kernel is memory-bound.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from localspec_cpu.codegen.isa import Isa
from localspec_cpu.codegen.language import FunctionBuilder, Value, Variable, Vector, f32, i32
from localspec_cpu.kernels.formats import GROUP_SIZE, PackedBlock, WeightFormat
from localspec_cpu.kernels.microkernels import Microkernel, select_microkernel
from localspec_cpu.kernels.packing import emit_pack
from localspec_cpu.kernels.row_chunks import (
    MAX_CHUNK_ROWS,
    DenseChunks,
    ExpertChunks,
    RowPointerTable,
)
from localspec_cpu.kernels.scheduling import claim_jobs, emit_blocked_loop
from localspec_cpu.kernels.structs import CUSTOM_OP_PARAMETERS, unpack_custom_op_arguments

PREFETCH_DISTANCE = 4096
"""In bytes of weights."""

MAX_ACTIVATION_BYTES = 512 * 1024
"""The limit on a chunk's quantized activations, so that they stay in the L2 cache."""


def compute_scratch_size(format: WeightFormat, input_size: int, isa: Isa) -> int:
    row_bytes = input_size // GROUP_SIZE * select_microkernel(format, isa).record_size
    activation_bytes = max(MAX_ACTIVATION_BYTES, row_bytes)
    return RowPointerTable.SIZE + _compute_accumulator_bytes(isa) + activation_bytes


def _compute_accumulator_bytes(isa: Isa) -> int:
    return MAX_CHUNK_ROWS * isa.panel_width * 4


def emit_matmul(module: Any, format: WeightFormat, isa: Isa, has_experts: bool) -> None:
    """Emit `pack` and `matmul`. A job multiplies one chunk of rows by one panel of weights."""
    emit_pack(module, format, isa)
    microkernel = select_microkernel(format, isa)
    with FunctionBuilder(module, "matmul", *CUSTOM_OP_PARAMETERS) as fn:
        node, thread = unpack_custom_op_arguments(fn)
        weights = node.load_src(0)
        table = RowPointerTable(thread.scratch)
        group_count = weights.load_ne(0) // GROUP_SIZE
        output_count = weights.load_ne(1)
        free_bytes = thread.scratch_size - RowPointerTable.SIZE - _compute_accumulator_bytes(isa)
        max_rows = (free_bytes // (group_count * microkernel.record_size)).min_with(MAX_CHUNK_ROWS)
        chunks = (ExpertChunks if has_experts else DenseChunks)(node, table, max_rows)
        panel_count = output_count.ceil_div(isa.panel_width)
        tile_bytes = weights.load_nb(1) * isa.lane_count

        chunk_index = Variable(fn.make_value(-1))
        row_count = Variable(fn.make_value(0))
        matrix = Variable(thread.dispatch_entry.load_field("packed_weights"))
        view_chunk = partial(_RowChunk, format, isa, microkernel, table, group_count)
        for job in claim_jobs(thread, chunks.count * panel_count):
            with fn.emit_if((job // panel_count).is_unequal(chunk_index.value)):
                chunk_index.value = job // panel_count
                matrix_index, row_count.value = chunks.select_chunk(chunk_index.value)
                packed_weights = thread.dispatch_entry.load_field("packed_weights")
                matrix.value = packed_weights + weights.load_nb(2) * matrix_index
                view_chunk(row_count.value).quantize_activations()
            first_tile = job % panel_count * isa.tile_count
            view_chunk(row_count.value).accumulate_tiles(
                matrix.value + first_tile * tile_bytes, tile_bytes
            )
            view_chunk(row_count.value).store_outputs(first_tile * isa.lane_count, output_count)


@dataclass(frozen=True)
class _RowChunk:
    """A chunk in scratch memory: `table`, accumulators as [row][tile], records as [group][row]."""

    format: WeightFormat
    isa: Isa
    microkernel: Microkernel
    table: RowPointerTable
    group_count: Value
    row_count: Value

    def quantize_activations(self) -> None:
        fn = self.row_count.fn
        step = self.format.groups_per_scale
        for row in fn.emit_for(0, self.row_count):
            input_row = self.table.load_input_pointer(row)
            for group in fn.emit_for(0, self.group_count, step):
                addresses = (input_row + (group + n) * (4 * GROUP_SIZE) for n in range(step))
                scale_groups = [address.load_as(Vector(f32, GROUP_SIZE)) for address in addresses]
                for n, activations in enumerate(scale_groups):
                    record = self._locate_record(group + n, row)
                    self.microkernel.quantize_group(activations, record, scale_groups)

    def accumulate_tiles(self, panel: Value, tile_bytes: Value) -> None:
        """Set the accumulators to the product of the weights at `panel` and the chunk's rows."""
        fn = panel.fn
        isa = self.isa
        groups_per_block = self.format.groups_per_block
        block_bytes = self.format.block_size * isa.lane_count
        group_bytes = block_bytes // groups_per_block
        tiles = [panel + tile_bytes * tile for tile in range(isa.tile_count)]
        zeros = fn.make_value(0, Vector(f32, isa.panel_width))
        for row in fn.emit_for(0, self.row_count):
            self._locate_accumulator(row, 0).store_value(zeros)
        for group in fn.emit_for(0, self.group_count):
            # Past the end of a tile, prefetch the same tile of the next panel.
            prefetch_offset = group * group_bytes + PREFETCH_DISTANCE
            panel_skip = tile_bytes * (isa.tile_count - 1)
            prefetch_offset += panel_skip.select_if(prefetch_offset > tile_bytes, 0)
            for tile, line_offset in product(tiles, range(0, group_bytes, 64)):
                (tile + prefetch_offset + line_offset).prefetch_line()
            blocks = [
                PackedBlock(tile + group // groups_per_block * block_bytes, isa) for tile in tiles
            ]
            for accumulate in self.microkernel.decode_weights(blocks, group % groups_per_block):
                for first_row, row_count in emit_blocked_loop(fn, self.row_count, isa.matmul_rows):
                    addresses = {
                        (row, tile): self._locate_accumulator(first_row, tile, row)
                        for row, tile in product(range(row_count), range(isa.tile_count))
                    }
                    accumulators = {
                        key: address.load_as(Vector(f32, isa.lane_count))
                        for key, address in addresses.items()
                    }
                    records = [self._locate_record(group, first_row, n) for n in range(row_count)]
                    for key, accumulator in accumulate(accumulators, records).items():
                        addresses[key].store_value(accumulator)

    def store_outputs(self, first_output: Value, output_count: Value) -> None:
        fn = first_output.fn
        width = self.isa.panel_width
        in_bounds = fn.make_iota(width) < (output_count - first_output).convert_to(i32)
        for row in fn.emit_for(0, self.row_count):
            outputs = self._locate_accumulator(row, 0).load_as(Vector(f32, width))
            (self.table.load_output_pointer(row) + first_output * 4).store_value(outputs, in_bounds)

    def _locate_accumulator(self, row: Value, tile: int, row_offset: int = 0) -> Value:
        width = self.isa.panel_width
        offset = RowPointerTable.SIZE + 4 * (row_offset * width + tile * self.isa.lane_count)
        return self.table.address + row * (4 * width) + offset

    def _locate_record(self, group: Value, row: Value, row_offset: int = 0) -> Value:
        size = self.microkernel.record_size
        offset = RowPointerTable.SIZE + _compute_accumulator_bytes(self.isa) + row_offset * size
        return self.table.address + (group * self.row_count + row) * size + offset
