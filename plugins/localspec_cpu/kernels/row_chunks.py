"""Partitions the activation rows into chunks, each of which is multiplied by one weight matrix.

Selecting a chunk fills a table with its rows' input and output pointers.
"""

from dataclasses import dataclass

from localspec_cpu.codegen.language import Operand, Value, Variable, i32, i64, ptr
from localspec_cpu.kernels.scheduling import partition_range
from localspec_cpu.kernels.structs import TensorPointer

MAX_CHUNK_ROWS = 64
"""The limit keeps a chunk's accumulators in the L1 cache."""

MAX_EXPERTS = 2048

_ENTRY_BYTES = 16


@dataclass(frozen=True)
class RowPointerTable:
    """In scratch memory: each row's input and output pointer, then each expert's row count."""

    address: Value
    SIZE = _ENTRY_BYTES * MAX_CHUNK_ROWS + 8 * MAX_EXPERTS

    def store_pointers(self, row: Value, input_pointer: Value, output_pointer: Value) -> None:
        (self.address + row * _ENTRY_BYTES).store_value(input_pointer)
        (self.address + row * _ENTRY_BYTES + 8).store_value(output_pointer)

    def load_input_pointer(self, row: Value) -> Value:
        return (self.address + row * _ENTRY_BYTES).load_as(ptr)

    def load_output_pointer(self, row: Value) -> Value:
        return (self.address + row * _ENTRY_BYTES + 8).load_as(ptr)

    def locate_row_count(self, expert: Value) -> Value:
        return self.address + expert * 8 + _ENTRY_BYTES * MAX_CHUNK_ROWS


class DenseChunks:
    """The rows of a MUL_MAT node, in `count` chunks."""

    def __init__(self, node: TensorPointer, table: RowPointerTable, max_rows: Value) -> None:
        self._node = node
        self._table = table
        self.count = node.load_ne(1).ceil_div(max_rows)

    def select_chunk(self, chunk_index: Value) -> tuple[Operand, Value]:
        """Fill the table, and return the chunk's matrix index and row count."""
        node = self._node
        inputs = node.load_src(1)
        first_row, row_count = partition_range(node.load_ne(1), self.count, chunk_index)
        for row in chunk_index.fn.emit_for(0, row_count):
            token = first_row + row
            input_pointer = inputs.data + token * inputs.load_nb(1)
            self._table.store_pointers(row, input_pointer, node.data + token * node.load_nb(1))
        return 0, row_count


class ExpertChunks:
    """The rows of a MUL_MAT_ID node, one per (token, expert slot), in `count` chunks by expert."""

    def __init__(self, node: TensorPointer, table: RowPointerTable, max_rows: Value) -> None:
        self._node = node
        self._table = table
        self._max_rows = max_rows
        fn = max_rows.fn
        expert_count = node.load_src(0).load_ne(2)
        for expert in fn.emit_for(0, expert_count):
            table.locate_row_count(expert).store_value(fn.make_value(0))
        for token in fn.emit_for(0, node.load_ne(2)):
            for slot in fn.emit_for(0, node.load_ne(1)):
                counter = table.locate_row_count(self._load_expert_id(token, slot))
                counter.store_value(counter.load_as(i64) + 1)
        chunk_count = Variable(fn.make_value(0))
        for expert in fn.emit_for(0, expert_count):
            chunk_count.value += self._count_chunks(expert)
        self.count = chunk_count.value

    def select_chunk(self, chunk_index: Value) -> tuple[Operand, Value]:
        """Fill the table, and return the chunk's matrix index and row count."""
        fn = chunk_index.fn
        node = self._node
        inputs = node.load_src(1)
        expert = Variable(fn.make_value(0))
        index_in_expert = Variable(chunk_index)
        for _ in fn.emit_while(
            lambda: self._count_chunks(expert.value) < index_in_expert.value + 1
        ):
            index_in_expert.value -= self._count_chunks(expert.value)
            expert.value += 1
        expert_row_count = self._table.locate_row_count(expert.value).load_as(i64)
        first_row, row_count = partition_range(
            expert_row_count, self._count_chunks(expert.value), index_in_expert.value
        )
        row = Variable(first_row * -1)
        for token in fn.emit_for(0, node.load_ne(2)):
            for slot in fn.emit_for(0, node.load_ne(1)):
                with fn.emit_if(self._load_expert_id(token, slot).is_equal(expert.value)):
                    with fn.emit_if((row.value > -1) & (row.value < row_count)):
                        input_pointer = inputs.data + token * inputs.load_nb(2)
                        input_pointer += slot % inputs.load_ne(1) * inputs.load_nb(1)
                        output_pointer = (
                            node.data + token * node.load_nb(2) + slot * node.load_nb(1)
                        )
                        self._table.store_pointers(row.value, input_pointer, output_pointer)
                    row.value += 1
        return expert.value, row_count

    def _load_expert_id(self, token: Value, slot: Value) -> Value:
        ids = self._node.load_src(2)
        address = ids.data + token * ids.load_nb(1) + slot * ids.load_nb(0)
        return address.load_as(i32).convert_to(i64)

    def _count_chunks(self, expert: Value) -> Value:
        return self._table.locate_row_count(expert).load_as(i64).ceil_div(self._max_rows)
