"""bf16 weights in 12 bits, without loss.

A bf16's high byte is its sign and seven exponent bits. Within a row nearly all of those seven-bit
values lie in a span of eight, so three bits and the row's base stand for them. The low byte is kept
as it is, and the few weights outside the span are listed as exceptions.

A packed slice of `rows` by `columns`, all little-endian:

    codes       [rows, columns / 64, 96] bytes: 32 of sign and exponent codes, then 64 low bytes; dealt out to planes
    row words   [rows + 1] uint32: index of the row's first exception << 8 | base
    exceptions  [n] uint32: column << 8 | high byte
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir

from compute.emit import I8, I16, I32, Emitter, Value, Variable, emitted
from compute.jit import helper
from compute.memory import byte_at, prefetch, set_byte, set_word, word_at
from compute.planes import LINE, PLANES, Prefetcher
from compute.program import Address, Kernel, Program
from compute.team import Team, claim

PACKED12 = 3  # as an encoding, beside the float types
GROUP, GROUP_BYTES = 64, 96
_BYTES, _CODES = ir.VectorType(I8, GROUP), ir.VectorType(I32, 8)
_CODE = 0x87 - 0x100  # sign and three exponent bits, as a signed byte

# The byte interleaves that processors do in one instruction work within 16-byte lanes.
_INTERLEAVES = [
    [source + lane + half + i for lane in range(0, GROUP, 16) for i in range(8) for source in (0, GROUP)]
    for half in (0, 8)
]


def _rotate(e: Emitter, words: Value, bits: int) -> Value:
    """Moves the second 32 codes of a group into, or out of, the bits that the first 32 leave free."""
    return e.call("llvm.fshl.v16i32", words.kind, words, words, e.constant(words.kind, [0] * 8 + [bits] * 8))


@helper
def plane_bytes(rows: int, columns: int) -> int:
    return (rows * columns // GROUP + PLANES - 1) // PLANES * GROUP_BYTES


@helper
def _group_at(packed: Any, plane: Any, number: Any) -> Any:
    return packed + (number & PLANES - 1) * plane + number // PLANES * GROUP_BYTES


@helper
def _line_at(target: Any, lines: Any, number: Any) -> Any:
    return target + ((number & PLANES - 1) * (lines // PLANES) + number // PLANES) * LINE


@emitted
def _unpack_groups(
    e: Emitter, packed: Value, plane: Value, first: Value, groups: Value, base: Value, target: Value,
    ahead: Value, pace: Value,
) -> Value:  # fmt: skip
    bases, fetched = base.convert("trunc", I8).spread(GROUP), Prefetcher(e, ahead, plane)
    with e.loop(groups, 2) as pair:
        fetched.fetch(pair, PLANES, pace)
        for odd in (0, 1):
            source = _group_at(packed, plane, first + pair) + plane * odd  # `first` is even
            codes = _rotate(e, e.load(_CODES, source).pick([*range(8)] * 2), 4).view(_BYTES)
            low, high = e.load(_BYTES, source + 32), (codes & _CODE) + bases
            for half, order in enumerate(_INTERLEAVES):
                e.store(low.pick(order, high), _line_at(target, groups * 2, pair.like(2 * odd + half)) + pair * 32)
    return fetched.place.value


@helper
def unpack_row(packed: int, rows: int, columns: int, row: int, target: int, ahead: int, pace: int) -> int:
    """Write a row as bf16, dealt out to planes. Meanwhile prefetch `pace` bytes for each 64, and return how far."""
    plane, groups = plane_bytes(rows, columns), columns // GROUP
    row_words = packed + PLANES * plane
    exceptions = row_words + 4 * (rows + 1)
    word = word_at(row_words + 4 * row)
    prefetch(row_words + 4 * row + 128)
    prefetch(exceptions + 4 * (word >> 8) + 128)
    ahead = _unpack_groups(packed, plane, row * groups, groups, word & 0xFF, target, ahead, pace)
    for index in range(word >> 8, word_at(row_words + 4 * row + 4) >> 8):
        exception = word_at(exceptions + 4 * index)
        byte = 2 * (exception >> 8) + 1
        set_byte(_line_at(target, 2 * groups, byte // LINE) + byte % LINE, exception)
    return ahead


@emitted
def _base(e: Emitter, row: Value, columns: Value) -> Value:
    """The base whose span ends at the row's largest exponent."""
    halves = ir.VectorType(I16, 32)
    largest = Variable(e.constant(halves, 7 << 8))
    with e.loop(columns, 32) as column:
        largest.value = largest.value.at_least(e.load(halves, row + column * 2) & 0x7FFF)
    return (largest.value.fold(Value.at_least) >> 8).convert("zext", columns.kind) - 7


@emitted
def _pack_group(e: Emitter, source: Value, target: Value, base: Value) -> Value:
    """Returns whether the group has an exception."""
    order, pairs = _INTERLEAVES[0] + _INTERLEAVES[1], e.load(ir.VectorType(I8, 2 * GROUP), source)
    low, high = (pairs.pick(order.index(first + i) for i in range(GROUP)) for first in (0, GROUP))
    offsets = (high & 0x7F) - base.convert("trunc", I8)
    codes = _rotate(e, (high & -0x80 | offsets & 7).view(ir.VectorType(I32, 16)), 28)
    e.store(codes.pick(range(8)) | codes.pick(range(8, 16)), target)
    e.store(low, target + 32)
    return (offsets & -8).fold(lambda a, b: a | b).convert("zext", base.kind)


class _Packing(NamedTuple):
    weights: Address
    packed: Address
    rows: int
    columns: int
    room: int  # for exceptions


@Kernel
def _pack(job: _Packing, team: Team) -> None:
    plane = plane_bytes(job.rows, job.columns)
    row_words = job.packed + PLANES * plane
    exceptions, count = row_words + 4 * (job.rows + 1), 0
    for _ in claim(team, 1, 1):  # one thread does it all, since each row's exceptions follow the last's
        for row in range(job.rows):
            source = job.weights + 2 * row * job.columns
            base = _base(source, job.columns)
            set_word(row_words + 4 * row, count << 8 | base)
            for left in range(0, job.columns, GROUP):
                target = _group_at(job.packed, plane, (row * job.columns + left) // GROUP)
                if _pack_group(source + 2 * left, target, base):
                    for column in range(left, left + GROUP):
                        high = byte_at(source + 2 * column + 1)
                        if high & 0x7F < base and count < job.room:
                            set_word(exceptions + 4 * count, column << 8 | high)
                            count += 1
        set_word(row_words + 4 * job.rows, count << 8)


def pack(weights: torch.Tensor) -> torch.Tensor | None:
    """The bytes of a contiguous bf16 [rows, columns], or None where packing would not pay, as for a pruned matrix."""
    rows, columns = weights.shape
    if columns % (2 * GROUP) or columns >= 1 << 24:
        return None
    room = min(weights.numel() // 16, (1 << 24) - 1)
    fixed_bytes = PLANES * plane_bytes(rows, columns) + 4 * (rows + 1)
    packed = torch.zeros(fixed_bytes + 4 * room, dtype=torch.uint8)
    Program([_pack(_Packing(weights, packed, rows, columns, room))]).run(0)
    exceptions = int.from_bytes(packed[fixed_bytes - 3 : fixed_bytes].numpy().tobytes(), "little")
    return packed[: fixed_bytes + 4 * exceptions] if exceptions < room else None
