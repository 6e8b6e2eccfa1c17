"""Reads a model of the common shape into plain descriptions, by the names that transformers gives its parts.

This is a guess. Nothing here is trusted until a probe has compared the result with the model itself.
"""

from dataclasses import dataclass
from typing import Any

import torch

from compute.attention import AttentionOptions
from compute.delta_rule import KEY_MULTIPLE, DeltaRule
from compute.layer_parts import activation_coefficients
from engine.runners.packed import UnsupportedError
from loaders.lazy import LazyTensor
from loaders.routed_experts import RoutedExperts
from loaders.stored import StoredMatrix


@dataclass(frozen=True)
class Projection:
    """Matrices whose outputs go side by side."""

    modules: list[torch.nn.Module]
    matrices: list[StoredMatrix]
    bias: torch.Tensor | None

    @property
    def outputs(self) -> int:
        return sum(matrix.shape[0] for matrix in self.matrices)

    @property
    def inputs(self) -> int:
        return self.matrices[0].shape[1]


@dataclass(frozen=True)
class Normaliser:
    weight: torch.Tensor
    bias: torch.Tensor | None
    centred: bool
    epsilon: float


@dataclass(frozen=True)
class Mlp:
    up: Projection  # gate and up, or up alone
    down: Projection
    activation: tuple[float, float]


@dataclass(frozen=True)
class Mixture:
    router: Projection
    routed: int  # experts for each token
    normalised: bool  # whether their shares add up to 1
    experts: RoutedExperts
    shared: tuple[Mlp, torch.nn.Linear] | None  # an expert for every token, and its gate, of one output


@dataclass(frozen=True)
class Attention:
    query_norm: Normaliser | None
    key_norm: Normaliser | None
    rotary: tuple[str, ...] | None  # further arguments for the model's rotary module, or None for no rotation
    options: AttentionOptions
    gated: bool  # whether each query is followed by a gate for its output


@dataclass(frozen=True)
class Layer:
    before_attention: Normaliser | None
    qkv: Projection
    attention: Attention | DeltaRule
    out: Projection
    after_attention: Normaliser | None
    before_mlp: Normaliser | None
    mlp: Mlp | Mixture | torch.nn.Module  # any other block stays the model's own
    after_mlp: Normaliser | None
    residual_factor: float


@dataclass(frozen=True)
class Anatomy:
    embedding: torch.nn.Module
    embedding_factor: float
    positions: torch.nn.Module | None  # a table of learned positions
    rotary: torch.nn.Module | None
    layers: list[Layer]
    final_norm: Normaliser | None
    head: Projection
    logit_divisor: float
    logit_softcap: float

    @property
    def wholly_ours(self) -> bool:
        """Whether none of the model's own code runs within a layer."""
        return not any(isinstance(layer.mlp, torch.nn.Module) for layer in self.layers)

    @property
    def projections(self) -> list[Projection]:
        """Those within the layers."""
        found = []
        for layer in self.layers:
            mlp = layer.mlp
            if isinstance(mlp, Mixture):
                found.append(mlp.router)
            dense = mlp.shared[0] if isinstance(mlp, Mixture) and mlp.shared else mlp
            found += [layer.qkv, layer.out, *([dense.up, dense.down] if isinstance(dense, Mlp) else [])]
        return found

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if isinstance(layer.attention, Attention)]

    @property
    def state_bytes(self) -> int:
        """For each sequence."""
        return sum(layer.attention.state_bytes for layer in self.layers if isinstance(layer.attention, DeltaRule))


