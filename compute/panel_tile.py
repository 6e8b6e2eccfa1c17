"""The innermost loops for repacked weights: a block of PANEL outputs times every token.

A block is [steps, PANEL] words, and each word holds neighbouring inputs of one output: four int8s or two
bf16s. One instruction multiplies a vector of such words by one word of a token, and adds within each lane.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir

from compute.emit import F32, I8, I16, I32, Emitter, Value, Variable, emitted
from compute.outer_tile import STRIP, STRIP_FLOATS, TILE_STRIPS
from compute.target import FEATURES, LANES

PANEL = 64
STEP_BYTES = 4 * PANEL
OPERAND_TAIL = 8  # after a token's words for one block: an fp32 scale and an int32 offset
HAS_BF16 = LANES == 16 and "avx512bf16" in FEATURES
_HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
TILE_TOKENS = 6 if LANES == 16 else 4 if LANES == 8 else 2
_WORDS = ir.VectorType(I32, STRIP)


def _in_registers(lanes: int, apply: Callable[..., Value], *strips: Value) -> Value:
    """Apply an instruction that takes `lanes` words to whole strips."""
    parts = [apply(*(strip.pick(range(at, at + lanes)) for strip in strips)) for at in range(0, STRIP, lanes)]
    return parts[0] if len(parts) == 1 else parts[0].pick(range(STRIP), parts[1])


def _add_int8(e: Emitter, sums: Value, weights: Value, x: Value) -> Value:
    """Weights are stored plus 128, as VNNI needs. Elsewhere that is undone here, with the same exact result."""

    def as_bytes(words: Value) -> Value:
        return words.view(ir.VectorType(I8, 4 * words.kind.count))

    def with_vnni(sums: Value, weights: Value, x: Value) -> Value:
        return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", sums.kind, sums, as_bytes(weights), as_bytes(x))

    def with_avx2(sums: Value, weights: Value, x: Value) -> Value:
        # Moving each weight's sign to x keeps a pair of products within 16 bits.
        signed, pairs = as_bytes(weights) ^ -128, ir.VectorType(I16, 16)
        magnitudes, moved = (e.call("llvm.x86.avx2.psign.b", signed.kind, v, signed) for v in (signed, as_bytes(x)))
        products = e.call("llvm.x86.avx2.pmadd.ub.sw", pairs, magnitudes, moved)
        return sums + e.call("llvm.x86.avx2.pmadd.wd", sums.kind, products, products.like(1))

    if _HAS_VNNI:
        return _in_registers(LANES, with_vnni, sums, weights, x)
    if "avx2" in FEATURES:
        return _in_registers(8, with_avx2, sums, weights, x)
    wide = ir.VectorType(I32, 4 * STRIP)
    products = (as_bytes(weights) ^ -128).convert("sext", wide) * as_bytes(x).convert("sext", wide)
    return sum((products.pick(range(first, 4 * STRIP, 4)) for first in range(4)), sums)


def _add_bf16(e: Emitter, sums: Value, weights: Value, x: Value) -> Value:
    # llvmlite has no bf16 type; LLVM upgrades this older signature on words.
    return e.call("llvm.x86.avx512bf16.dpbf16ps.512", sums.kind, sums, weights, x)


def _tiles(e: Emitter, tokens: Value) -> Iterator[tuple[list[Value], list[Value]]]:
    """Cover a block with tiles: their tokens, and their strips' offsets in bytes."""
    with e.loop(tokens, TILE_TOKENS) as first, e.loop(STEP_BYTES, 4 * STRIP * TILE_STRIPS) as left:
        for count in e.cases((tokens - first).at_most(TILE_TOKENS), range(1, TILE_TOKENS + 1)):
            yield [first + token for token in range(count)], [left + 4 * STRIP * s for s in range(TILE_STRIPS)]


def _accumulate(
    e: Emitter, add: Callable[..., Value], sums: list[list[Variable]], block: Value, strips: list[Value],
    rows: list[Value], steps: Value, fetched: Variable, pace: Value,
) -> None:  # fmt: skip
    with e.loop(steps) as step:
        for line in range(TILE_STRIPS):
            e.prefetch(fetched.value + pace * line)
        fetched.value += pace * TILE_STRIPS
        weights = [e.load(_WORDS, block + step * STEP_BYTES + strip) for strip in strips]
        for row, row_sums in zip(rows, sums, strict=True):
            x = e.load(I32, row + step * 4).spread(STRIP)
            for strip, total in zip(weights, row_sums, strict=True):
                total.value = add(e, total.value, strip, x)


# Both add a block's products to sums[tokens, PANEL]. Meanwhile they prefetch from `ahead`, `pace` bytes for each
# strip of weights that they load, and they return how far they got.


@emitted
def add_int8_block(
    e: Emitter, block: Value, scales: Value, steps: Value, x: Value,
    tokens: Value, sums: Value, ahead: Value, pace: Value,
) -> Value:  # fmt: skip
    fetched = Variable(ahead)
    for numbers, strips in _tiles(e, tokens):
        rows = [x + token * (steps * 4 + OPERAND_TAIL) for token in numbers]
        offsets = [e.load(I32, row + steps * 4 + 4) * int(_HAS_VNNI) for row in rows]
        totals = [[Variable(offset.spread(STRIP)) for _ in strips] for offset in offsets]
        _accumulate(e, _add_int8, totals, block, strips, rows, steps, fetched, pace)
        for token, row, row_totals in zip(numbers, rows, totals, strict=True):
            x_scale = e.load(F32, row + steps * 4)
            for strip, total in zip(strips, row_totals, strict=True):
                at, product = sums + token * STEP_BYTES + strip, total.value.convert("sitofp", STRIP_FLOATS) * x_scale
                e.store(e.multiply_add(product, e.load(STRIP_FLOATS, scales + strip), e.load(STRIP_FLOATS, at)), at)
    return fetched.value


@emitted
def add_bf16_block(
    e: Emitter, block: Value, steps: Value, x: Value, tokens: Value, sums: Value, ahead: Value, pace: Value
) -> Value:
    fetched = Variable(ahead)
    for numbers, strips in _tiles(e, tokens) if HAS_BF16 else ():
        rows = [x + token * (steps * 4 + OPERAND_TAIL) for token in numbers]
        targets = [[sums + token * STEP_BYTES + strip for strip in strips] for token in numbers]
        totals = [[Variable(e.load(STRIP_FLOATS, at)) for at in row] for row in targets]
        _accumulate(e, _add_bf16, totals, block, strips, rows, steps, fetched, pace)
        for row_targets, row_totals in zip(targets, totals, strict=True):
            for at, total in zip(row_targets, row_totals, strict=True):
                e.store(total.value, at)
    return fetched.value
