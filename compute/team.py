"""How the threads of one kernel call divide its tasks."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from compute.emit import I64, Emitter, Value


class Team(NamedTuple):
    """What the threads in one kernel call share."""

    claimed: int  # tasks so far
    threads: int
    tokens: int
    meets: int  # whether threads wait for each other when this call ends


class _Claims(types.SimpleIteratorType):
    """Numba's type for what `claim` returns: the address of its state on the thread's stack."""

    def __init__(self) -> None:
        super().__init__("claims", types.int64)


register_model(_Claims)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64))
_NEXT, _STOP, _TEAM, _TASKS, _LEAST = range(0, 40, 8)
_CLAIMED, _THREADS, _MEETS = (8 * Team._fields.index(name) for name in ("claimed", "threads", "meets"))


def _claim(_typing: Any, team: Any, _tasks: Any, _least: Any) -> Any:
    """`for task in claim(team, tasks, least)` gives the calling thread its share of the tasks numbered from 0.

    Threads take long runs, so that memory is read in long streams. Where they are about to wait for each
    other, the last runs are short, though never under `least`, so that threads of unequal speed end together.
    """

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        e = Emitter(builder)
        state = e.stack(_LEAST + 8)
        fields = cgutils.pack_array(builder, [I64(0), I64(0), builder.ptrtoint(arguments[0], I64), *arguments[1:]])
        e.store(Value(builder, fields), state)
        return state.raw

    return _Claims()(team, types.int64, types.int64), generate


claim: Callable[[Team, int, int], Iterator[int]] = intrinsic(_claim)


def _next_task(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any, result: Any) -> None:
    e, state = Emitter(builder), Value(builder, arguments[0])

    def field(offset: int) -> Value:
        return e.load(I64, state + offset)

    with e.when(field(_STOP) - 1 < field(_NEXT)):
        team, tasks = field(_TEAM), field(_TASKS)
        threads = e.load(I64, team + _THREADS)
        share = (tasks + threads - 1) // threads
        shrinking = (field(_STOP) < 1).choose(share * 3 // 4, share // 12)
        size = (e.load(I64, team + _MEETS) < 1).choose(share, shrinking).at_least(field(_LEAST))
        first = e.fetch_add(team + _CLAIMED, size)
        e.store(first, state + _NEXT)
        e.store(first + size, state + _STOP)
    task = field(_NEXT)
    e.store(task + 1, state + _NEXT)
    result.set_valid((task < field(_TASKS)).raw)
    result.yield_(task.raw)


lower_builtin("iternext", _Claims)(iternext_impl(RefType.UNTRACKED)(_next_task))
