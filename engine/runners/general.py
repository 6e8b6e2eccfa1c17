"""Serves any architecture: each sequence goes through the model alone, with the model's own cache."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch

from engine.runners.runner import Runner
from engine.sequence import Work

# What a model can add to its cache in one call, once the cache holds something.
Continuation: TypeAlias = Literal["many tokens", "one token", "nothing"]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def last_logits(model: Any, keep: int | torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, Any]:
    """Logits for the last `keep` positions, or for those that it lists, and the model's whole output."""
    if takes_keep := "logits_to_keep" in _parameters(model):
        inputs["logits_to_keep"] = keep
    output = model(**inputs)
    logits = output.logits[0]
    logits = logits[-keep:] if isinstance(keep, int) else logits if takes_keep else logits[keep]
    return logits.float().cpu().contiguous(), output


def _parameters(model: Any) -> frozenset[str]:
    if not hasattr(model, "_tierserve_parameters"):
        model._tierserve_parameters = frozenset(inspect.signature(model.forward).parameters)
    return frozenset(model._tierserve_parameters)


class GeneralRunner(Runner):
    name = "general"

    def __init__(self, model: Any, continuation: Continuation) -> None:
        self._model, self._continuation, self._device = model, continuation, model.device
        self._cache_name = next((name for name in _CACHE_NAMES if name in _parameters(model)), "cache")

    def run(self, works: Sequence[Work]) -> torch.Tensor:
        rows = [logits for work in works for logits in self._advance(work)]
        return torch.cat(rows) if rows else torch.empty(0, 0)

    def _advance(self, work: Work) -> list[torch.Tensor]:
        if not work.rows and self._continuation != "many tokens":
            return []  # wait for the prompt's end, and take it in one call
        done, cache = work.sequence.state or (0, None)
        stops = range(done + 1, work.stop + 1) if done and self._continuation == "one token" else [work.stop]
        rows = []
        for stop in stops:
            wanted = min(stop - done, stop - (work.stop - work.rows))
            tokens = work.sequence.tokens[done:stop].tolist()
            inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens], device=self._device)}
            if done and "position_ids" in _parameters(self._model):
                inputs["position_ids"] = torch.arange(done, stop, device=self._device)[None]
            if done:
                inputs[self._cache_name] = cache
            cached = self._continuation != "nothing"
            logits, output = last_logits(self._model, max(wanted, 1), use_cache=cached, **inputs)
            rows += [logits] if wanted > 0 else []
            done, cache = (stop, output[self._cache_name]) if cached else (0, None)
        work.sequence.state = done, cache
        return rows
