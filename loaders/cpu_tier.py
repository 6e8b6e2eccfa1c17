"""A model on a CPU tier: transformers' modules over weights that stay in files."""

from functools import partial
from typing import Any, cast

import torch

from configs.settings import Tier
from loaders.adapters import Adapters
from loaders.checkpoint import Checkpoint
from loaders.lazy import LazyTensor
from loaders.model import build_model, explained
from loaders.paged_weights import PagedWeights
from loaders.pager import Pager
from loaders.repack import Repacker
from loaders.source import Source
from loaders.stored import Chunk
from loaders.weights import Weights


class CpuModel:
    def __init__(
        self, source: Source, config: Any, checkpoint: Checkpoint, tier: Tier, room: int, adapters: Adapters
    ) -> None:
        self.weights, self._files = Weights(), checkpoint.files + adapters.files
        tensors = {name: LazyTensor.of(self.weights, entry) for name, entry in checkpoint.entries.items()}
        self.module = build_model(source, config, tensors, dtype=torch.float32, experts_implementation="eager")
        adapters.replace_saved(self.module, partial(LazyTensor.of, self.weights))
        with explained("model", source), self.weights.rehearsal():  # finds the matrices, and their order
            self.module(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)

        vocabulary = adapters.vocabulary or config.get_text_config().vocab_size
        identity = checkpoint.identity + adapters.saved_identity
        self._repacker = partial(Repacker, self._files, identity, vocabulary, source.settings, room)
        repacker = self._repacker(self.weights, tier)
        fits_as_stored = sum(run.size for stored in self.weights.matrices for run in stored.runs) <= room
        self.paged = PagedWeights(self.weights, repacker, in_background=repacker.lossless and fits_as_stored)
        self._announce_routed_experts()

    @property
    def pager(self) -> Pager:
        return self.paged.pager

    def int4_copy(self, room: int) -> PagedWeights | None:
        """A second set of the matrices, made in the background; or None if it would not fit in `room` bytes."""
        copy = Weights()
        for stored in self.weights.matrices:
            copy.enlist(stored)
        repacker = self._repacker(copy, "cpu-int4")
        return PagedWeights(copy, repacker, in_background=True) if repacker.size <= room else None

    def check_files(self) -> None:
        for file in (*self._files, *self.paged.files):
            file.check_unchanged()

    def close(self) -> None:
        self.paged.close()
        for file in self._files:
            file.admit_writers()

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