def read_anatomy(model: Any, calls: list[tuple[Any, AttentionOptions]]) -> Anatomy:
    config, decoder = model.config.get_text_config(), model.get_decoder()
    modules, rotary = _part(decoder, "layers", "h"), _part(decoder, "rotary_emb")
    attending = [_part(layer, "self_attn", "attn") for layer in modules or () if not hasattr(layer, "linear_attn")]
    if attending != [module for module, _ in calls]:
        raise UnsupportedError("its layers do not each attend once")
    layers, options = [], (options for _, options in calls)
    for index, module in enumerate(modules):
        kind = config.layer_types[index] if hasattr(rotary, "layer_types") else None
        if hasattr(module, "linear_attn"):
            layers.append(_layer(module, *_delta_rule(module.linear_attn)))
        else:
            arguments = None if rotary is None else (kind,) if kind else ()
            layers.append(_layer(module, *_attention(_part(module, "self_attn", "attn"), next(options), arguments)))
    return Anatomy(
        embedding=model.get_input_embeddings(),
        embedding_factor=getattr(decoder, "embedding_multiplier", 1.0),
        positions=_part(decoder, "wpe"),
        rotary=rotary,
        layers=layers,
        final_norm=_normaliser(decoder, "norm", "ln_f"),
        head=_projection(model, ["lm_head"]),
        logit_divisor=getattr(config, "logits_scaling", 1.0),
        logit_softcap=getattr(config, "final_logit_softcapping", None) or 0.0,
    )


def _attention(
    module: Any, options: AttentionOptions, rotary: tuple[str, ...] | None
) -> tuple[Projection, Attention, Projection]:
    if getattr(getattr(module, "config", None), "clip_qkv", None):  # too rare an event for a probe to see
        raise UnsupportedError("it clips its queries and keys")
    qkv, heads = _projection(module, ["q_proj", "k_proj", "v_proj"], ["qkv_proj"], ["c_attn"]), options.heads
    out, queries = _projection(module, ["o_proj"], ["c_proj"]), heads.queries * heads.key_size
    gates = qkv.outputs - queries - heads.keys * (heads.key_size + heads.value_size)
    if gates not in (0, queries) or out.inputs != (gates or heads.queries * heads.value_size):
        raise UnsupportedError("its projections are not as wide as its heads")
    norms = _normaliser(module, "q_norm"), _normaliser(module, "k_norm")
    return qkv, Attention(*norms, rotary if getattr(module, "use_rope", True) else None, options, gates > 0), out


