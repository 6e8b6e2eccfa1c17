"""Finds the fastest runner that reproduces a model. A declaration is no proof, so each is tried against it."""

import logging
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

import torch

from compute.attention import AttentionOptions
from compute.floats import FP32
from compute.kv_cache import BLOCK, Heads, KVCache
from engine.runners import packed
from engine.runners.anatomy import Anatomy, read_anatomy
from engine.runners.fused import FusedRunner
from engine.runners.general import Continuation, GeneralRunner
from engine.runners.packed import PackedRunner, UnsupportedError
from engine.runners.runner import Runner
from engine.sequence import Sequence, Work
from loaders.errors import CheckpointError, first_line
from loaders.plan import Shape
from loaders.tiers import LoadedModel
from loaders.weights import Weights

log = logging.getLogger("tierserve")
_LENGTH = 6
_STEPS = [((0, 3), (0, 2)), ((3, 5), (2, 6)), ((5, 6),)]  # the spans of two sequences


@dataclass(frozen=True)
class RunnerSizes:
    max_tokens: int  # in a step
    max_rows: int  # of logits in a step
    context: int
    blocks: int
    cache: KVCache | None = None  # the served model's, once it has one


@dataclass
class Findings:
    usual_attention: str  # the implementation that the general runner needs
    anatomy: Anatomy | None = None  # where the fused runner serves
    attention: list[AttentionOptions] | None = None  # where the packed one does, and so all state is in the KV cache
    attending: list[torch.nn.Module] = field(default_factory=list)  # the module behind each of those
    continuation: Continuation = "many tokens"  # for the general one
    passed_over: dict[str, str] = field(default_factory=dict)  # why, for each faster runner

    @property
    def heads(self) -> list[Heads]:
        """Of each layer that is in the paged KV cache."""
        layers = [own.options for own in self.anatomy.attentions] if self.anatomy else self.attention
        return [layer.heads for layer in layers or ()]

    def own_block_bytes(self, shape: Shape) -> int:
        """What a block's worth of tokens takes where the model keeps its own fp32 state."""
        whole_prompts = self.continuation != "many tokens"  # such a model takes a prompt in one call
        return BLOCK * (4 * shape.kv_numbers + shape.activation_bytes * whole_prompts)

    def runner(self, model: LoadedModel, sizes: RunnerSizes, new_cache_type: int | None = None) -> Runner:
        """For a CPU tier. With no type for a new cache, it uses the one in `sizes`."""
        if not self.heads:
            return GeneralRunner(model.module, self.continuation, model.held.weights, model.adapters)
        cache = sizes.cache if new_cache_type is None else KVCache(self.heads, new_cache_type, sizes.blocks)
        assert cache
        if not self.anatomy:
            return PackedRunner(model.module, self.attention or (), cache, 0, model.adapters)
        return FusedRunner(
            self.anatomy,
            model.held.weights,
            cache,
            sizes.max_tokens,
            sizes.max_rows,
            range(sizes.context),
            model.adapters,
        )


def probe(model: Any, weights: Weights, context: int, vocabulary: int) -> Findings:
    """Leaves the model set to the attention that the chosen runner needs."""
    tokens = torch.randint(vocabulary, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
    config = model.config.get_text_config()
    # SDPA cannot cap scores.
    findings = Findings("eager" if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation)

    def passes(name: str, attempt: Callable[[], None]) -> bool:
        try:
            attempt()
        except Exception as error:  # whatever a model raises when run in a way that it does not expect
            findings.passed_over[name] = first_line(error)
            log.debug("Passed over the %s runner", name, exc_info=True)
        return name not in findings.passed_over

    with weights.rehearsal():
        if passes("packed", lambda: _probe_packed(model, weights, tokens, context, findings, passes)):
            return findings
        use_attention(model, findings.usual_attention)
        expected = torch.stack([model(input_ids=row[None], use_cache=False).logits[0] for row in tokens])
        for findings.continuation in get_args(Continuation):
            runner = GeneralRunner(model, findings.continuation)
            if passes(findings.continuation, lambda: _compare(runner, tokens, expected, 1e-3)):  # noqa: B023
                if any(hasattr(module, "linear_attn") for module in model.modules()):
                    passes("fused", lambda: _probe_recurrent(model, weights, tokens, expected, findings))
                    use_attention(model, findings.usual_attention)
                return findings
    raise CheckpointError(f"Cannot serve {config.model_type} models: {findings.passed_over['nothing']}")


def _probe_packed(
    model: Any, weights: Weights, tokens: torch.Tensor, context: int, findings: Findings,
    passes: Callable[[str, Callable[[], None]], bool],
) -> None:  # fmt: skip
    if not model._can_set_attn_implementation():
        raise UnsupportedError("it does not use transformers' attention interface")
    shift = max(0, context - _LENGTH)  # some models treat far positions differently
    use_attention(model, "eager")
    positions = (torch.arange(_LENGTH) + shift).expand_as(tokens)
    expected = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    use_attention(model, packed.NAME)
    calls = packed.trace_attention(model)
    layers = [options for _, options in calls]
    cache = KVCache([layer.heads for layer in layers], FP32, len(tokens))

    def fuse() -> None:
        anatomy, room = read_anatomy(model, calls), tokens.numel()
        _compare(
            FusedRunner(anatomy, weights, cache, room, room, range(shift, max(context, _LENGTH))), tokens, expected
        )
        findings.anatomy = anatomy

    if not passes("fused", fuse):
        _compare(PackedRunner(model, layers, cache, shift), tokens, expected)
    findings.attention, findings.attending = layers, [module for module, _ in calls]


def _probe_recurrent(
    model: Any, weights: Weights, tokens: torch.Tensor, expected: torch.Tensor, findings: Findings
) -> None:
    use_attention(model, packed.NAME)
    calls, room = packed.trace_attention(model, "linear_attention"), tokens.numel()
    anatomy, cache = read_anatomy(model, calls), KVCache([layer.heads for _, layer in calls], FP32, len(tokens))
    _compare(FusedRunner(anatomy, weights, cache, room, room, range(_LENGTH)), tokens, expected)
    findings.anatomy = anatomy


def use_attention(model: Any, name: str) -> None:
    if model._can_set_attn_implementation():
        model.set_attn_implementation(name)


def _compare(runner: Runner, tokens: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-4) -> None:
    sequences = [Sequence(row) for row in tokens.tolist()]
    for block, sequence in enumerate(sequences):
        sequence.blocks = array("q", [block])
    for spans in _STEPS:
        works = [
            Work(sequence, *span, rows=span[1] - span[0]) for sequence, span in zip(sequences, spans, strict=False)
        ]
        wanted = torch.cat([logits[work.start : work.stop] for logits, work in zip(expected, works, strict=False)])
        error = (runner.run(works) - wanted).norm() / wanted.norm()
        if not error <= tolerance:
            raise UnsupportedError(f"its logits come out {error:.1e} away from the model's own")
