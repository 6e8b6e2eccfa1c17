"""A model on a CPU tier: transformers' modules over weights that stay in files."""

import logging
from collections.abc import Generator
from typing import Any, cast

import torch

from configs.settings import Tier
from loaders.checkpoint import Checkpoint
from loaders.errors import CheckpointError
from loaders.lazy import LazyTensor
from loaders.model import build_model, explained
from loaders.pager import Pager
from loaders.repack import Repacker
from loaders.source import Source
from loaders.stored import Chunk
from loaders.weight_cache import Repacked
from loaders.weights import Weights

log = logging.getLogger("tierserve")


class CpuModel:
    def __init__(self, source: Source, config: Any, checkpoint: Checkpoint, tier: Tier, room: int) -> None:
        self.weights, self._files = Weights(), list(checkpoint.files)
        tensors = {name: LazyTensor.of(self.weights, entry) for name, entry in checkpoint.entries.items()}
        self.module = build_model(source, config, tensors, dtype=torch.float32, experts_implementation="eager")
        with explained("model", source), self.weights.rehearsal():  # finds the matrices, and their order
            self.module(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)

        vocabulary = config.get_text_config().vocab_size
        self._repacker = Repacker(self.weights, checkpoint, tier, vocabulary, source.settings)
        self._repacking: Generator[None, None, Repacked | None] | None = None
        repacked = self._repacker.from_cache()
        if repacked is None and self._repacker.lossless and sum(c.extent.size for c in self._chunks()) <= room:
            self._repacking = self._repacker.build(in_background=True)  # the checkpoint serves meanwhile
        elif repacked is None:
            repacked = _finish(self._repacker.build())
        self._page(repacked)
        self._announce_routed_experts()

    def check_files(self) -> None:
        try:
            for file in self._files:
                file.check_unchanged()
        except CheckpointError:
            self.close()
            raise

    def use_idle_time(self) -> bool:
        """Do a few milliseconds of repacking. Returns whether there was any."""
        if not self._repacking:
            return False
        try:
            next(self._repacking)
        except StopIteration as finished:
            self._repacking = None
            if finished.value:
                self.pager.release()
                self._page(finished.value)
                log.info("Now serving from the lossless 12-bit weights, which later starts reuse")
        return True

    def close(self) -> None:
        if self._repacking:
            self._repacking.close()
            self._repacking = None
        for file in self._files:
            file.admit_writers()

    def _chunks(self, *, experts: bool | None = None) -> list[Chunk]:
        matrices = [matrix for stored, matrix in self.weights.matrices.items() if experts in (None, stored.expert)]
        chunks = [cast(Chunk, part) for matrix in matrices for part in matrix.slices]
        return [chunk for chunk in chunks if not chunk.extent.file.in_memory]

    def _page(self, repacked: Repacked | None) -> None:
        if repacked:
            self._repacker.apply(repacked)
            self._files += {extent.file for extent, _ in repacked.values()}
        self.pager = Pager(self._chunks(experts=False), self._chunks(experts=True))

    def _announce_routed_experts(self) -> None:
        """transformers calls a layer's experts with (hidden states, routed experts, their weights), in rising order."""
        known = {stored.runs: stored for stored in self.weights.matrices if stored.expert}

        def announce(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
            routed = arguments[1] if len(arguments) > 1 else None
            if self.pager.paging and isinstance(routed, torch.Tensor) and not routed.is_floating_point():
                stacks = [stack.layers for stack in module.parameters(recurse=False) if isinstance(stack, LazyTensor)]
                runs = [
                    layers[expert] for expert in routed.unique().tolist() for layers in stacks if expert < len(layers)
                ]
                matrices = [self.weights.matrices[known[run]] for run in runs if run in known]
                self.pager.expect_experts(cast(Chunk, part) for matrix in matrices for part in matrix.slices)

        for module in self.module.modules():
            if any(isinstance(p, LazyTensor) and p.layers[0] in known for p in module.parameters(recurse=False)):
                module.register_forward_pre_hook(announce)


def _finish(work: Generator[None, None, Repacked | None]) -> Repacked | None:
    try:
        while True:
            next(work)
    except StopIteration as finished:
        return cast(Repacked | None, finished.value)
