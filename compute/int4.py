"""Four bits a weight, by trellis coding: a third less squared error than the best plain 4-bit code.

There are 32 levels, and a weight's code picks among either the even or the odd ones. Which, depends on
the codes at the same place in the block's earlier steps:

    parity[t] = parity[t - 2] xor (code[t] & 1)
    level[t]  = LEVELS[2 * code[t] + parity[t - 1]]

The encoder searches all such paths at once. A byte holds an even step's code low, and the next step's high.
"""

from functools import partial
from typing import NamedTuple

import torch
from llvmlite import ir

from compute.emit import FLOATS, I8, I16, WORDS, Emitter, Value, Variable, emitted
from compute.panel_shape import INT4_OFFSET, MOST_STEPS, PANEL, STEP_BYTES, STRIP_WORDS, in_registers
from compute.planes import LINE, PLANES, Prefetcher
from compute.program import Address, Kernel, Program
from compute.target import FEATURES, LANES
from compute.team import Team, claim

# Fitted to a normal distribution, which rotated weights follow. The largest lies at _REACH standard deviations.
_POSITIVE = (1, 4, 6, 9, 11, 14, 16, 19, 22, 25, 28, 32, 37, 43, 51, 64)
_LEVELS = (*(-level for level in reversed(_POSITIVE)), *_POSITIVE)
_REACH = 3.015

_BYTES, _HALVES = ir.VectorType(I8, 64), ir.VectorType(I16, 32)
_TABLE = [level + INT4_OFFSET for parity in (0, 1) for level in _LEVELS[parity::2]]


class Decoder:
    """Follows one strip of a block down its steps."""

    def __init__(self, e: Emitter) -> None:
        self._e, self._parities = e, Variable(e.constant(_BYTES, 0))  # of the last even and odd steps, in bits 0 and 4

    def words(self, packed: Value, odd: int) -> Value:
        """Words of unsigned bytes for the even step of a packed strip, and when called again, for its odd step."""
        codes, parities = packed.view(_BYTES), self._parities.value
        if odd:
            codes, parities = (codes.view(_HALVES) >> 4).view(_BYTES), (parities.view(_HALVES) << 4).view(_BYTES)
        else:
            self._parities.value ^= codes
        return self._look_up(codes, parities).view(STRIP_WORDS)

    def _look_up(self, codes: Value, parities: Value) -> Value:
        """Levels from the low four bits of `codes` and bit 4 of `parities`."""
        e = self._e
        if "avx512vbmi" in FEATURES:
            index = (codes ^ parities) & 15 ^ parities
            return e.call("llvm.x86.avx512.permvar.qi.512", _BYTES, e.constant(_BYTES, _TABLE * 2), index)

        def among(levels: list[int]) -> Value:
            if len(levels) == 1:
                return e.constant(_BYTES, levels * 64)
            if len(levels) == 16 and "avx2" in FEATURES:
                table = e.constant(ir.VectorType(I8, 32), levels * 2)
                return in_registers(32, partial(e.call, "llvm.x86.avx2.pshuf.b", table.kind, table), codes & 15)
            half = len(levels) // 2
            # A blend goes by the sign, so the bit is moved there.
            bits = (parities if half == 16 else codes).view(_HALVES) << 8 - half.bit_length()
            return (bits.view(_BYTES) < 0).choose(among(levels[half:]), among(levels[:half]))

        return among(_TABLE)


@emitted
def expand(e: Emitter, source: Value, plane: Value, target: Value, steps: Value, ahead: Value, pace: Value) -> Value:
    """Decode a block to [strips, steps, words]. Meanwhile prefetch `pace` bytes for each 64, and return how far."""
    decoders, fetched = [Decoder(e) for _ in range(PLANES)], Prefetcher(e, ahead, plane)
    with e.loop(steps >> 1) as pair:
        fetched.fetch(pair, PLANES, pace * 2)
        for strip, decoder in enumerate(decoders):
            packed = e.load(STRIP_WORDS, source + strip * plane + pair * LINE)
            for odd in (0, 1):
                e.store(decoder.words(packed, odd), target + (strip * steps + pair * 2 + odd) * LINE)
    return fetched.place.value


@emitted
def _search(e: Emitter, values: Value, codes: Value, steps: Value) -> None:
    """Viterbi's algorithm, on one vector of places. A state is 2 * parity[t - 1] + parity[t]."""
    choices = e.stack(MOST_STEPS * 4 * 4 * LANES)  # [steps, states]: the level on the best path into that state
    costs = [Variable(e.constant(FLOATS, 1e30 if state else 0.0)) for state in range(4)]
    with e.loop(steps) as step:
        value = e.load(FLOATS, values + step * (4 * STEP_BYTES))
        # A distance with the level's number in its low bits: the least of them gives both.
        keys = [(value - float(level)).view(WORDS) & 0x7FFFFFE0 | number for number, level in enumerate(_LEVELS)]
        nearest = keys[:4]
        for number, key in enumerate(keys[4:]):
            nearest[number % 4] = nearest[number % 4].at_most(key)
        before = [cost.value for cost in costs]
        for state, cost in enumerate(costs):
            last, parity = divmod(state, 2)
            ways = [nearest[2 * (parity ^ older) + last] for older in (0, 1)]
            totals = [e.multiply_add(w.view(FLOATS), w.view(FLOATS), before[2 * i + last]) for i, w in enumerate(ways)]
            cost.value = totals[0].at_most(totals[1])
            e.store((totals[1] < totals[0]).choose(ways[1], ways[0]) & 31, choices + (step * 4 + state) * (4 * LANES))

    best, least = Variable(e.constant(WORDS, 0)), costs[0].value
    for state, cost in enumerate(costs):
        best.value = (cost.value < least).choose(e.constant(WORDS, state), best.value)
        least = least.at_most(cost.value)
    with e.loop(steps) as back:
        step = steps - 1 - back
        level = e.constant(WORDS, 0)
        for state in range(4):
            level = (best.value < state).choose(level, e.load(WORDS, choices + (step * 4 + state) * (4 * LANES)))
        e.store((level >> 1).convert("trunc", ir.VectorType(I8, LANES)), codes + step * STEP_BYTES)
        best.value = ((level >> 1 ^ best.value) & 1) * 2 + (best.value >> 1)


class _Encoding(NamedTuple):
    values: Address  # fp32 [blocks, steps, STEP_BYTES], on the levels' scale
    codes: Address  # uint8, the same shape
    steps: int


@Kernel
def _encode(job: _Encoding, team: Team) -> None:
    for block in claim(team, team.tokens, 1):
        first = block * job.steps * STEP_BYTES
        for place in range(first, first + STEP_BYTES, LANES):
            _search(job.values + 4 * place, job.codes + place, job.steps)


def compress(words: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From int8 words [blocks, steps, PANEL] and their scales, half as many words and new scales."""
    blocks, steps, _ = words.shape
    values = words.view(torch.int8).float()
    unit = values.square().mean(1).view(blocks, PANEL, 4).mean(2).sqrt() * (_REACH / _LEVELS[-1])
    values /= unit.clamp(min=1e-6).repeat_interleave(4, 1)[:, None]
    codes = torch.empty(blocks, steps, STEP_BYTES, dtype=torch.uint8)
    Program([_encode(_Encoding(values, codes, steps))]).run(blocks)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32), scales * unit
