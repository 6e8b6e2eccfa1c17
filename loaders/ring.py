"""A few numbered buffers that items are brought into, ahead of their use."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import Generic, TypeVar

AHEAD = 8  # items in hand or on their way, the one in use included

Item = TypeVar("Item")
Filling = TypeVar("Filling")  # a transfer that has been started


class Ring(ABC, Generic[Item, Filling]):
    """With AHEAD buffers this is a ring. With more, it also keeps the most recently used items.

    Only the thread that computes calls it, so the item in use is never evicted.
    """

    def __init__(self, items: int, buffer_bytes: int) -> None:
        self._most, self.buffer_bytes, self.capacity = items, buffer_bytes, 0
        self._held: OrderedDict[Item, tuple[int, Filling]] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._order: list[Item] = []
        self._places: dict[Item, int] = {}
        self.bytes_read = self.hits = self.misses = 0

    @abstractmethod
    def _fill(self, item: Item, buffer: int) -> Filling: ...

    @abstractmethod
    def _abandon(self, filling: Filling) -> None:
        """After this its buffer may be filled again."""

    @property
    def least_bytes(self) -> int:
        return min(AHEAD, self._most) * self.buffer_bytes

    def resize(self, capacity: int) -> None:
        capacity = min(capacity, self._most)
        if capacity < self.capacity:
            for item in [item for item, (buffer, _) in self._held.items() if buffer >= capacity]:
                self.forget(item)
            self._free = [buffer for buffer in self._free if buffer < capacity]
        self._free += range(self.capacity, capacity)
        self.capacity = capacity

    def expect(self, order: Sequence[Item], *, cyclic: bool) -> None:
        """Say which items will be fetched, so that each fetch can start on the ones after it."""
        self._order = [*order, *order[: AHEAD - 1 if cyclic else 0]]
        self._places = {item: place for place, item in enumerate(order)}

    def forget(self, item: Item) -> None:
        if held := self._held.pop(item, None):
            self._abandon(held[1])
            self._free.append(held[0])

    def _hold(self, item: Item) -> tuple[int, Filling]:
        place = self._places.get(item)
        wanted = [item] if place is None else self._order[place : place + min(AHEAD, self.capacity)]
        self.hits += 1
        for coming in wanted:
            if coming not in self._held:
                if not self._free:
                    self.forget(next(old for old in islice(self._held, AHEAD + 1) if old not in wanted))
                self._held[coming] = self._free[-1], self._fill(coming, self._free[-1])
                self._free.pop()
                self.hits, self.misses = self.hits - 1, self.misses + 1
        self._held.move_to_end(item)
        return self._held[item]
