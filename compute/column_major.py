"""fp32 arithmetic on float weights stored [inputs, outputs], as GPT-2's `Conv1D` stores them."""

from dataclasses import dataclass

from compute.emit import F32, Emitter, Value, Variable, emitted
from compute.floats import FLOAT_BYTES, FLOAT_TYPES, load_floats
from compute.jit import helper
from compute.matrix import Format, Preparation, Product, start_sums
from compute.memory import copy_bytes, integer_at
from compute.outer_tile import STRIP, outer_tiles
from compute.program import Call, Kernel, Pointer
from compute.team import Team, claim

BAND = 32  # inputs summed by themselves before they join the total, which keeps rounding errors small
_FEW_TOKENS = 8  # up to here the time goes in reading the weights


@emitted
def _add_band(
    e: Emitter, float_type: Value, w: Value, w_stride: Value, depth: Value, columns: Value,
    x: Value, x_stride: Value, tokens: Value, y: Value, y_stride: Value,
) -> None:  # fmt: skip
    """y[tokens, columns] += x[tokens, depth] @ w[depth, columns], while the band below is prefetched."""
    for kind in e.cases(float_type, FLOAT_TYPES.values()):
        size = FLOAT_BYTES[kind]
        for tile, strips in outer_tiles(e, x, x_stride, tokens, y, y_stride, columns // STRIP, adding=True):
            with e.loop(depth) as k:
                addresses = [w + k * w_stride + strip * (STRIP * size) for strip in strips]
                for address in addresses[:: 4 // size]:
                    e.prefetch(address + depth * w_stride)
                tile.add(k, [load_floats(e, kind, address, STRIP) for address in addresses])
        with e.loop(columns & (STRIP - 1)) as extra, e.loop(tokens) as token:
            column = (columns & -STRIP) + extra
            total, target = Variable(e.constant(F32, 0.0).spread(1)), y + token * y_stride + column * 4
            with e.loop(depth) as k:
                weight = load_floats(e, kind, w + k * w_stride + column * size, 1)
                total.value = e.multiply_add(weight, e.load(F32, x + token * x_stride + k * 4), total.value)
            e.store(total.value + e.load(F32, target), target)


@helper
def _operand_stride(width: int) -> int:
    return 4 * width + 64


@Kernel
def _prepare(job: Preparation, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        row = integer_at(job.operand) + token * _operand_stride(job.width)
        copy_bytes(row, integer_at(job.x) + 4 * token * job.width, 4 * job.width)


@Kernel
def _multiply(job: Product, team: Team) -> None:
    weights, float_type = integer_at(job.placement), integer_at(job.placement + 8)
    size, x_stride = FLOAT_BYTES[float_type], _operand_stride(job.x_width)
    x, y = integer_at(job.operand) + 4 * job.first_input, integer_at(job.y) + 4 * job.first_output
    # Few tokens: wide bands read memory in long runs. Many: narrow ones keep their sums in the cache.
    width = (job.outputs // team.threads // 64 + 1) * 64 if team.tokens <= _FEW_TOKENS else 128
    for task in claim(team, (job.outputs + width - 1) // width, 1):
        left = task * width
        columns = min(width, job.outputs - left)
        if job.first_input == 0:
            start_sums(job, y, team.tokens, left, columns)
        for top in range(0, job.inputs, BAND):
            w, depth = weights + (top * job.outputs + left) * size, min(BAND, job.inputs - top)
            _add_band(
                float_type, w, job.outputs * size, depth, columns,
                x + 4 * top, x_stride, team.tokens, y + 4 * left, 4 * job.y_width,
            )  # fmt: skip


@dataclass(frozen=True)
class ColumnMajor(Format):
    """Slices are runs of whole bands of inputs, and must be multiplied in order."""

    def operand_bytes(self, width: int) -> int:
        return _operand_stride(width)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return _prepare(Preparation(x, operand, width))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product, independent=independent and product.first_input == 0)
