"""Runs a model of the common shape as one compiled program, with no Python between its layers."""

from collections.abc import Sequence
from functools import partial
from itertools import count

import numpy as np
import torch

from compute import layer_parts as parts
from compute.attention import attention
from compute.delta_rule import DeltaRule, delta_rule
from compute.kv_cache import KVCache
from compute.low_rank import LowRankCalls
from compute.matrix import project
from compute.pages import Pages
from compute.program import Pointer, Program, Stage
from engine.runners.anatomy import Anatomy, Attention, Layer, Mlp, Normaliser, Projection
from engine.runners.angles import Angles
from engine.runners.runner import PackedStep, Runner
from engine.sequence import Work
from loaders.adapters import Adapters
from loaders.weights import Weights


class _Buffer(Pointer):
    """Room for up to `rows` by `width` floats. Each use lays out its own rows from the start."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.pages = Pages(4 * rows * width)
        self._floats = self.pages.bytes.view(torch.float32)
        self.aim(self._floats)

    def view(self, rows: int, width: int) -> torch.Tensor:
        return self._floats.as_strided((rows, width), (width, 1))


class FusedRunner(Runner):
    name = "fused"
    cache: KVCache

    def __init__(
        self,
        anatomy: Anatomy,
        weights: Weights,
        cache: KVCache,
        max_tokens: int,
        max_rows: int,
        positions: range,
        adapters: Adapters | None = None,
    ) -> None:
        """`positions` is the context. Only a probe has it start past 0."""
        self._anatomy, self._weights, self.cache, self._shift = anatomy, weights, cache, positions.start
        self._adapters, self._low_rank = adapters, LowRankCalls(max_tokens)
        layers, self._width = anatomy.layers, anatomy.head.inputs
        mlps = [layer.mlp for layer in layers if isinstance(layer.mlp, Mlp)]
        self.invariant = anatomy.dense

        wide = max(projection.outputs for projection in [layer.qkv for layer in layers] + [mlp.up for mlp in mlps])
        inner = max(projection.inputs for projection in [layer.out for layer in layers] + [mlp.down for mlp in mlps])
        self._stream, self._branch = _Buffer(max_tokens, self._width), _Buffer(max_tokens, self._width)
        self._wide, self._inner = _Buffer(max_tokens, wide), _Buffer(max_tokens, inner)
        self._operand = _Buffer(max_tokens, max(inner, self._width) * 5 // 4 + 64)  # fp32, padding and tails
        self._logits = _Buffer(max_rows, anatomy.head.outputs)
        self._with_gates = _Buffer(max_tokens, wide)
        self._spans, self._state_bytes = Pointer(), anatomy.state_bytes
        kinds = {own.rotary for own in anatomy.attentions if own.rotary is not None}
        self._angles = {kind: Angles(anatomy.rotary, kind, positions) for kind in kinds if anatomy.rotary}
        self._build()

    def _build(self) -> None:
        layers, self._edition = self._anatomy.layers, self._weights.edition
        # Once the last layer has attended, only the tokens that need logits matter.
        body: list[Stage] = []
        places_in_cache, state_offset = count(), 0
        for layer in layers:
            norm, x = self._normalised_stream(layer.before_attention)
            if isinstance(own := layer.attention, DeltaRule):
                body += norm + self._project(layer.qkv, x, self._wide)
                body += delta_rule(self._wide, self._inner, self._spans, state_offset, own)
                state_offset += own.state_bytes
            else:
                body += norm + self._attend(next(places_in_cache), layer.qkv, x, own)
            body += self._finish(layer) if layer is not layers[-1] else []
        self._body, self._tail = Program(body), Program(self._finish(layers[-1]) + self._head())

    def run(self, works: Sequence[Work]) -> torch.Tensor:
        if self._edition != self._weights.edition:
            self._build()
        anatomy, step = self._anatomy, PackedStep(works, self.cache, self._shift, self._adapters)
        tokens, rows = len(step.tokens), len(step.rows)
        for angles in self._angles.values():
            angles.reach(max(work.stop for work in works))
        stream = self._stream.view(tokens, self._width)
        torch.mul(anatomy.embedding(torch.tensor(step.tokens)), anatomy.embedding_factor, out=stream)
        if anatomy.positions is not None:
            stream += anatomy.positions(torch.tensor(step.positions))
        chosen = self._low_rank.chosen[:tokens]
        if self._adapters:
            chosen.numpy()[:] = np.repeat(
                [self._adapters.place(w.sequence.adapter) for w in works], [w.count for w in works]
            )
        if self._state_bytes:
            self._find_states(works)
        self._body.run(tokens)
        if 0 < rows < tokens:
            for values in (stream, chosen, self._inner.view(tokens, anatomy.layers[-1].out.inputs)):
                values[:rows] = values[step.rows]
        if rows:
            self._tail.run(rows)
        self.hidden = (self._branch if anatomy.final_norm else self._stream).view(rows, self._width)
        return self._logits.view(rows, anatomy.head.outputs)

    def release_workspace(self) -> None:
        for buffer in (
            self._stream,
            self._branch,
            self._wide,
            self._with_gates,
            self._inner,
            self._operand,
            self._logits,
        ):
            buffer.pages.release()

    def _find_states(self, works: Sequence[Work]) -> None:
        spans, first = [len(works)], 0
        for work in works:
            if work.start == 0:
                work.sequence.state = torch.zeros(self._state_bytes, dtype=torch.uint8)
            spans += first, work.count, work.sequence.state.data_ptr()
            first += work.count
        self._spans.aim(torch.tensor(spans))

    def _attend(self, index: int, projection: Projection, x: _Buffer, own: Attention) -> list[Stage]:
        """From x to the attention's output, in `_inner`."""
        heads, qkv = own.options.heads, self._wide
        queries, keys = heads.queries * heads.key_size, heads.keys * heads.key_size
        width = queries + keys + heads.keys * heads.value_size
        gates = parts.Gates(self._with_gates, qkv, self._inner, heads.queries, heads.key_size, width - queries)
        stages = self._project(projection, x, self._with_gates if own.gated else qkv)
        stages += [parts.leave_out_gates(gates)] if own.gated else []
        stages += _norm(own.query_norm, qkv, qkv, width, range(queries))
        stages += _norm(own.key_norm, qkv, qkv, width, range(queries, queries + keys))
        if own.rotary is not None:
            angles, rotated = self._angles[own.rotary], heads.queries + heads.keys
            if 2 * angles.pairs > heads.key_size:
                raise ValueError("its rotary embedding is wider than its heads")
            rotation = parts.Rotation(qkv, angles, self.cache.tiles, width, rotated, heads.key_size, angles.pairs)
            stages.append(parts.rotate(rotation))
        stages += attention(qkv, self._inner, self.cache, index, own.options)
        return stages + ([parts.apply_gates(gates)] if own.gated else [])

    def _finish(self, layer: Layer) -> list[Stage]:
        stages = self._project(layer.out, self._inner, self._branch) + self._add_branch(layer.after_attention, layer)
        norm, x = self._normalised_stream(layer.before_mlp)
        stages += norm
        if isinstance(mlp := layer.mlp, Mlp):
            gated = mlp.up.outputs == 2 * mlp.down.inputs
            stages += self._project(mlp.up, x, self._wide)
            stages.append(
                parts.activate(parts.Activation(self._wide, self._inner, mlp.down.inputs, gated, *mlp.activation))
            )
            stages += self._project(mlp.down, self._inner, self._branch)
        else:
            stages.append(partial(self._call_module, mlp, x))
        return stages + self._add_branch(layer.after_mlp, layer)

    def _head(self) -> list[Stage]:
        anatomy = self._anatomy
        stages, x = self._normalised_stream(anatomy.final_norm)
        stages += self._project(anatomy.head, x, self._logits)
        if anatomy.logit_divisor != 1 or anatomy.logit_softcap:
            job = parts.LogitTransform(self._logits, anatomy.head.outputs, anatomy.logit_divisor, anatomy.logit_softcap)
            stages.append(parts.transform_logits(job))
        return stages

    def _normalised_stream(self, norm: Normaliser | None) -> tuple[list[Stage], _Buffer]:
        stages = _norm(norm, self._stream, self._branch, self._width, range(self._width))
        return stages, self._branch if norm else self._stream

    def _add_branch(self, norm: Normaliser | None, layer: Layer) -> list[Stage]:
        residual = parts.Residual(self._stream, self._branch, self._width, layer.residual_factor)
        return [*_norm(norm, self._branch, self._branch, self._width, range(self._width)), parts.add_residual(residual)]

    def _project(self, projection: Projection, x: _Buffer, y: _Buffer) -> list[Stage]:
        if self._weights.rehearsing:
            return [partial(self._rehearse, projection, x, y)]
        matrices = [self._weights.matrices[stored] for stored in projection.matrices]
        stages: list[Stage] = list(project(matrices, x, self._operand, y, projection.bias))
        if self._adapters:
            sizes, deltas = (matrix.outputs for matrix in matrices), map(self._adapters.deltas, projection.modules)
            stages += self._low_rank(list(zip(sizes, deltas, strict=True)), x, projection.inputs, y)
        return stages

    def _rehearse(self, projection: Projection, x: _Buffer, y: _Buffer, tokens: int) -> None:
        products = [self._weights.multiply(stored, x.view(tokens, projection.inputs)) for stored in projection.matrices]
        y.view(tokens, projection.outputs).copy_(
            torch.cat(products, 1) + (0 if projection.bias is None else projection.bias)
        )

    def _call_module(self, module: torch.nn.Module, x: _Buffer, tokens: int) -> None:
        output = module(x.view(tokens, self._width)[None])
        self._branch.view(tokens, self._width).copy_(
            (output[0] if isinstance(output, tuple) else output).view(tokens, -1)
        )


def _norm(norm: Normaliser | None, source: _Buffer, target: _Buffer, width: int, columns: range) -> list[Stage]:
    """A norm that is narrower than its columns applies to each head among them."""
    if norm is None:
        return []
    size = len(norm.weight)
    job = parts.Norm(
        source,
        target,
        norm.weight,
        norm.bias,
        width,
        columns.start,
        len(columns) // size,
        size,
        norm.centred,
        norm.epsilon,
    )
    return [parts.normalise(job)]
