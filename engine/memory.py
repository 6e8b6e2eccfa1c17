"""Divides one memory budget between the KV cache, a step's activations and resident weights, as they change.

The KV cache reserves nothing. It takes first from cached prefixes, then from resident weights, which come
back once it shrinks. The budget is measured again as we go, since other programs may take or return memory.
"""

import time

import torch

from engine.blocks import BlockPool
from engine.runners.runner import Runner
from engine.speculation.sources import DraftModel
from loaders.budget import Limits
from loaders.cpu_tier import CpuModel
from loaders.plan import Shape

_MEASURE_SECONDS = 0.25
_FEW, _PATIENCE = 4, 8  # sequences that guesses still help, and steps before weights are moved for that
_WARM_BLOCKS, _WARM_BYTES = 128, 320 << 20  # of KV cache kept ready, at most
_SLACK = 16 << 20  # for what requests allocate between two measurements


class MemoryKeeper:
    def __init__(
        self, limits: Limits, model: CpuModel, shape: Shape, draft: DraftModel | None, state_bytes: int
    ) -> None:
        """`state_bytes` is what each sequence keeps beside its blocks."""
        self._limits, self._model, self._shape, self._draft = limits, model, shape, draft
        self.state_bytes = state_bytes
        self.places = 0  # sequences that may hold state, whether or not they are in a step
        self._crowding = 0  # rises with each step of many sequences, and falls with each of few
        self.budget = limits.budget()
        self._runtime_bytes = self.budget.private
        self.room = self.budget.usable - self._runtime_bytes - _SLACK  # for all that is divided here
        self._measured_at = time.monotonic()
        self._workspace_bytes = 0

    def step_bytes(self, tokens: int, rows: int, sequences: int = 0) -> int:
        return tokens * self._shape.activation_bytes + rows * 4 * self._shape.vocabulary + sequences * self.state_bytes

    def manage(self, runner: Runner, pool: BlockPool, block_bytes: int, largest_step_bytes: int) -> None:
        self._runner, self._pool, self._block_bytes = runner, pool, block_bytes
        self._largest_step_bytes = largest_step_bytes
        self.settle(0, 0, 0)

    def settle(self, sequences: int, tokens: int, rows: int) -> None:
        """Make room for a step whose blocks have been taken, or with no tokens, for being idle."""
        pool, pager = self._pool, self._model.pager
        if time.monotonic() - self._measured_at >= _MEASURE_SECONDS:
            self._measure()

        needed = self.step_bytes(tokens, rows, max(sequences, self.places))
        room = self.room - self._place_draft(sequences, self.room - needed - pool.used * self._block_bytes)
        spare = room - max(needed, self._workspace_bytes) - pool.held * self._block_bytes - pager.total_bytes
        if spare < 0:
            runners = [self._runner, *([self._draft.drafter.runner] if self._draft and self._draft.drafter else [])]
            if 2 * needed < self._workspace_bytes:
                for runner in runners:
                    runner.release_workspace()
                self._workspace_bytes = 0
            # Cached prefixes keep their share even while weights are paged, since a prefill is dearest then.
            over_limit = pool.used + pool.cached - pool.limit
            cached = (
                min(pool.cache_limit, pool.cached - over_limit)
                if pager.paging
                else pool.cached + spare // self._block_bytes
            )
            for block in pool.shrink(empty=0, cached=cached):
                for runner in runners:
                    if runner.cache:
                        runner.cache.release(block)
        self._workspace_bytes = max(self._workspace_bytes, needed)
        pager.fit(room - self._workspace_bytes - pool.held * self._block_bytes)

    def warm_a_block(self) -> bool:
        """While idle and rich in memory. In a virtual machine, a page's first write can cost a tenth of a prefill."""
        spare = self.room - self._model.pager.total_bytes - self._pool.held * self._block_bytes
        if not self._runner.cache or spare < 8 * _WARM_BYTES:
            return False
        block = self._pool.grow_reserve(min(_WARM_BLOCKS, _WARM_BYTES // self._block_bytes))
        if block is not None:
            self._runner.cache.write(block, torch.zeros(1, dtype=torch.uint8))
        return block is not None

    def figures(self) -> dict[str, int | str]:
        return {
            "budget_bytes": self.budget.total,
            "budget_source": self.budget.source,
            "private_bytes": self.budget.private,
            **self._model.pager.figures(),
        }

    def _place_draft(self, sequences: int, room: int) -> int:
        """Returns the bytes that the draft model takes. It makes way where a large batch has no use for guesses."""
        if not (self._draft and (drafter := self._draft.drafter)):
            return 0
        pager, size = self._model.pager, self._draft.weights.pager.total_bytes
        self._crowding = min(max(self._crowding + (1 if sequences > _FEW else -1), 0), _PATIENCE)
        unwanted = self._crowding == _PATIENCE if drafter.ready else self._crowding > 0
        ready = size + pager.total_bytes <= room or (size + pager.least_bytes <= room and not unwanted)
        if ready != drafter.ready:
            pager.fit(room - size)
            self._draft.weights.pager.fit(size if ready else 0)
            drafter.ready = ready
        return size if ready else 0

    def _measure(self) -> None:
        self._measured_at = time.monotonic()
        try:
            self.budget = self._limits.budget()
        except OSError:  # connections have taken every file descriptor; the last figures stand
            return
        # What we have claimed may not all be written yet, so the runtime never counts as less than it first was.
        claimed = self._pool.held * self._block_bytes + self._workspace_bytes + self._model.pager.buffer_bytes
        self.room = self.budget.usable - max(self._runtime_bytes, self.budget.private - claimed) - _SLACK
        for_blocks = self.room - self._largest_step_bytes - self._model.pager.least_bytes
        self._pool.limit = max(0, min(self._pool.capacity, for_blocks // self._block_bytes))
