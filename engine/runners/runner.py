"""What the engine asks of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from compute.kv_cache import PagedCache
from engine.sequence import Work
from loaders.adapters import Adapters


class Runner(ABC):
    name: str
    cache: PagedCache | None = None  # None where each sequence keeps the model's own state
    hidden: torch.Tensor  # the decoder's output for the last run's rows
    invariant = False  # whether a token's logits have the same bits in any batch

    @abstractmethod
    def run(self, works: Sequence[Work]) -> torch.Tensor:
        """Contiguous fp32 [rows, vocabulary], for each work's rows in turn; valid until the next run."""

    def release_workspace(self) -> None:  # noqa: B027
        """Give back the memory that a large step took."""


class PackedStep:
    """All the works' tokens in one row."""

    def __init__(self, works: Sequence[Work], cache: PagedCache, shift: int, adapters: Adapters | None) -> None:
        """`shift` moves positions but not cache slots, so that a probe can try far ones cheaply."""
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.rows: list[int] = []  # where the tokens that need logits are
        for work in works:
            self.tokens += work.sequence.tokens[work.start : work.stop]
            self.positions += range(work.start + shift, work.stop + shift)
            self.rows += range(len(self.tokens) - work.rows, len(self.tokens))
        if adapters:
            adapters.select([(work.sequence.adapter, work.count, work.rows) for work in works])
        cache.begin_step((work.start, work.count, work.sequence.blocks) for work in works)
