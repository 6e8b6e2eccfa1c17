"""Serves any architecture: each sequence goes through the model by itself, with the model's own cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import torch

from engine.runners.caller import Caller
from engine.runners.lockstep import in_lockstep
from engine.runners.runner import Runner
from engine.sequence import Work
from loaders.adapters import Adapters
from loaders.weights import Weights

# What a model can add to its cache in one call, once the cache holds something.
Continuation: TypeAlias = Literal["many tokens", "one token", "nothing"]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


class GeneralRunner(Runner):
    name = "general"

    def __init__(
        self, model: Any, continuation: Continuation, weights: Weights | None = None, adapters: Adapters | None = None
    ) -> None:
        self._model, self._continuation, self._weights, self._adapters = Caller(model), continuation, weights, adapters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._model.parameters), "cache")

    def run(self, works: Sequence[Work]) -> torch.Tensor:
        passes = [partial(self._advance, work) for work in works]
        results = in_lockstep(passes, self._weights) if self._weights and works[1:] else [run() for run in passes]
        pieces = [piece for result in results for piece in result] or [(torch.empty(0, 0), torch.empty(0, 0))]
        logits, self.hidden = (torch.cat(side) for side in zip(*pieces, strict=True))
        return logits

    def _advance(self, work: Work) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Logits and hidden states for the work's rows, in pieces."""
        if not work.rows and self._continuation != "many tokens":
            return []  # wait for the prompt's end, and take it in one call
        if self._adapters:
            self._adapters.select([(work.sequence.adapter, work.count, work.rows)])
        model, (done, cache) = self._model, work.sequence.state or (0, None)
        stops = range(done + 1, work.stop + 1) if done and self._continuation == "one token" else [work.stop]
        pieces = []
        for stop in stops:
            wanted, tokens = min(stop - done, stop - (work.stop - work.rows)), work.sequence.tokens[done:stop].tolist()
            inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens], device=model.device)}
            if done and "position_ids" in model.parameters:
                inputs["position_ids"] = torch.arange(done, stop, device=model.device)[None]
            if done:
                inputs[self._cache_name] = cache
            cached = self._continuation != "nothing"
            logits, hidden, output = model(max(wanted, 1), use_cache=cached, **inputs)
            pieces += [(logits, hidden)] if wanted > 0 else []
            done, cache = (stop, output[self._cache_name]) if cached else (0, None)
        work.sequence.state = done, cache
        return pieces
