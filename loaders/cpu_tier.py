"""A model on a CPU tier: its matrices in that tier's format, mapped or paged."""

from functools import partial
from typing import Any, cast

from configs.settings import Tier
from loaders.adapters import Adapters
from loaders.checkpoint import Checkpoint
from loaders.files import WeightFile
from loaders.lazy_model import LazyModel
from loaders.paged_weights import PagedWeights
from loaders.pager import Pager
from loaders.repack import Repacker
from loaders.routed_experts import compile_experts
from loaders.source import Source
from loaders.stored import Chunk, StoredMatrix
from loaders.weights import Weights


class CpuModel(LazyModel):
    def __init__(
        self, source: Source, config: Any, checkpoint: Checkpoint, tier: Tier, room: int, adapters: Adapters
    ) -> None:
        super().__init__(source, config, checkpoint, adapters)
        experts = compile_experts(self.module, self.weights, self._expect_experts)
        self._repacker = partial(Repacker, self._files, self._identity, self._vocabulary, source.settings, room)
        repacker = self._repacker(self.weights, tier)
        self.paged = PagedWeights(self.weights, repacker, in_background=repacker.lossless and repacker.fits_as_stored)
        for layer in experts:  # now, so that the budget is measured with their programs in memory
            layer.compiled()

    @property
    def pager(self) -> Pager:
        return self.paged.pager

    @property
    def paging(self) -> bool:
        return self.pager.paging

    def int4_copy(self, room: int) -> PagedWeights | None:
        """A second set of the matrices, made in the background; or None if it would not fit in `room` bytes."""
        copy = Weights()
        for stored in self.weights.matrices:
            copy.enlist(stored)
        repacker = self._repacker(copy, "cpu-int4")
        return PagedWeights(copy, repacker, in_background=True) if repacker.size <= room else None

    def close(self) -> None:
        self.paged.close()
        super().close()

    @property
    def _cache_files(self) -> set[WeightFile]:
        return self.paged.files

    def _expect_experts(self, matrices: list[StoredMatrix]) -> None:
        self.pager.expect_experts(
            cast(Chunk, part) for stored in matrices for part in self.weights.matrices[stored].slices
        )
