"""Buffers that chunks are read into, ahead of their use, by background threads."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice

from compute.pages import Pages
from loaders.files import ALIGNMENT
from loaders.stored import Chunk

AHEAD = 8  # chunks in hand or on their way, the one in use included
_READERS = 4


class ReadAhead:
    """With AHEAD buffers this is a ring. With more, it also keeps the most recently used chunks.

    Only the thread that computes calls it, so the chunk in use is never evicted.
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        largest = max((chunk.extent.size for chunk in chunks), default=0)
        self.buffer_bytes = largest + -largest % ALIGNMENT + 2 * ALIGNMENT
        self._most, self.capacity = len(chunks), 0
        self._pages = Pages(max(self._most, 1) * self.buffer_bytes)
        self._memory = self._pages.bytes.numpy().data
        self._held: OrderedDict[Chunk, tuple[int, Future[int]]] = OrderedDict()  # least recently used first
        self._free: list[int] = []
        self._order: list[Chunk] = []
        self._places: dict[Chunk, int] = {}
        self._readers = ThreadPoolExecutor(_READERS, "tierserve-reader")
        self.bytes_read = self.hits = self.misses = 0

    @property
    def least_bytes(self) -> int:
        return min(AHEAD, self._most) * self.buffer_bytes

    def resize(self, capacity: int) -> None:
        capacity = min(capacity, self._most)
        if capacity < self.capacity:
            for chunk in [chunk for chunk, (buffer, _) in self._held.items() if buffer >= capacity]:
                self.forget(chunk)
            self._free = [buffer for buffer in self._free if buffer < capacity]
            self._pages.release(capacity * self.buffer_bytes)
        self._free += range(self.capacity, capacity)
        self.capacity = capacity

    def expect(self, order: Sequence[Chunk], *, cyclic: bool) -> None:
        """Say which chunks will be fetched, so that each fetch can start on the ones after it."""
        self._order = [*order, *order[: AHEAD - 1 if cyclic else 0]]
        self._places = {chunk: place for place, chunk in enumerate(order)}

    def fetch(self, chunk: Chunk) -> None:
        place = self._places.get(chunk)
        wanted = [chunk] if place is None else self._order[place : place + min(AHEAD, self.capacity)]
        for coming in wanted:
            if coming not in self._held:
                self._start(coming, keep=wanted)
        self._held.move_to_end(chunk)
        buffer, reading = self._held[chunk]
        try:
            lead = reading.result()
        except BaseException:
            self.forget(chunk)
            raise
        chunk.place(self._pages.address + buffer * self.buffer_bytes + lead, chunk.encoding)
        self.hits += 1

    def forget(self, chunk: Chunk) -> None:
        if held := self._held.pop(chunk, None):
            buffer, reading = held
            if not reading.cancel():
                wait([reading])
            self._free.append(buffer)

    def _start(self, chunk: Chunk, keep: Sequence[Chunk]) -> None:
        if not self._free:
            self.forget(next(old for old in islice(self._held, AHEAD + 1) if old not in keep))
        buffer, (file, offset, size) = self._free.pop(), chunk.extent
        target = self._memory[buffer * self.buffer_bytes : (buffer + 1) * self.buffer_bytes]
        self._held[chunk] = buffer, self._readers.submit(file.read_uncached, offset, size, target)
        self.bytes_read += size
        self.misses += 1
        self.hits -= 1
