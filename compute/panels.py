"""Products with weights repacked in panels, which read memory in long streams and need no sums across lanes.

A slice is [panels, blocks], dealt out to planes. Each block is for PANEL outputs and some of the inputs:

    BF16        the block's words
    PACKED12    the same, with each block as one row of the lossless 12-bit form
    INT8        the block's words, then fp32 scales [PANEL]
    INT4        half as many words, which `int4` decodes, then the scales
"""

from dataclasses import dataclass

import torch

from compute import int4, panel_tile
from compute.floats import BF16
from compute.jit import helper
from compute.matrix import Format, Preparation, Product
from compute.memory import clear_bytes, copy_bytes, integer_at, scratch
from compute.outer_tile import TILE_STRIPS
from compute.packed12 import PACKED12, pack, plane_bytes, unpack_row
from compute.panel_operand import prepare_words
from compute.panel_shape import (
    EXACTLY,
    INT8_OFFSET,
    MOST_STEPS,
    OPERAND_TAIL,
    PANEL,
    STEP_BYTES,
    WITH_BF16,
    WITH_INT8,
    block_shape,
)
from compute.panel_tile import INT4_TOKENS, TILE_TOKENS
from compute.planes import LINE, PLANES, deal
from compute.program import Call, Kernel, Pointer, Program
from compute.target import LANES
from compute.team import Team, claim

INT8, INT4 = PACKED12 + 1, PACKED12 + 2
_TOKENS = 258  # summed together; whole tiles
_AHEAD = 4096  # bytes that a lone pass prefetches ahead of its reads
_WIDE = TILE_STRIPS == PLANES  # whether every tile spans its block
_sums_scratch, _bias_scratch = scratch(_TOKENS * STEP_BYTES), scratch(STEP_BYTES)
_block_scratch = scratch(MOST_STEPS * STEP_BYTES)


@helper
def _multiply_panel(
    job: Product, panel: int, all_tokens: int, token: int, tokens: int, bias: int, y: int, y_stride: int
) -> None:
    sums, spare = _sums_scratch(), _block_scratch()
    weights, encoding = integer_at(job.placement), integer_at(job.placement + 8)
    blocks, inputs = block_shape(job.inputs, job.option)
    steps, x_bytes = inputs // (4 if encoding >= INT8 else 2), inputs * job.option
    words_bytes = steps * STEP_BYTES * (2 if encoding == INT4 else 3 if encoding == PACKED12 else 4) // 4
    block_bytes = words_bytes + (STEP_BYTES if encoding >= INT8 else 0)
    all_blocks = (job.outputs + PANEL - 1) // PANEL * blocks
    plane = plane_bytes(all_blocks, inputs * PANEL) if encoding == PACKED12 else all_blocks * block_bytes // PLANES

    # The next block is prefetched evenly over the work on this one, so memory and arithmetic overlap.
    expanded = encoding == PACKED12 or (encoding == INT4 and tokens > INT4_TOKENS)
    passes = (tokens + TILE_TOKENS - 1) // TILE_TOKENS + expanded
    pace = (block_bytes - 1) // (passes * steps * 4) + 1
    in_order = passes == 1 and (_WIDE or (tokens == 1 and encoding != INT4))  # a tile of several strips
    for number in range(blocks):
        words, words_plane = weights + (panel * blocks + number) * block_bytes // PLANES, plane
        scales = words + words_bytes // PLANES
        ahead = PLANES * words + (_AHEAD if in_order else max(block_bytes, _AHEAD))
        if encoding == PACKED12:
            # One token's wide tile is over so soon that prefetches spread over it would be dropped.
            brief = tokens == 1 and _WIDE
            ahead, unpacking = (PLANES * words + _AHEAD, 48) if brief else (ahead, pace)
            ahead = unpack_row(weights, all_blocks, inputs * PANEL, panel * blocks + number, spare, ahead, unpacking)
            pace = 0 if brief else pace
        elif expanded:
            ahead = int4.expand(words, plane, spare, steps, ahead, pace)
        if expanded:
            words, words_plane = spare, steps * LINE
        x = integer_at(job.operand) + (number * all_tokens + token) * (x_bytes + OPERAND_TAIL)
        # The first block starts from the bias and the last ends in y, so neither needs a pass of its own.
        source, source_stride = (sums, STEP_BYTES) if number else (bias, 0)
        target, stride = (sums, STEP_BYTES) if number < blocks - 1 else (y, y_stride)
        block = (
            words, words_plane, scales, plane, steps, x, x_bytes, tokens,
            source, source_stride, target, stride, ahead, pace,
        )  # fmt: skip
        if job.option == EXACTLY:
            panel_tile.add_exact_block(*block)
        elif job.option == WITH_BF16:
            panel_tile.add_bf16_block(*block)
        elif encoding == INT8:
            panel_tile.add_int8_block(*block)
        elif expanded:
            panel_tile.add_decoded_block(*block)
        else:
            panel_tile.add_int4_block(*block)


