"""fp32 arithmetic on float weights stored [inputs, outputs], as GPT-2's `Conv1D` stores them."""

from dataclasses import dataclass

import torch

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
    e: Emitter, float_type: Value, w: Value, w_stride: Value, strip_stride: Value, depth: Value, columns: Value,
    x: Value, x_stride: Value, tokens: Value, y: Value, y_stride: Value, ahead: Value,
) -> None:  # fmt: skip
    """y[tokens, columns] += x[tokens, depth] @ w[depth, columns], while the rows `ahead` below are prefetched."""
    for kind in e.cases(float_type, FLOAT_TYPES.values()):
        for tile, strips in outer_tiles(e, x, x_stride, tokens, y, y_stride, columns // STRIP, adding=True):
            with e.loop(depth) as k:
                addresses = [w + k * w_stride + strip * strip_stride for strip in strips]
                for address in addresses:
                    e.prefetch(address + ahead * w_stride)
                tile.add(k, [load_floats(e, kind, address, STRIP) for address in addresses])
        with e.loop(columns & (STRIP - 1)) as extra, e.loop(tokens) as token:
            column = w + columns // STRIP * strip_stride + extra * FLOAT_BYTES[kind]
            target = y + token * y_stride + ((columns & -STRIP) + extra) * 4
            total = Variable(e.constant(F32, 0.0).spread(1))
            with e.loop(depth) as k:
                weight = load_floats(e, kind, column + k * w_stride, 1)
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
    # In place, few tokens take wide bands, to read memory in long runs, and many keep their sums in the cache.
    width = (job.outputs // team.threads // 64 + 1) * 64 if team.tokens <= _FEW_TOKENS else 128
    stride, strip_stride = job.outputs * size, STRIP * size
    if job.option:
        width, stride, strip_stride = 4 * STRIP, STRIP * size, job.inputs * STRIP * size
    for task in claim(team, (job.outputs + width - 1) // width, 1):
        left = task * width
        w, columns = weights + left // STRIP * strip_stride, min(width, job.outputs - left)
        if job.first_input == 0:
            start_sums(job, y, team.tokens, left, columns)
        for top in range(0, job.inputs, BAND):
            _add_band(
                float_type, w + top * stride, stride, strip_stride, min(BAND, job.inputs - top), columns,
                x + 4 * top, x_stride, team.tokens, y + 4 * left, 4 * job.y_width, BAND // 2 if job.option else BAND,
            )  # fmt: skip


@dataclass(frozen=True)
class ColumnMajor(Format):
    """Slices are runs of whole bands of inputs, and must be multiplied in order.

    Or they are runs of outputs, copied to [strips, inputs, STRIP] so that each strip is one stream. The bits of
    a product are the same either way.
    """

    in_panels: bool = False

    def operand_bytes(self, width: int) -> int:
        return _operand_stride(width)

    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call:
        return _prepare(Preparation(x, operand, width))

    def multiply(self, product: Product, *, independent: bool) -> Call:
        return _multiply(product._replace(option=self.in_panels), independent=independent and product.first_input == 0)


def encode_panels(weights: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Of [outputs, inputs]."""
    panels = torch.nn.functional.pad(weights, (0, 0, 0, -len(weights) % STRIP)).unflatten(0, (-1, STRIP))
    return panels.mT.contiguous().view(torch.uint8).flatten(), FLOAT_TYPES[weights.dtype]
