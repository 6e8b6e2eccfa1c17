"""Decides which chunks stay in memory, and streams the rest.

Layers are used in a cycle, on which recency would miss every time. So a fixed set stays mapped, spread
evenly so that the disk works while resident chunks are computed. Experts are the opposite: only the
routed ones are read, and the recently used stay.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate

from loaders.progress import track
from loaders.read_ahead import ReadAhead
from loaders.ring import AHEAD
from loaders.stored import CHUNK_BYTES, Chunk

_GOLDEN = (5**0.5 - 1) / 2


def keeping_order(count: int) -> list[int]:
    """Places in a cycle, ordered so that the first few are evenly spread, however many are taken."""
    return sorted(range(count), key=lambda place: place * _GOLDEN % 1)


class Pager:
    def __init__(self, cycle: Sequence[Chunk], experts: Sequence[Chunk]) -> None:
        self._cycle, self._experts = cycle, experts
        self._ranked = [cycle[place] for place in keeping_order(len(cycle))]
        self._ranked_bytes = list(accumulate(chunk.extent.size for chunk in self._ranked))
        self._ring, self._recent = ReadAhead(cycle), ReadAhead(experts)
        self._resident: set[Chunk] = set()
        self._kept = -1  # how many of the ranked chunks are resident; one more than all means the experts too
        self.total_bytes = sum(chunk.extent.size for chunk in (*cycle, *experts))
        self.least_bytes = min(self.total_bytes, self._ring.least_bytes + self._recent.least_bytes)
        self.resident_bytes = 0

    @property
    def paging(self) -> bool:
        return self._kept <= len(self._cycle)

    @property
    def buffer_bytes(self) -> int:
        return sum(buffers.capacity * buffers.buffer_bytes for buffers in (self._ring, self._recent))

    def fit(self, room: int) -> None:
        """Take at most `room` bytes, or the least that works. Call it only between steps."""
        if room >= self.total_bytes or self.least_bytes == self.total_bytes:
            kept, spare_experts = len(self._cycle) + 1, 0
        else:
            room -= self.least_bytes
            kept = bisect_right(self._ranked_bytes, room)
            # Growing lags a little, so that a room that wavers reads nothing twice.
            if 0 <= self._kept < kept:
                kept = max(self._kept, bisect_right(self._ranked_bytes, room - CHUNK_BYTES))
            left = room - sum(self._ranked_bytes[-1:])
            spare_experts = max(left, 0) // self._recent.buffer_bytes
        everything = kept > len(self._cycle)
        self._recent.resize(0 if everything else AHEAD + spare_experts)
        if kept != self._kept:
            self._ring.resize(0 if kept >= len(self._cycle) else AHEAD)
            self._keep([*self._cycle, *self._experts] if everything else self._ranked[:kept], exactly=not everything)
            self._kept = kept

    def expect_experts(self, chunks: Iterable[Chunk]) -> None:
        self._recent.expect(list(chunks), cyclic=False)

    def release(self) -> None:
        """Give all memory back. The chunks then read through the mapping."""
        self._ring.resize(0)
        self._recent.resize(0)
        for chunk in (*self._cycle, *self._experts):
            if chunk in self._resident:
                chunk.extent.file.drop(*chunk.extent[1:])
            chunk.use_mapping()

    def figures(self) -> dict[str, int]:
        return {
            "weight_bytes": self.total_bytes,
            "resident_bytes": self.resident_bytes,
            "buffer_bytes": self.buffer_bytes,
            "chunks": len(self._cycle) + len(self._experts),
            "resident_chunks": len(self._resident),
            "bytes_read": self._ring.bytes_read + self._recent.bytes_read,
            "expert_hits": max(self._recent.hits, 0),
            "expert_misses": self._recent.misses,
        }

    def _keep(self, chunks: Sequence[Chunk], *, exactly: bool) -> None:
        wanted = set(chunks)
        for group, buffers in ((self._cycle, self._ring), (self._experts, self._recent)):
            for chunk in group:
                if chunk not in wanted:
                    chunk.fetch = partial(buffers.fetch, chunk)
                    if chunk in self._resident:
                        chunk.extent.file.drop(*chunk.extent[1:])
        self._resident &= wanted
        arriving = sorted(wanted - self._resident, key=lambda chunk: (chunk.extent.file.path, chunk.extent.offset))
        for chunk in arriving if self._kept >= 0 else track(arriving, "Reading weights"):
            self._ring.forget(chunk)
            chunk.extent.file.keep(*chunk.extent[1:], exactly=exactly)
            chunk.use_mapping()
            self._resident.add(chunk)
        self.resident_bytes = sum(chunk.extent.size for chunk in wanted)
        self._ring.expect([chunk for chunk in self._cycle if chunk not in wanted], cyclic=True)
