"""Calls a model's own `forward` for some of its positions."""

import inspect
from contextvars import ContextVar
from typing import Any

import torch

_hidden: ContextVar[torch.Tensor | None] = ContextVar("hidden", default=None)


def _note_hidden(_module: Any, _inputs: Any, output: Any) -> None:
    _hidden.set(output[0])


class Caller:
    def __init__(self, model: Any) -> None:
        self._model, self.device = model, model.device
        self.parameters = frozenset(inspect.signature(model.forward).parameters)
        decoder = model.base_model.get_decoder()
        if decoder is not model and _note_hidden not in decoder._forward_hooks.values():
            decoder.register_forward_hook(_note_hidden)

    def __call__(self, keep: int | torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Logits and hidden states for the last `keep` positions, or for those that it lists; and the whole output."""
        rows = slice(-keep, None) if isinstance(keep, int) else keep
        if takes_keep := "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = keep
        output = self._model(**inputs)
        logits = output.logits[0] if takes_keep and not isinstance(keep, int) else output.logits[0, rows]
        hidden = _hidden.get()
        _hidden.set(None)
        whole = isinstance(hidden, torch.Tensor) and hidden.shape[:2] == inputs["input_ids"].shape
        kept = hidden[0, rows].float() if whole and hidden is not None else logits[:, :0]
        return logits.float().contiguous(), kept, output
