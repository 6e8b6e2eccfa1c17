"""Kernels, and programs: lists of kernel calls that all threads run through without returning to Python.

A kernel is `function(job, team)`. The job is a named tuple of its fixed arguments. What changes from
run to run is reached through a `Pointer`, so a program is built once and run at every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Generic, TypeAlias, TypeVar, get_type_hints

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from compute.emit import I64, Emitter, Value, emitted
from compute.jit import compile_function, helper
from compute.memory import integer_at, set_integer
from compute.team import Team
from compute.threads import BARRIER, run_on_threads

Job = TypeVar("Job", bound=tuple[Any, ...])

# A job's field that is given anything with `data_ptr()`, or None. The kernel sees the address, or 0.
Address: TypeAlias = Any


class Pointer:
    """An address that may change between runs. A kernel follows it with `integer_at`."""

    def __init__(self, cell: np.ndarray | None = None) -> None:
        """Whoever gives the cell may write addresses to it."""
        self._cell = np.zeros(1, np.int64) if cell is None else cell
        self._target: torch.Tensor | None = None

    def data_ptr(self) -> int:
        return self._cell.ctypes.data

    def aim(self, target: torch.Tensor | None) -> None:
        """Point at a contiguous tensor, and keep it alive."""
        self._target = target
        self._cell[0] = 0 if target is None else target.data_ptr()


class Paged:
    """A job's field whose bytes may be away. `fetch`, where set, brings them in until the next such fetch."""

    fetch: Callable[[], object] | None = None


def record_type(fields: type) -> np.dtype[np.void]:
    kinds = [(name, "f4" if kind is float else "i8") for name, kind in get_type_hints(fields).items()]
    return np.dtype(kinds, align=True)


def as_record(job: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.data_ptr() if hasattr(value, "data_ptr") else value or 0 for value in job)


@dataclass(frozen=True)
class Call:
    entry: int
    record: np.ndarray
    job: tuple[Any, ...]  # keeps alive what the record points at
    independent: bool  # whether threads may enter before the previous call has ended


class Kernel(Generic[Job]):
    """Decorates a kernel. It is compiled, or read from the cache, on first use."""

    def __init__(self, function: Callable[[Job, Team], None]) -> None:
        self._function = function
        self._record = record_type(get_type_hints(function)["job"])

    @cached_property
    def compiled(self) -> Any:
        return compile_function(self._function, numba.from_dtype(self._record), numba.from_dtype(record_type(Team)))

    def __call__(self, job: Job, *, independent: bool = False) -> Call:
        return Call(self.compiled.address, np.array(as_record(job), self._record), job, independent)

    def over(self, capacity: int) -> Call:
        """A call on a table of jobs that the caller fills in. The kernel gets the first, and the rest by `job_at`."""
        return Call(self.compiled.address, np.zeros(capacity, self._record), (), False)


def _job_at(_typing: Any, first: Any, _index: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], I64(first.size))
        return builder.inttoptr(builder.add(builder.ptrtoint(arguments[0], I64), offset), arguments[0].type)

    return first(first, numba.int64), generate


job_at: Callable[[Job, int], Job] = intrinsic(_job_at)


@emitted
def _invoke(e: Emitter, function: Value, first: Value, second: Value) -> None:
    e.invoke(function, first, second)


# A program is a table of 64-bit integers with a row per call. A row fills a cache line and starts with its Team.
_CLAIMED, _THREADS, _TOKENS, _MEETS, _ENTRY, _JOB, _BARRIER, _STOP = range(8)
ROW_BYTES = 64


@helper
def reset_row(row: int, threads: int, tokens: int) -> None:
    for column, value in ((_CLAIMED, 0), (_THREADS, threads), (_TOKENS, tokens), (_MEETS, 0)):
        set_integer(row + 8 * column, value)


@helper
def run_row(row: int, may_wait: bool) -> None:
    barrier = integer_at(row + 8 * _BARRIER)
    if may_wait and barrier:
        _invoke(barrier, 0, 0)
    _invoke(integer_at(row + 8 * _ENTRY), integer_at(row + 8 * _JOB), row)


def _run_rows(first: int) -> None:
    for row in range(first, integer_at(first + 8 * _STOP), ROW_BYTES):
        run_row(row, row > first)


@cache
def _interpreter() -> Any:
    return compile_function(_run_rows, numba.int64)


# Work that a program leaves to Python is a function of the token count.
Stage: TypeAlias = Call | Callable[[int], None]


class Program:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._calls: list[Call] = []
        self._pauses: list[tuple[int, Paged | Callable[[int], None]]] = []  # each before the call of that index
        for stage in stages:
            if isinstance(stage, Call):
                self._pauses += [(len(self._calls), field) for field in stage.job if isinstance(field, Paged)]
                self._calls.append(stage)
            else:
                self._pauses.append((len(self._calls), stage))

        self._entry: int = _interpreter().address
        table = torch.zeros(len(self._calls), 8, dtype=torch.int64)  # torch aligns to a cache line
        self._table, self.address = table.numpy(), table.data_ptr()
        self._table[:, _ENTRY] = [call.entry for call in self._calls]
        self._table[:, _JOB] = [call.record.ctypes.data for call in self._calls]
        self._table[:, _BARRIER] = self.barriers = [0 if call.independent else BARRIER for call in self._calls]
        self._meets = np.roll(self._table[:, _BARRIER] != 0, -1)

    @property
    def tokens(self) -> int:
        """As its first row was last given."""
        return int(self._table[0, _TOKENS])

    @property
    def unbroken(self) -> bool:
        """Whether it would now run to its end without Python."""
        return all(isinstance(pause, Paged) and not pause.fetch for _, pause in self._pauses)

    def run(self, tokens: int) -> None:
        threads, done = torch.get_num_threads(), 0
        self._table[:, _CLAIMED:_MEETS] = 0, threads, tokens
        self._table[:, _MEETS] = self._meets
        for index, pause in self._pauses:
            if not isinstance(pause, Paged):
                done = self._run_calls(done, index, threads)
                pause(tokens)
            elif pause.fetch:
                done = self._run_calls(done, index, threads)
                pause.fetch()
        self._run_calls(done, len(self._calls), threads)

    def _run_calls(self, start: int, stop: int, threads: int) -> int:
        if start < stop:
            self._table[start, _STOP], self._table[stop - 1, _MEETS] = self.address + ROW_BYTES * stop, 1
            run_on_threads(self._entry, self.address + ROW_BYTES * start, threads)
        return stop
