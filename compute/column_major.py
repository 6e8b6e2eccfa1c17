"""fp32 arithmetic on float weights stored [inputs, outputs], as GPT-2's `Conv1D` stores them."""

from dataclasses import dataclass

from compute.emit import F32, Emitter, Value, Variable, emitted
from compute.floats import FLOAT_BYTES, FLOAT_TYPES, load_floats
from compute.jit import helper
from compute.matrix import Format, Preparation, Product, start_sums
from compute.memory import clear_bytes, copy_bytes, integer_at, scratch
from compute.outer_tile import STRIP, Mode, outer_tiles
from compute.program import Call, Kernel, Pointer
from compute.rows import add_row
from compute.team import Team, claim

BAND = 32  # inputs summed by themselves before they join the total, which keeps rounding errors small
_FEW_TOKENS = 6  # one tile, up to which the time goes in reading the weights
_STREAMS = 8  # rows that the processor follows at once without losing speed
_WIDE, _NARROW = 2048, 128  # outputs in a task, at most
_COPY_STRIDE = 4 * _NARROW + 64  # the extra cache line keeps rows from falling into the same cache sets
_sums_scratch, _copy_scratch = scratch(_FEW_TOKENS * 4 * _WIDE), scratch(BAND * _COPY_STRIDE)


def _sum_rows(
    mode: Mode, e: Emitter, float_type: Value, w: Value, w_stride: Value, depth: Value, columns: Value,
    x: Value, x_stride: Value, tokens: Value, y: Value, y_stride: Value, ahead: Value, ahead_stride: Value,
) -> None:  # fmt: skip
    """y[tokens, columns] += x[tokens, depth] @ w[depth, columns], while as many rows at `ahead` are prefetched."""
    for kind in e.cases(float_type, FLOAT_TYPES.values()):
        size = FLOAT_BYTES[kind]
        for tile, strips in outer_tiles(e, x, x_stride, tokens, y, y_stride, columns // STRIP, mode):
            with e.loop(depth) as k:
                for strip in strips[:: 4 // size]:
                    e.prefetch(ahead + k * ahead_stride + strip * (STRIP * size))
                tile.add(k, [load_floats(e, kind, w + k * w_stride + s * (STRIP * size), STRIP) for s in strips])
        with e.loop(columns & (STRIP - 1)) as extra, e.loop(tokens) as token:
            column = (columns & -STRIP) + extra
            target = y + token * y_stride + column * 4
            total = Variable((e.load(F32, target) if mode == "continue" else e.constant(F32, 0.0)).spread(1))
            with e.loop(depth) as k:
                weight = load_floats(e, kind, w + k * w_stride + column * size, 1)
                total.value = e.multiply_add(weight, e.load(F32, x + token * x_stride + k * 4), total.value)
            e.store(total.value if mode == "continue" else total.value + e.load(F32, target), target)


@emitted
def _add_rows(e: Emitter, *arguments: Value) -> None:
    _sum_rows("add", e, *arguments)


@emitted
def _continue_rows(e: Emitter, *arguments: Value) -> None:
    _sum_rows("continue", e, *arguments)


@helper
def _operand_stride(width: int) -> int:
    return 4 * width + 64


@Kernel
def _prepare(job: Preparation, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        row = integer_at(job.operand) + token * _operand_stride(job.width)
        copy_bytes(row, integer_at(job.x) + 4 * token * job.width, 4 * job.width)


@helper
def _stream_band(job: Product, w: int, depth: int, columns: int, x: int, tokens: int, y: int) -> None:
    """For few tokens: the weights are read once, along their rows."""
    float_type, sums, x_stride = integer_at(job.placement + 8), _sums_scratch(), _operand_stride(job.x_width)
    stride = job.outputs * FLOAT_BYTES[float_type]
    clear_bytes(sums, 4 * tokens * columns)
    for top in range(0, depth, _STREAMS):
        rows = w + top * stride
        _continue_rows(
            float_type, rows, stride, min(_STREAMS, depth - top), columns,
            x + 4 * top, x_stride, tokens, sums, 4 * columns, rows + _STREAMS * stride, stride,
        )  # fmt: skip
    for token in range(tokens):
        add_row(y + 4 * token * job.y_width, sums + 4 * token * columns, columns, 1.0)


@helper
def _reuse_band(job: Product, w: int, depth: int, columns: int, x: int, tokens: int, y: int) -> None:
    """For many tokens: they all pass over a copy of the weights, which stays in the cache."""
    float_type, copy = integer_at(job.placement + 8), _copy_scratch()
    size = FLOAT_BYTES[float_type]
    for row in range(depth):
        copy_bytes(copy + row * _COPY_STRIDE, w + row * job.outputs * size, columns * size)
    _add_rows(
        float_type, copy, _COPY_STRIDE, depth, columns,
        x, _operand_stride(job.x_width), tokens, y, 4 * job.y_width, w + depth * job.outputs * size, job.outputs * size,
    )  # fmt: skip


@Kernel
def _multiply(job: Product, team: Team) -> None:
    weights, size = integer_at(job.placement), FLOAT_BYTES[integer_at(job.placement + 8)]
    x, y = integer_at(job.operand) + 4 * job.first_input, integer_at(job.y) + 4 * job.first_output
    few, width = team.tokens <= _FEW_TOKENS, _NARROW
    if few:
        tasks = team.threads * ((job.outputs - 1) // (team.threads * _WIDE) + 1)
        width = ((job.outputs - 1) // (tasks * 64) + 1) * 64
    for task in claim(team, (job.outputs + width - 1) // width, 1):
        left = task * width
        columns = min(width, job.outputs - left)
        if job.first_input == 0:
            start_sums(job, y, team.tokens, left, columns)
        for top in range(0, job.inputs, BAND):
            w, depth = weights + (top * job.outputs + left) * size, min(BAND, job.inputs - top)
            if few:
                _stream_band(job, w, depth, columns, x + 4 * top, team.tokens, y + 4 * left)
            else:
                _reuse_band(job, w, depth, columns, x + 4 * top, team.tokens, y + 4 * left)


@dataclass(frozen=True)
class ColumnMajor(Format):
    """Slices are runs of whole bands of inputs, and must be multiplied in order."""

    def operand_bytes(self, width: int) -> int:
        return _operand_stride(width)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return _prepare(Preparation(x, operand, width))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product, independent=independent and product.first_input == 0)
