"""Loads a model, and sizes everything around it to the memory that is left."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import ValidationError

from compute.floats import FP16, FP32
from compute.kv_cache import BLOCK, block_bytes
from compute.pages import trim_heap
from configs.settings import Settings
from engine.blocks import BlockPool
from engine.memory import MemoryKeeper
from engine.parameters import SamplingFields, first_problem
from engine.runners.probe import Findings, RunnerSizes, probe
from engine.runners.runner import Runner
from engine.saved_blocks import SavedBlocks
from engine.scheduler import Scheduler
from engine.speculation.sources import DraftModel, draft_model, free_drafters
from engine.speculation.speculator import Speculator
from loaders.budget import Limits
from loaders.errors import CapacityError, CheckpointError, in_units
from loaders.plan import LEAST_STEP
from loaders.pooling import Pooling, read_pooling
from loaders.tiers import LoadedModel, load

log = logging.getLogger("tierserve")
_RESIDENT_STEP, _PAGED_STEP = 256, 1024  # tokens; a paged pass is dear, so it takes more
_ROWS = 128  # of logits in a step, where the batch does not need more


@dataclass(frozen=True)
class Assembly:
    model: LoadedModel
    findings: Findings
    runner: Runner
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


def assemble(settings: Settings) -> Assembly:
    limits = Limits(settings.memory)
    torch.set_num_threads(settings.threads or limits.threads())
    model = load(settings, limits)
    context = min(model.context, settings.max_context or 1 << 30)
    weights = model.cpu.weights if model.cpu else None
    findings = probe(model.module, weights, context, model.token_count)
    drafters, draft = free_drafters(settings, findings), draft_model(settings, limits, model, findings, context)
    trim_heap()

    float_type = FP32 if model.plan.tier == "cpu-fp32" else FP16
    heads = [layer.heads for layer in findings.attention or ()]
    one_block = block_bytes(heads, float_type) if heads else BLOCK * model.shape.kv_numbers * (4 if model.cpu else 2)
    if findings.continuation != "many tokens":  # such a model takes a whole prompt in one call
        one_block += BLOCK * model.shape.activation_bytes
    one_block += draft.kv_block_bytes if draft else 0
    max_tokens, max_rows = _RESIDENT_STEP, max(_ROWS, settings.max_batch)
    if model.cpu:
        memory, pager = MemoryKeeper(limits, model.cpu, model.shape, draft), model.cpu.pager
        share = max(memory.room, 0) // 12  # for a step's activations, and half as much for its logits
        max_tokens = _PAGED_STEP if pager.total_bytes > memory.room else _RESIDENT_STEP
        max_tokens = max(LEAST_STEP, min(max_tokens, share // memory.step_bytes(1, 0)))
        max_rows = max(LEAST_STEP, min(max_rows, share // 2 // memory.step_bytes(0, 1)))
        kv_room = memory.room - memory.step_bytes(max_tokens, max_rows) - pager.least_bytes
        cache_bytes = memory.room // 8 if settings.prefix_cache is None else settings.prefix_cache
    else:
        memory, cache_bytes = None, 0
        kv_room = sum(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())) // 2
    blocks = kv_room // one_block
    if blocks < 1:
        raise CapacityError(
            f"No memory is left for the KV cache: free at least {in_units(16 * one_block - kv_room)} more"
        )
    if blocks * BLOCK < context:
        log.warning("Memory limits the context to %d tokens, of the model's %d", blocks * BLOCK, context)
        context = blocks * BLOCK

    sizes = RunnerSizes(max_tokens, max_rows, context, blocks)
    runner = findings.runner(model, sizes, float_type)
    pool = BlockPool(blocks, cache_bytes // one_block if runner.cache else 0)
    scheduler = Scheduler(pool, BLOCK, max_batch=settings.max_batch, max_tokens=max_tokens, max_rows=max_rows)
    if memory:
        memory.manage(runner, pool, one_block, memory.step_bytes(max_tokens, max_rows))
    saved = SavedBlocks(settings, model, runner.cache, pool) if runner.cache and settings.prefix_cache_disk else None
    if saved:
        scheduler.restore = saved.restore
    speculator = Speculator(drafters, scheduler) if drafters or draft else None
    return Assembly(
        model, findings, runner, replace(sizes, cache=runner.cache), scheduler, memory, speculator, draft,
        saved, one_block, context, read_pooling(model.source), _eos(model), _sampling_defaults(model),
    )  # fmt: skip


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
