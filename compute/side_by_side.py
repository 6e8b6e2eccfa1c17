"""Programs that share no memory, of which a kernel picks some to run. Threads meet only as often as for one of them.

Their table is int64 [1 + programs, 2]. Its head holds how many are entered, and the calls in each. Below that, one
column has every program's address, and the other the numbers of those entered.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from compute.jit import helper
from compute.memory import integer_at, set_integer
from compute.program import ROW_BYTES, Address, Call, Kernel, Paged, Program, reset_row, run_row
from compute.team import Team


@helper
def enter_none(table: int) -> None:
    set_integer(table, 0)


@helper
def enter(table: int, program: int, tokens: int, threads: int) -> None:
    entered = integer_at(table) + 1
    set_integer(table, entered)
    set_integer(table + 16 * entered + 8, program)
    for call in range(integer_at(table + 8)):
        reset_row(integer_at(table + 16 * (1 + program)) + ROW_BYTES * call, threads, tokens)


class _Job(NamedTuple):
    table: Address


@Kernel
def _run(job: _Job, team: Team) -> None:
    for call in range(integer_at(job.table + 8)):
        for place in range(integer_at(job.table)):
            program = integer_at(job.table + 16 * (1 + place) + 8)
            run_row(integer_at(job.table + 16 * (1 + program)) + ROW_BYTES * call, call > 0 and place == 0)


class SideBySide(Paged):
    def __init__(self, programs: Sequence[Program], expect: Callable[[list[int]], None]) -> None:
        """Either all of them page or none does. If they do, `expect` is told which are about to run."""
        self._programs, self._expect = programs, expect
        self._alike = all(program.barriers == programs[0].barriers for program in programs)
        self.table = torch.tensor([(0, len(programs[0].barriers)), *((program.address, 0) for program in programs)])
        if not self._alike:
            self.table[0, 1] = 1  # enough to hold the tokens

    def data_ptr(self) -> int:
        return self.table.data_ptr()

    def call(self) -> Call:
        return _run(_Job(self))

    @property
    def fetch(self) -> Callable[[], None] | None:  # type: ignore[override]
        return None if self._alike and self._programs[0].unbroken else self._run_in_turn

    def _run_in_turn(self) -> None:
        table = self.table.numpy()
        entered, table[0, 0] = table[1 : 1 + table[0, 0], 1].tolist(), 0
        self._expect(entered)
        for program in map(self._programs.__getitem__, entered):
            program.run(program.tokens)
