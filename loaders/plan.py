"""What would go where, from byte counts alone. An out-of-memory kill raises nothing, so this comes before loading."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compute.experts import route_floats
from compute.floats import FLOAT_TYPES
from compute.kv_cache import BLOCK
from configs.settings import Settings, Tier
from loaders.budget import Budget
from loaders.checkpoint import Header
from loaders.errors import in_units
from loaders.repack import choose_recipe, is_router
from loaders.ring import AHEAD
from loaders.stored import CHUNK_BYTES

LEAST_CONTEXT = 16 * BLOCK  # tokens of KV without which we do not start
LEAST_STEP = 32  # tokens
_ROWS = 128  # of logits in a step, where the batch does not need more
_LOADING_BYTES = 128 << 20  # the tokenizer, the model's code and compiled kernels, which come after the plan
_PROGRAM_BYTES = 3 << 10  # of the program that runs an expert, for each of its matrices
GPU_SHARE = 0.85  # of free memory, for weights; the rest is for the KV cache and activations
LEAST_GPU_BYTES = 384 << 20  # for weights to stream through
_OFFLOADED_CONTEXT = 8192  # tokens of KV cache that weights make way for, once some must be streamed anyway
_SERVING_BYTES = 1 << 30  # of RAM that a GPU tier leaves unpinned, for CUDA's libraries, loading and requests


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    has_bf16: bool
    device: torch.device
    has_triton: bool = True  # whether our kernels compile for it


def gpu_room(device: torch.device, limit: int | None) -> int:
    """Bytes that tensors may yet take. A limit counts those that we hold already."""
    try:
        free: int = torch.cuda.mem_get_info(device)[0]
    except RuntimeError:  # the card is too full even to be opened, or is another program's alone
        return 0
    return free if limit is None else min(free, limit - torch.cuda.memory_reserved(device))


def weight_room(free: int, weight_bytes: int, context_bytes: int) -> int:
    """Bytes of a card that its weights may have."""
    room = int(free * GPU_SHARE)
    return room if weight_bytes <= room else room - min(context_bytes, room // 2)


def pinned_room(budget: Budget) -> int:
    return max(budget.usable - budget.private - _SERVING_BYTES, 0)


def logit_rows(max_batch: int, fitting: int) -> int:
    """The most rows of logits in a step, where memory holds `fitting`."""
    return max(LEAST_STEP, min(max(_ROWS, max_batch), fitting))


def find_gpus(limit: int | None) -> list[Gpu]:
    gpus = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device, recent = torch.device("cuda", index), torch.cuda.get_device_capability(index) >= (8, 0)
        if (room := gpu_room(device, limit)) > 0:
            gpus.append(Gpu(torch.cuda.get_device_name(index), room, recent, device, recent and not torch.version.hip))
    return gpus


@dataclass(frozen=True)
class Shape:
    """Sizes from the config, for what the headers cannot tell."""

    vocabulary: int
    kv_numbers: int  # for each token
    activation_bytes: int  # for each token of a step
    routed_share: float  # of the experts, for one token
    tied: bool

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]

        def first(*names: str, default: int) -> int:
            values = (max(filter(None, (_size(layer, name) for layer in layers)), default=0) for name in names)
            return next(filter(None, values), default)

        hidden, heads = first("hidden_size", default=4096), first("num_attention_heads", default=1)
        width = first("num_key_value_heads", default=heads) * first("head_dim", default=hidden // heads)
        inner = first("intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
        experts = first("num_local_experts", "num_experts", "n_routed_experts", default=1)
        routed = first("num_experts_per_tok", "num_experts_per_token", default=experts)
        routes = routed * route_floats(hidden, first("moe_intermediate_size", default=inner)) if experts > 1 else 0
        if shared := first("shared_expert_intermediate_size", default=0):
            routes += 4 * shared + 2 * hidden
        return cls(
            vocabulary=text.vocab_size,
            kv_numbers=2 * width * first("num_hidden_layers", default=1),
            activation_bytes=4 * (max(4 * inner, routes) + 8 * hidden),
            routed_share=routed / experts,
            tied=bool(getattr(config, "tie_word_embeddings", False)),
        )


def _size(config: Any, name: str) -> int:
    value = getattr(config, name, None)
    return max(value, 0) if isinstance(value, int) else 0


@dataclass
class TierPlan:
    tier: Tier
    usable: bool
    reason: str
    weight_bytes: int = 0
    room_bytes: int = 0  # for weights, buffers and the KV cache together
    kv_token_bytes: int = 0
    # GPU tiers: the cards to use, and bytes of KV cache that are kept free where weights are offloaded.
    gpus: Sequence[Gpu] = ()
    context_bytes: int = 0
    # CPU tiers: bytes that a step multiplies by, for each part of the model.
    dense: dict[str, int] = field(default_factory=dict)
    expert_bytes: int = 0
    buffer_bytes: int = 0  # needed once weights are streamed


def plan_tiers(
    settings: Settings, headers: Sequence[Header], shape: Shape, budget: Budget, gpus: Sequence[Gpu]
) -> list[TierPlan]:
    context = settings.max_context or _OFFLOADED_CONTEXT
    return [
        _plan_gpu(tier, headers, shape, gpus, context)
        if tier.startswith("gpu")
        else _plan_cpu(tier, headers, shape, budget)
        for tier in settings.tier
    ]


def _plan_gpu(tier: Tier, headers: Sequence[Header], shape: Shape, gpus: Sequence[Gpu], context: int) -> TierPlan:
    if not gpus:
        return TierPlan(tier, False, "no CUDA GPU with free memory" if torch.cuda.is_available() else "no CUDA GPU")
    if tier == "gpu-int8" and not importlib.util.find_spec("bitsandbytes"):
        return TierPlan(tier, False, "bitsandbytes is not installed")
    has_head, size = any("lm_head" in header.name for header in headers), 0
    for header in headers:
        if not _is_read_by_row(header, shape, has_head):
            size += header.count * (2 if tier == "gpu-fp16" or stays_16_bit(header, shape.vocabulary) else 1)
    token_bytes = 2 * shape.kv_numbers
    gpus = _fewest(gpus, size + token_bytes * context)
    room = int(sum(gpu.free_bytes for gpu in gpus) * GPU_SHARE)
    offloaded = tier == "gpu-fp16" and LEAST_GPU_BYTES <= room < size
    reason = (
        f"{in_units(size)} of weights, {in_units(room)} of GPU memory for them" + "; the rest is offloaded" * offloaded
    )
    return TierPlan(tier, size <= room or offloaded, reason, size, room, token_bytes, gpus, token_bytes * context)


def _fewest(gpus: Sequence[Gpu], wanted: int) -> list[Gpu]:
    """The freest cards that hold that many bytes. Cards work in turn, so more would be no faster."""
    first, *others = sorted(gpus, key=lambda gpu: -gpu.free_bytes)
    taken = [first]
    for gpu in others:
        if sum(own.free_bytes for own in taken) * GPU_SHARE < wanted and gpu.free_bytes * GPU_SHARE >= LEAST_GPU_BYTES:
            taken.append(gpu)
    return [gpu for gpu in gpus if gpu in taken]


def stays_16_bit(header: Header, vocabulary: int) -> bool:
    """On the 8-bit GPU tier."""
    return header.shape[:1] == (vocabulary,) or is_router(header.name)


def _is_read_by_row(header: Header, shape: Shape, has_head: bool) -> bool:
    is_table = re.search(r"embed(?!_out)|\bw[tp]e\b", header.name) and len(header.shape) == 2
    return bool(is_table) and not (shape.tied and not has_head and header.shape[0] == shape.vocabulary)


def _is_expert(header: Header) -> bool:
    return ".experts." in header.name


def _plan_cpu(tier: Tier, headers: Sequence[Header], shape: Shape, budget: Budget) -> TierPlan:
    plan = TierPlan(tier, True, "", kv_token_bytes=shape.kv_numbers * (4 if tier == "cpu-fp32" else 2))
    has_head, small_bytes = any("lm_head" in header.name for header in headers), 0
    for header in headers:
        if _is_read_by_row(header, shape, has_head):
            continue
        if header.dtype not in FLOAT_TYPES or len(header.shape) not in (2, 3):
            small_bytes += 4 * header.count
            continue
        recipe = choose_recipe(tier, header, shape.vocabulary)
        size = int(header.count * recipe.bits / 8) if recipe else header.size
        if _is_expert(header):
            plan.expert_bytes += size
            small_bytes += _PROGRAM_BYTES * (header.shape[0] if len(header.shape) == 3 else 1)
        else:
            layer = re.search(r"\.(\d+)\.", header.name)
            part = f"layer {layer[1]}" if layer else "output head"
            plan.dense[part] = plan.dense.get(part, 0) + size

    plan.weight_bytes = sum(plan.dense.values()) + plan.expert_bytes
    plan.buffer_bytes = min(plan.weight_bytes, AHEAD * CHUNK_BYTES * (2 if plan.expert_bytes else 1))
    step_bytes = LEAST_STEP * (shape.activation_bytes + 4 * shape.vocabulary)
    plan.room_bytes = budget.usable - budget.private - _LOADING_BYTES - small_bytes - step_bytes
    lacking = plan.buffer_bytes + LEAST_CONTEXT * plan.kv_token_bytes - plan.room_bytes
    if lacking > 0:
        least = budget.total + lacking * 33 // 32 + (8 << 20)  # the margin grows with the budget
        plan.usable = False
        plan.reason = (
            f"needs a budget of at least {least >> 20} MiB, and has {in_units(budget.total)} ({budget.source})"
        )
    else:
        fate = (
            "fit in" if plan.weight_bytes + LEAST_CONTEXT * plan.kv_token_bytes <= plan.room_bytes else "page through"
        )
        plan.reason = (
            f"{in_units(plan.weight_bytes)} of weights {fate} a budget of {in_units(budget.total)} ({budget.source})"
        )
    return plan
