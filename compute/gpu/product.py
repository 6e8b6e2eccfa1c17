"""Multiplies 16-bit activations by 8- or 16-bit weights, summing in fp32 in an order that the matrix's shape fixes.

A few tokens by a small matrix would leave most of a GPU idle, so the inputs are split between programs.
The result is each split's own sums, fp32 [splits, tokens, outputs], which the next kernel adds in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from compute.gpu.launch import admit_next, await_previous, card, launch, prefetch
from compute.gpu.matrix import GpuMatrix, Slab

_SPLIT_MULTIPLE = 256  # inputs; whole tiles of any size
_MOST_SPLITS = 8
_PROGRAMS = 3  # for each processor, at most, that splitting aims for
_PREFETCH_BYTES = 4 << 20  # of a matrix, while earlier kernels finish


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# By bytes of a weight. The first that holds all of a step's tokens is used, or else the last.
TILES = {
    1: [
        Tile(16, 32, 256, 2, 4),
        Tile(32, 64, 128, 4, 4),
        Tile(64, 64, 128, 4, 3),
        Tile(128, 128, 64, 4, 4),
        Tile(256, 128, 64, 8, 4),
    ],
    2: [
        Tile(16, 64, 128, 4, 4),
        Tile(32, 64, 128, 4, 3),
        Tile(64, 64, 128, 4, 3),
        Tile(128, 128, 64, 4, 4),
        Tile(128, 256, 64, 8, 3),
    ],
}


@triton.jit
def _find_group(ends: tl.tensor, groups: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, TOKENS: tl.constexpr) -> tuple:
    """Each group's tokens are cut into tiles of their own. Returns a tile's group, first token and limit."""
    group = tl.arange(0, SIZE)
    stops = tl.load(ends + group, group < groups, 0)
    starts = tl.load(ends + group - 1, (group > 0) & (group < groups), 0)
    tiles = tl.cdiv(stops - starts, TOKENS)
    place = tile - (tl.cumsum(tiles) - tiles)
    own = (place >= 0) & (place < tiles)
    first = tl.sum(tl.where(own, starts + place * TOKENS, 0))
    return tl.sum(tl.where(own, group, 0)), first, tl.sum(tl.where(own, stops, 0))


@triton.jit(do_not_specialize=["tokens", "ahead"])
def _multiply(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, ends: tl.tensor, sums: tl.tensor,
    tokens: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, split_inputs: tl.tensor, width: tl.tensor,
    groups: tl.tensor, ahead: tl.tensor,
    GROUPS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(2)
    start = split * split_inputs
    stop = tl.minimum(start + split_inputs, inputs)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.minimum(output, outputs - 1).to(tl.int64)
    if ends is None:
        first, limit = tl.program_id(0) * TOKENS, tokens
        if ahead > 0:
            size = tl.minimum(ahead, stop - start) * (values.dtype.element_ty.primitive_bitwidth // 8)
            prefetch(values + row * inputs + start, size, CHAINED)
        await_previous(CHAINED)
    else:
        await_previous(CHAINED)
        group, first, limit = _find_group(ends, groups, tl.program_id(0), GROUPS, TOKENS)
        if first >= limit:
            return
        row += group.to(tl.int64) * outputs
    token = first + tl.arange(0, TOKENS)

    # The weights are the left side, whose tiles are tall, so that one token wastes little.
    column = tl.arange(0, INPUTS)
    left = values + row[:, None] * inputs + column[None, :]
    right = x + token[None, :].to(tl.int64) * inputs + column[:, None]
    total = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    for at in range(start, stop, INPUTS):
        weights = tl.load(left + at, column[None, :] < stop - at, 0, eviction_policy="evict_first")
        activations = tl.load(right + at, (column[:, None] < stop - at) & (token[None, :] < limit), 0.0)
        total = tl.dot(weights.to(activations.dtype), activations, total)
    admit_next(CHAINED)

    if scales is not None:
        total *= (tl.load(scales + row) / 127)[:, None]
    if bias is not None:
        total += tl.load(bias + row, split == 0, 0.0)[:, None]
    target = sums + (split * tokens + token[None, :]).to(tl.int64) * width + output[:, None]
    tl.store(target, total, (output[:, None] < outputs) & (token[None, :] < limit))


def _split_inputs(matrix: GpuMatrix) -> int:
    splits = _PROGRAMS * card(matrix.device).processors // triton.cdiv(matrix.outputs, 64)
    splits = min(1 << max(splits.bit_length() - 1, 0), _MOST_SPLITS)
    size: int = triton.cdiv(matrix.inputs, splits * _SPLIT_MULTIPLE) * _SPLIT_MULTIPLE
    return size


def _launch(
    x: torch.Tensor, slab: Slab, bias: torch.Tensor | None, sums: torch.Tensor, split_inputs: int,
    ends: torch.Tensor | None = None,
) -> None:  # fmt: skip
    (tokens, inputs), groups, size = x.shape, 1 if ends is None else len(ends), slab.values.element_size()
    outputs = len(slab.values) // groups
    tile = next((tile for tile in TILES[size] if tokens <= tile.tokens * groups), TILES[size][-1])
    stage_bytes = tile.inputs * (tile.outputs * size + 2 * tile.tokens)
    # A group's last tile may be nearly empty.
    token_tiles = triton.cdiv(tokens, tile.tokens) + min(groups, tokens) - 1
    ahead = _PREFETCH_BYTES // (len(sums) * outputs * size) // 128 * 128 if token_tiles == 1 and inputs % 16 == 0 else 0
    launch(
        _multiply, (token_tiles, triton.cdiv(outputs, tile.outputs), len(sums)),
        x, slab.values, slab.scales, bias, ends, sums, tokens, outputs, inputs, split_inputs, sums.stride(1),
        groups, ahead, triton.next_power_of_2(groups), tile.tokens, tile.outputs, tile.inputs,
        num_warps=tile.warps, num_stages=min(tile.stages, card(x.device).shared_bytes // stage_bytes),
    )  # fmt: skip


def split_sums(matrix: GpuMatrix, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """For contiguous x[tokens, inputs] in the matrix's `dtype`, and on its device."""
    split_inputs, top = _split_inputs(matrix), 0
    sums = x.new_empty(triton.cdiv(matrix.inputs, split_inputs), len(x), matrix.outputs, dtype=torch.float32)
    for slab in matrix.slabs() if len(x) else ():
        _launch(x, slab, None if bias is None else bias[top:], sums[:, :, top:], split_inputs)
        top += len(slab.values)
    return sums


def added(sums: torch.Tensor) -> torch.Tensor:
    return sums[0] if len(sums) == 1 else sums.sum(0)


def product(matrix: GpuMatrix, x: torch.Tensor) -> torch.Tensor:
    """x[..., inputs] @ matrix.T, in fp32."""
    rows = x.reshape(-1, matrix.inputs).to(matrix.device, matrix.dtype).contiguous()
    return added(split_sums(matrix, rows)).to(x.device).view(*x.shape[:-1], matrix.outputs)


def grouped_product(stack: GpuMatrix, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The stack is resident, and has a matrix for each group of x's rows. Group g ends before row `ends[g]`."""
    assert stack.whole
    sums = x.new_empty(1, len(x), stack.outputs // len(ends), dtype=torch.float32)
    _launch(x.to(stack.dtype).contiguous(), stack.whole, None, sums, stack.inputs, ends)
    return sums[0]
