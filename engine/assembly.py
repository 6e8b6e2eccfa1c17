"""Loads a model, and sizes everything around it to the memory that is left."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pydantic import ValidationError

from compute.floats import FP16, FP32
from compute.kv_cache import BLOCK, KVCache, block_bytes
from compute.pages import trim_heap
from compute.sampling import Drawer, Draws
from configs.settings import Settings, SettingsError
from engine.blocks import BlockPool
from engine.gpu_setup import GpuSetup
from engine.memory import MemoryKeeper
from engine.parameters import SamplingFields, first_problem
from engine.runners.probe import Findings, RunnerSizes, probe
from engine.runners.runner import Runner
from engine.saved_blocks import SavedBlocks
from engine.scheduler import Scheduler
from engine.speculation.drafter import Drafter
from engine.speculation.model import ModelDrafter
from engine.speculation.sources import DraftModel, draft_model, free_drafters, small_model
from engine.speculation.speculator import Speculator
from loaders.budget import Limits
from loaders.errors import CapacityError, CheckpointError, in_units
from loaders.plan import LEAST_STEP, logit_rows
from loaders.pooling import Pooling, read_pooling
from loaders.tiers import LoadedModel, load

log = logging.getLogger("tierserve")
_RESIDENT_STEP, _PAGED_STEP = 256, 1024  # tokens; a paged pass is dear, so it takes more


@dataclass(frozen=True)
class Assembly:
    model: LoadedModel
    findings: Findings
    runner: Runner
    drawer: Draws
    sizes: RunnerSizes
    scheduler: Scheduler
    memory: MemoryKeeper | None  # on the CPU tiers
    speculator: Speculator | None
    draft: DraftModel | None
    saved: SavedBlocks | None
    block_bytes: int
    context: int
    pooling: Pooling
    eos: frozenset[int]
    sampling_defaults: dict[str, Any]

    def memory_figures(self) -> dict[str, int | str]:
        keeper = self.memory or self.model.gpu
        assert keeper
        return keeper.figures()


@dataclass(frozen=True)
class _Machinery:
    """The part of an assembly that depends on the kind of tier."""

    runner: Runner
    drawer: Draws
    sizes: RunnerSizes
    pool: BlockPool
    block_bytes: int
    drafters: list[Drafter]
    max_batch: int
    memory: MemoryKeeper | None = None
    draft: DraftModel | None = None


def assemble(settings: Settings) -> Assembly:
    limits = Limits(settings.memory)
    torch.set_num_threads(settings.threads or limits.threads())
    return load(settings, limits, partial(_assemble, settings, limits))


def _assemble(settings: Settings, limits: Limits, model: LoadedModel) -> Assembly:
    context = min(model.context, settings.max_context or 1 << 30)
    if (settings.max_context or 0) > context:
        log.warning("The model's own context of %d tokens is less than --max-context", context)
    findings = probe(model.module, model.held.weights, context, model.token_count)
    made = (_on_gpu if model.gpu else _on_cpu)(settings, limits, model, findings, context)
    sizes, cache = made.sizes, made.runner.cache if findings.attention else None
    most = {"max_batch": made.max_batch, "max_tokens": sizes.max_tokens, "max_rows": sizes.max_rows}
    scheduler = Scheduler(made.pool, BLOCK, sharing=made.runner.cache is not None, **most)
    saved = SavedBlocks(settings, model, cache, made.pool) if cache and settings.prefix_cache_disk else None
    if saved:
        scheduler.restore = saved.restore
    speculator = Speculator(made.drafters, scheduler) if made.drafters or made.draft else None
    return Assembly(
        model, findings, made.runner, made.drawer, sizes, scheduler, made.memory, speculator, made.draft,
        saved, made.block_bytes, sizes.context, read_pooling(model.source), _eos(model), _sampling_defaults(model),
    )  # fmt: skip


def _on_cpu(settings: Settings, limits: Limits, model: LoadedModel, findings: Findings, context: int) -> _Machinery:
    assert model.cpu
    drafters = free_drafters(settings, rewinds=findings.attention is not None)
    draft = draft_model(settings, limits, model, findings, context)
    trim_heap()

    float_type = FP32 if model.plan.tier == "cpu-fp32" else FP16
    one_block = block_bytes(findings.heads, float_type) if findings.heads else findings.own_block_bytes(model.shape)
    one_block += draft.kv_block_bytes if draft else 0
    state_bytes = findings.anatomy.state_bytes if findings.anatomy else 0
    memory, pager = MemoryKeeper(limits, model.cpu, model.shape, draft, state_bytes), model.cpu.pager
    share = max(memory.room, 0) // 12  # for a step's activations, and half as much for its logits
    max_tokens = _PAGED_STEP if pager.total_bytes > memory.room else _RESIDENT_STEP
    max_tokens = max(LEAST_STEP, min(max_tokens, share // memory.step_bytes(1, 0)))
    max_rows = logit_rows(settings.max_batch, share // 2 // memory.step_bytes(0, 1))
    max_batch = max(1, min(settings.max_batch, 3 * share // state_bytes)) if state_bytes else settings.max_batch
    step_bytes = memory.step_bytes(max_tokens, max_rows, max_batch)
    blocks = (memory.room - step_bytes - pager.least_bytes) // one_block
    sizes = _within_blocks(RunnerSizes(max_tokens, max_rows, context, blocks), one_block)

    runner = findings.runner(model, sizes, float_type)
    cache_bytes = memory.room // 8 if settings.prefix_cache is None else settings.prefix_cache
    pool = BlockPool(blocks, cache_bytes // one_block if findings.attention else 0)
    memory.manage(runner, pool, one_block, step_bytes)
    if isinstance(runner.cache, KVCache):
        sizes = replace(sizes, cache=runner.cache)
    return _Machinery(runner, Drawer(max_rows), sizes, pool, one_block, drafters, max_batch, memory, draft)


def _on_gpu(settings: Settings, limits: Limits, model: LoadedModel, findings: Findings, context: int) -> _Machinery:
    if settings.speculate == "self":
        raise SettingsError("--speculate self needs a CPU tier: on a GPU, name a smaller model")
    small = None
    if settings.speculate not in ("auto", "off", "ngram") and findings.attention:  # first, so that it is resident
        small = small_model(settings, limits, model, "gpu-fp16", context, partial(GpuSetup, settings))
    setups = [GpuSetup(settings, model, findings, small), *filter(None, [small])]

    def measure() -> tuple[RunnerSizes, Counter[torch.device]]:
        one_block = sum((setup.block_bytes() for setup in setups), Counter[torch.device]())
        return _within_blocks(setups[0].sizes(context, one_block), one_block.total()), one_block

    sizes, one_block = measure()
    runner, *draft_runners = (setup.runner(sizes) for setup in setups)
    if not runner.cache:  # the model's own is larger than the paged one that may have been expected
        sizes, one_block = measure()
    drawer = setups[0].drawer(sizes.max_rows)
    drafters = free_drafters(settings, rewinds=all(own.cache for own in (runner, *draft_runners)))
    drafters += [ModelDrafter(own, drawer, sizes.max_tokens, shares_cache=False) for own in draft_runners]
    # The blocks are allocated either way, so by default cached prompts may have all that requests leave.
    cached = sizes.blocks if settings.prefix_cache is None else settings.prefix_cache // one_block.total()
    pool = BlockPool(sizes.blocks, cached if runner.cache else 0)
    return _Machinery(runner, drawer, sizes, pool, one_block.total(), drafters, settings.max_batch)


def _within_blocks(sizes: RunnerSizes, one_block: int) -> RunnerSizes:
    if sizes.blocks < 1:
        lacking = in_units((16 - sizes.blocks) * one_block)
        raise CapacityError(f"No memory is left for the KV cache: free at least {lacking} more")
    if sizes.blocks * BLOCK < sizes.context:
        log.warning("Memory limits the context to %d tokens, of the model's %d", sizes.blocks * BLOCK, sizes.context)
    return replace(sizes, context=min(sizes.context, sizes.blocks * BLOCK))


def _eos(model: LoadedModel) -> frozenset[int]:
    config = model.module.config
    stated = [model.generation_config.get("eos_token_id"), model.tokenizer.eos_token_id]
    stated += [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config())]
    tokens = (token for value in stated for token in (value if isinstance(value, list) else [value]))
    return frozenset(token for token in tokens if isinstance(token, int) and 0 <= token < model.token_count)


def _sampling_defaults(model: LoadedModel) -> dict[str, Any]:
    try:
        defaults = SamplingFields.model_validate(model.generation_config).model_dump(
            exclude_none=True, exclude={"seed"}
        )
    except ValidationError as error:
        raise CheckpointError(f"generation_config.json is wrong at {first_problem(error.errors())[1]}") from error
    return defaults | {"do_sample": model.generation_config.get("do_sample")}
