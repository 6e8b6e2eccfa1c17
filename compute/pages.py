"""Memory that comes straight from the system, and can be given back to it."""

import ctypes
import mmap
from contextlib import suppress

import torch

HUGE_PAGE = 2 << 20
_NORESERVE = 0x4000  # Python names this flag only from 3.13


def trim_heap() -> None:
    """Give back what has been freed but that glibc would keep."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Pages:
    """Zeroed bytes at a fixed address. A page costs nothing until it is written."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE)
        whole = torch.frombuffer(self._map, dtype=torch.uint8)
        self._start = -whole.data_ptr() % HUGE_PAGE
        self.bytes = whole[self._start : self._start + size]
        self.address = whole.data_ptr() + self._start
        # Huge pages spare the TLB, and make direct reads several times faster. A last partial one would waste memory.
        with suppress(OSError):
            self._map.madvise(mmap.MADV_HUGEPAGE, self._start, size - size % HUGE_PAGE)

    def release(self, start: int = 0, stop: int | None = None) -> None:
        """Give back the whole pages in a range. They read as zeros afterwards."""
        start += -start % mmap.PAGESIZE
        stop = len(self.bytes) if stop is None else stop - stop % mmap.PAGESIZE
        if start < stop:
            self._map.madvise(mmap.MADV_DONTNEED, self._start + start, stop - start)
