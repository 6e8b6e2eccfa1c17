"""The innermost loops for repacked weights: a block of PANEL outputs times every token.

A block is [steps, PANEL] words, with each strip of its outputs in a plane of its own. Each word holds neighbouring
inputs of one output: four int8s or two bf16s. A vector of such words is multiplied by one token's numbers for that
step, and added within each lane.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from compute.emit import F32, I8, I16, I32, Emitter, Value, Variable, emitted
from compute.floats import widen_half
from compute.int4 import Decoder
from compute.outer_tile import STRIP, STRIP_FLOATS, TILE_STRIPS
from compute.panel_shape import (
    HAS_BF16,
    HAS_VNNI,
    INT4_OFFSET,
    INT8_OFFSET,
    OPERAND_TAIL,
    STRIP_WORDS,
    in_registers,
)
from compute.planes import LINE, PLANES, Prefetcher
from compute.target import FEATURES, LANES

TILE_TOKENS = 6 if LANES == 16 else 4 if LANES == 8 else 2
INT4_TOKENS = min(4, TILE_TOKENS)  # that leave registers for decoding int4 in the same loop


def _add_unsigned(e: Emitter, sums: Value, weights: Value, x: Value) -> Value:
    """Exact on every target. Without VNNI, a weight must not exceed 128."""

    def with_vnni(sums: Value, weights: Value, x: Value) -> Value:
        return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", sums.kind, sums, _bytes(weights), _bytes(x))

    def with_avx2(sums: Value, weights: Value, x: Value) -> Value:
        products = e.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), _bytes(weights), _bytes(x))
        return sums + e.call("llvm.x86.avx2.pmadd.wd", sums.kind, products, products.like(1))

    if HAS_VNNI:
        return in_registers(LANES, with_vnni, sums, weights, x)
    if "avx2" in FEATURES:
        return in_registers(8, with_avx2, sums, weights, x)
    return _add_widened(sums, weights, "zext", x)


def _add_int8(e: Emitter, sums: Value, weights: Value, x: Value) -> Value:
    def with_sign_of(signs: Value, words: Value) -> Value:
        return e.call("llvm.x86.avx2.psign.b", _bytes(words).kind, _bytes(words), _bytes(signs)).view(words.kind)

    if HAS_VNNI:
        return _add_unsigned(e, sums, weights, x)
    if "avx2" in FEATURES:  # each weight's sign moves to x
        return _add_unsigned(e, sums, *(in_registers(8, with_sign_of, weights, words) for words in (weights, x)))
    return _add_widened(sums, weights, "sext", x)


def _add_widened(sums: Value, weights: Value, extension: str, x: Value) -> Value:
    wide = ir.VectorType(I32, 4 * STRIP)
    products = _bytes(weights).convert(extension, wide) * _bytes(x).convert("sext", wide)
    return sum((products.pick(range(first, 4 * STRIP, 4)) for first in range(4)), sums)


def _bytes(words: Value) -> Value:
    return words.view(ir.VectorType(I8, 4 * words.kind.count))


def _add_bf16(e: Emitter, sums: Value, weights: Value, x: Value) -> Value:
    # llvmlite has no bf16 type; LLVM upgrades this older signature on words.
    return e.call("llvm.x86.avx512bf16.dpbf16ps.512", sums.kind, sums, weights, x)


def _add_fp32(e: Emitter, sums: Value, weights: Value, x: Value) -> Value:
    return e.multiply_add(weights, x.view(STRIP_FLOATS), sums)


class _Block(NamedTuple):
    """target[tokens, PANEL] = source[tokens, PANEL] + the products of x with a block's words."""

    words: Value
    plane: Value  # bytes from one strip's words to the next's
    scales: Value  # fp32 [PANEL], for integer words
    stored_plane: Value  # the same for the scales, and for what is prefetched
    steps: Value
    x: Value  # [tokens, `x_bytes` of words, then OPERAND_TAIL]
    x_bytes: Value
    tokens: Value
    source: Value
    source_stride: Value
    target: Value
    target_stride: Value
    ahead: Value  # a `Prefetcher`'s place
    pace: Value  # how far that moves for each strip of a step


