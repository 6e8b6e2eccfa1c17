"""Causal attention over the paged KV cache, for prefill and decode alike.

Softmax runs online over segments that start at fixed positions, and a masked key adds exactly zero.
A query therefore gets the same bits whichever other queries share its tile or its step.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from llvmlite import ir

from compute.emit import F32, FLOATS, I32, I64, Emitter, Value, Variable, emitted
from compute.floats import FLOAT_BYTES, FP16, FP32, exp, load_floats, narrow, tanh
from compute.jit import helper
from compute.kv_cache import BLOCK, TILE, Heads, KVCache, head_bytes, padded, tile_at, tile_count
from compute.memory import clear_bytes, float_at, integer_at, scratch, set_float, set_integer
from compute.outer_tile import STRIP, outer_tiles
from compute.program import Address, Call, Kernel, Pointer
from compute.rows import scale_row
from compute.target import LANES
from compute.team import Team, claim

MAX_HEAD_SIZE = 576
_SEGMENT = 256  # keys
_SCORES_STRIDE = 4 * _SEGMENT + 64
_RUN = 4 * LANES  # scores weighed at once, since each exponential is a long chain of steps
_LOWEST = -1e30  # a running maximum before any key; finite, so that differences from it are not NaN
_CACHE_TYPES = (FP32, FP16)

_head_scratch = scratch(TILE * 4 * MAX_HEAD_SIZE)
_scores_scratch = scratch(TILE * _SCORES_STRIDE)
_small_scratch = scratch(8 * max(TILE, _SEGMENT // BLOCK))


@dataclass(frozen=True)
class AttentionOptions:
    heads: Heads
    scale: float
    window: int = 0  # keys that a query sees, itself included; 0 for all
    softcap: float = 0.0
    sinks: torch.Tensor | None = None  # fp32 [query heads]: a score that takes weight and gives no value


class _Job(NamedTuple):
    qkv: Address  # Pointer to fp32 [tokens, queries | keys | values]
    out: Address  # Pointer to fp32 [tokens, query heads, value_size]
    tiles: Address
    sinks: Address
    cache: int  # this layer's address in block 0
    block_bytes: int
    float_type: int
    query_heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: int
    scale: float
    softcap: float


@helper
def _token_row(job: _Job, token: int) -> int:
    width = (job.query_heads + job.key_heads) * job.key_size + job.key_heads * job.value_size
    return int(integer_at(job.qkv) + 4 * token * width)


@helper
def _keys_address(job: _Job, blocks: int, position: int, head: int) -> int:
    block = integer_at(blocks + 8 * (position // BLOCK))
    return int(job.cache + block * job.block_bytes + head * head_bytes(job.key_size, job.value_size, job.float_type))


@emitted
def _save(e: Emitter, float_type: Value, source: Value, count: Value, target: Value, spacing: Value) -> None:
    """Store `count` floats in the cache's type, side by side or a block's length apart."""
    for kind in e.cases(float_type, _CACHE_TYPES):
        for gap in e.cases(spacing, (1, BLOCK)):
            for at, vector in e.sweep(count):
                values, step = narrow(e.load(vector, source + at), kind), gap * FLOAT_BYTES[kind]
                parts = [values] if gap == 1 else [values.lane(lane) for lane in range(vector.count)]
                for index, part in enumerate(parts):
                    e.store(part, target + ((at >> 2) + index) * step)


@Kernel
def _append(job: _Job, team: Team) -> None:
    size = FLOAT_BYTES[job.float_type]
    for task in claim(team, tile_count(job.tiles) * job.key_heads, 4):
        first, count, start, blocks = tile_at(job.tiles, task // job.key_heads)
        head = task % job.key_heads
        for offset in range(count):
            keys = _token_row(job, first + offset) + 4 * job.query_heads * job.key_size
            values = keys + 4 * job.key_heads * job.key_size
            target, slot = _keys_address(job, blocks, start + offset, head), (start + offset) % BLOCK
            _save(job.float_type, keys + 4 * head * job.key_size, job.key_size, target + slot * size, BLOCK)
            for left in range(0, job.value_size, STRIP):
                strip = target + ((job.key_size + left) * BLOCK + slot * STRIP) * size
                source = values + 4 * (head * job.value_size + left)
                _save(job.float_type, source, min(STRIP, job.value_size - left), strip, 1)


@emitted
def _score(
    e: Emitter, float_type: Value, queries: Value, key_size: Value, rows: Value,
    table: Value, blocks: Value, scores: Value,
) -> None:  # fmt: skip
    """scores[rows, blocks * BLOCK] = queries @ keys, while the values that follow those keys are prefetched."""
    for kind in e.cases(float_type, _CACHE_TYPES):
        step = BLOCK * FLOAT_BYTES[kind]
        stride = scores.like(_SCORES_STRIDE)
        for tile, strips in outer_tiles(e, queries, key_size * 4, rows, scores, stride, blocks, adding=False):
            starts = [e.load(I64, table + strip * 8) for strip in strips]
            with e.loop(key_size) as k:
                for start in starts:
                    e.prefetch(start + (k + key_size) * step)
                tile.add(k, [load_floats(e, kind, start + k * step, STRIP) for start in starts])


@emitted
def _mix(
    e: Emitter, float_type: Value, weights: Value, rows: Value, table: Value, keys: Value,
    key_size: Value, width: Value, sums: Value,
) -> None:  # fmt: skip
    """sums[rows, width] += weights[rows, keys] @ values, while the next head's keys are prefetched."""
    for kind in e.cases(float_type, _CACHE_TYPES):
        size = FLOAT_BYTES[kind]
        stride = weights.like(_SCORES_STRIDE)
        for tile, strips in outer_tiles(e, weights, stride, rows, sums, width * 4, width // STRIP, adding=True):
            with e.loop(keys, BLOCK) as first:
                values = e.load(I64, table + first // BLOCK * 8) + key_size * (BLOCK * size)
                with e.loop((keys - first).at_most(BLOCK)) as slot:
                    addresses = [values + (strip * BLOCK + slot) * (STRIP * size) for strip in strips]
                    for address in addresses:
                        e.prefetch(address + width * (BLOCK * size))
                    tile.add(first + slot, [load_floats(e, kind, address, STRIP) for address in addresses])


@emitted
def _weigh(
    e: Emitter, scores: Value, count: Value, first: Value, stop: Value,
    softcap: Value, state: Value, sums: Value, width: Value,
) -> None:  # fmt: skip
    """Turn one query's scores into weights; only keys from `first` up to `stop` are visible.

    `state` holds the running maximum and total. What was summed under a lower maximum is scaled down.
    """
    with e.when(softcap.like(0.0) < softcap), e.loop(count, LANES) as key:
        e.store(tanh(e, e.load(FLOATS, scores + key * 4) / softcap) * softcap, scores + key * 4)

    floats, words = ir.VectorType(F32, _RUN), ir.VectorType(I32, _RUN)
    with e.when((first.like(0) < first) | (stop < (count + _RUN - 1 & -_RUN))), e.loop(count, _RUN) as key:
        keys = e.constant(words, list(range(_RUN))) + key.convert("trunc", I32)
        visible = (keys < stop.convert("trunc", I32)) & (keys.like((first - 1).convert("trunc", I32)) < keys)
        e.store(visible.choose(e.load(floats, scores + key * 4), -math.inf), scores + key * 4)

    earlier = e.load(F32, state)
    largest = Variable(earlier.spread(_RUN))
    with e.loop(count, _RUN) as key:
        largest.value = largest.value.at_least(e.load(floats, scores + key * 4))
    maximum = largest.value.fold(Value.at_least)

    total = Variable(e.constant(floats, 0.0))
    with e.loop(count, _RUN) as key:
        weights = exp(e, e.load(floats, scores + key * 4) - maximum)
        e.store(weights, scores + key * 4)
        total.value += weights

    shrink = exp(e, (earlier - maximum).spread(1)).lane(0)
    e.store(maximum, state)
    e.store(e.load(F32, state + 4) * shrink + total.value.fold(Value.__add__), state + 4)
    with e.loop(width, STRIP) as column:
        e.store(e.load(ir.VectorType(F32, STRIP), sums + column * 4) * shrink, sums + column * 4)


@Kernel
def _attend(job: _Job, team: Team) -> None:
    queries, sums, scores = _head_scratch(), _head_scratch(), _scores_scratch()
    states, table = _small_scratch(), _small_scratch()
    group, width = job.query_heads // job.key_heads, padded(job.value_size)
    window, tiles = job.window or 1 << 30, tile_count(job.tiles)
    for task in claim(team, tiles * job.key_heads, 1):
        # Later tiles see more keys. Taking them first leaves small tasks for the end.
        first, count, start, blocks = tile_at(job.tiles, tiles - 1 - task // job.key_heads)
        key_head = task % job.key_heads
        # A row is one of a token's query heads that share this KV head.
        for top in range(0, count * group, TILE):
            rows = min(TILE, count * group - top)
            clear_bytes(sums, 4 * rows * width)
            for row in range(rows):
                token, head = first + (top + row) // group, key_head * group + (top + row) % group
                query = _token_row(job, token) + 4 * head * job.key_size
                scale_row(queries + 4 * row * job.key_size, query, job.key_size, job.scale)
                set_float(states + 8 * row, float_at(job.sinks + 4 * head) if job.sinks else _LOWEST)
                set_float(states + 8 * row + 4, 1.0 if job.sinks else 0.0)

            oldest, end = max(0, start + top // group + 1 - window), start + (top + rows - 1) // group + 1
            for left in range(oldest - oldest % _SEGMENT, end, _SEGMENT):
                keys = min(_SEGMENT, end - left)
                for key in range(0, keys, BLOCK):
                    set_integer(table + 8 * (key // BLOCK), _keys_address(job, blocks, left + key, key_head))
                _score(job.float_type, queries, job.key_size, rows, table, padded(keys) // BLOCK, scores)
                for row in range(rows):
                    stop = start + (top + row) // group + 1 - left
                    row_scores, row_sums = scores + row * _SCORES_STRIDE, sums + 4 * row * width
                    _weigh(row_scores, keys, stop - window, stop, job.softcap, states + 8 * row, row_sums, width)
                _mix(job.float_type, scores, rows, table, keys, job.key_size, width, sums)

            for row in range(rows):
                token, head = first + (top + row) // group, key_head * group + (top + row) % group
                target = integer_at(job.out) + 4 * (token * job.query_heads + head) * job.value_size
                scale_row(target, sums + 4 * row * width, job.value_size, 1 / float_at(states + 8 * row + 4))


def attention(qkv: Pointer, out: Pointer, cache: KVCache, layer: int, options: AttentionOptions) -> list[Call]:
    """Calls that add the step's keys and values to the cache, then attend over it."""
    heads = options.heads
    job = _Job(
        qkv, out, cache.tiles, options.sinks, cache.layer_addresses[layer], cache.block_bytes, cache.float_type,
        heads.queries, heads.keys, heads.key_size, heads.value_size, options.window, options.scale, options.softcap,
    )  # fmt: skip
    return [_append(job), _attend(job)]
