"""Reads chunks from disk ahead of their use, on background threads."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from compute.pages import Pages
from loaders.files import ALIGNMENT
from loaders.ring import Ring
from loaders.stored import Chunk

READERS = 4  # threads


class ReadAhead(Ring[Chunk, Future[int]]):
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        largest = max((chunk.extent.size for chunk in chunks), default=0)
        super().__init__(len(chunks), largest + -largest % ALIGNMENT + 2 * ALIGNMENT)
        self.pages = Pages(max(len(chunks), 1) * self.buffer_bytes)
        self._memory = self.pages.bytes.numpy().data
        self._readers = ThreadPoolExecutor(READERS, "tierserve-reader")

    def resize(self, capacity: int) -> None:
        before = self.capacity
        super().resize(capacity)
        if self.capacity < before:
            self.pages.release(self.capacity * self.buffer_bytes)

    def fetch(self, chunk: Chunk) -> int:
        """Returns where in `pages` the chunk is, until the next fetch."""
        buffer, reading = self._hold(chunk)
        try:
            start = buffer * self.buffer_bytes + reading.result()
        except BaseException:
            self.forget(chunk)
            raise
        chunk.place(self.pages.address + start, chunk.encoding)
        return start

    def _fill(self, item: Chunk, buffer: int) -> Future[int]:
        file, offset, size = item.extent
        self.bytes_read += size
        target = self._memory[buffer * self.buffer_bytes : (buffer + 1) * self.buffer_bytes]
        return self._readers.submit(file.read_uncached, offset, size, target)

    def _abandon(self, filling: Future[int]) -> None:
        if not filling.cancel():
            wait([filling])
