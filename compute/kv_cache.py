"""The paged KV cache's memory, and a step's view of it.

A block holds BLOCK tokens of every layer. Within it, each layer has for each KV head:

    keys    [key_size, BLOCK]        transposed, so that one vector scores a query against the whole block
    values  [strips, BLOCK, STRIP]   as they are read, since whole rows would fall into a few cache sets
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import torch

from compute.floats import FLOAT_BYTES
from compute.jit import helper
from compute.memory import integer_at
from compute.outer_tile import STRIP
from compute.pages import Pages
from compute.program import Pointer

BLOCK = STRIP  # tokens
TILE = 24  # tokens of one sequence that attend together


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    queries: int
    keys: int
    key_size: int
    value_size: int


@helper
def padded(size: int) -> int:
    return (size + STRIP - 1) // STRIP * STRIP


@helper
def head_bytes(key_size: int, value_size: int, float_type: int) -> int:
    return BLOCK * (key_size + padded(value_size)) * FLOAT_BYTES[float_type]


@helper
def tile_count(tiles: int) -> int:
    return int(integer_at(integer_at(tiles)))


@helper
def tile_at(tiles: int, index: int) -> tuple[int, int, int, int]:
    """A tile's first token in the step, token count, first position, and the address of its block numbers."""
    at = integer_at(tiles) + 8 + 32 * index
    return integer_at(at), integer_at(at + 8), integer_at(at + 16), integer_at(at + 24)


def block_bytes(layers: Iterable[Heads], float_type: int) -> int:
    used = sum(heads.keys * head_bytes(heads.key_size, heads.value_size, float_type) for heads in layers)
    return used | 4096  # an odd number of pages keeps one head's blocks from sharing cache sets


Span: TypeAlias = tuple[int, int, "array[int]"]  # of a sequence in a step: first position, token count, blocks


class PagedCache(ABC):
    """What the engine asks of a KV cache, wherever it is."""

    block_bytes: int

    @abstractmethod
    def begin_step(self, spans: Iterable[Span]) -> None: ...

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read(self, block: int) -> torch.Tensor:
        """Its bytes, on the CPU."""

    @abstractmethod
    def write(self, block: int, content: torch.Tensor) -> None: ...

    def release(self, block: int) -> None:  # noqa: B027
        """Give its memory back, if that can be done."""


class KVCache(PagedCache):
    def __init__(self, layers: Sequence[Heads], float_type: int, blocks: int) -> None:
        self.float_type, self.block_bytes = float_type, block_bytes(layers, float_type)
        self._pages = Pages(blocks * self.block_bytes)
        self.blocks = self._pages.bytes.view(blocks, self.block_bytes)
        sizes = (heads.keys * head_bytes(heads.key_size, heads.value_size, float_type) for heads in layers)
        self.layer_addresses = list(accumulate(sizes, initial=self._pages.address))  # in block 0
        self.tiles = Pointer()

    def begin_step(self, spans: Iterable[Span]) -> None:
        table, token = array("q", [0]), 0
        for start, count, blocks in spans:
            for offset in range(0, count, TILE):
                table.extend((token + offset, min(TILE, count - offset), start + offset, blocks.buffer_info()[0]))
            token += count
        table[0] = len(table) // 4
        self.tiles.aim(torch.frombuffer(table, dtype=torch.int64))

    def copy(self, source: int, target: int) -> None:
        self.blocks[target] = self.blocks[source]

    def read(self, block: int) -> torch.Tensor:
        return self.blocks[block]

    def write(self, block: int, content: torch.Tensor) -> None:
        self.blocks[block] = content

    def release(self, block: int) -> None:
        self._pages.release(block * self.block_bytes, (block + 1) * self.block_bytes)
