"""Runs a model of the common shape as one compiled program, with no Python between its layers."""

from collections.abc import Sequence
from functools import partial
from itertools import count

import numpy as np
import torch

from compute import layer_parts as parts
from compute import router
from compute.attention import attention
from compute.delta_rule import DeltaRule, delta_rule
from compute.kv_cache import KVCache
from compute.low_rank import LowRankCalls
from compute.matrix import operand_floats, project
from compute.program import Call, Pointer, Program, Stage
from compute.workspace import Buffer, Workspace
from engine.runners.anatomy import Anatomy, Attention, Layer, Mixture, Mlp, Normaliser, Projection
from engine.runners.angles import Angles
from engine.runners.runner import PackedStep, Runner
from engine.sequence import Work
from loaders.adapters import Adapters
from loaders.weights import Weights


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
        self.invariant = anatomy.wholly_ours
        self._workspace = Workspace()
        room = partial(self._workspace.buffer, max_tokens)
        wide = max(projection.outputs for projection in anatomy.projections)
        inner = max(projection.inputs for projection in anatomy.projections)
        self._stream, self._branch, self._routed, self._shared = (room(self._width) for _ in range(4))
        self._wide, self._with_gates, self._inner = room(wide), room(wide), room(inner)
        self._operand = room(operand_floats(inner))
        self._logits = self._workspace.buffer(max_rows, anatomy.head.outputs)
        mixtures = [layer.mlp for layer in layers if isinstance(layer.mlp, Mixture)]
        routed = max((mixture.routed for mixture in mixtures), default=0)
        self._chosen, self._shares = room(2 * routed), room(routed)
        self._routes = room(routed * max((m.experts.route_floats for m in mixtures), default=0))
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
        self._workspace.release()

    def _find_states(self, works: Sequence[Work]) -> None:
        spans, first = [len(works)], 0
        for work in works:
            if work.start == 0:
                work.sequence.state = torch.zeros(self._state_bytes, dtype=torch.uint8)
            spans += first, work.count, work.sequence.state.data_ptr()
            first += work.count
        self._spans.aim(torch.tensor(spans))

    def _attend(self, index: int, projection: Projection, x: Buffer, own: Attention) -> list[Stage]:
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
        return stages + norm + self._mlp(layer.mlp, x, self._branch) + self._add_branch(layer.after_mlp, layer)

    def _mlp(self, mlp: Mlp | Mixture | torch.nn.Module, x: Buffer, y: Buffer) -> list[Stage]:
        if isinstance(mlp, torch.nn.Module):
            return [partial(self._call_module, mlp, x, y)]
        if isinstance(mlp, Mixture):
            return self._mixture(mlp, x, y)
        gated = mlp.up.outputs == 2 * mlp.down.inputs
        activation = parts.activate(parts.Activation(self._wide, self._inner, mlp.down.inputs, gated, *mlp.activation))
        return [*self._project(mlp.up, x, self._wide), activation, *self._project(mlp.down, self._inner, y)]

    def _mixture(self, mixture: Mixture, x: Buffer, y: Buffer) -> list[Stage]:
        """Matrices come in the model's own order, which is the one that the pager reads ahead in."""
        if mixture.shared is None:
            return self._route(mixture, x, y)
        shared, gate = mixture.shared
        stages = self._mlp(shared, x, self._shared) + self._route(mixture, x, self._routed)
        sharing = router.Sharing(y, self._routed, self._shared, x, gate.weight, self._wide, self._width)
        stages += [router.find_gates(sharing), *self._adapt([(1, gate)], x, self._width, self._wide)]
        return [*stages, router.add_shared(sharing)]

    def _route(self, mixture: Mixture, x: Buffer, y: Buffer) -> list[Stage]:
        chosen, shares, routed = self._chosen, self._shares, mixture.routed
        choice = router.Choice(self._wide, chosen, shares, mixture.router.outputs, routed, mixture.normalised)
        stages = [*self._project(mixture.router, x, self._wide), router.choose(choice)]
        if not self._weights.rehearsing:
            return [*stages, *mixture.experts.compiled().calls(x, y, chosen, shares, self._routes, routed)]

        def rehearse(tokens: int) -> None:
            numbers = chosen.view(tokens, 2 * routed).view(torch.int64)
            mixed = mixture.experts(x.view(tokens, self._width), numbers, shares.view(tokens, routed))
            y.view(tokens, self._width).copy_(mixed)

        return [*stages, rehearse]

    def _head(self) -> list[Stage]:
        anatomy = self._anatomy
        stages, x = self._normalised_stream(anatomy.final_norm)
        stages += self._project(anatomy.head, x, self._logits)
        if anatomy.logit_divisor != 1 or anatomy.logit_softcap:
            job = parts.LogitTransform(self._logits, anatomy.head.outputs, anatomy.logit_divisor, anatomy.logit_softcap)
            stages.append(parts.transform_logits(job))
        return stages

    def _normalised_stream(self, norm: Normaliser | None) -> tuple[list[Stage], Buffer]:
        stages = _norm(norm, self._stream, self._branch, self._width, range(self._width))
        return stages, self._branch if norm else self._stream

    def _add_branch(self, norm: Normaliser | None, layer: Layer) -> list[Stage]:
        residual = parts.Residual(self._stream, self._branch, self._width, layer.residual_factor)
        return [*_norm(norm, self._branch, self._branch, self._width, range(self._width)), parts.add_residual(residual)]

    def _project(self, projection: Projection, x: Buffer, y: Buffer) -> list[Stage]:
        if self._weights.rehearsing:
            return [partial(self._rehearse, projection, x, y)]
        matrices = [self._weights.matrices[stored] for stored in projection.matrices]
        modules = list(zip((matrix.outputs for matrix in matrices), projection.modules, strict=True))
        return [
            *project(matrices, x, self._operand, y, projection.bias),
            *self._adapt(modules, x, projection.inputs, y),
        ]

    def _adapt(self, modules: list[tuple[int, torch.nn.Module]], x: Buffer, inputs: int, y: Buffer) -> list[Call]:
        """Adds what adapters do to modules whose outputs, counted beside each, lie side by side in y."""
        adapters = self._adapters
        return self._low_rank([(size, adapters.deltas(own)) for size, own in modules], x, inputs, y) if adapters else []

    def _rehearse(self, projection: Projection, x: Buffer, y: Buffer, tokens: int) -> None:
        products = [self._weights.multiply(stored, x.view(tokens, projection.inputs)) for stored in projection.matrices]
        y.view(tokens, projection.outputs).copy_(
            torch.cat(products, 1) + (0 if projection.bias is None else projection.bias)
        )

    def _call_module(self, module: torch.nn.Module, x: Buffer, y: Buffer, tokens: int) -> None:
        output = module(x.view(tokens, self._width)[None])
        y.view(tokens, self._width).copy_((output[0] if isinstance(output, tuple) else output).view(tokens, -1))


def _norm(norm: Normaliser | None, source: Buffer, target: Buffer, width: int, columns: range) -> list[Stage]:
    """A norm that is narrower than its columns applies to each head among them."""
    if norm is None:
        return []
    size = len(norm.weight)
    runs = columns.start, len(columns) // size, size
    job = parts.Norm(source, target, norm.weight, norm.bias, width, *runs, norm.centred, norm.epsilon)
    return [parts.normalise(job)]
