"""The hardware's own limits: multiply-adds with nothing to load, and reading memory with nothing to compute."""

import timeit
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.measure import print_table
from compute import panel_tile
from compute.emit import I32, Emitter, Value, Variable, emitted
from compute.outer_tile import STRIP, STRIP_FLOATS, TILE_STRIPS
from compute.pages import Pages
from compute.panel_shape import HAS_BF16, HAS_VNNI, STRIP_WORDS
from compute.program import Address, Kernel, Program
from compute.target import TARGET
from compute.team import Team, claim

_SUMS, _ROUNDS, _BYTES = panel_tile.TILE_TOKENS * TILE_STRIPS, 10**7, 1 << 30
# Each with the type of its sums, and its products in one lane.
_KINDS = {"fp32": (panel_tile._add_fp32, STRIP_FLOATS, 1), "int8": (panel_tile._add_int8, STRIP_WORDS, 4)}
_KINDS |= {"bf16": (panel_tile._add_bf16, STRIP_FLOATS, 2)} if HAS_BF16 else {}


class _Job(NamedTuple):
    zeros: Address
    kind: int


@emitted
def _spin(e: Emitter, zeros: Value, kind: Value) -> None:
    for number in e.cases(kind, range(len(_KINDS))):
        add, sum_type, products = list(_KINDS.values())[number]
        sums = [Variable(e.load(sum_type, zeros + 64 * place)) for place in range(_SUMS)]
        weights, x = e.load(STRIP_WORDS if products > 1 else STRIP_FLOATS, zeros), e.load(STRIP_WORDS, zeros + 64)
        with e.loop(_ROUNDS):
            for place, total in enumerate(sums):
                if sum_type == STRIP_WORDS and not HAS_VNNI:  # a product of two constants would leave the loop
                    x = e.load(I32, zeros + 4 * place).spread(STRIP)
                total.value = add(e, total.value, weights, x)
            e.finish_first([total.value for total in sums])
        for place, total in enumerate(sums):
            e.store(total.value, zeros + 64 * place)


@Kernel
def _spin_on_each_thread(job: _Job, team: Team) -> None:
    for _ in claim(team, team.threads, 1):
        _spin(job.zeros, job.kind)


def main() -> None:
    numbers, figures = Pages(_BYTES).bytes.view(torch.float32).zero_(), {}
    for kind, (name, (_, _, products)) in enumerate(_KINDS.items()):
        seconds = min(timeit.repeat(partial(Program([_spin_on_each_thread(_Job(numbers, kind))]).run, 0), number=1))
        figures[f"{name}, G operations/s"] = (
            2 * products * STRIP * _SUMS * _ROUNDS * torch.get_num_threads() / seconds / 1e9
        )
    rates = sorted(_BYTES / seconds / 1e9 for seconds in timeit.repeat(numbers.sum, number=5, repeat=100))
    print_table(
        "Limit", {TARGET.name: figures | {"Memory, slow GB/s": 5 * rates[5], "Memory, best GB/s": 5 * rates[-1]}}
    )


if __name__ == "__main__":
    main()
