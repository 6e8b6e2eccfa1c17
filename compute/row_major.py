"""fp32 arithmetic on float weights stored [outputs, inputs], as `nn.Linear` stores them."""

from dataclasses import dataclass

from compute.dot_tile import STEP, TILE_TOKENS, dot_tiles, tile_rows
from compute.emit import FLOATS, Emitter, Value, emitted
from compute.floats import BF16, FLOAT_BYTES
from compute.jit import helper
from compute.matrix import Format, Preparation, Product, start_sums
from compute.memory import clear_bytes, copy_bytes, integer_at, scratch
from compute.packed12 import GROUP, PACKED12, unpack_row
from compute.program import Call, Kernel, Pointer
from compute.target import LANES
from compute.team import Team, claim

DEPTH = 1024  # inputs summed before a result is added to y; a tile's activations then stay in the L1 cache
PANEL = 48  # rows that stay in the L2 cache while all tokens pass over them
_TILE_ROWS = tuple(tile_rows(tokens) for tokens in range(1, TILE_TOKENS + 1))
_panel_scratch = scratch(PANEL * (4 * DEPTH + 64))


@helper
def _operand_stride(width: int) -> int:
    # The extra cache line keeps tokens from falling into the same cache sets.
    return 4 * ((width + 31) // 32 * 32) + 64


@emitted
def _evens_then_odds(e: Emitter, x: Value, count: Value) -> None:
    with e.loop(count, STEP) as k:
        first, second = (e.load(FLOATS, x + (k + half * LANES) * 4) for half in range(2))
        for half in range(2):
            e.store(first.pick(range(half, STEP, 2), second), x + (k + half * LANES) * 4)


@Kernel
def _prepare(job: Preparation, team: Team) -> None:
    stride = _operand_stride(job.width)
    for token in claim(team, team.tokens, 1):
        row = integer_at(job.operand) + token * stride
        copy_bytes(row, integer_at(job.x) + 4 * token * job.width, 4 * job.width)
        clear_bytes(row + 4 * job.width, stride - 4 * job.width)
        if job.option == BF16:
            _evens_then_odds(row, job.width)


@helper
def _multiply_panel(job: Product, tokens: int, top: int, rows: int, spare: int) -> None:
    weights, encoding = integer_at(job.placement), integer_at(job.placement + 8)
    float_type = BF16 if encoding == PACKED12 else encoding
    size = FLOAT_BYTES[float_type]
    x, x_stride = integer_at(job.operand), _operand_stride(job.inputs)
    y = integer_at(job.y) + 4 * job.first_output
    start_sums(job, y, tokens, top, rows)

    # The next panel is prefetched evenly over the work on this one, so memory and arithmetic overlap.
    passes = (tokens + TILE_TOKENS - 1) // TILE_TOKENS
    if encoding == PACKED12:
        ahead, pace = weights + (top + rows) * job.inputs * 3 // 2, (STEP * 3 // 4 + passes - 1) // passes
    else:
        ahead, pace = weights + (top + rows) * job.inputs * size, (STEP * size + passes - 1) // passes

    for left in range(0, job.inputs, DEPTH):
        depth = min(DEPTH, job.inputs - left)
        w, w_stride = spare, size * DEPTH + 64
        if encoding == PACKED12:
            for r in range(rows):
                target = w + r * w_stride
                ahead = unpack_row(
                    weights, job.outputs, job.inputs, top + r, left, depth, target, ahead, GROUP * 3 // 4
                )
        elif depth % STEP:  # a ragged end is copied, and padded with zeros to whole steps
            for r in range(rows):
                copy_bytes(w + r * w_stride, weights + ((top + r) * job.inputs + left) * size, depth * size)
                clear_bytes(w + r * w_stride + depth * size, (-depth % STEP) * size)
        else:
            w, w_stride = weights + (top * job.inputs + left) * size, job.inputs * size
        for token in range(0, tokens, TILE_TOKENS):
            xs, ys = x + token * x_stride + 4 * left, y + 4 * (token * job.y_width + top)
            count = min(TILE_TOKENS, tokens - token)
            ahead = dot_tiles(
                float_type, w, w_stride, rows, xs, x_stride, count, depth, ys, 4 * job.y_width, ahead, pace
            )


@Kernel
def _multiply(job: Product, team: Team) -> None:
    spare = _panel_scratch()
    # With one pass over the weights nothing is reused, and a panel is a single tile.
    height = _TILE_ROWS[team.tokens - 1] if team.tokens <= TILE_TOKENS else PANEL
    for panel in claim(team, (job.outputs + height - 1) // height, max(1, 12 // height)):
        _multiply_panel(job, team.tokens, panel * height, min(height, job.outputs - panel * height), spare)


@dataclass(frozen=True)
class RowMajor(Format):
    """Slices are runs of whole rows. Those of a bf16 matrix may be encoded as PACKED12, with the same result."""

    float_type: int

    def operand_bytes(self, width: int) -> int:
        return _operand_stride(width)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return _prepare(Preparation(x, operand, width, self.float_type))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product, independent=independent)
