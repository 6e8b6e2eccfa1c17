"""The innermost loop for operands whose outputs lie side by side: a few rows of sums, each a few strips wide.

Each output is summed in plain order along the depth, so the tile's shape changes no bit of it.
"""

from collections.abc import Iterator
from itertools import chain

from llvmlite import ir

from compute.emit import F32, Emitter, Value, Variable
from compute.target import LANES, TARGET

STRIP = 16  # outputs, in one register or several
STRIP_FLOATS = ir.VectorType(F32, STRIP)
TILE_STRIPS = 4 if LANES == STRIP else 1
_HEIGHT = TARGET.accumulators * LANES // (STRIP * TILE_STRIPS)


class OuterTile:
    """sums[rows, strips] += a[rows, depth] @ b[depth, strips]. Rows and strips past the last repeat it."""

    def __init__(self, e: Emitter, a_rows: list[Value], targets: list[list[Value]]) -> None:
        self._e, self._a_rows, self._targets = e, a_rows, targets
        self._sums = [[Variable(e.constant(STRIP_FLOATS, 0.0)) for _ in row] for row in targets]

    def add(self, k: Value, strips: list[Value]) -> None:
        """Add the products at depth `k`, given b's strips there."""
        for a_row, sums in zip(self._a_rows, self._sums, strict=True):
            factor = self._e.load(F32, a_row + k * 4).spread(STRIP)
            for strip, total in zip(strips, sums, strict=True):
                total.value = self._e.multiply_add(strip, factor, total.value)

    def store(self, *, adding: bool) -> None:
        targets, totals = [*chain(*self._targets)], [total.value for total in chain(*self._sums)]
        if adding:  # all loads come before all stores, because a repeated row has the same target twice
            totals = [self._e.load(STRIP_FLOATS, at) + total for at, total in zip(targets, totals, strict=True)]
        for target, total in zip(targets, totals, strict=True):
            self._e.store(total, target)


def outer_tiles(
    e: Emitter, a: Value, a_stride: Value, rows: Value, sums: Value, sums_stride: Value, strips: Value, *, adding: bool
) -> Iterator[tuple[OuterTile, list[Value]]]:
    """Write, or add to, [rows, strips] of fp32. The caller's loop body fills each tile, given its strips' numbers."""

    def tiles(width: int, heights: list[int]) -> Iterator[tuple[OuterTile, list[Value]]]:
        with e.loop(strips, width) as left:
            numbers = [(left + s).at_most(strips - 1) for s in range(width)]
            with e.loop(rows, heights[-1]) as top:
                chosen = rows.like(heights[-1])
                for height in reversed(heights[:-1]):
                    chosen = (rows - top < height + 1).choose(rows.like(height), chosen)
                for height in e.cases(chosen, heights):
                    row_numbers = [(top + r).at_most(rows - 1) for r in range(height)]
                    targets = [[sums + r * sums_stride + s * (4 * STRIP) for s in numbers] for r in row_numbers]
                    tile = OuterTile(e, [a + r * a_stride for r in row_numbers], targets)
                    yield tile, numbers
                    tile.store(adding=adding)

    # A lone row leaves registers for more strips. Memory is much quicker when read in several streams.
    with e.when(rows < 2):
        yield from tiles(4 if LANES > 4 else 2, [1])
    with e.when(rows.like(1) < rows):
        yield from tiles(TILE_STRIPS, sorted({2, min(4, _HEIGHT), _HEIGHT}))
