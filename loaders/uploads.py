"""Streams weights to a GPU from pinned RAM or from disk, on a stream of its own that overlaps the products."""

import logging
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import torch

from compute.pages import Pages
from loaders.errors import in_units
from loaders.read_ahead import ReadAhead
from loaders.ring import AHEAD, Ring
from loaders.stored import Chunk

log = logging.getLogger("tierserve")
Away: TypeAlias = torch.Tensor | Chunk  # bytes in pinned RAM, or on disk
_ALIGNMENT = 256


def pin(pages: Pages, size: int, device: torch.device) -> None:
    """Lock the first bytes in RAM for as long as the pages live, so that the GPU can read them by itself."""
    if device.type != "cuda" or not size:
        return
    runtime = torch.cuda.cudart()
    if runtime.cudaHostRegister(pages.address, size, 1) == runtime.cudaError.success:  # 1: for every device
        weakref.finalize(pages, _unpin, pages.bytes, device).atexit = False
        return
    log.warning("%s of RAM cannot be pinned, so copies from it to the GPU will be slower", in_units(size))
    with suppress(RuntimeError):  # CUDA keeps the error for this thread's next kernel, which raises and clears it
        torch.ones(1, device=device)


def _unpin(memory: torch.Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _size(item: Away) -> int:
    return item.extent.size if isinstance(item, Chunk) else len(item)


class Uploads(Ring[int, Any]):
    """Items go by their place in the list."""

    def __init__(self, items: Sequence[Away], device: torch.device, room: int = 0) -> None:
        """`room` is bytes of the device for keeping recently used items."""
        largest = max(map(_size, items))
        super().__init__(len(items), largest + -largest % _ALIGNMENT)
        self.resize(max(AHEAD, room // self.buffer_bytes))
        self._items, self._device, self._streams = items, device, torch.get_device_module(device)
        self._buffers = torch.empty(self.capacity, self.buffer_bytes, dtype=torch.uint8, device=device)
        self._copying = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        if device.type == "cuda":
            self._buffers.record_stream(self._copying)  # type: ignore[arg-type]
        self.disk = ReadAhead([item for item in items if isinstance(item, Chunk)])
        self.disk.resize(AHEAD)
        pin(self.disk.pages, self.disk.least_bytes, device)
        self._copy_from_disk = self._streams.Event()

    def expect(self, order: Sequence[int], *, cyclic: bool) -> None:
        super().expect(order, cyclic=cyclic)
        items = (self._items[place] for place in order if cyclic or place not in self._held)
        self.disk.expect([item for item in items if isinstance(item, Chunk)], cyclic=cyclic)

    def fetch(self, place: int) -> torch.Tensor:
        """An item's bytes, for work that is queued on the current stream before the next fetch."""
        buffer, copied = self._hold(place)
        self._streams.current_stream(self._device).wait_event(copied)
        return self._buffers[buffer, : _size(self._items[place])]

    def _fill(self, item: int, buffer: int) -> Any:
        source, copied = self._items[item], self._streams.Event()
        if isinstance(source, Chunk):
            self._copy_from_disk.synchronize()  # the fetch may reuse its buffer
            start, self._copy_from_disk = self.disk.fetch(source), copied
            source = self.disk.pages.bytes[start : start + source.extent.size]
        self._copying.wait_stream(self._streams.current_stream(self._device))  # which may still read the buffer
        with self._streams.stream(self._copying):
            self._buffers[buffer, : len(source)].copy_(source, non_blocking=True)
            copied.record(self._copying)
        self.bytes_read += len(source)
        return copied

    def _abandon(self, filling: Any) -> None:
        """Copies are in order, so the next one cannot overtake it."""
