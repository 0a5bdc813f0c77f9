"""An embedded language for kernels: Python operators and `for` loops that emit LLVM IR.

Python runs once, at compile time. So a loop over `range` is unrolled, a list of values is a set of
registers, and only `emit_for` and `emit_while` produce loops in the machine code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

type Type = Any
type Operand = "Value | float"

i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
f16, f32 = ir.HalfType(), ir.FloatType()
ptr = ir.PointerType()
void = ir.VoidType()
Vector = ir.VectorType


def _get_element_type(type: Type) -> Type:
    return type.element if isinstance(type, Vector) else type


def _is_float(type: Type) -> bool:
    return _get_element_type(type) in (f16, f32)


def _mangle_type(type: Type) -> str:
    """The suffix for `type` in the name of an overloaded intrinsic, such as v8f32."""
    prefix = f"v{type.count}" if isinstance(type, Vector) else ""
    return prefix + str(_get_element_type(type).intrinsic_name)


def _define_operator(integer_op: str, float_op: str = "") -> Callable[[Value, Operand], Value]:
    def emit_operator(self: Value, other: Operand) -> Value:
        instruction = getattr(self.fn.builder, float_op if _is_float(self.type) else integer_op)
        return Value(self.fn, instruction(self.ir, self.coerce_operand(other).ir))

    return emit_operator


class Value:
    """An SSA value: a scalar, a vector or a pointer. A right operand is coerced to its type.

    Floating-point operations are strict: LLVM may neither reorder nor fuse them.
    """

    def __init__(self, fn: FunctionBuilder, value: Any) -> None:
        self.fn = fn
        self.ir = value
        self.type = value.type

    __sub__ = _define_operator("sub", "fsub")
    __mul__ = _define_operator("mul", "fmul")
    __truediv__ = _define_operator("", "fdiv")
    __floordiv__ = _define_operator("udiv")
    __mod__ = _define_operator("urem")
    __and__ = _define_operator("and_")
    __or__ = _define_operator("or_")
    __xor__ = _define_operator("xor")
    __lshift__ = _define_operator("shl")
    __rshift__ = _define_operator("lshr")

    def __add__(self, other: Operand) -> Value:
        """For a pointer, `other` is an offset in bytes."""
        if self.type != ptr:
            return _define_operator("add", "fadd")(self, other)
        offset = self.fn.make_value(other, i64)
        return Value(self.fn, self.fn.builder.gep(self.ir, [offset.ir], source_etype=i8))

    def __lt__(self, other: Operand) -> Value:
        return self._emit_comparison("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._emit_comparison(">", other)

    def is_equal(self, other: Operand) -> Value:
        return self._emit_comparison("==", other)

    def is_unequal(self, other: Operand) -> Value:
        return self._emit_comparison("!=", other)

    def __getitem__(self, lane: int) -> Value:
        return Value(self.fn, self.fn.builder.extract_element(self.ir, i32(lane)))

    def coerce_operand(self, other: Operand) -> Value:
        """`other` with this value's type. A scalar is broadcast to every lane."""
        value = self.fn.make_value(other, _get_element_type(self.type))
        return value if value.type == self.type else value.broadcast_to(self.type.count)

    def broadcast_to(self, lane_count: int) -> Value:
        return self.bitcast_to(Vector(self.type, 1)).shuffle_lanes([0] * lane_count)

    def shuffle_lanes(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Select lanes by `indices` from the concatenation of this vector and `other`."""
        mask = Vector(i32, len(indices))(list(indices))
        return Value(self.fn, self.fn.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def bitcast_to(self, type: Type) -> Value:
        return Value(self.fn, self.fn.builder.bitcast(self.ir, type))

    def convert_to(self, element_type: Type, *, signed: bool = True) -> Value:
        """Convert each lane numerically. Floats become integers by truncation."""
        builder = self.fn.builder
        source_type = _get_element_type(self.type)
        if _is_float(source_type):
            cast = {f32: builder.fpext, f16: builder.fptrunc}.get(element_type, builder.fptosi)
        elif _is_float(element_type):
            cast = builder.sitofp
        elif element_type.width < source_type.width:
            cast = builder.trunc
        else:
            cast = builder.sext if signed else builder.zext
        type = element_type if source_type == self.type else Vector(element_type, self.type.count)
        return Value(self.fn, cast(self.ir, type))

    def select_if(self, condition: Value, otherwise: Operand) -> Value:
        """`self if condition else otherwise`, in each lane."""
        alternative = self.coerce_operand(otherwise)
        return Value(self.fn, self.fn.builder.select(condition.ir, self.ir, alternative.ir))

    def min_with(self, other: Operand) -> Value:
        return self.select_if(self < other, other)

    def max_with(self, other: Operand) -> Value:
        return self.select_if(self > other, other)

    def ceil_div(self, divisor: Operand) -> Value:
        return (self + divisor - 1) // divisor

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """The fused (FMA) `self * factor + addend`, rounded once."""
        return self.apply_intrinsic("fma", factor, addend)

    def apply_intrinsic(self, name: str, *operands: Operand) -> Value:
        """Apply one of LLVM's elementwise intrinsics, such as fabs or rint."""
        arguments = [self, *map(self.coerce_operand, operands)]
        return self.fn.emit_call(f"llvm.{name}.{_mangle_type(self.type)}", self.type, *arguments)

    def reduce_lanes(self, operation: str) -> Value:
        """A horizontal reduction with an integer `operation`, such as add or smax."""
        intrinsic = f"llvm.vector.reduce.{operation}.{_mangle_type(self.type)}"
        return self.fn.emit_call(intrinsic, self.type.element, self)

    def load_as(self, type: Type) -> Value:
        return Value(self.fn, self.fn.builder.load(self.ir, typ=type, align=1))

    def store_value(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.fn.builder.store(value.ir, self.ir, align=1)
        else:
            intrinsic = f"llvm.masked.store.{_mangle_type(value.type)}.p0"
            self.fn.emit_call(intrinsic, void, value, self, self.fn.make_value(1, i32), mask)

    def load_atomic(self) -> Value:
        """A relaxed atomic load of the i64 at this address."""
        return Value(self.fn, self.fn.builder.load_atomic(self.ir, "monotonic", 8, typ=i64))

    def increment_atomic(self) -> Value:
        """Atomically add 1 to the i64 at this address, and return its previous value."""
        return Value(self.fn, self.fn.builder.atomic_rmw("add", self.ir, i64(1), "acq_rel"))

    def prefetch_line(self) -> None:
        for_read, all_levels, data_cache = (self.fn.make_value(flag, i32) for flag in (0, 3, 1))
        self.fn.emit_call("llvm.prefetch.p0", void, self, for_read, all_levels, data_cache)

    def _emit_comparison(self, operator: str, other: Operand) -> Value:
        builder = self.fn.builder
        compare = builder.fcmp_ordered if _is_float(self.type) else builder.icmp_signed
        return Value(self.fn, compare(operator, self.ir, self.coerce_operand(other).ir))


class Variable:
    """A mutable value, for loops and branches. LLVM promotes its stack slot to a register."""

    def __init__(self, initial: Value) -> None:
        self._fn = initial.fn
        with self._fn.builder.goto_entry_block():
            self._slot = self._fn.builder.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._fn, self._fn.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._fn.builder.store(value.ir, self._slot)


class FunctionBuilder:
    """Emits one function: `with FunctionBuilder(module, name, *parameter_types) as fn`."""

    def __init__(
        self, module: Any, name: str, *parameter_types: Type, result_type: Type = void
    ) -> None:
        self.ir = ir.Function(module, ir.FunctionType(result_type, parameter_types), name)
        self.ir.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.ir.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.ir.args]

    def __enter__(self) -> FunctionBuilder:
        return self

    def __exit__(self, *exception: object) -> None:
        """A non-void function returns zero."""
        result_type = self.ir.function_type.return_type
        if result_type == void:
            self.builder.ret_void()
        else:
            self.builder.ret(result_type(0))

    def make_value(self, operand: Operand, type: Type = i64) -> Value:
        """A Python number as a constant of `type`. A Value is returned unchanged."""
        if isinstance(operand, Value):
            return operand
        return Value(self, type(None) if operand == 0 else type(operand))

    def make_iota(self, lane_count: int) -> Value:
        """The vector 0, 1, 2, ..."""
        return Value(self, Vector(i32, lane_count)(list(range(lane_count))))

    def emit_for(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        """A run-time loop over a range. The body of the Python loop is emitted once."""
        counter = Variable(self.make_value(start))
        for _ in self.emit_while(lambda: counter.value < stop):
            yield (index := counter.value)
            counter.value = index + step

    def emit_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        header_block, body_block, exit_block = (self.ir.append_basic_block() for _ in range(3))
        self.builder.branch(header_block)
        self.builder.position_at_end(header_block)
        self.builder.cbranch(condition().ir, body_block, exit_block)
        self.builder.position_at_end(body_block)
        yield
        self.builder.branch(header_block)
        self.builder.position_at_end(exit_block)

    def emit_if(self, condition: Value) -> AbstractContextManager[object]:
        branch: AbstractContextManager[object] = self.builder.if_then(condition.ir)
        return branch

    def emit_call(self, name: str, result_type: Type, *arguments: Value) -> Value:
        """Call an intrinsic, or a function of the same module."""
        module = self.ir.module
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(callee, [argument.ir for argument in arguments]))

    def emit_indirect_call(self, address: Value, *arguments: Value) -> None:
        signature = ir.FunctionType(void, [argument.type for argument in arguments])
        callee = self.builder.inttoptr(address.ir, signature.as_pointer())
        self.builder.call(callee, [argument.ir for argument in arguments])
