"""A thin layer over llvmlite that lets kernels be written as ordinary Python expressions and `with` blocks.

Python runs while a kernel is generated: a Python `for` unrolls, and `Code.loop` emits a real loop. Numbers
and scalars widen to match the vectors they meet. Scalar integers are 64 bits wide, vector lanes 32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, HALF, POINTER = ir.FloatType(), ir.HalfType(), ir.PointerType()
Type = Any
Operand = Any  # a Value or a Python number


def element(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def like(kind: Type, scalar: Type) -> Type:
    """`scalar`, in as many lanes as `kind` has."""
    return ir.VectorType(scalar, kind.count) if isinstance(kind, ir.VectorType) else scalar


def _suffix(kind: Type) -> str:
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + element(kind).intrinsic_name


def _operator(integer: str, real: str = "", swap: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        operands = [value.raw for value in self.code.match(self, other)][:: -1 if swap else 1]
        return self.code.wrap(getattr(self.code.builder, real if self.is_real else integer)(*operands))

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        compare = self.code.builder.fcmp_ordered if self.is_real else self.code.builder.icmp_signed
        return self.code.wrap(compare(sign, *(value.raw for value in self.code.match(self, other))))

    return apply


class Value:
    """A scalar or a vector. `>>` shifts in zeros; `//` and `%` are for numbers that are not negative."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.is_real = element(raw.type) == F32

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", swap=True), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __neg__(self) -> "Value":
        return self.code.wrap((self.code.builder.fneg if self.is_real else self.code.builder.neg)(self.raw))

    def __invert__(self) -> "Value":
        return self.code.wrap(self.code.builder.not_(self.raw))

    def __abs__(self) -> "Value":
        return self.code.math("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is generated; use Code.when or Code.select")

    def __getitem__(self, lane: Operand) -> "Value":
        return self.code.wrap(self.code.builder.extract_element(self.raw, self.code.convert(lane, I32).raw))

    def cast(self, instruction: str, scalar: Type) -> "Value":
        return self.code.wrap(getattr(self.code.builder, instruction)(self.raw, like(self.type, scalar)))

    def real(self) -> "Value":
        return self.cast("sitofp", F32)

    def view(self, kind: Type) -> "Value":
        return self.code.wrap(self.code.builder.bitcast(self.raw, kind))

    def shuffle(self, lanes: Sequence[int]) -> "Value":
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.code.wrap(self.code.builder.shuffle_vector(self.raw, self.raw, order))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes to a scalar, by halves."""
        value = self
        while (half := value.type.count // 2) >= 1:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value[0]

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def max(self) -> "Value":
        return self.fold(self.code.max)

    def min(self) -> "Value":
        return self.fold(self.code.min)

    def any(self) -> "Value":
        return ~self.view(ir.IntType(self.type.count)).equals(0)


class Pointer:
    """An address with an element type. Offsets count elements."""

    def __init__(self, code: "Code", raw: Any, kind: Type) -> None:
        self.code, self.raw, self.kind = code, raw, kind

    def __add__(self, offset: Operand) -> "Pointer":
        index = self.code.convert(offset, I64).raw
        return Pointer(self.code, self.code.builder.gep(self.raw, [index], source_etype=self.kind), self.kind)

    def to(self, kind: Type) -> "Pointer":
        return Pointer(self.code, self.raw, kind)

    def __getitem__(self, offset: Operand) -> Value:
        value = self._load(offset, self.kind)
        return value.cast("sext", I64) if self.kind == I32 else value

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        """Store one element, or a vector of them."""
        kind = like(value.type, self.kind) if isinstance(value, Value) else self.kind
        self.code.builder.store(self.code.convert(value, kind).raw, (self + offset).raw, align=1)

    def vector(self, offset: Operand = 0, lanes: int | None = None) -> Value:
        return self._load(offset, ir.VectorType(self.kind, lanes or self.code.lanes))

    def prefetch(self, offset: Operand = 0) -> None:
        read, every_cache, data = (self.code.convert(flag, I32) for flag in (0, 3, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self + offset, read, every_cache, data)

    def _load(self, offset: Operand, kind: Type) -> Value:
        return self.code.wrap(self.code.builder.load((self + offset).raw, typ=kind, align=1))


class Variable:
    """A value that changes inside loops and branches. LLVM keeps it in a register."""

    def __init__(self, code: "Code", initial: Value) -> None:
        self._slot = code.stack(initial.type, 1)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.code.wrap(self._slot.code.builder.load(self._slot.raw, typ=self._slot.kind))

    @value.setter
    def value(self, new: Operand) -> None:
        self._slot.code.builder.store(self._slot.code.convert(new, self._slot.kind).raw, self._slot.raw)


class Code:
    """The function being generated, with vectors of `lanes` 32-bit values."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.reals, self.ints = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)

    def wrap(self, raw: Any) -> Value:
        return Value(self, raw)

    def convert(self, value: Operand, kind: Type) -> Value:
        """Make a constant, narrow an integer or broadcast a scalar, as `kind` needs."""
        if not isinstance(value, Value):
            number = float(value) if element(kind) == F32 else value
            return self.wrap(ir.Constant(kind, [number] * kind.count if kind != element(kind) else number))
        if element(value.type) != element(kind):
            value = value.cast("trunc", element(kind))
        if value.type == kind:
            return value
        one = self.builder.insert_element(ir.Constant(kind, ir.Undefined), value.raw, I32(0))
        return self.wrap(one).shuffle([0] * kind.count)

    def match(self, *operands: Operand) -> list[Value]:
        kinds = [operand.type for operand in operands if isinstance(operand, Value)]
        kinds = kinds or [F32 if isinstance(operands[0], float) else I64]
        widest = max(kinds, key=lambda kind: isinstance(kind, ir.VectorType))
        return [self.convert(operand, widest) for operand in operands]

    def splat(self, value: Operand) -> Value:
        (scalar,) = self.match(value)
        return self.convert(scalar, self.reals if scalar.is_real else self.ints)

    def constant(self, values: Sequence[float]) -> Value:
        return self.wrap(ir.Constant(self.reals if isinstance(values[0], float) else self.ints, list(values)))

    def iota(self) -> Value:
        return self.constant(range(self.lanes))

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, *self.match(initial))

    def stack(self, kind: Type, count: int) -> Pointer:
        with self.builder.goto_block(self.builder.function.entry_basic_block):
            self.builder.position_at_start(self.builder.block)
            slot = self.builder.alloca(kind, None if count == 1 else count)
            slot.align, slot.type = 64, POINTER
        return Pointer(self, slot, kind)

    def address(self, value: Value, kind: Type) -> Pointer:
        return Pointer(self, self.builder.inttoptr(value.raw, POINTER), kind)

    def call(self, name: str, result: Type, *arguments: Value | Pointer) -> Value:
        raw, module = [argument.raw for argument in arguments], self.builder.module
        signature = ir.FunctionType(result, [value.type for value in raw])
        return self.wrap(
            self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), raw)
        )

    def math(self, name: str, *operands: Operand) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        values = self.match(*operands)
        return self.call(f"llvm.{name}.{_suffix(values[0].type)}", values[0].type, *values)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self.math("fmuladd", a, b, c)

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        yes, no = self.match(yes, no)
        if isinstance(condition.type, ir.VectorType):
            yes, no = (self.convert(each, like(condition.type, element(each.type))) for each in (yes, no))
        return self.wrap(self.builder.select(condition.raw, yes.raw, no.raw))

    def max(self, a: Operand, b: Operand) -> Value:
        """`b` if either is NaN."""
        return self.select(a > b, a, b)

    def min(self, a: Operand, b: Operand) -> Value:
        return self.select(a < b, a, b)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index, builder = self.variable(self.convert(start, I64)), self.builder
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = index.value
        builder.cbranch((current < stop).raw, body, end)
        builder.position_at_end(body)
        yield current
        index.value = current + step
        # Kernels are unrolled by hand; more of it only costs compile time.
        hint = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
        hint.operands = (hint, builder.module.add_metadata(["llvm.loop.disable_nonforced"]))
        builder.branch(test).set_metadata("llvm.loop", hint)
        builder.position_at_end(end)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """Yields the two branches, each to be entered with `with`."""
        return self.builder.if_else(condition.raw)
