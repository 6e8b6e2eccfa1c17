"""Causal attention over the paged KV cache, for prefill and decode alike.

Keys are taken in segments that start at fixed positions. Each segment's softmax is found from scratch, and
they are merged in order: by one program where there are many tiles, or else by a second kernel after a
program for each segment. A query gets the same bits either way, and whichever queries share its tile.
Segment s is s + 1 strides long, so that both the number of segments and their length grow slowly.
"""

import math

import torch
import triton
import triton.language as tl

from compute import kv_cache
from compute.attention import AttentionOptions
from compute.gpu.kv_cache import (
    COLUMNS,
    POSITION,
    ROWS,
    SLOT,
    TILE_BLOCKS,
    TILE_COUNT,
    TILE_FIRST,
    TILE_POSITION,
    GpuCache,
    StepTable,
)  # fmt: skip
from compute.gpu.launch import admit_next, await_previous, card, launch
from compute.gpu.layer_parts import load_total

_BLOCK, _ROWS, _STRIDE = tl.constexpr(kv_cache.BLOCK), tl.constexpr(ROWS), tl.constexpr(64)  # keys at a time
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)  # a running maximum before any key; finite, so that differences from it are not NaN
_HEADS = tl.constexpr(8)  # that one program stores
_FEW_TOKENS = 32  # up to which each segment has a program


