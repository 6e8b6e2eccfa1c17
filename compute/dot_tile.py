"""The innermost loop for row-major float weights: a few rows times a few tokens, summed in registers.

The order of summation is fixed. A row is cut into sections. Within a section each lane sums its own inputs,
and the lanes are then added to the output one after another. The tile's shape plays no part in that, so a token
gets the same bits alone or in any batch. Exact panels follow the same order, and so give those bits too.
"""

from llvmlite import ir

from compute.emit import F32, FLOATS, I64, WORDS, Emitter, Value, Variable, emitted
from compute.floats import BF16, FLOAT_BYTES, FLOAT_TYPES, load_floats, widen_half
from compute.jit import helper
from compute.target import LANES, TARGET

STEP = 2 * LANES  # inputs per turn of the loop: one vector of 16-bit weights
SECTION = 1024  # inputs at most; a tile's activations then stay in the L1 cache
TILE_TOKENS = 6 if TARGET.registers >= 32 else 4


@helper
def section_size(width: int) -> int:
    """Whole steps, and as even as that allows. The last section may be shorter."""
    sections = (width + SECTION - 1) // SECTION
    return (width + sections * STEP - 1) // (sections * STEP) * STEP


def tile_rows(tokens: int) -> int:
    """The most rows whose sums, weights and one vector of activations fit the registers."""
    return next(rows for rows in (4, 3) if rows * (tokens + 1) < TARGET.registers)


def _weights(e: Emitter, float_type: int, row: Value, k: Value, half: int) -> Value:
    if float_type == BF16:
        return widen_half(e.load(WORDS, row + k * 2), half)
    return load_floats(e, float_type, row + (k + half * LANES) * FLOAT_BYTES[float_type])


@emitted
def dot_tiles(
    e: Emitter, float_type: Value, w: Value, w_stride: Value, rows: Value, x: Value, x_stride: Value,
    tokens: Value, depth: Value, y: Value, y_stride: Value, ahead: Value, pace: Value,
) -> Value:  # fmt: skip
    """y[tokens, rows] += x[tokens, depth] @ w[rows, depth].T, for one section and at most TILE_TOKENS tokens.

    Meanwhile it prefetches from `ahead`, at `pace` bytes per row and step, and returns how far it got.
    """
    fetched = Variable(ahead)
    for kind in e.cases(float_type, FLOAT_TYPES.values()):
        for width in e.cases(tokens, range(1, TILE_TOKENS + 1)):
            height = tile_rows(width)
            with e.loop(rows, height) as top:
                # Rows past the last one repeat it, which needs no code of its own.
                starts = [w + (top + r).at_most(rows - 1) * w_stride for r in range(height)]
                # Loading a row again for its second half is cheaper than the register that would hold it.
                halves = [starts, [start.afresh() for start in starts] if kind == BF16 else starts]
                sums = [[Variable(e.constant(FLOATS, 0.0)) for _ in starts] for _ in range(width)]
                with e.loop(depth, STEP) as k:
                    for line in range(0, height * STEP * FLOAT_BYTES[kind], 64):
                        e.prefetch(fetched.value + line)
                    fetched.value += pace * height
                    for half, addresses in enumerate(halves):
                        weights = [_weights(e, kind, address, k, half) for address in addresses]
                        for token, token_sums in enumerate(sums):
                            values = e.load(FLOATS, x + x_stride * token + (k + half * LANES) * 4)
                            for weight, total in zip(weights, token_sums, strict=True):
                                total.value = e.multiply_add(weight, values, total.value)
                _add_lanes(e, sums, [y + y_stride * token + top * 4 for token in range(width)], rows - top)
    return fetched.value


def _add_lanes(e: Emitter, sums: list[list[Variable]], targets: list[Value], rows: Value) -> None:
    """Add the lanes of each token's sums to its outputs. Transposing lets one addition serve several tokens."""
    outputs, together = ir.VectorType(F32, 4), LANES // 4
    wanted = e.constant(ir.VectorType(I64, 4), [0, 1, 2, 3]) < rows.at_most(len(sums[0]))
    for first in range(0, len(sums), together):
        tokens = [min(token, len(sums) - 1) for token in range(first, first + together)]
        lanes = [sums[token][min(row, len(sums[0]) - 1)].value for token in tokens for row in range(4)]
        for _ in range(LANES.bit_length() - 1):
            pairs = list(zip(lanes[::2], lanes[1::2], strict=True))
            lanes = [a.pick(range(odd, 2 * LANES, 2), b) for odd in (0, 1) for a, b in pairs]
        totals = sum(lanes, Value.join([e.load_where(wanted, outputs, targets[token]) for token in tokens]))
        for place, target in enumerate(targets[first : first + together]):
            e.store_where(wanted, totals.pick(range(4 * place, 4 * place + 4)), target)
