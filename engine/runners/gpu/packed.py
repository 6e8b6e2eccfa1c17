"""Runs many sequences through the model's own code at once, with our attention kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from compute.attention import AttentionOptions
from compute.gpu.attention import attention
from compute.gpu.kv_cache import POSITION, TOKEN, WANTED, GpuCache
from engine.runners.caller import Caller
from engine.runners.gpu.graphed import GraphedRunner, Tables
from engine.runners.packed import attending, side_by_side
from loaders.adapters import Adapters
from loaders.gpu_tier import GpuModel


class GpuPackedRunner(GraphedRunner):
    name = "packed"

    def __init__(
        self, layers: Sequence[AttentionOptions], model: GpuModel, cache: GpuCache, adapters: Adapters
    ) -> None:
        super().__init__(cache, model.home, adapters)
        self._model = Caller(model.module)
        self._layers = [
            layer if layer.sinks is None else replace(layer, sinks=layer.sinks.to(held.device))
            for layer, held in zip(layers, cache.layers, strict=True)
        ]

    def _forward(self, tables: Tables) -> tuple[torch.Tensor, torch.Tensor]:
        table, layers = tables[self._home], enumerate(self._layers)

        def attend(_module: Any, query: Any, key: Any, value: Any, *_: Any) -> torch.Tensor:
            qkv = side_by_side(query, key, value)[None]
            out = attention(qkv, None, tables[query.device], self.cache, *next(layers))
            return out.float().view(1, table.tokens, query.shape[1], -1)

        inputs = {"input_ids": table.column(TOKEN)[None], "position_ids": table.column(POSITION)[None]}
        # With no mask, transformers would wait for the GPU to see whether the positions are packed.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        with attending(attend):
            logits, hidden, _ = self._model(table.column(WANTED)[: table.rows or 1], use_cache=False, **inputs)
        return logits, hidden
