"""One set of a model's matrices in a tier's format, with the pager that places them."""

import logging
from collections.abc import Generator
from typing import cast

from compute.pages import trim_heap
from loaders.files import WeightFile
from loaders.pager import Pager
from loaders.repack import Repacker
from loaders.stored import Chunk
from loaders.weight_cache import Repacked
from loaders.weights import Weights

log = logging.getLogger("tierserve")


class PagedWeights:
    """Until `repacked`, the matrices are the checkpoint's own."""

    def __init__(self, weights: Weights, repacker: Repacker, *, in_background: bool) -> None:
        self.weights, self._repacker, self.repacked = weights, repacker, False
        self.files: set[WeightFile] = set()
        self.pager = Pager(self._chunks(experts=False), self._chunks(experts=True))
        self._work: Generator[None, None, Repacked | None] | None = None
        if (found := repacker.from_cache()) is not None:
            self._adopt(found)
        else:
            self._work = repacker.build(in_background=in_background)
            while not in_background and self.repack_a_little():
                pass

    def repack_a_little(self) -> bool:
        """One chunk's worth. Returns whether there was any to do."""
        if not self._work:
            return False
        try:
            next(self._work)
        except StopIteration as finished:
            self._work = None
            trim_heap()
            if finished.value:
                self._adopt(finished.value)
                log.info("The %s weights are ready, and later starts reuse them", self._repacker.name)
        return True

    def close(self) -> None:
        if self._work:
            self._work.close()
            self._work = None
        for file in self.files:
            file.admit_writers()

    def _adopt(self, repacked: Repacked) -> None:
        self.pager.release()
        self._repacker.apply(repacked)
        self.files, self.repacked = {extent.file for extent, _ in repacked.values()}, True
        self.pager = Pager(self._chunks(experts=False), self._chunks(experts=True))

    def _chunks(self, *, experts: bool) -> list[Chunk]:
        matrices = [matrix for stored, matrix in self.weights.matrices.items() if stored.expert == experts]
        chunks = [cast(Chunk, part) for matrix in matrices for part in matrix.slices]
        return [chunk for chunk in chunks if not chunk.extent.file.in_memory]
