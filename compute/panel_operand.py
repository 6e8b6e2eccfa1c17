"""Rows of fp32 numbers as the words that panel tiles multiply: [blocks, rows, words then OPERAND_TAIL].

For int8, each group is first rotated by a Hadamard matrix. Weights get the same rotation, so products keep
their value, while an outlier is spread over its group and no longer sets the scale alone.
"""

import random

from llvmlite import ir

from compute.dot_tile import SECTION
from compute.emit import I8, I16, Emitter, Value, emitted
from compute.matrix import Preparation
from compute.memory import clear_bytes, copy_bytes, integer_at, scratch, set_integer
from compute.outer_tile import STRIP, STRIP_FLOATS
from compute.panel_shape import EXACTLY, OPERAND_TAIL, STRIP_WORDS, WITH_BF16, WITH_INT8, block_shape
from compute.program import Kernel
from compute.target import LANES
from compute.team import Team, claim

_GROUPS = (64, 128, 256)
_SIGNS = random.Random(0).choices((-1.0, 1.0), k=_GROUPS[-1])  # without them a constant row would become a spike
_run_scratch = scratch(4 * SECTION)


def _rotated(e: Emitter, source: Value, group: int) -> list[Value]:
    strips = [
        e.load(STRIP_FLOATS, source + 4 * at) * e.constant(STRIP_FLOATS, _SIGNS[at : at + STRIP])
        for at in range(0, group, STRIP)
    ]
    for gap in (1, 2, 4, 8):
        signs = e.constant(STRIP_FLOATS, [-1.0 if lane & gap else 1.0 for lane in range(STRIP)])
        strips = [e.multiply_add(strip, signs, strip.pick(lane ^ gap for lane in range(STRIP))) for strip in strips]
    for gap in (gap for gap in (1, 2, 4, 8) if gap < len(strips)):
        strips = [strips[i ^ gap] - strip if i & gap else strips[i ^ gap] + strip for i, strip in enumerate(strips)]
    return strips


@emitted
def _to_int8(e: Emitter, target: Value, source: Value, group: Value) -> None:
    rounder = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
    for size in e.cases(group, _GROUPS):
        strips = _rotated(e, source, size)
        # Compared as integers, a NaN is the largest magnitude, and so reaches the result through the scale.
        largest = e.constant(STRIP_WORDS, 0x0D000000)  # about 4e-31, which keeps the reciprocal finite
        for strip in strips:
            largest = largest.at_least(strip.view(STRIP_WORDS) & 0x7FFFFFFF)
        scale = largest.fold(Value.at_least).view(STRIP_FLOATS.element) / 127.0
        codes = [
            e.multiply_add(strip, scale.like(1.0) / scale, rounder).view(STRIP_WORDS) - 0x4B400000 for strip in strips
        ]
        for index, strip in enumerate(codes):
            e.store(strip.convert("trunc", ir.VectorType(I8, STRIP)), target + STRIP * index)
        e.store(scale, target + size)
        e.store(sum(codes[1:], codes[0]).fold(Value.__add__) * -1, target + (size + 4))


@emitted
def _to_bf16(e: Emitter, target: Value, source: Value, group: Value) -> None:
    with e.loop(group, STRIP) as at:
        bits = e.load(STRIP_WORDS, source + at * 4)
        nearest_even = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        e.store(nearest_even.convert("trunc", ir.VectorType(I16, STRIP)), target + at * 2)


@Kernel
def prepare_words(job: Preparation, team: Team) -> None:
    """`job.option` is the arithmetic."""
    blocks, inputs = block_shape(job.width, job.option)
    size, padded = inputs * job.option + OPERAND_TAIL, _run_scratch()
    interleaved = LANES if job.option == EXACTLY else 1  # blocks that share a run of inputs
    runs, run = blocks // interleaved, inputs * interleaved
    for task in claim(team, team.tokens * runs, 8):
        token, left = task // runs, task % runs * run
        source = integer_at(job.x) + 4 * (token * job.width + left)
        if left + run > job.width:
            clear_bytes(padded, 4 * run)
            copy_bytes(padded, source, 4 * (job.width - left))
            source = padded
        target = integer_at(job.operand) + (task % runs * interleaved * team.tokens + token) * size
        if job.option == WITH_INT8:
            _to_int8(target, source, inputs)
        elif job.option == WITH_BF16:
            _to_bf16(target, source, inputs)
        else:
            for lane in range(LANES):
                for step in range(inputs // 2):  # two floats at a time
                    set_integer(
                        target + lane * team.tokens * size + 8 * step, integer_at(source + 8 * (step * LANES + lane))
                    )
