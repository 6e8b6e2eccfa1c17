"""Whose turn it is. This handles names and sizes only."""

import math
import random
from collections.abc import Mapping


class Rotation:
    """The groups on one device. In each round every group is drawn once, in an order that the seed decides."""

    def __init__(self, sizes: Mapping[str, int], limit: int, fraction: float, seed: int) -> None:
        """`limit` is the most parameters that are active at once, and no less than the largest group."""
        self._sizes, self._limit, self._fraction, self._seed = sizes, limit, fraction, seed
        self.active: list[str] = []  # longest active first
        self._waiting: list[str] = []  # not yet drawn in this round
        self._round = 0
        self._fill(resting=[])

    def rotate(self) -> None:
        """Freezes the fraction that has been active longest, and more if the next group needs the room."""
        if len(self.active) == len(self._sizes):
            return
        before = list(self.active)
        del self.active[: math.ceil(self._fraction * len(before))]
        while not self._fill(resting=before):
            del self.active[0]

    def _fill(self, resting: list[str]) -> bool:
        """Returns whether any was drawn. None jumps the queue, or a large group might wait for ever."""
        drawn = False
        while (name := self._next({*resting, *self.active})) is not None:
            if sum(self._sizes[group] for group in (*self.active, name)) > self._limit:
                break
            self._waiting.remove(name)
            self.active.append(name)
            drawn = True
        return drawn

    def _next(self, barred: set[str]) -> str | None:
        if barred.issuperset(self._waiting) and len(barred) < len(self._sizes):
            self._round += 1
            self._waiting += random.Random(f"{self._seed} {self._round}").sample(list(self._sizes), len(self._sizes))
        return next((name for name in self._waiting if name not in barred), None)


def rotations_for_a_round(rotation: Rotation, groups: int) -> int:
    """Rotates until every group has been active, and returns how often."""
    seen, rotations = set(rotation.active), 0
    while len(seen) < groups:
        rotation.rotate()
        seen.update(rotation.active)
        rotations += 1
    return rotations
