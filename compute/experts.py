"""A layer's gated experts: each token's few, computed side by side and then weighed together.

A route is one token's way through one expert. Each has a row in the workspace, and an expert's rows are together.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from compute.jit import helper
from compute.layer_parts import Activation, activate
from compute.matrix import Matrix, operand_floats, project
from compute.memory import clear_bytes, copy_bytes, float_at, integer_at, set_integer
from compute.program import Address, Call, Kernel, Pointer, Program
from compute.rows import add_row
from compute.side_by_side import SideBySide, enter, enter_none
from compute.team import Team, claim

_BUFFERS = 4  # a route's input (and then its output), operand, gate and up, and activation


class _Routes(NamedTuple):
    x: Address  # Pointer to fp32 [tokens, width]
    y: Address  # Pointer to the same shape; may be x
    chosen: Address  # Pointer to int64 [tokens, routed]
    shares: Address  # Pointer to fp32 [tokens, routed]
    workspace: Address  # Pointer to each buffer's rows in turn, then `_route_rows`
    strides: Address  # int64 [_BUFFERS]: bytes in a row
    cells: Address  # int64 [experts, _BUFFERS]: where each expert's rows start
    counts: Address  # int64 [experts]
    programs: Address
    route_bytes: int  # in all the buffers
    experts: int
    routed: int
    width: int


@helper
def _count_one(counts: int, expert: int) -> int:
    """Returns the count before."""
    before = integer_at(counts + 8 * expert)
    set_integer(counts + 8 * expert, before + 1)
    return int(before)


@helper
def _place(job: _Routes, expert: int, first_row: int, routes: int) -> None:
    start = integer_at(job.workspace)
    for buffer in range(_BUFFERS):
        stride = integer_at(job.strides + 8 * buffer)
        set_integer(job.cells + 8 * (expert * _BUFFERS + buffer), start + first_row * stride)
        start += routes * stride


@helper
def _route_rows(job: _Routes, tokens: int) -> int:
    """The address of int64 [tokens, routed]: the address of each route's input."""
    return int(integer_at(job.workspace) + tokens * job.routed * job.route_bytes)


@Kernel
def _sort(job: _Routes, team: Team) -> None:
    routes, chosen, rows = team.tokens * job.routed, integer_at(job.chosen), _route_rows(job, team.tokens)
    for _ in claim(team, 1, 1):
        clear_bytes(job.counts, 8 * job.experts)
        for route in range(routes):
            set_integer(rows + 8 * route, _count_one(job.counts, integer_at(chosen + 8 * route)))
        enter_none(job.programs)
        first_row = 0
        for expert in range(job.experts):
            count = integer_at(job.counts + 8 * expert)
            if count:
                enter(job.programs, expert, count, team.threads)
                _place(job, expert, first_row, routes)
            first_row += count
        for route in range(routes):
            inputs = integer_at(job.cells + 8 * _BUFFERS * integer_at(chosen + 8 * route))
            set_integer(rows + 8 * route, inputs + 4 * job.width * integer_at(rows + 8 * route))


@Kernel
def _spread(job: _Routes, team: Team) -> None:
    rows = _route_rows(job, team.tokens)
    for route in claim(team, team.tokens * job.routed, 1):
        token = integer_at(job.x) + 4 * job.width * (route // job.routed)
        copy_bytes(integer_at(rows + 8 * route), token, 4 * job.width)


@Kernel
def _weigh(job: _Routes, team: Team) -> None:
    rows = _route_rows(job, team.tokens)
    for token in claim(team, team.tokens, 1):
        total = integer_at(job.y) + 4 * job.width * token
        clear_bytes(total, 4 * job.width)
        for route in range(token * job.routed, (token + 1) * job.routed):
            add_row(total, integer_at(rows + 8 * route), job.width, float_at(integer_at(job.shares) + 4 * route))


def _strides(width: int, inner: int) -> list[int]:
    operand = operand_floats(max(width, inner))
    return [4 * width, 4 * (operand + -operand % 16), 8 * inner, 4 * inner]


def route_floats(width: int, inner: int) -> int:
    """The size of the workspace, for each route."""
    return sum(_strides(width, inner)) // 4 + 2


class Experts:
    def __init__(
        self,
        matrices: Sequence[Sequence[Matrix]],
        activation: tuple[float, float],
        expect: Callable[[list[int]], None],
    ) -> None:
        """For each expert its gate and up, as one, and its down. `expect` hears of those about to be paged in."""
        self._width, inner_width = (matrix.inputs for matrix in matrices[0])
        self._strides = torch.tensor(_strides(self._width, inner_width))
        self._cells = torch.zeros(len(matrices), _BUFFERS, dtype=torch.int64)
        programs = []
        for (up, down), cells in zip(matrices, self._cells.numpy(), strict=True):
            rows, operands, wide, inner = map(Pointer, cells[:, None])
            gating = activate(Activation(wide, inner, down.inputs, True, *activation))
            calls = [*project([up], rows, operands, wide), gating, *project([down], inner, operands, rows)]
            programs.append(Program(calls))
        self._programs = SideBySide(programs, expect)

    def calls(
        self, x: Pointer, y: Pointer, chosen: Pointer, shares: Pointer, workspace: Pointer, routed: int
    ) -> list[Call]:
        count = len(self._cells)
        job = _Routes(
            x, y, chosen, shares, workspace, self._strides, self._cells, torch.zeros(count, dtype=torch.int64),
            self._programs.table, int(self._strides.sum()), count, routed, self._width,
        )  # fmt: skip
        return [_sort(job), _spread(job), self._programs.call(), _weigh(job)]
