"""A small vocabulary for writing vector code in Python.

A function marked `@emitted` runs once, at compile time, and writes LLVM IR into the Numba kernel
that calls it. Its Python loops therefore unroll, and its lists become registers, so one definition
serves every tile shape and vector width. Addresses are plain integers that count bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from compute.target import LANES

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


def _scalar(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(left: Value, right: Value | float) -> Value:
        name = on_floats if _scalar(left.kind) == F32 else on_integers
        return left.derive(getattr(left.builder, name)(left.raw, left.like(right).raw))

    return apply


class Value:
    """A number or a vector of the program being written. Numbers mix with vectors on their right."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw, self.kind = builder, raw, raw.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")

    def __lt__(self, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if _scalar(self.kind) == F32 else self.builder.icmp_signed
        return self.derive(compare("<", self.raw, self.like(other).raw))

    def derive(self, raw: ir.Value) -> Value:
        return Value(self.builder, raw)

    def like(self, other: Value | float) -> Value:
        """`other` as this value's type: a single number fills every lane of a vector."""
        if not isinstance(other, Value):
            return self.derive(self.kind(other))
        spread = isinstance(self.kind, ir.VectorType) and not isinstance(other.kind, ir.VectorType)
        return other.spread(self.kind.count) if spread else other

    def view(self, kind: ir.Type) -> Value:
        """The same bits as another type."""
        return self.derive(self.builder.bitcast(self.raw, kind))

    def convert(self, instruction: str, kind: ir.Type) -> Value:
        return self.derive(getattr(self.builder, instruction)(self.raw, kind))

    def choose(self, if_true: Value, if_false: Value | float) -> Value:
        return self.derive(self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def at_least(self, bound: Value | float) -> Value:
        return (self < bound).choose(self.like(bound), self)

    def at_most(self, bound: Value | float) -> Value:
        return (self.like(bound) < self).choose(self.like(bound), self)

    def pick(self, lanes: Iterable[int], second: Value | None = None) -> Value:
        """A vector of the given lanes; those of `second` are numbered after this one's."""
        order = list(lanes)
        other = (second or self).raw
        return self.derive(self.builder.shuffle_vector(self.raw, other, ir.VectorType(I32, len(order))(order)))

    @staticmethod
    def join(vectors: list[Value]) -> Value:
        """One, two, four or more vectors end to end."""
        while len(vectors) > 1:
            vectors = [a.pick(range(2 * a.kind.count), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]

    def lane(self, index: int) -> Value:
        return self.derive(self.builder.extract_element(self.raw, I32(index)))

    def spread(self, lanes: int = LANES) -> Value:
        """This number in every lane."""
        empty = ir.VectorType(self.kind, lanes)(ir.Undefined)
        return self.derive(self.builder.insert_element(empty, self.raw, I32(0))).pick([0] * lanes)

    def any(self) -> Value:
        """Whether a comparison held in some lane."""
        bits = self.view(ir.IntType(self.kind.count))
        return self.derive(self.builder.icmp_unsigned("!=", bits.raw, bits.kind(0)))

    def afresh(self) -> Value:
        """The same integer, hidden from the optimiser, so that a load through it is not merged with another."""
        return self.derive(self.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [self.raw], False))

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined into one number, always in the same order."""
        vector = self
        while (half := vector.kind.count // 2) > 0:
            vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
        return vector.lane(0)


class Variable:
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._slot = cgutils.alloca_once_value(first.builder, first.raw)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Emitter:
    """Memory, control flow and LLVM's intrinsics."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, kind: ir.Type, number: float | Sequence[float]) -> Value:
        return Value(self.builder, kind(number))

    def load(self, kind: ir.Type, address: Value) -> Value:
        return address.derive(self.builder.load(self.pointer(address, kind), align=1))

    def store(self, value: Value, address: Value) -> None:
        self.builder.store(value.raw, self.pointer(address, value.kind), align=1)

    def load_where(self, wanted: Value, kind: ir.VectorType, address: Value) -> Value:
        """Floats in the wanted lanes and zeros in the others, whose memory is not touched."""
        name, pointer = f"llvm.masked.load.v{kind.count}f32.p0", self.pointer(address, kind)
        return address.derive(self._call(name, kind, pointer, I32(1), wanted.raw, kind(0.0)))

    def store_where(self, wanted: Value, value: Value, address: Value) -> None:
        name, pointer = f"llvm.masked.store.v{value.kind.count}f32.p0", self.pointer(address, value.kind)
        self._call(name, ir.VoidType(), value.raw, pointer, I32(1), wanted.raw)

    def store_together(self, wanted: Value, value: Value, address: Value) -> None:
        """Store the wanted lanes side by side."""
        name = f"llvm.masked.compressstore.v{value.kind.count}f32"
        self._call(name, ir.VoidType(), value.raw, self.pointer(address, F32), wanted.raw)

    def prefetch(self, address: Value) -> None:
        """Start fetching a cache line for reading. A bad address is harmless."""
        read, into_level_2, data = I32(0), I32(2), I32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), self.pointer(address, I8), read, into_level_2, data)

    def finish_first(self, registers: list[Value]) -> None:
        """Have these computed before any later load starts. Left alone, LLVM hoists a tile's loads until it spills."""
        if LANES > 4:
            parts = [v.pick(range(at, at + LANES)).raw for v in registers for at in range(0, v.kind.count, LANES)]
            signature = ir.FunctionType(ir.VoidType(), [part.type for part in parts])
            self.builder.asm(signature, "", "v," * len(parts) + "~{memory}", parts, True)

    def fetch_add(self, address: Value, amount: Value) -> Value:
        """Atomically add to a 64-bit counter, and give its earlier value."""
        return address.derive(self.builder.atomic_rmw("add", self.pointer(address, I64), amount.raw, "monotonic"))

    def stack(self, size: int) -> Value:
        """The address of `size` bytes on this thread's stack, aligned to a cache line."""
        # Not Numba's `alloca_once`: it clears the area with one huge store, which stalls LLVM for hours.
        with self.builder.goto_entry_block():
            area = self.builder.alloca(I8, size)
        area.align = 64
        return Value(self.builder, self.builder.ptrtoint(area, I64))

    def invoke(self, address: Value, *arguments: Value) -> None:
        """Call the C function at an address."""
        signature = ir.FunctionType(ir.VoidType(), [argument.kind for argument in arguments])
        self.builder.call(self.pointer(address, signature), [argument.raw for argument in arguments])

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call one of LLVM's intrinsics."""
        return Value(self.builder, self._call(name, result, *(argument.raw for argument in arguments)))

    def multiply_add(self, x: Value, y: Value | float, z: Value | float) -> Value:
        """x * y + z on vectors, fused where the processor can."""
        return self.call(f"llvm.fmuladd.v{x.kind.count}f32", x.kind, x, x.like(y), x.like(z))

    @contextmanager
    def loop(self, stop: Value | int, step: int = 1) -> Iterator[Value]:
        end = stop.raw if isinstance(stop, Value) else I64(stop)
        with cgutils.for_range_slice(self.builder, I64(0), end, I64(step)) as (index, _):
            yield Value(self.builder, index)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """A loop that runs until its body calls the given function with a true condition."""
        start, end = self.builder.append_basic_block(), self.builder.append_basic_block()

        def leave_if(condition: Value) -> None:
            with self.when(condition):
                self.builder.branch(end)

        self.builder.branch(start)
        self.builder.position_at_end(start)
        yield leave_if
        self.builder.branch(start)
        self.builder.position_at_end(end)

    def sweep(self, count: Value) -> Iterator[tuple[Value, ir.VectorType]]:
        """Visit `count` floats, as (offset in bytes, vector type): whole vectors first, then the rest singly."""
        whole = count & -LANES
        with self.loop(whole, LANES) as index:
            yield index * 4, FLOATS
        with self.loop(count - whole) as index:
            yield (whole + index) * 4, ir.VectorType(F32, 1)

    def reduce(
        self,
        count: Value,
        term: Callable[[Value, ir.VectorType], Value],
        combine: Callable[[Value, Value], Value] = Value.__add__,
        neutral: float = 0.0,
    ) -> Value:
        """`term(offset, vector type)` combined over a sweep, in an order that depends on `count` alone."""
        totals = {lanes: Variable(self.constant(ir.VectorType(F32, lanes), neutral)) for lanes in (LANES, 1)}
        for at, kind in self.sweep(count):
            totals[kind.count].value = combine(totals[kind.count].value, term(at, kind))
        return combine(totals[LANES].value.fold(combine), totals[1].value.lane(0))

    def cases(self, selector: Value, options: Iterable[int]) -> Iterator[int]:
        """Write the body of a `for` over this once per option; only the selected copy runs."""
        for option in options:
            with self.builder.if_then(self.builder.icmp_signed("==", selector.raw, I64(int(option)))):
                yield option

    def pointer(self, address: Value, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(address.raw, kind.as_pointer())

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)


def emitted(write: Callable[..., Value | None], result: Any = types.int64) -> Callable[..., Any]:
    """Make `write(emitter, *values)` callable from a kernel, which leaves out the emitter.

    Integers arrive as 64 bits and floats as 32. The result, if there is one, is a 64-bit integer.
    """

    def declare(_typing: Any, *given: Any) -> Any:
        wanted = [types.float32 if isinstance(kind, types.Float) else types.int64 for kind in given]

        def generate(context: Any, builder: ir.IRBuilder, _signature: Any, packed: Any) -> ir.Value:
            raws = zip(cgutils.unpack_tuple(builder, packed[0]), given, wanted, strict=True)
            value = write(Emitter(builder), *(Value(builder, context.cast(builder, *raw)) for raw in raws))
            return I64(0) if value is None else value.raw

        return result(types.StarArgTuple.from_types(given)), generate

    declare.__name__ = write.__name__
    compiled: Callable[..., Any] = intrinsic(declare)
    return compiled


def emitted_float(write: Callable[..., Value]) -> Callable[..., Any]:
    """Like `emitted`, for a function whose result is a 32-bit float."""
    return emitted(write, types.float32)
