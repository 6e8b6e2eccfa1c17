"""LoRA's y += x @ down.T @ up, with each token free to choose its own pair of matrices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from compute.memory import float_at, integer_at, set_float
from compute.program import Address, Call, Kernel, Pointer
from compute.rows import add_row, dot_rows
from compute.team import Team, claim

_PIECE = 256  # outputs in a task


class LowRank(NamedTuple):
    down: torch.Tensor  # contiguous fp32 [rank, inputs]
    up: torch.Tensor  # contiguous fp32 [rank, outputs]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Of [tokens, inputs], or of the tokens' ids for an embedding."""
        if x.is_floating_point():
            return x.float() @ self.down.T @ self.up
        return (self.down.T[x, :, None] * self.up).sum(1)  # unlike a product, in the same order for any batch


class _Job(NamedTuple):
    pairs: Address  # int64 [choices, rank | down's address | up's]
    chosen: Address  # int64 [tokens]
    x: Address  # Pointer to fp32 [tokens, inputs]
    y: Address  # Pointer to fp32 [tokens, y_width]
    middle: Address  # fp32 [tokens, most_rank]
    most_rank: int
    inputs: int
    y_width: int
    first_output: int
    outputs: int


@Kernel
def _narrow(job: _Job, team: Team) -> None:
    for task in claim(team, team.tokens * job.most_rank, 4):
        token, row = task // job.most_rank, task % job.most_rank
        pair = job.pairs + 24 * integer_at(job.chosen + 8 * token)
        if row < integer_at(pair):
            x, down = integer_at(job.x) + 4 * token * job.inputs, integer_at(pair + 8) + 4 * row * job.inputs
            set_float(job.middle + 4 * task, dot_rows(x, down, job.inputs))


@Kernel
def _widen(job: _Job, team: Team) -> None:
    for task in claim(team, team.tokens * ((job.outputs + _PIECE - 1) // _PIECE), 1):
        token, left = task % team.tokens, task // team.tokens * _PIECE
        pair = job.pairs + 24 * integer_at(job.chosen + 8 * token)
        y = integer_at(job.y) + 4 * (token * job.y_width + job.first_output + left)
        for row in range(integer_at(pair)):
            up, factor = integer_at(pair + 16) + 4 * (row * job.outputs + left), job.middle + 4 * token * job.most_rank
            add_row(y, up, min(_PIECE, job.outputs - left), float_at(factor + 4 * row))


class LowRankCalls:
    def __init__(self, max_tokens: int) -> None:
        self.chosen = torch.zeros(max_tokens, dtype=torch.int64)  # for each token, its place among a part's pairs
        self._middles: dict[tuple[int, int], torch.Tensor] = {}

    def __call__(
        self, parts: Sequence[tuple[int, Sequence[LowRank | None]]], x: Pointer, inputs: int, y: Pointer
    ) -> list[Call]:
        """Calls to follow a product, whose parts lie side by side in y. Each has its outputs, and its pairs."""
        jobs, first, width = [], 0, sum(outputs for outputs, _ in parts)
        for place, (outputs, pairs) in enumerate(parts):
            table = [(len(p.down), p.down.data_ptr(), p.up.data_ptr()) if p else (0, 0, 0) for p in pairs]
            if rank := max(table)[0]:
                middle = self._middles.setdefault((place, rank), torch.empty(len(self.chosen), rank))
                jobs.append(_Job(torch.tensor(table), self.chosen, x, y, middle, rank, inputs, width, first, outputs))
            first += outputs
        narrowing = [_narrow(job, independent=True) for job in jobs]
        return narrowing + [_widen(job, independent=job is not jobs[0]) for job in jobs]