@Kernel
def _multiply(job: Product, team: Team) -> None:
    bias, ragged = _bias_scratch(), _sums_scratch()
    clear_bytes(bias, STEP_BYTES)
    for panel in claim(team, (job.outputs + PANEL - 1) // PANEL, 1):
        first, size = job.first_output + panel * PANEL, 4 * min(PANEL, job.outputs - panel * PANEL)
        if job.bias:
            copy_bytes(bias, job.bias + 4 * first, size)
        for token in range(0, team.tokens, _TOKENS):
            count = min(_TOKENS, team.tokens - token)
            y, y_stride = integer_at(job.y) + 4 * (token * job.y_width + first), 4 * job.y_width
            target, stride = (y, y_stride) if size == STEP_BYTES else (ragged, STEP_BYTES)
            _multiply_panel(job, panel, team.tokens, token, count, bias, target, stride)
            for row in range(0 if target == y else count):
                copy_bytes(y + row * y_stride, ragged + row * STEP_BYTES, size)


@dataclass(frozen=True)
class Panels(Format):
    arithmetic: int

    def operand_bytes(self, width: int) -> int:
        blocks, inputs = block_shape(width, self.arithmetic)
        return blocks * (inputs * self.arithmetic + OPERAND_TAIL)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return prepare_words(Preparation(x, operand, width, self.arithmetic))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product._replace(option=self.arithmetic), independent=independent)


def _as_blocks(weights: torch.Tensor, arithmetic: int) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 words [blocks, steps, PANEL] and fp32 scales [blocks, PANEL], made as an operand is."""
    rows, width = weights.shape
    padded = torch.zeros(rows + -rows % PANEL, width)
    padded[:rows] = weights
    words = torch.empty(len(padded) * Panels(arithmetic).operand_bytes(width) // 4, dtype=torch.int32)
    source, target = Pointer(), Pointer()
    source.aim(padded)
    target.aim(words)
    Program([Panels(arithmetic).prepare(source, target, width)]).run(len(padded))
    count, inputs = block_shape(width, arithmetic)
    blocks = words.view(count, len(padded) // PANEL, PANEL, -1).permute(1, 0, 3, 2).flatten(0, 1)
    # Rotating both sides multiplies a product by the size of the rotation.
    return blocks[:, :-2].contiguous(), blocks[:, -2].view(torch.float32) / inputs


def _with_scales(words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return deal(torch.cat([words, scales.view(torch.int32)[:, None]], 1))


def _in_twelve_bits(words: torch.Tensor) -> tuple[torch.Tensor, int]:
    blocks = words.flatten(1).view(torch.bfloat16)
    packed = pack(blocks)
    return (deal(blocks), BF16) if packed is None else (packed, PACKED12)


def encode_exactly(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Of bf16 weights."""
    rows, width = weights.shape
    blocks, inputs = block_shape(width, EXACTLY)
    padded = torch.nn.functional.pad(weights, (0, blocks * inputs - width, 0, -rows % PANEL))
    words = padded.view(torch.int32).view(-1, PANEL, blocks // LANES, inputs // 2, LANES)
    return _in_twelve_bits(words.permute(0, 2, 4, 3, 1).contiguous().flatten(0, 2))


def encode_bf16(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    return _in_twelve_bits(_as_blocks(weights, WITH_BF16)[0])


def encode_int8(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    words, scales = _as_blocks(weights, WITH_INT8)
    return _with_scales((words.view(torch.uint8) ^ INT8_OFFSET).view(torch.int32), scales), INT8


def encode_int4(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    return _with_scales(*int4.compress(*_as_blocks(weights, WITH_INT8))), INT4
