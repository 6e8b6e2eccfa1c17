"""What every tier starts from: transformers' modules over weights that are still in their files."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch

from loaders.adapters import Adapters
from loaders.checkpoint import Checkpoint
from loaders.files import WeightFile
from loaders.lazy import LazyTensor
from loaders.model import build_model, explained
from loaders.source import Source
from loaders.stored import StoredMatrix
from loaders.weights import Weights


class LazyModel(ABC):
    draft: "LazyModel | None" = None  # a smaller model, whose files are watched and closed with ours

    def __init__(self, source: Source, config: Any, checkpoint: Checkpoint, adapters: Adapters) -> None:
        self.weights, self._files = Weights(), checkpoint.files + adapters.files
        self.module = build_model(source, config, checkpoint, self.weights)
        adapters.replace_saved(self.module, partial(LazyTensor.of, self.weights))
        with explained("model", source), self.weights.rehearsal():  # finds the matrices, and their order
            self.module(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
        self._vocabulary = adapters.vocabulary or config.get_text_config().vocab_size
        self._identity = checkpoint.identity + adapters.saved_identity
        self._announce_routed_experts()

    @property
    @abstractmethod
    def paging(self) -> bool:
        """Whether any weights are streamed."""

    @property
    @abstractmethod
    def _cache_files(self) -> set[WeightFile]: ...

    @abstractmethod
    def _expect_experts(self, matrices: list[StoredMatrix]) -> None: ...

    def device_of(self, module: torch.nn.Module) -> torch.device:
        return torch.device("cpu")

    def check_files(self) -> None:
        for file in (*self._files, *self._cache_files):
            file.check_unchanged()
        if self.draft:
            self.draft.check_files()

    def close(self) -> None:
        for file in (*self._files, *self._cache_files):
            file.admit_writers()
        if self.draft:
            self.draft.close()

    def _announce_routed_experts(self) -> None:
        """transformers calls a layer's experts with (hidden states, routed experts, their weights), in rising order."""
        known = {stored.runs: stored for stored in self.weights.matrices if stored.expert}

        def announce(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
            routed = arguments[1] if len(arguments) > 1 else None
            if self.paging and isinstance(routed, torch.Tensor) and not routed.is_floating_point():
                stacks = [stack.layers for stack in module.parameters(recurse=False) if isinstance(stack, LazyTensor)]
                runs = [
                    layers[expert] for expert in routed.unique().tolist() for layers in stacks if expert < len(layers)
                ]
                self._expect_experts([known[run] for run in runs if run in known])

        for module in self.module.modules():
            if any(isinstance(p, LazyTensor) and p.layers[0] in known for p in module.parameters(recurse=False)):
                module.register_forward_pre_hook(announce)
