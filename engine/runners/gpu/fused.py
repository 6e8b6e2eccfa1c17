"""Runs a model of the common shape as our own kernels, ten to a layer."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from compute.gpu.attention import attention
from compute.gpu.kv_cache import POSITION, TOKEN, WANTED, GpuCache
from compute.gpu.layer_parts import activate, normalise
from compute.gpu.matrix import GpuMatrix
from compute.gpu.product import added, split_sums
from engine.runners.anatomy import Anatomy, Attention, Layer, Mlp, Normaliser, Projection
from engine.runners.angles import Angles
from engine.runners.gpu.graphed import GraphedRunner, Tables
from engine.runners.packed import UnsupportedError
from loaders.adapters import Adapters
from loaders.gpu_tier import GpuModel


class _Stream:
    """The residual stream, and the last branch's split sums, which the next norm adds to it."""

    def __init__(self, values: torch.Tensor, branch: torch.Tensor, factor: float, dtype: torch.dtype) -> None:
        self.values, self.branch, self.factor, self._dtype = values, branch, factor, dtype

    def add(self, branch: torch.Tensor, norm: Normaliser | None, factor: float) -> None:
        self.branch = normalise(branch, norm, torch.empty_like(self.values))[None] if norm else branch
        self.factor = factor

    def normalised(self, norm: Normaliser | None) -> torch.Tensor:
        target = torch.empty_like(self.values, dtype=self._dtype)
        return normalise(self.branch, norm, target, self.values, self.factor)

    def move(self, device: torch.device) -> None:
        self.values, self.branch = self.values.to(device), self.branch.to(device)


class GpuFusedRunner(GraphedRunner):
    name = "fused"

    def __init__(self, anatomy: Anatomy, model: GpuModel, cache: GpuCache, adapters: Adapters) -> None:
        super().__init__(cache, model.home, adapters)
        self._model, self._anatomy = model, _on(replace(anatomy, layers=[]), model.home)
        self._layers: list[Layer] = [
            _on(own, held.device) for own, held in zip(anatomy.layers, cache.layers, strict=True)
        ]
        self._attentions = replace(anatomy, layers=self._layers).attentions
        if any(own.gated for own in self._attentions):
            raise UnsupportedError("its attention is gated")
        self._matrices: dict[int, GpuMatrix] = {}  # by a projection's id
        self._angles: dict[tuple[tuple[str, ...] | None, torch.device], torch.Tensor] = {}
        for kind in {own.rotary for own in self._attentions}:
            if kind is not None and anatomy.rotary:
                angles = Angles(anatomy.rotary, kind, range(cache.context), model.home)
                angles.reach(cache.context)
                self._angles |= {(kind, device): angles.table.to(device) for device in self._devices}

    def _forward(self, tables: Tables) -> tuple[torch.Tensor, torch.Tensor]:
        anatomy, table = self._anatomy, tables[self._home]
        embedded = anatomy.embedding(table.column(TOKEN))
        start = anatomy.positions(table.column(POSITION)) if anatomy.positions else torch.zeros_like(embedded)
        stream = _Stream(start, embedded[None], anatomy.embedding_factor, self._model.dtype)
        for index, (layer, own) in enumerate(zip(self._layers, self._attentions, strict=True)):
            device = self.cache.layers[index].device
            stream.move(device)
            qkv = self._queries_keys_values(layer.qkv, own, stream.normalised(layer.before_attention))
            angles = self._angles.get((own.rotary, device))
            attended = attention(qkv, angles, tables[device], self.cache, index, own.options)
            stream.add(self._project(layer.out, attended), layer.after_attention, layer.residual_factor)
            stream.add(self._mlp(layer, stream.normalised(layer.before_mlp)), layer.after_mlp, layer.residual_factor)
        stream.move(self._home)
        hidden = stream.normalised(anatomy.final_norm).index_select(0, table.column(WANTED)[: table.rows])
        logits = added(self._project(anatomy.head, hidden))
        if anatomy.logit_divisor != 1:
            logits /= anatomy.logit_divisor
        if anatomy.logit_softcap:
            logits.div_(anatomy.logit_softcap).tanh_().mul_(anatomy.logit_softcap)
        return logits, hidden

    def _queries_keys_values(self, projection: Projection, own: Attention, x: torch.Tensor) -> torch.Tensor:
        sums, heads = self._project(projection, x), own.options.heads
        if not (own.query_norm or own.key_norm):
            return sums
        queries, keys = heads.queries * heads.key_size, heads.keys * heads.key_size
        # Each part is written over its own first split.
        for norm, start, stop in (
            (own.query_norm, 0, queries),
            (own.key_norm, queries, queries + keys),
            (None, queries + keys, None),
        ):
            normalise(sums[:, :, start:stop], norm, sums[0, :, start:stop])
        return sums[:1]

    def _mlp(self, layer: Layer, x: torch.Tensor) -> torch.Tensor:
        if isinstance(mlp := layer.mlp, Mlp):
            inner = activate(self._project(mlp.up, x), *mlp.activation, x.new_empty(len(x), mlp.down.inputs))
            return self._project(mlp.down, inner)
        assert isinstance(mlp, torch.nn.Module)  # only the CPU tiers compile experts
        output = mlp(x.float()[None])
        branch: torch.Tensor = output[0] if isinstance(output, tuple) else output
        return branch.reshape(1, *x.shape).contiguous()

    def _project(self, projection: Projection, x: torch.Tensor) -> torch.Tensor:
        if (matrix := self._matrices.get(id(projection))) is None:
            matrices = [self._model.matrices[stored] for stored in projection.matrices]
            matrix = self._matrices[id(projection)] = GpuMatrix.stacked(matrices)
        sums = split_sums(matrix, x, projection.bias)
        if self._adapters and len(x):
            for module, y in zip(
                projection.modules, sums[0].split([m.shape[0] for m in projection.matrices], 1), strict=True
            ):
                self._adapters.add(module, x, y)
        return sums


def _on(part: Any, device: torch.device) -> Any:
    """A description, with its tensors on a device."""
    if isinstance(part, torch.Tensor):
        return part.to(device)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{field.name: _on(getattr(part, field.name), device) for field in fields(part)})
    return part
