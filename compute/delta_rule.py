"""Linear attention by the gated delta rule, which keeps a state of fixed size for each sequence.

A token's row is [queries | keys | values | gates | a strength for each head | a time step for each head].
A layer's state is the last inputs of its convolution, [taps - 1, channels], and then each value head's memory:
[key_size, value_size], in strips one vector wide.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from compute.emit import F32, Emitter, Value, Variable, emitted
from compute.floats import exp
from compute.jit import helper
from compute.memory import float_at, integer_at
from compute.program import Address, Call, Kernel, Pointer
from compute.rows import dot_rows, gate_row, normalise_row, scale_row
from compute.team import Team, claim

KEY_MULTIPLE = 4  # rows of a memory that are summed apart, so that no addition waits for the last


@dataclass(frozen=True)
class DeltaRule:
    taps: torch.Tensor  # [taps, channels]: the convolution of queries, keys and values, oldest first
    rates: torch.Tensor  # [value heads], of decay; negative
    step_biases: torch.Tensor  # [value heads]
    gains: torch.Tensor  # [value_size], of the output's norm
    epsilon: float
    key_heads: int
    key_size: int

    @property
    def state_bytes(self) -> int:
        size = self.taps[1:].nbytes + 4 * len(self.rates) * self.key_size * len(self.gains)
        return size + -size % 64


class _Job(NamedTuple):
    rows: Address  # Pointer to fp32 [tokens, width]
    out: Address  # Pointer to fp32 [tokens, heads * value_size]
    spans: Address  # Pointer to a count, then each sequence's first token, token count and state's address
    taps: Address
    rates: Address
    step_biases: Address
    gains: Address
    state_offset: int
    tap_count: int
    channels: int
    width: int
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    epsilon: float


@helper
def _span(job: _Job, index: int) -> tuple[int, int, int]:
    at = integer_at(job.spans) + 8 + 24 * index
    return integer_at(at), integer_at(at + 8), integer_at(at + 16) + job.state_offset


@emitted
def _convolve_row(e: Emitter, row: Value, count: Value, past: Value, taps: Value, depth: Value, stride: Value) -> None:
    """The row becomes the SiLU of its convolution, and joins the `depth` rows of the past."""
    for at, kind in e.sweep(count):
        newer = Variable(e.load(kind, row + at))
        total = Variable(newer.value * e.load(kind, taps + depth * stride + at))
        with e.loop(depth) as age:
            place = (depth - 1 - age) * stride + at
            older = e.load(kind, past + place)
            e.store(newer.value, past + place)
            newer.value, total.value = older, e.multiply_add(older, e.load(kind, taps + place), total.value)
        e.store(total.value / (exp(e, total.value * -1.0) + 1.0), row + at)


@Kernel
def _convolve(job: _Job, team: Team) -> None:
    """Leaves each key at unit length, and each query at that over the root of its size."""
    pieces = (job.channels + job.key_size - 1) // job.key_size
    for task in claim(team, integer_at(integer_at(job.spans)) * pieces, 1):
        (first, tokens, state), piece = _span(job, task // pieces), task % pieces
        left, count = 4 * piece * job.key_size, min(job.key_size, job.channels - piece * job.key_size)
        for token in range(first, first + tokens):
            row = integer_at(job.rows) + 4 * token * job.width + left
            _convolve_row(row, count, state + left, job.taps + left, job.tap_count - 1, 4 * job.channels)
            if piece < 2 * job.key_heads:
                square = (dot_rows(row, row, count) + 1e-6) * (count if piece < job.key_heads else 1)
                scale_row(row, row, count, 1 / math.sqrt(square))


@emitted
def _remember(
    e: Emitter, memory: Value, query: Value, key: Value, value: Value, out: Value, key_size: Value, value_size: Value,
    decay: Value, strength: Value, overlap: Value,
) -> None:  # fmt: skip
    """The memory decays, and what it holds for the key moves toward the value. Then the query reads it."""
    for at, kind in e.sweep(value_size):
        strip, row_bytes = memory + at * key_size, 4 * kind.count
        by_key, by_query = ([Variable(e.constant(kind, 0.0)) for _ in range(KEY_MULTIPLE)] for _ in range(2))
        with e.loop(key_size, KEY_MULTIPLE) as top:
            for row in range(KEY_MULTIPLE):
                held = e.load(kind, strip + (top + row) * row_bytes)
                for total, vector in ((by_key[row], key), (by_query[row], query)):
                    total.value = e.multiply_add(held, e.load(F32, vector + (top + row) * 4), total.value)
        for_key, for_query = (sum((s.value for s in sums[1:]), sums[0].value) * decay for sums in (by_key, by_query))
        change = (e.load(kind, value + at) - for_key) * strength
        e.store(for_query + change * overlap, out + at)
        with e.loop(key_size) as index:
            place = strip + index * row_bytes
            e.prefetch(place + key_size * row_bytes)
            e.store(e.multiply_add(change, e.load(F32, key + index * 4), e.load(kind, place) * decay), place)


@Kernel
def _recur(job: _Job, team: Team) -> None:
    keys, values = job.key_heads * job.key_size, job.heads * job.value_size
    for task in claim(team, integer_at(integer_at(job.spans)) * job.heads, 1):
        (first, tokens, state), head = _span(job, task // job.heads), task % job.heads
        memory = state + 4 * ((job.tap_count - 1) * job.channels + head * job.key_size * job.value_size)
        for token in range(first, first + tokens):
            row = integer_at(job.rows) + 4 * token * job.width
            query = row + 4 * (head * job.key_heads // job.heads) * job.key_size
            key, value = query + 4 * keys, row + 4 * (2 * keys + head * job.value_size)
            scalars, out = row + 4 * (job.channels + values + head), integer_at(job.out) + 4 * token * values
            step = float_at(scalars + 4 * job.heads) + float_at(job.step_biases + 4 * head)
            softened = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
            decay, strength = (
                math.exp(float_at(job.rates + 4 * head) * softened),
                1 / (1 + math.exp(-float_at(scalars))),
            )
            out, overlap = out + 4 * head * job.value_size, dot_rows(query, key, job.key_size)
            _remember(memory, query, key, value, out, job.key_size, job.value_size, decay, strength, overlap)
            normalise_row(out, out, job.value_size, job.gains, 0.0, job.epsilon)
            gate_row(out, value + 4 * values, job.value_size, 1)


def delta_rule(rows: Pointer, out: Pointer, spans: Pointer, state_offset: int, rule: DeltaRule) -> list[Call]:
    (taps, channels), heads, value_size = rule.taps.shape, len(rule.rates), len(rule.gains)
    job = _Job(
        rows, out, spans, rule.taps, rule.rates, rule.step_biases, rule.gains, state_offset, taps, channels,
        channels + heads * (value_size + 2), rule.key_heads, rule.key_size, heads, value_size, rule.epsilon,
    )  # fmt: skip
    return [_convolve(job), _recur(job)]
