"""Runs several sequences' passes side by side, so that they share each read of a matrix.

Each pass is a coroutine that pauses at every product. Those waiting on the earliest matrix are served together.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet

from loaders.stored import StoredMatrix
from loaders.weights import Weights

Result = TypeVar("Result")


def in_lockstep(passes: Sequence[Callable[[], Result]], weights: Weights) -> list[Result]:
    coroutines, order = (
        [greenlet(run) for run in passes],
        {stored: place for place, stored in enumerate(weights.matrices)},
    )
    latest: dict[greenlet, Any] = {}  # a live one's (matrix, input), or a finished one's result
    conductor = getcurrent()
    weights.share = lambda stored, x: conductor.switch((stored, x))
    try:
        for coroutine in coroutines:
            latest[coroutine] = coroutine.switch()
        while live := [coroutine for coroutine in coroutines if not coroutine.dead]:
            stored: StoredMatrix = min((latest[c][0] for c in live), key=lambda waited: order.get(waited, -1))
            group = {coroutine: latest[coroutine][1] for coroutine in live if latest[coroutine][0] == stored}
            rows = [x.reshape(-1, x.shape[-1]) for x in group.values()]
            products = weights.product(stored, torch.cat(rows)).split([len(own) for own in rows])
            for (coroutine, x), y in zip(group.items(), products, strict=True):
                latest[coroutine] = coroutine.switch(y.view(*x.shape[:-1], y.shape[-1]))
    finally:
        weights.share = None
        for coroutine in coroutines:
            if coroutine:  # still paused, since another has failed
                coroutine.throw()
    return [latest[coroutine] for coroutine in coroutines]
