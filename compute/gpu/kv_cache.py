"""The paged KV cache on GPUs, and the table that tells kernels about a step.

A layer's cache is [blocks, KV heads, BLOCK keys | BLOCK values] in 16 bits, on that layer's device.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from compute.kv_cache import BLOCK, Heads, PagedCache, Span

ROWS = 64  # of an attention tile: its tokens, by the query heads that share a KV head
LARGEST_HEAD = 256

# The table is a row for each token of the step, then every sequence's block numbers. Row i describes token i,
# says which token the ith row of logits belongs to, and describes the ith tile of tokens that attend together.
COLUMNS = tl.constexpr(8)
TOKEN, POSITION, SLOT, WANTED, TILE_FIRST, TILE_COUNT, TILE_POSITION, TILE_BLOCKS = map(tl.constexpr, range(8))


class StepTable(NamedTuple):
    numbers: torch.Tensor  # int64
    tokens: int
    rows: int
    tiles: int

    def column(self, index: tl.constexpr) -> torch.Tensor:
        return self.numbers[index.value : COLUMNS.value * self.tokens : COLUMNS.value]


def fits_kernels(heads: Heads) -> bool:
    return max(heads.key_size, heads.value_size) <= LARGEST_HEAD and heads.queries <= ROWS * heads.keys


class GpuCache(PagedCache):
    def __init__(
        self, layers: Sequence[Heads], devices: Sequence[torch.device], dtype: torch.dtype, blocks: int, context: int
    ) -> None:
        self.context, self.dtype = context, dtype
        self._spare_block = blocks  # takes what padding writes
        kinds = list(zip(layers, devices, strict=True))
        self._stacks = {
            (heads, device): torch.empty(
                count, blocks + 1, heads.keys, BLOCK * (heads.key_size + heads.value_size), dtype=dtype, device=device
            )
            for (heads, device), count in Counter(kinds).items()
        }
        unclaimed = {kind: iter(stack) for kind, stack in self._stacks.items()}
        self.layers = [next(unclaimed[kind]) for kind in kinds]
        self.block_bytes = sum(layer[0].nbytes for layer in self.layers)
        self._tile = ROWS // max(heads.queries // heads.keys for heads in layers)
        self._spans: list[Span] = []

    def begin_step(self, spans: Iterable[Span]) -> None:
        self._spans = list(spans)

    def table(self, tokens: Sequence[int], rows: Sequence[int], size: int = 0) -> StepTable:
        """The step that was begun, on the CPU. Given a `size`, it has that many tokens, rows and tiles."""
        padding = max(size - len(tokens), 0)
        spans = self._spans + [(0, 1, array("q", [self._spare_block]))] * padding
        positions: list[int] = []
        slots: list[int] = []
        tiles: list[tuple[int, int, int, int]] = []
        numbers = array("q", bytes(8 * COLUMNS.value * (len(tokens) + padding)))
        for start, count, blocks in spans:
            first, span = len(positions), range(start, start + count)
            tiles += [
                (first + at, min(self._tile, count - at), start + at, len(numbers))
                for at in range(0, count, self._tile)
            ]
            positions += span
            slots += [blocks[position // BLOCK] * BLOCK + position % BLOCK for position in span]
            numbers += blocks
        table = np.frombuffer(numbers, np.int64, COLUMNS.value * len(positions)).reshape(-1, COLUMNS.value)
        for column, values in ((TOKEN, tokens), (POSITION, positions), (SLOT, slots), (WANTED, rows)):
            table[: len(values), column.value] = values
        table[: len(tiles), TILE_FIRST.value :] = tiles
        whole = torch.frombuffer(numbers, dtype=torch.int64)
        return StepTable(whole, len(positions), size or len(rows), size or len(tiles))

    def copy(self, source: int, target: int) -> None:
        for stack in self._stacks.values():
            stack[:, target] = stack[:, source]

    def read(self, block: int) -> torch.Tensor:
        return torch.cat([stack[:, block].flatten().cpu() for stack in self._stacks.values()]).view(torch.uint8)

    def write(self, block: int, content: torch.Tensor) -> None:
        targets = [stack[:, block] for stack in self._stacks.values()]
        for target, part in zip(targets, content.view(self.dtype).split([t.numel() for t in targets]), strict=True):
            target.copy_(part.view(target.shape))
