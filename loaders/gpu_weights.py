"""Puts one GPU's matrices where a layout says, a piece at a time, straight from the checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import torch

from compute.gpu.matrix import GpuMatrix, Part, Slab, quantised
from compute.pages import Pages, trim_heap
from loaders.errors import CapacityError
from loaders.files import Extent, WeightFile
from loaders.gpu_layout import Layout, Piece, total_size
from loaders.progress import track
from loaders.stored import Chunk, StoredMatrix
from loaders.uploads import Away, Uploads, pin
from loaders.weight_cache import WeightCache

_LOADERS = 4  # threads


class GpuWeights:
    def __init__(
        self, pieces: Sequence[Piece], layout: Layout, device: torch.device, dtype: torch.dtype,
        cache: Callable[[list[str]], WeightCache],
    ) -> None:  # fmt: skip
        """`cache` gives a place on disk for the pieces of those names."""
        self._device, self._dtype = device, dtype
        self.total_bytes, self.gpu_bytes, self.ram_bytes = map(total_size, (pieces, layout.resident, layout.pinned))
        self.files: set[WeightFile] = set()
        resident = self._allocate([piece for piece in pieces if piece in layout.resident])
        self._pinned = Pages(self.ram_bytes or 1)
        in_ram = [piece for piece in pieces if piece in layout.pinned]
        places = self._pinned.bytes[: self.ram_bytes].split([piece.size for piece in in_ram])
        away: dict[Piece, Away] = dict(zip(in_ram, places, strict=True))
        loads = [partial(self._load, piece, slab) for piece, slab in resident.items()]
        loads += [partial(self._load_pinned, piece, place) for piece, place in zip(in_ram, places, strict=True)]
        _run_together(loads)
        pin(self._pinned, self.ram_bytes, device)
        away |= self._on_disk([piece for piece in pieces if piece not in resident and piece not in away], cache)
        trim_heap()

        parts: dict[Piece, Part] = dict(resident)
        self.uploads: dict[bool, Uploads] = {}  # by whether they carry experts
        self._expert_places: dict[StoredMatrix, list[int]] = defaultdict(list)
        for experts in {piece.stored.expert for piece in away}:
            streamed = [piece for piece in pieces if piece in away and piece.stored.expert == experts]
            uploads = Uploads([away[piece] for piece in streamed], device, layout.expert_room if experts else 0)
            uploads.expect([] if experts else range(len(streamed)), cyclic=not experts)
            self.uploads[experts] = uploads
            for place, piece in enumerate(streamed):
                parts[piece] = partial(_fetch, uploads, place, dtype, len(piece.rows))
                if experts:
                    self._expert_places[piece.stored].append(place)

        rows: dict[StoredMatrix, list[GpuMatrix]] = defaultdict(list)
        for piece in pieces:
            rows[piece.stored].append(GpuMatrix(len(piece.rows), piece.stored.shape[1], device, dtype, [parts[piece]]))
        self.matrices = {stored: GpuMatrix.stacked(own) for stored, own in rows.items()}

    def expect_experts(self, matrices: Iterable[StoredMatrix]) -> None:
        if places := [place for stored in matrices for place in self._expert_places.get(stored, ())]:
            self.uploads[True].expect(places, cyclic=False)

    def _allocate(self, pieces: Sequence[Piece]) -> dict[Piece, Slab]:
        """Neighbours in the model are neighbours in memory, so that one kernel can take several matrices."""
        slabs = {}
        for int8 in (False, True):
            own = [piece for piece in pieces if piece.int8 == int8]
            starts, end = [], 0
            for above, piece in zip([None, *own], own, strict=False):
                end += 0 if above and above.stored.shape[1] == piece.stored.shape[1] else -end % 128  # aligns rows
                starts.append(end)
                end += len(piece.rows) * piece.stored.shape[1]
            values = torch.empty(end, dtype=torch.int8 if int8 else self._dtype, device=self._device)
            tops = list(accumulate((len(piece.rows) * int8 for piece in own), initial=0))
            scales = torch.empty(tops[-1], device=self._device)
            for piece, start, top in zip(own, starts, tops, strict=False):
                height, width = len(piece.rows), piece.stored.shape[1]
                slab_values = values[start : start + height * width].view(height, width)
                slabs[piece] = Slab(slab_values, scales[top : top + height] if int8 else None)
        return slabs

    def _load(self, piece: Piece, slab: Slab) -> None:
        weights = piece.stored.read(piece.rows)
        if slab.scales is None:
            slab.values.copy_(weights)
        else:
            values, scales = quantised(weights.to(self._device))
            slab.values.copy_(values)
            slab.scales.copy_(scales)

    def _load_pinned(self, piece: Piece, place: torch.Tensor) -> None:
        place.copy_(self._bytes(piece))

    def _bytes(self, piece: Piece) -> torch.Tensor:
        return piece.stored.read(piece.rows).to(self._dtype).view(torch.uint8).flatten()

    def _on_disk(self, pieces: Sequence[Piece], cache_for: Callable[[list[str]], WeightCache]) -> dict[Piece, Chunk]:
        """The checkpoint's own bytes serve, unless they are of another type or transposed."""
        extents: dict[Piece, Extent] = {}
        converted: dict[str, Piece] = {}
        for piece in pieces:
            if piece.stored.transposed or piece.stored.runs[0].dtype != self._dtype:
                converted[f"{piece.stored.piece_name(piece.rows)} {self._dtype}"] = piece
            else:
                extents[piece] = piece.stored.stored_rows(piece.rows.start, piece.rows.stop)[0].extent
        cache = cache_for(list(converted))
        if converted and not (found := cache.open()):
            contents = (
                (name, self._bytes(converted[name]), 0) for name in track(list(converted), "Offloading weights")
            )
            try:
                for _ in cache.write(contents, total_size(converted.values())):
                    pass
            except OSError as error:
                raise CapacityError(f"The offload folder cannot take the weights: {error.strerror}") from error
            found = cache.open()
        for name, piece in converted.items():
            assert found
            extents[piece] = found[name][0]
            self.files.add(extents[piece].file)
        return {piece: Chunk(piece.rows, range(piece.stored.shape[1]), extent, 0) for piece, extent in extents.items()}


def _fetch(uploads: Uploads, place: int, dtype: torch.dtype, height: int) -> Slab:
    return Slab(uploads.fetch(place).view(dtype).view(height, -1))


def _run_together(loads: Sequence[Callable[[], None]]) -> None:
    pool = ThreadPoolExecutor(_LOADERS, "tierserve-loader")
    try:
        for load in track([pool.submit(load) for load in loads], "Loading weights"):
            load.result()
    finally:
        pool.shutdown(cancel_futures=True)
