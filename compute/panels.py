"""Approximate products with weights repacked in panels: bf16, int8 or int4.

A slice is [panels, groups] blocks, each for PANEL outputs and one group of inputs, padded with zeros:

    BF16        the block's words
    PACKED12    the same, with each block as one row of the lossless 12-bit form
    INT8        the block's words, then fp32 scales [PANEL]
    INT4        half as many words, which `int4` expands, then the scales
"""

from dataclasses import dataclass

import torch

from compute import int4
from compute.floats import BF16
from compute.jit import helper
from compute.matrix import Format, Preparation, Product
from compute.memory import clear_bytes, copy_bytes, integer_at, scratch
from compute.packed12 import GROUP, PACKED12, pack, unpack_row
from compute.panel_operand import group_size, prepare_words
from compute.panel_tile import OPERAND_TAIL, PANEL, STEP_BYTES, TILE_TOKENS, add_bf16_block, add_int8_block
from compute.program import Call, Kernel, Pointer, Program
from compute.team import Team, claim

INT8, INT4 = PACKED12 + 1, PACKED12 + 2
_TOKENS = 258  # summed together; whole tiles
_sums_scratch = scratch(_TOKENS * STEP_BYTES)
_block_scratch = scratch(64 * STEP_BYTES)
_AHEAD = 4096  # bytes that a lone pass prefetches ahead of its reads


@helper
def _add_panel(job: Product, panel: int, x: int, x_stride: int, tokens: int, sums: int, spare: int) -> None:
    weights, encoding = integer_at(job.placement), integer_at(job.placement + 8)
    number_bytes = 1 if encoding >= INT8 else 2
    group = group_size(job.inputs, number_bytes)
    groups, steps = (job.inputs + group - 1) // group, group * number_bytes // 4
    words_bytes = steps * STEP_BYTES * (2 if encoding == INT4 else 3 if encoding == PACKED12 else 4) // 4
    block_bytes = words_bytes + (STEP_BYTES if encoding >= INT8 else 0)
    blocks = (job.outputs + PANEL - 1) // PANEL * groups

    # The next block is prefetched evenly over the work on this one, so memory and arithmetic overlap.
    expanded = encoding in (INT4, PACKED12)
    passes = (tokens + TILE_TOKENS - 1) // TILE_TOKENS + expanded
    pace = (block_bytes - 1) // (passes * steps * 4) + 1
    for index in range(panel * groups, (panel + 1) * groups):
        block = weights + index * block_bytes
        ahead, scales = block + (_AHEAD if passes == 1 else max(block_bytes, _AHEAD)), block + words_bytes
        if encoding == INT4:
            ahead = int4.expand(block, spare, steps, ahead, pace)
        elif encoding == PACKED12:
            ahead = unpack_row(
                weights, blocks, group * PANEL, index, 0, group * PANEL, spare, ahead, pace * GROUP // 32
            )
        if encoding >= INT8:
            add_int8_block(spare if expanded else block, scales, steps, x, tokens, sums, ahead, pace)
        else:
            add_bf16_block(spare if expanded else block, steps, x, tokens, sums, ahead, pace)
        x += x_stride


@Kernel
def _multiply(job: Product, team: Team) -> None:
    sums, spare = _sums_scratch(), _block_scratch()
    number_bytes = 1 if integer_at(job.placement + 8) >= INT8 else 2
    token_bytes = group_size(job.inputs, number_bytes) * number_bytes + OPERAND_TAIL
    for panel in claim(team, (job.outputs + PANEL - 1) // PANEL, 1):
        first, size = job.first_output + panel * PANEL, 4 * min(PANEL, job.outputs - panel * PANEL)
        for token in range(0, team.tokens, _TOKENS):
            count = min(_TOKENS, team.tokens - token)
            clear_bytes(sums, count * STEP_BYTES)
            for row in range(count if job.bias else 0):
                copy_bytes(sums + row * STEP_BYTES, job.bias + 4 * first, size)
            x = integer_at(job.operand) + token * token_bytes
            _add_panel(job, panel, x, team.tokens * token_bytes, count, sums, spare)
            for row in range(count):
                copy_bytes(integer_at(job.y) + 4 * ((token + row) * job.y_width + first), sums + row * STEP_BYTES, size)


@dataclass(frozen=True)
class Panels(Format):
    number_bytes: int  # of the operand: 1 for int8 and int4 weights, 2 for bf16

    def operand_bytes(self, width: int) -> int:
        group = group_size(width, self.number_bytes)
        return -(-width // group) * (group * self.number_bytes + OPERAND_TAIL)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return prepare_words(Preparation(x, operand, width, self.number_bytes))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product, independent=independent)


def _as_blocks(weights: torch.Tensor, number_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 words [blocks, steps, PANEL] and fp32 scales [blocks, PANEL], made as an operand is."""
    rows, width = weights.shape
    padded = torch.zeros(rows + -rows % PANEL, width)
    padded[:rows] = weights
    words = torch.empty(len(padded) * Panels(number_bytes).operand_bytes(width) // 4, dtype=torch.int32)
    source, target = Pointer(), Pointer()
    source.aim(padded)
    target.aim(words)
    Program([Panels(number_bytes).prepare(source, target, width)]).run(len(padded))
    group = group_size(width, number_bytes)
    blocks = words.view(-(-width // group), len(padded) // PANEL, PANEL, -1).permute(1, 0, 3, 2).flatten(0, 1)
    # Rotating both sides multiplies a product by the group's size.
    return blocks[:, :-2].contiguous(), blocks[:, -2].view(torch.float32) / group


def _with_scales(words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.cat([words, scales.view(torch.int32)[:, None]], 1).view(torch.uint8).flatten()


def encode_bf16(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    blocks = _as_blocks(weights, 2)[0].flatten(1).view(torch.bfloat16)
    packed = pack(blocks)
    return (blocks.view(torch.uint8).flatten(), BF16) if packed is None else (packed, PACKED12)


def encode_int8(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    words, scales = _as_blocks(weights, 1)
    return _with_scales((words.view(torch.uint8) ^ 0x80).view(torch.int32), scales), INT8


def encode_int4(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    return _with_scales(*int4.compress(*_as_blocks(weights, 1))), INT4
