"""The tier chain: plan every tier, then load the first that can serve."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from configs.settings import Settings
from loaders.adapters import Adapters
from loaders.budget import Limits
from loaders.checkpoint import Checkpoint
from loaders.cpu_tier import CpuModel
from loaders.errors import CapacityError, first_line
from loaders.gpu_tier import GpuModel
from loaders.lazy_model import LazyModel
from loaders.model import load_config, load_text_settings, stated_context
from loaders.plan import Shape, TierPlan, find_gpus, pinned_room, plan_tiers
from loaders.source import Source

log = logging.getLogger("tierserve")
_DEFAULT_CONTEXT = 32768  # for models that state none
Served = TypeVar("Served")


@dataclass(frozen=True)
class LoadedModel:
    source: Source
    held: LazyModel
    tokenizer: Any
    generation_config: dict[str, Any]
    shape: Shape
    plan: TierPlan
    passed_over: dict[str, str]  # why, for each earlier tier
    adapters: Adapters
    identity: list[str]  # changes whenever the weights may have

    @property
    def module(self) -> Any:
        return self.held.module

    @property
    def cpu(self) -> CpuModel | None:
        return self.held if isinstance(self.held, CpuModel) else None

    @property
    def gpu(self) -> GpuModel | None:
        return self.held if isinstance(self.held, GpuModel) else None

    @property
    def context(self) -> int:
        context = stated_context(self.module.config) or _DEFAULT_CONTEXT
        rope = getattr(self.module.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length LongRoPE changes the frequencies of every position, which no cache can follow.
        if rope.get("rope_type") == "longrope":
            return min(context, int(rope["original_max_position_embeddings"]))
        return context

    @property
    def token_count(self) -> int:
        """Ids below this have both a text and an embedding."""
        return min(self.shape.vocabulary, len(self.tokenizer))


def load(settings: Settings, limits: Limits, finish: Callable[[LoadedModel], Served]) -> Served:
    """`finish` takes the rest of the memory that serving needs, so that a tier can still hand over if it runs out."""
    named = Source(settings)
    source = named.base()
    config, adapters = load_config(source), Adapters(named)
    checkpoint = Checkpoint([source.fetch(name) for name in source.shard_names()])
    shape, budget = Shape.of(config), limits.budget()
    shape = replace(shape, vocabulary=adapters.vocabulary or shape.vocabulary)
    gpus = find_gpus(settings.gpu_memory) if any(tier.startswith("gpu") for tier in settings.tier) else []
    plans = plan_tiers(settings, list(checkpoint.entries.values()), shape, budget, gpus)
    tokenizer, generation_config = load_text_settings(named, source, config)

    passed_over: dict[str, str] = {}
    identity = checkpoint.identity + adapters.identity

    def attempt(plan: TierPlan) -> Served:
        if not plan.usable:
            raise CapacityError(plan.reason)
        held: LazyModel = (
            GpuModel(source, config, checkpoint, plan, pinned_room(budget), adapters)
            if plan.tier.startswith("gpu")
            else CpuModel(source, config, checkpoint, plan.tier, plan.room_bytes, adapters)
        )
        adapters.attach(held.module, held.device_of)
        return finish(
            LoadedModel(named, held, tokenizer, generation_config, shape, plan, passed_over, adapters, identity)
        )

    for plan in plans:
        # CUDA and bitsandbytes report a full card, or a back end that cannot run, as one of these.
        failures = (CapacityError, RuntimeError, ImportError) if plan.tier.startswith("gpu") else (CapacityError,)
        try:
            served = attempt(plan)
        except failures as error:
            passed_over[plan.tier] = first_line(error)
        else:
            for tier, reason in passed_over.items():
                log.info("Passed over %s: %s", tier, reason)
            log.info("Tier %s: %s", plan.tier, plan.reason)
            return served
        adapters.detach()
        if gpus:
            gc.collect()
            torch.cuda.empty_cache()
    raise CapacityError("No tier can serve. " + "; ".join(f"{tier}: {why}" for tier, why in passed_over.items()))
