"""Raw memory as kernels see it: single numbers at an address, copies and scratch space."""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils

from compute.emit import F32, I8, I32, I64, Emitter, Value, emitted, emitted_float


@emitted
def integer_at(e: Emitter, address: Value) -> Value:
    return e.load(I64, address)


@emitted
def set_integer(e: Emitter, address: Value, value: Value) -> None:
    e.store(value, address)


@emitted
def word_at(e: Emitter, address: Value) -> Value:
    """An unsigned 32-bit integer."""
    return e.load(I32, address).convert("zext", I64)


@emitted
def set_word(e: Emitter, address: Value, value: Value) -> None:
    e.store(value.convert("trunc", I32), address)


@emitted
def byte_at(e: Emitter, address: Value) -> Value:
    return e.load(I8, address).convert("zext", I64)


@emitted
def set_byte(e: Emitter, address: Value, value: Value) -> None:
    e.store(value.convert("trunc", I8), address)


@emitted_float
def float_at(e: Emitter, address: Value) -> Value:
    return e.load(F32, address)


@emitted
def set_float(e: Emitter, address: Value, value: Value) -> None:
    e.store(value, address)


@emitted
def prefetch(e: Emitter, address: Value) -> None:
    e.prefetch(address)


@emitted
def copy_bytes(e: Emitter, target: Value, source: Value, size: Value) -> None:
    cgutils.raw_memcpy(e.builder, e.pointer(target, I8), e.pointer(source, I8), size.raw, 1)


@emitted
def clear_bytes(e: Emitter, target: Value, size: Value) -> None:
    cgutils.memset(e.builder, e.pointer(target, I8), size.raw, 0)


def scratch(size: int) -> Callable[[], Any]:
    """A function that gives a kernel the address of `size` bytes of its thread's own."""

    def reserve(e: Emitter) -> Value:
        return e.stack(size)

    return emitted(reserve)
