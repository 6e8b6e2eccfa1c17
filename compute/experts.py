"""A layer's gated experts: each token's few, computed side by side and then weighed together."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from compute.layer_parts import Activation, activate
from compute.matrix import Matrix, project
from compute.memory import clear_bytes, copy_bytes, float_at, integer_at
from compute.program import Address, Kernel, Pointer, Program, run_side_by_side
from compute.rows import add_row
from compute.team import Team, claim


class _Routes(NamedTuple):
    """A route is one token's way through one expert. Each has a row, and an expert's rows are together."""

    tokens: Address  # Pointer to fp32 [tokens, width]
    rows: Address  # Pointer to fp32 [routes, width]
    places: Address  # Pointer to int64 [tokens, routed]: each route's row
    shares: Address  # Pointer to fp32 [tokens, routed]
    routed: int
    width: int


@Kernel
def _spread(job: _Routes, team: Team) -> None:
    for route in claim(team, team.tokens * job.routed, 1):
        row = integer_at(job.rows) + 4 * job.width * integer_at(integer_at(job.places) + 8 * route)
        copy_bytes(row, integer_at(job.tokens) + 4 * job.width * (route // job.routed), 4 * job.width)


@Kernel
def _weigh(job: _Routes, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        total = integer_at(job.tokens) + 4 * job.width * token
        clear_bytes(total, 4 * job.width)
        for route in range(token * job.routed, (token + 1) * job.routed):
            row = integer_at(job.rows) + 4 * job.width * integer_at(integer_at(job.places) + 8 * route)
            add_row(total, row, job.width, float_at(integer_at(job.shares) + 4 * route))


class Experts:
    def __init__(
        self, matrices: Callable[[int], tuple[Matrix, Matrix]], count: int, routed: int, activation: tuple[float, float]
    ) -> None:
        """`matrices` gives an expert's gate and up, as one, and its down."""
        self._matrices, self._activation = matrices, activation
        up, down = matrices(0)
        operand = max(matrix.format.operand_bytes(matrix.inputs) for matrix in (up, down))
        # Bytes of a route's input (and then its output), operand, gate and up, and activation.
        self._strides = np.array([4 * up.inputs, operand + -operand % 64, 4 * up.outputs, 4 * down.inputs])
        self._cells = np.zeros((count, len(self._strides)), np.int64)  # where each expert's rows start in those
        self._pointers = Pointer(), Pointer(), Pointer(), Pointer()
        routes = _Routes(*self._pointers, routed, up.inputs)
        self._spread, self._weigh = Program([_spread(routes)]), Program([_weigh(routes)])
        self._program = cache(self._build)

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """For fp32 x[tokens, width], and each token's experts and their shares, [tokens, routed]."""
        experts = chosen.numpy().ravel()
        counts, places = np.bincount(experts), experts.argsort(kind="stable").argsort()
        used, starts = counts.nonzero()[0], counts.cumsum() - counts
        buffers = [torch.empty(len(experts) * stride, dtype=torch.uint8) for stride in self._strides.tolist()]
        self._cells[: len(counts)] = starts[:, None] * self._strides + [buffer.data_ptr() for buffer in buffers]
        targets = x.contiguous(), buffers[0], torch.from_numpy(places), shares.float().contiguous()
        for pointer, target in zip(self._pointers, targets, strict=True):
            pointer.aim(target)
        self._spread.run(len(x))
        run_side_by_side(list(map(self._program, used.tolist())), counts[used])
        self._pointers[0].aim(y := torch.empty(x.shape))
        self._weigh.run(len(x))
        for pointer in self._pointers:
            pointer.aim(None)
        return y

    def _build(self, expert: int) -> Program:
        (up, down), (rows, operand, wide, inner) = self._matrices(expert), map(Pointer, self._cells[expert, :, None])
        activation = activate(Activation(wide, inner, down.inputs, True, *self._activation))
        return Program([*project([up], rows, operand, wide), activation, *project([down], inner, operand, rows)])
