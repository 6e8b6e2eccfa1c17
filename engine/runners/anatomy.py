"""Reads a model of the common shape into plain descriptions, by the names that transformers gives its parts.

This is a guess. Nothing here is trusted until a probe has compared the result with the model itself.
"""

from dataclasses import dataclass
from typing import Any

import torch

from compute.attention import AttentionOptions
from compute.layer_parts import activation_coefficients
from engine.runners.packed import UnsupportedError
from loaders.lazy import LazyTensor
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
class Layer:
    before_attention: Normaliser | None
    qkv: Projection
    query_norm: Normaliser | None
    key_norm: Normaliser | None
    rotary: tuple[str, ...] | None  # further arguments for the model's rotary module, or None for no rotation
    attention: AttentionOptions
    out: Projection
    after_attention: Normaliser | None
    before_mlp: Normaliser | None
    mlp: Mlp | torch.nn.Module  # a block of experts stays the model's own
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
    def dense(self) -> bool:
        """Whether none of the model's own code runs within a layer."""
        return all(isinstance(layer.mlp, Mlp) for layer in self.layers)


def read_anatomy(model: Any, calls: list[tuple[Any, AttentionOptions]]) -> Anatomy:
    config, decoder = model.config.get_text_config(), model.get_decoder()
    modules, rotary = _part(decoder, "layers", "h"), _part(decoder, "rotary_emb")
    if modules is None or [_part(layer, "self_attn", "attn") for layer in modules] != [module for module, _ in calls]:
        raise UnsupportedError("its layers do not each attend once")
    layers = []
    for index, (module, (_, options)) in enumerate(zip(modules, calls, strict=True)):
        kind = config.layer_types[index] if hasattr(rotary, "layer_types") else None
        layers.append(_layer(module, options, None if rotary is None else (kind,) if kind else ()))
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


def _layer(layer: Any, options: AttentionOptions, rotary: tuple[str, ...] | None) -> Layer:
    attention = _part(layer, "self_attn", "attn")
    if getattr(getattr(attention, "config", None), "clip_qkv", None):  # too rare an event for a probe to see
        raise UnsupportedError("it clips its queries and keys")
    # Where there is a norm after the MLP, "post attention" means on the attention's output, not before the MLP.
    sandwiched = hasattr(layer, "post_feedforward_layernorm")
    after_attention = _normaliser(layer, "post_attention_layernorm", "ln_2")
    return Layer(
        before_attention=_normaliser(layer, "input_layernorm", "ln_1"),
        qkv=_projection(attention, ["q_proj", "k_proj", "v_proj"], ["qkv_proj"], ["c_attn"]),
        query_norm=_normaliser(attention, "q_norm"),
        key_norm=_normaliser(attention, "k_norm"),
        rotary=rotary if getattr(attention, "use_rope", True) else None,
        attention=options,
        out=_projection(attention, ["o_proj"], ["c_proj"]),
        after_attention=after_attention if sandwiched else None,
        before_mlp=_normaliser(layer, "pre_feedforward_layernorm") if sandwiched else after_attention,
        mlp=_mlp(_part(layer, "mlp", "block_sparse_moe")),
        after_mlp=_normaliser(layer, "post_feedforward_layernorm"),
        residual_factor=getattr(layer, "residual_multiplier", 1.0),
    )


def _mlp(mlp: Any) -> Mlp | torch.nn.Module:
    if mlp is None:
        raise UnsupportedError("its layers have no MLP that we know")
    activation = _part(mlp, "act_fn", "activation_fn", "act")
    plain = activation is not None and not any(hasattr(mlp, name) for name in ("experts", "limit", "swiglu_limit"))
    if plain and (coefficients := activation_coefficients(activation)):
        up = _projection(mlp, ["gate_proj", "up_proj"], ["gate_up_proj"], ["c_fc"])
        return Mlp(up, _projection(mlp, ["down_proj"], ["c_proj"]), coefficients)
    module: torch.nn.Module = mlp
    return module


def _part(module: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(module, name, None)) is not None), None)


def _projection(module: Any, *namings: list[str]) -> Projection:
    for names in namings:
        parts = [_part(module, name) for name in names]
        if all(isinstance(getattr(part, "weight", None), LazyTensor) for part in parts):
            matrices = [part.weight.matrix(transposed=type(part).__name__ == "Conv1D") for part in parts]
            biases = [
                torch.zeros(m.shape[0]) if p.bias is None else p.bias for p, m in zip(parts, matrices, strict=True)
            ]
            return Projection(
                parts, matrices, torch.cat(biases) if any(part.bias is not None for part in parts) else None
            )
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