class _Tile:
    """A few tokens by a few strips of a block, summed in registers."""

    def __init__(
        self, e: Emitter, block: _Block, tokens: list[Value], strips: list[Value], fetched: Prefetcher
    ) -> None:
        self._e, self._block, self._tokens, self._fetched = e, block, tokens, fetched
        self.strips = strips  # their numbers
        self.rows = [block.x + token * (block.x_bytes + OPERAND_TAIL) for token in tokens]

    def start(self, firsts: list[Value]) -> None:
        self._sums = [[Variable(first.spread(STRIP)) for _ in self.strips] for first in firsts]

    def prefetch(self, turn: Value, steps: int = 1) -> None:
        self._fetched.fetch(turn, len(self.strips), self._block.pace * steps)

    def load(self, words: Value, step: Value) -> list[Value]:
        return [self._e.load(STRIP_WORDS, words + step * LINE + strip * self._block.plane) for strip in self.strips]

    def add(self, add: Callable[..., Value], weights: list[Value], word: Value) -> None:
        for row, sums in zip(self.rows, self._sums, strict=True):
            x = self._e.load(I32, row + word * 4).spread(STRIP)
            for strip, total in zip(weights, sums, strict=True):
                total.value = add(self._e, total.value, strip, x)
            self._e.finish_first([total.value for total in sums])

    def finish(self, *, scaled: bool) -> None:
        e, block = self._e, self._block
        scales = (
            [e.load(STRIP_FLOATS, block.scales + strip * block.stored_plane) for strip in self.strips] if scaled else []
        )
        for token, row, sums in zip(self._tokens, self.rows, self._sums, strict=True):
            x_scale = e.load(F32, row + block.x_bytes)
            for place, (strip, total) in enumerate(zip(self.strips, sums, strict=True)):
                value = e.load(STRIP_FLOATS, block.source + token * block.source_stride + strip * LINE)
                if scaled:
                    value = e.multiply_add(total.value.convert("sitofp", STRIP_FLOATS) * x_scale, scales[place], value)
                e.store(
                    value if scaled else value + total.value, block.target + token * block.target_stride + strip * LINE
                )


def _over_tiles(
    *, offset: int | None = None, most_tokens: int = TILE_TOKENS, most_sums: int = TILE_TOKENS
) -> Callable[[Any], Callable[..., Any]]:
    """Makes a tile's loop over the steps into a function that kernels call with a `_Block`'s fields.

    Integer weights have an `offset`, which was added to each.
    """

    def decorate(sum_steps: Callable[[Emitter, _Block, _Tile], None]) -> Callable[..., Any]:
        def cover(e: Emitter, *fields: Value) -> None:
            block = _Block(*fields)
            for tile in _tiles(e, block, most_tokens, most_sums):
                offsets = [e.load(I32, row + block.x_bytes + 4) * (offset or 0) for row in tile.rows]
                tile.start([e.constant(F32, 0.0)] * len(offsets) if offset is None else offsets)
                sum_steps(e, block, tile)
                tile.finish(scaled=offset is not None)

        return emitted(cover)

    return decorate


def _tiles(e: Emitter, block: _Block, most_tokens: int, most_sums: int) -> Iterator[_Tile]:
    fetched = Prefetcher(e, block.ahead, block.stored_plane)
    with e.loop(block.tokens, TILE_TOKENS) as first:
        for count in e.cases((block.tokens - first).at_most(TILE_TOKENS), range(1, most_tokens + 1)):
            # Fewer tokens take more strips, or each sum would wait for its own last addition.
            width = max(n for n in (1, 2, 4) if n <= TILE_STRIPS or n * count <= most_sums)
            with e.loop(PLANES, width) as left:
                strips = [left + at for at in range(width)]
                yield _Tile(e, block, [first + token for token in range(count)], strips, fetched)


@_over_tiles(offset=INT8_OFFSET)
def add_int8_block(e: Emitter, block: _Block, tile: _Tile) -> None:
    with e.loop(block.steps) as step:
        tile.prefetch(step)
        tile.add(_add_int8, tile.load(block.words, step), step)


@_over_tiles(offset=INT4_OFFSET)
def add_decoded_block(e: Emitter, block: _Block, tile: _Tile) -> None:
    with e.loop(block.steps) as step:
        tile.prefetch(step)
        tile.add(_add_unsigned, tile.load(block.words, step), step)


@_over_tiles(offset=INT4_OFFSET, most_tokens=INT4_TOKENS, most_sums=1)
def add_int4_block(e: Emitter, block: _Block, tile: _Tile) -> None:
    decoders = [Decoder(e) for _ in tile.strips]
    with e.loop(block.steps >> 1) as pair:
        tile.prefetch(pair, 2)
        codes = tile.load(block.words, pair)
        for odd in (0, 1):
            weights = [decoder.words(strip, odd) for decoder, strip in zip(decoders, codes, strict=True)]
            tile.add(_add_unsigned, weights, pair * 2 + odd)


@_over_tiles(most_tokens=TILE_TOKENS if HAS_BF16 else 0)
def add_bf16_block(e: Emitter, block: _Block, tile: _Tile) -> None:
    with e.loop(block.steps) as step:
        tile.prefetch(step)
        tile.add(_add_bf16, tile.load(block.words, step), step)


@_over_tiles()
def add_exact_block(e: Emitter, block: _Block, tile: _Tile) -> None:
    # Loading a step again for its second half is cheaper than the registers that would hold it.
    halves = [block.words, block.words.afresh()]
    with e.loop(block.steps) as step:
        tile.prefetch(step)
        for half, words in enumerate(halves):
            tile.add(_add_fp32, [widen_half(strip, half) for strip in tile.load(words, step)], step * 2 + half)
