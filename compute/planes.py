"""Repacked weights are dealt out to four planes, since memory is much quicker when it is read in several streams.

An offset in each plane is a quarter of the offset that the bytes would have had in one run.
"""

import torch

from compute.emit import Emitter, Value, Variable

PLANES = 4
LINE = 64  # bytes that go to one plane, before the next has its turn


def deal(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().view(torch.uint8).view(-1, PLANES, LINE).transpose(0, 1).flatten()


class Prefetcher:
    """Moves through all the planes at once. Its place is PLANES times an address in the first."""

    def __init__(self, e: Emitter, place: Value, plane: Value) -> None:
        self._e, self._plane, self.place = e, plane, Variable(place)

    def fetch(self, turn: Value, lines: int, pace: Value) -> None:
        """In a loop that counts its turns. `pace` is the bytes to move on for each line, up to LINE."""
        first = turn * lines & PLANES - 1 if lines < PLANES else turn.like(0)
        for line in range(lines):
            self._e.prefetch(self.place.value // PLANES + (first + line) * self._plane)
        self.place.value += pace * lines
