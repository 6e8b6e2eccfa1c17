"""Runs many sequences through the model's own code at once, with our attention over the paged KV cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from compute.attention import MAX_HEAD_SIZE, AttentionOptions, attention
from compute.kv_cache import Heads, KVCache
from compute.program import Pointer, Program
from engine.runners.caller import Caller
from engine.runners.runner import PackedStep, Runner
from engine.sequence import Work
from loaders.adapters import Adapters

NAME = "tierserve"
# From the module, [1, heads, tokens, size] queries, keys and values, and what else the model passed on.
_Attend: TypeAlias = Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor, Any, dict[str, Any]], torch.Tensor]
_attend: ContextVar[_Attend] = ContextVar("attend")


class UnsupportedError(Exception):
    """A runner cannot reproduce this model. The message says why."""


@dataclass(frozen=True)
class _Mask:
    """All that we need of a mask. Some models state their window nowhere else."""

    window: int


def _describe_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap:
        raise UnsupportedError("it adds a mask of its own")
    return _Mask(local_size or 0)


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **others: Any) -> Any:
    return _attend.get()(module, query, key, value, attention_mask, others), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _describe_mask)


@contextmanager
def attending(attend: _Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def side_by_side(*parts: torch.Tensor) -> torch.Tensor:
    """From [1, heads, tokens, size] each to fp32 [tokens, all their numbers]."""
    return torch.cat([part[0].transpose(0, 1).flatten(1) for part in parts], 1).float()


def trace_attention(model: Any, *other_layers: str) -> list[tuple[Any, AttentionOptions]]:
    """Each attention call of one pass, in order: its module, and what it asks for."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
        *other_layers,
    }:
        raise UnsupportedError(f"it has {min(others)} layers")
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        raise UnsupportedError("its attention is chunked or sparse")
    calls = []

    def note(module: Any, query: Any, key: Any, value: Any, mask: Any, given: dict[str, Any]) -> torch.Tensor:
        heads = Heads(query.shape[1], key.shape[1], key.shape[3], value.shape[3])
        if not isinstance(mask, _Mask) or max(heads.key_size, heads.value_size) > MAX_HEAD_SIZE:
            raise UnsupportedError("it builds its own attention mask, or has very large heads")
        sinks = None if given.get("s_aux") is None else given["s_aux"].float().contiguous()
        scale, softcap = given.get("scaling") or heads.key_size**-0.5, given.get("softcap") or 0.0
        calls.append((module, AttentionOptions(heads, scale, mask.window, softcap, sinks)))
        return torch.zeros(1, query.shape[2], heads.queries, heads.value_size)

    with attending(note):
        Caller(model)(1, input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
    if not calls:
        raise UnsupportedError("it does not use transformers' attention interface")
    return calls


class PackedRunner(Runner):
    name = "packed"
    cache: KVCache

    def __init__(
        self,
        model: Any,
        layers: Sequence[AttentionOptions],
        cache: KVCache,
        shift: int = 0,
        adapters: Adapters | None = None,
    ) -> None:
        self._model, self.cache, self._shift, self._adapters = Caller(model), cache, shift, adapters
        self._qkv, self._out = Pointer(), Pointer()
        self._programs = [Program(attention(self._qkv, self._out, cache, *layer)) for layer in enumerate(layers)]

    def run(self, works: Sequence[Work]) -> torch.Tensor:
        step, programs = PackedStep(works, self.cache, self._shift, self._adapters), iter(self._programs)

        def attend(_module: Any, query: Any, key: Any, value: Any, *_: Any) -> torch.Tensor:
            out = torch.empty(1, len(step.tokens), query.shape[1], value.shape[3])
            self._qkv.aim(side_by_side(query, key, value))
            self._out.aim(out)
            next(programs).run(len(step.tokens))
            return out

        inputs = {"input_ids": torch.tensor([step.tokens]), "position_ids": torch.tensor([step.positions])}
        with attending(attend):
            logits, self.hidden, _ = self._model(torch.tensor(step.rows or [0]), use_cache=False, **inputs)
        return logits[: len(step.rows)]

    def release_workspace(self) -> None:
        self._qkv.aim(None)
        self._out.aim(None)
