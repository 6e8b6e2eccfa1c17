"""The innermost loop for row-major float weights: a few rows times a few tokens, summed in registers.

Each output is summed lane by lane along its row, and the lanes are then added in one fixed order.
The tile's shape plays no part in that, so a token gets the same bits alone or in any batch.
"""

from compute.emit import F32, FLOATS, WORDS, Emitter, Value, Variable, emitted
from compute.floats import BF16, FLOAT_BYTES, FP16, FP32, load_floats
from compute.target import LANES, TARGET

STEP = 2 * LANES  # inputs per turn of the loop: one vector of 16-bit weights
TILE_TOKENS = 6 if TARGET.registers >= 32 else 4


def tile_rows(tokens: int) -> int:
    """The most rows whose sums, weights and one vector of activations fit the registers."""
    return next(rows for rows in (6, 4, 3) if rows * (tokens + 1) < TARGET.registers)


def _weights(e: Emitter, float_type: int, row: Value, k: Value, half: int) -> Value:
    if float_type != BF16:
        return load_floats(e, float_type, row + (k + half * LANES) * FLOAT_BYTES[float_type])
    # A word holds two bf16s, so widening is one shift for the even inputs and one mask for the odd.
    pairs = e.load(WORDS, row + k * 2)
    return (pairs & -0x10000 if half else pairs << 16).view(FLOATS)


@emitted
def dot_tiles(
    e: Emitter,
    float_type: Value,
    w: Value,
    w_stride: Value,
    rows: Value,
    x: Value,
    x_stride: Value,
    tokens: Value,
    depth: Value,
    y: Value,
    y_stride: Value,
    ahead: Value,
    pace: Value,
) -> Value:
    """y[tokens, rows] += x[tokens, depth] @ w[rows, depth].T, for at most TILE_TOKENS tokens.

    Meanwhile it prefetches from `ahead`, at `pace` bytes per row and step, and returns how far it got.
    """
    fetched = Variable(ahead)
    for kind in e.cases(float_type, (FP32, FP16, BF16)):
        for width in e.cases(tokens, range(1, TILE_TOKENS + 1)):
            height = tile_rows(width)
            with e.loop(rows, height) as top:
                # Rows past the last one repeat it, which needs no code of its own.
                row_numbers = [(top + r).at_most(rows - 1) for r in range(height)]
                starts = [w + number * w_stride for number in row_numbers]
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
                for token, token_sums in enumerate(sums):
                    _add_to([y + y_stride * token + number * 4 for number in row_numbers], token_sums, e)
    return fetched.value


def _add_to(targets: list[Value], sums: list[Variable], e: Emitter) -> None:
    # All loads come before all stores, because a repeated row has the same target twice.
    totals = [e.load(F32, at) + total.value.fold(Value.__add__) for at, total in zip(targets, sums, strict=True)]
    for target, total in zip(targets, totals, strict=True):
        e.store(total, target)
