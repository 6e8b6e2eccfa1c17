"""fp32 arithmetic on float weights stored [outputs, inputs], as `nn.Linear` stores them."""

from dataclasses import dataclass

from compute.dot_tile import SECTION, STEP, TILE_TOKENS, dot_tiles, section_size, tile_rows
from compute.emit import FLOATS, Emitter, Value, emitted
from compute.floats import BF16, FLOAT_BYTES
from compute.jit import helper
from compute.matrix import Format, Preparation, Product, start_sums
from compute.memory import clear_bytes, copy_bytes, integer_at, scratch
from compute.program import Call, Kernel, Pointer
from compute.target import LANES
from compute.team import Team, claim

_PANEL = 48  # rows that stay in the L2 cache while all tokens pass over them
_TILE_ROWS = tuple(tile_rows(tokens) for tokens in range(1, TILE_TOKENS + 1))
_panel_scratch = scratch(_PANEL * 4 * SECTION)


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
def _multiply_panel(job: Product, tokens: int, top: int, rows: int) -> None:
    weights, float_type = integer_at(job.placement), integer_at(job.placement + 8)
    size, section, spare = FLOAT_BYTES[float_type], section_size(job.inputs), _panel_scratch()
    x, x_stride = integer_at(job.operand), _operand_stride(job.inputs)
    y = integer_at(job.y) + 4 * job.first_output
    start_sums(job, y, tokens, top, rows)

    # The next panel is prefetched evenly over the work on this one, so memory and arithmetic overlap.
    passes = (tokens + TILE_TOKENS - 1) // TILE_TOKENS
    ahead, pace = weights + (top + rows) * job.inputs * size, (STEP * size + passes - 1) // passes
    for left in range(0, job.inputs, section):
        depth = min(section, job.inputs - left)
        w, w_stride = weights + (top * job.inputs + left) * size, job.inputs * size
        if depth % STEP:  # a ragged end is copied, and padded with zeros to whole steps
            for r in range(rows):
                copy_bytes(spare + r * 4 * SECTION, w + r * w_stride, depth * size)
                clear_bytes(spare + r * 4 * SECTION + depth * size, (-depth % STEP) * size)
            w, w_stride = spare, 4 * SECTION
        for token in range(0, tokens, TILE_TOKENS):
            xs, ys = x + token * x_stride + 4 * left, y + 4 * (token * job.y_width + top)
            count, y_stride = min(TILE_TOKENS, tokens - token), 4 * job.y_width
            ahead = dot_tiles(float_type, w, w_stride, rows, xs, x_stride, count, depth, ys, y_stride, ahead, pace)


@Kernel
def _multiply(job: Product, team: Team) -> None:
    # With one pass over the weights nothing is reused, and a panel is a single tile.
    height = _TILE_ROWS[team.tokens - 1] if team.tokens <= TILE_TOKENS else _PANEL
    for panel in claim(team, (job.outputs + height - 1) // height, 1):
        _multiply_panel(job, team.tokens, panel * height, min(height, job.outputs - panel * height))


@dataclass(frozen=True)
class RowMajor(Format):
    """Slices are runs of whole rows."""

    float_type: int

    def operand_bytes(self, width: int) -> int:
        return _operand_stride(width)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return _prepare(Preparation(x, operand, width, self.float_type))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product, independent=independent)