def _delta_rule(module: Any) -> tuple[Projection, DeltaRule, Projection]:
    projection = _projection(module, ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"])
    rule = DeltaRule(
        module.conv1d.weight[:, 0].T.contiguous(), -module.A_log.exp(), module.dt_bias, module.norm.weight,
        module.norm.variance_epsilon, module.num_k_heads, module.head_k_dim,
    )  # fmt: skip
    heads, values, channels = len(rule.rates), len(rule.rates) * len(rule.gains), rule.taps.shape[1]
    sizes = [matrix.shape[0] for matrix in projection.matrices]
    if sizes != [2 * rule.key_heads * rule.key_size + values, values, heads, heads] or sizes[0] != channels:
        raise UnsupportedError("its projections are not as wide as its heads")
    if rule.key_size % KEY_MULTIPLE:
        raise UnsupportedError(f"its keys are not a multiple of {KEY_MULTIPLE} long")
    return projection, rule, _projection(module, ["out_proj"])


def _layer(layer: Any, qkv: Projection, attention: Attention | DeltaRule, out: Projection) -> Layer:
    # Where there is a norm after the MLP, "post attention" means on the attention's output, not before the MLP.
    sandwiched = hasattr(layer, "post_feedforward_layernorm")
    after_attention = _normaliser(layer, "post_attention_layernorm", "ln_2")
    return Layer(
        before_attention=_normaliser(layer, "input_layernorm", "ln_1"),
        qkv=qkv,
        attention=attention,
        out=out,
        after_attention=after_attention if sandwiched else None,
        before_mlp=_normaliser(layer, "pre_feedforward_layernorm") if sandwiched else after_attention,
        mlp=_mlp(_part(layer, "mlp", "block_sparse_moe")),
        after_mlp=_normaliser(layer, "post_feedforward_layernorm"),
        residual_factor=getattr(layer, "residual_multiplier", 1.0),
    )


def _mlp(mlp: Any) -> Mlp | Mixture | torch.nn.Module:
    if mlp is None:
        raise UnsupportedError("its layers have no MLP that we know")
    activation = _part(mlp, "act_fn", "activation_fn", "act")
    plain = activation is not None and not any(hasattr(mlp, name) for name in ("experts", "limit", "swiglu_limit"))
    if plain and (coefficients := activation_coefficients(activation)):
        up = _projection(mlp, ["gate_proj", "up_proj"], ["gate_up_proj"], ["c_fc"])
        return Mlp(up, _projection(mlp, ["down_proj"], ["c_proj"]), coefficients)
    module: torch.nn.Module = mlp
    return _mixture(mlp) or module


def _mixture(block: Any) -> Mixture | None:
    others = dict(block.named_children()).keys() - {"gate", "experts"}
    router, experts = _part(block, "gate"), getattr(_part(block, "experts"), "forward", None)
    if not isinstance(experts, RoutedExperts) or others not in (set(), {"shared_expert", "shared_expert_gate"}):
        return None
    if not isinstance(getattr(router, "top_k", None), int) or list(router.state_dict(keep_vars=True)) != ["weight"]:
        return None
    if [*block.parameters(recurse=False), *block.buffers(recurse=False)]:  # such as a bias that it hands the router
        return None
    shared = _mlp(block.shared_expert) if others else None
    if not isinstance(shared, Mlp | None) or not isinstance(router.weight, LazyTensor):
        return None
    # Groups of experts or a scale can go unnoticed in the probe's few tokens, or cost the whole runner.
    x = torch.randn(256, router.weight.shape[1], generator=torch.Generator().manual_seed(0))
    best = torch.nn.functional.linear(x, router.weight).softmax(1).topk(router.top_k).values
    found = [part.sort(descending=True).values for part in router(x) if part.shape == best.shape]
    for normalised, shares in ((True, best / best.sum(1, keepdim=True)), (False, best)):
        if any(part.is_floating_point() and torch.allclose(part, shares) for part in found):
            gated = (shared, block.shared_expert_gate) if shared else None
            return Mixture(_projection(block, ["gate"]), router.top_k, normalised, experts, gated)
    return None


def _part(module: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(module, name, None)) is not None), None)


def _projection(module: Any, *namings: list[str]) -> Projection:
    for names in namings:
        parts = [_part(module, name) for name in names]
        if all(isinstance(getattr(part, "weight", None), LazyTensor) for part in parts):
            matrices = [part.weight.matrix(transposed=type(part).__name__ == "Conv1D") for part in parts]
            own = [_part(part, "bias") for part in parts]
            biases = [torch.zeros(m.shape[0]) if b is None else b for b, m in zip(own, matrices, strict=True)]
            return Projection(parts, matrices, torch.cat(biases) if any(b is not None for b in own) else None)
    raise UnsupportedError(f"{type(module).__name__} has no {namings[0][0]}")


def _normaliser(module: Any, *names: str) -> Normaliser | None:
    norm = _part(module, *names)
    if norm is None or isinstance(norm, torch.nn.Identity):
        return None
    if isinstance(norm, torch.nn.LayerNorm) and norm.weight is not None:
        return Normaliser(norm.weight, norm.bias, True, norm.eps)
    epsilon = _part(norm, "variance_epsilon", "eps")
    if epsilon is None or getattr(norm, "weight", None) is None or norm.weight.ndim != 1:
        raise UnsupportedError(f"{type(norm).__name__} is no norm that we know")
    # A large constant normalises to exactly 1, which leaves the weight as it is applied: Gemma adds 1 to it.
    return Normaliser(norm(torch.full((1, 1, len(norm.weight)), 2.0**20)).flatten().contiguous(), None, False, epsilon)