@triton.jit
def _store(
    sums: tl.tensor, angles: tl.tensor, table: tl.tensor, queries: tl.tensor, cache: tl.tensor,
    split_stride: tl.tensor, width: tl.tensor, pairs: tl.tensor,
    SPLITS: tl.constexpr, QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    SIZE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates a few heads of one token, and puts queries aside, and keys and their values in the cache."""
    admit_next(CHAINED)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)[None, :]
    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    key_head = head - QUERY_HEADS
    is_query, is_key = key_head < 0, (key_head >= 0) & (key_head < KEY_HEADS)
    slot = tl.load(table + token * COLUMNS + SLOT)
    if angles is not None:  # number i pairs with number i + pairs
        turned = column < 2 * pairs
        angle = angles + tl.load(table + token * COLUMNS + POSITION) * 2 * pairs + column % pairs
        cosine, sine = tl.load(angle, turned, 1.0), tl.load(angle + pairs, turned, 0.0)
    await_previous(CHAINED)
    source = sums + token * width + column
    x = load_total(source + head * KEY, (is_query | is_key) & (column < KEY), split_stride, SPLITS)
    values = source + (QUERY_HEADS + KEY_HEADS) * KEY + key_head * VALUE
    value = load_total(values, is_key & (column < VALUE), split_stride, SPLITS)
    if angles is not None:
        partners = source + head * KEY + tl.where(column < pairs, pairs, -pairs)
        partner = load_total(partners, (is_query | is_key) & turned, split_stride, SPLITS)
        x = tl.fma(x, cosine, partner * tl.where(column < pairs, -sine, sine))
    tl.store(queries + (token * QUERY_HEADS + head) * KEY + column, x, is_query & (column < KEY))
    target = cache + (slot // _BLOCK * KEY_HEADS + key_head) * _BLOCK * (KEY + VALUE) + column
    tl.store(target + slot % _BLOCK * KEY, x, is_key & (column < KEY))
    tl.store(target + _BLOCK * KEY + slot % _BLOCK * VALUE, value, is_key & (column < VALUE))


@triton.jit
def _segment_of(position: tl.tensor) -> tl.tensor:
    # Adding 2 and not 1 keeps the root clear of whole numbers.
    return ((tl.sqrt((position // _STRIDE * 8 + 2).to(tl.float32)) - 1) / 2).to(tl.int32)


@triton.jit
def _segment_start(segment: tl.tensor) -> tl.tensor:
    return segment * (segment + 1) // 2 * _STRIDE


# A softmax in progress is three things for each row: its highest score, in powers of two; the sum of
# its weights, relative to that; and the sum of its values by those weights.


@triton.jit
def _before_any_key(sinks: tl.tensor, head: tl.tensor, VALUES: tl.constexpr) -> tuple:
    peak, total = tl.full(head.shape, _LOWEST, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head) * _LOG2_E, total + 1
    return peak, total, tl.zeros([head.shape[0], VALUES], tl.float32)


@triton.jit
def _merged(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_mixed: tl.tensor,
) -> tuple:  # fmt: skip
    highest = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    # Left to itself, the compiler may fuse either product, and differently in each kernel.
    return highest, tl.fma(total, old, next_total * new), tl.fma(mixed, old[:, None], next_mixed * new[:, None])


@triton.jit
def _over_segment(
    segment: tl.tensor, query: tl.tensor, position: tl.tensor, cache: tl.tensor, blocks: tl.tensor,
    earliest: tl.tensor, stop: tl.tensor, window: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr,
) -> tuple:  # fmt: skip
    peak, total, mixed = _before_any_key(None, position, VALUES)
    key_column, value_column = tl.arange(0, query.shape[1]), tl.arange(0, VALUES)
    start = tl.maximum(_segment_start(segment), earliest // _STRIDE * _STRIDE)
    for first in range(start, tl.minimum(_segment_start(segment + 1), stop), _STRIDE):
        seen = first + tl.arange(0, _STRIDE)
        written = seen < stop
        block = cache + tl.load(blocks + seen // _BLOCK, written, 0) * KEY_HEADS * _BLOCK * (KEY + VALUE)
        key, value = block + seen % _BLOCK * KEY, block + _BLOCK * KEY + seen % _BLOCK * VALUE
        keys = tl.load(key[None, :] + key_column[:, None], written[None, :] & (key_column[:, None] < KEY), 0.0)
        values = tl.load(value[:, None] + value_column, written[:, None] & (value_column[None, :] < VALUE), 0.0)
        scores = tl.dot(query, keys) * scale
        if softcap is not None:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        distance = position[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores * _LOG2_E, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights, old = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
        peak, total = highest, tl.fma(total, old, tl.sum(weights, 1))
        mixed = tl.dot(weights.to(values.dtype), values, mixed * old[:, None])
    return peak, total, mixed


@triton.jit(do_not_specialize=["segments"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, table: tl.tensor, sinks: tl.tensor, out: tl.tensor, parts: tl.tensor,
    segments: tl.tensor, window: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    GROUP: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """One tile and KV head: all of its segments into `out`, or else one into `parts`."""
    admit_next(CHAINED)
    tile = table + (tl.num_programs(1) - 1 - tl.program_id(1)) * COLUMNS  # the longest first
    first, count = tl.load(tile + TILE_FIRST), tl.load(tile + TILE_COUNT).to(tl.int32)
    start, blocks = tl.load(tile + TILE_POSITION).to(tl.int32), table + tl.load(tile + TILE_BLOCKS)
    earliest, stop = tl.maximum(start - window + 1, 0), start + count
    segment, last = _segment_of(earliest) + tl.program_id(2), _segment_of(tl.maximum(stop - 1, 0))
    if (count == 0) | (segment > last):
        return
    row, key_head = tl.arange(0, _ROWS), tl.program_id(0)
    head, position, real = key_head * GROUP + row % GROUP, start + row // GROUP, row < count * GROUP
    place = (first + row // GROUP) * KEY_HEADS * GROUP + head  # among [tokens, query heads]
    key_column, value_column = tl.arange(0, KEYS)[None, :], tl.arange(0, VALUES)[None, :]
    cache += key_head * _BLOCK * (KEY + VALUE)

    await_previous(CHAINED)
    query = tl.load(queries + place[:, None] * KEY + key_column, real[:, None] & (key_column < KEY), 0.0)
    given = (query, position, cache, blocks, earliest, stop, window, scale)
    if parts is not None:
        peak, total, mixed = _over_segment(segment, *given, softcap, KEY_HEADS, KEY, VALUE, VALUES)
        part = parts + (place * segments + segment) * (VALUES + 16)
        tl.store(part[:, None] + value_column, mixed, real[:, None])
        tl.store(part + VALUES, peak, real)
        tl.store(part + VALUES + 1, total, real)
    else:
        peak, total, mixed = _before_any_key(sinks, head, VALUES)
        for each in range(segment, last + 1):
            next_peak, next_total, next_mixed = _over_segment(each, *given, softcap, KEY_HEADS, KEY, VALUE, VALUES)
            peak, total, mixed = _merged(peak, total, mixed, next_peak, next_total, next_mixed)
        target = out + place[:, None] * VALUE + value_column
        tl.store(target, mixed / total[:, None], real[:, None] & (value_column < VALUE))


@triton.jit(do_not_specialize=["segments"])
def _merge_parts(
    parts: tl.tensor, table: tl.tensor, sinks: tl.tensor, out: tl.tensor, segments: tl.tensor, window: tl.tensor,
    VALUE: tl.constexpr, VALUES: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    admit_next(CHAINED)
    token, head, column = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1), tl.arange(0, VALUES)[None, :]
    position, place = tl.load(table + token * COLUMNS + POSITION), token * tl.num_programs(1) + head
    peak, total, mixed = _before_any_key(sinks, head, VALUES)
    await_previous(CHAINED)
    for segment in range(_segment_of(tl.maximum(position - window + 1, 0)), _segment_of(position) + 1):
        part = parts + (place * segments + segment) * (VALUES + 16)
        next_peak, next_total = tl.load(part + VALUES), tl.load(part + VALUES + 1)
        peak, total, mixed = _merged(peak, total, mixed, next_peak, next_total, tl.load(part[:, None] + column))
    tl.store(out + place[:, None] * VALUE + column, mixed / total[:, None], column < VALUE)


def attention(
    qkv: torch.Tensor, angles: torch.Tensor | None, table: StepTable, cache: GpuCache, layer: int,
    options: AttentionOptions,
) -> torch.Tensor:  # fmt: skip
    """From split sums of [tokens, queries | keys | values] to 16-bit [tokens, query heads * value_size].

    `angles` is fp32 [positions, cosines | sines], where queries and keys are still to be rotated.
    """
    heads, held, (splits, tokens, width) = options.heads, cache.layers[layer], qkv.shape
    keys, values = (max(triton.next_power_of_2(size), 16) for size in (heads.key_size, heads.value_size))
    sizes = heads.keys, heads.key_size, heads.value_size
    queries, out = (held.new_empty(tokens, heads.queries * size) for size in sizes[1:])
    launch(
        _store, (tokens, triton.cdiv(heads.queries + heads.keys, _HEADS.value)),
        qkv, angles, table.numbers, queries, held, qkv.stride(0), width, 0 if angles is None else angles.shape[1] // 2,
        splits, heads.queries, *sizes, max(keys, values), num_warps=8,
    )  # fmt: skip

    segments, window = (math.isqrt(cache.context // _STRIDE.value * 8 + 1) + 1) // 2, options.window or 1 << 30
    few = tokens <= _FEW_TOKENS
    parts = qkv.new_empty(tokens, heads.queries, segments, values + 16, dtype=torch.float32) if few else None
    stages = card(held.device).shared_bytes // (2 * _STRIDE.value * (keys + values)) - 1
    launch(
        _attend, (heads.keys, table.tiles, segments if few else 1),
        queries, held, table.numbers, options.sinks, out, parts, segments, window, float(options.scale),
        float(options.softcap) or None, heads.queries // heads.keys, *sizes, keys, values,
        num_warps=4 if values <= 128 else 8, num_stages=max(1, min(stages, 3)),
    )  # fmt: skip
    if parts is not None:
        launch(
            _merge_parts, (tokens, heads.queries),
            parts, table.numbers, options.sinks, out, segments, window, heads.value_size, values, num_warps=1,
        )  # fmt: skip
    return out
