"""The plan for a model that is not loaded: what would be resident, and how fast it would decode."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch

from compute.pages import Pages
from configs.settings import Settings
from loaders.budget import Limits
from loaders.checkpoint import Checkpoint, Header
from loaders.files import ALIGNMENT, WeightFile
from loaders.model import load_config, load_text_settings
from loaders.pager import keeping_order
from loaders.plan import LEAST_CONTEXT, Shape, TierPlan, find_gpus, pinned_room, plan_tiers, weight_room
from loaders.read_ahead import READERS
from loaders.source import Source
from loaders.stored import CHUNK_BYTES

_SAMPLE_BYTES = 256 << 20  # well past the processor's caches


def forecast(settings: Settings) -> dict[str, Any]:
    named, limits = Source(settings), Limits(settings.memory)
    config = load_config(source := named.base())
    torch.set_num_threads(settings.threads or limits.threads())
    shape, names = Shape.of(config), source.shard_names()
    remote = [
        name
        for name in names
        if source.commit and name.endswith(".safetensors") and not (source.folder / name).exists()
    ]
    checkpoint = Checkpoint([source.fetch(name) for name in names if name not in remote])
    headers = [Header.parse(name, *fields) for shard in remote for name, fields in source.remote_header(shard).items()]
    budget, gpus = limits.budget(), find_gpus(settings.gpu_memory)
    plans = plan_tiers(settings, [*headers, *checkpoint.entries.values()], shape, budget, gpus)
    load_text_settings(named, source, config)  # so that what would stop a start stops this
    chosen = next((plan for plan in plans if plan.usable), None)
    report = {
        "model": source.name,
        "budget": asdict(budget),
        "threads": torch.get_num_threads(),
        "tiers": [{"tier": plan.tier, "usable": plan.usable, "reason": plan.reason} for plan in plans],
        "tier": chosen and chosen.tier,
    }
    if chosen and chosen.tier.startswith("cpu"):
        report |= _placement(chosen, shape, checkpoint.files[0] if checkpoint.files else None)
    elif chosen:
        report |= _gpu_placement(chosen, pinned_room(budget))
    return report


def _gpu_placement(plan: TierPlan, ram: int) -> dict[str, Any]:
    """Give or take the buffers that offloaded weights stream through."""
    free = sum(gpu.free_bytes for gpu in plan.gpus)
    resident = min(plan.weight_bytes, weight_room(free, plan.weight_bytes, plan.context_bytes))
    pinned = min(plan.weight_bytes - resident, ram)
    places = [(f"{gpu.device} ({gpu.name})", resident * gpu.free_bytes // free) for gpu in plan.gpus]
    places += [("RAM", pinned), ("disk", plan.weight_bytes - resident - pinned)]
    return {"places": [{"place": place, "weight_bytes": size} for place, size in places]}


def _placement(plan: TierPlan, shape: Shape, file: WeightFile | None) -> dict[str, Any]:
    room = plan.room_bytes - LEAST_CONTEXT * plan.kv_token_bytes
    room -= plan.buffer_bytes if plan.weight_bytes > room else 0
    counts = {part: -(-size // CHUNK_BYTES) for part, size in sorted(plan.dense.items(), key=_in_model_order)}
    chunks = [(part, plan.dense[part] / count) for part, count in counts.items() for _ in range(count)]
    resident, left = dict.fromkeys(counts, 0.0), float(room)
    for part, size in (chunks[place] for place in keeping_order(len(chunks))):
        if (left := left - size) >= -1:
            resident[part] += size
    parts = {part: (round(kept), plan.dense[part] - round(kept)) for part, kept in resident.items()}
    streamed = float(sum(away for _, away in parts.values()))
    if plan.expert_bytes:
        kept = int(min(max(left, 0), plan.expert_bytes))
        parts["experts"] = kept, plan.expert_bytes - kept
        streamed += shape.routed_share * (plan.expert_bytes - kept)

    memory_rate = _memory_rate(min(_SAMPLE_BYTES, plan.room_bytes))
    disk_rate = _disk_rate(file) if file and streamed else None
    seconds = (sum(plan.dense.values()) + shape.routed_share * plan.expert_bytes) / memory_rate
    return {
        "parts": [
            {"part": part, "resident_bytes": kept, "streamed_bytes": away} for part, (kept, away) in parts.items()
        ],
        "kv_tokens": (plan.room_bytes - plan.buffer_bytes) // plan.kv_token_bytes,
        "kv_tokens_beside_all_weights": max(0, plan.room_bytes - plan.weight_bytes) // plan.kv_token_bytes,
        "streamed_bytes_per_token": int(streamed),
        "memory_bytes_per_second": int(memory_rate),
        "disk_bytes_per_second": disk_rate and int(disk_rate),
        "tokens_per_second": 1 / max(seconds, streamed / disk_rate) if disk_rate else None if streamed else 1 / seconds,
    }


def _in_model_order(item: tuple[str, int]) -> tuple[int, str]:
    return len(item[0]), item[0]  # "layer 9", "layer 10", "output head"


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _memory_rate(size: int) -> float:
    numbers = Pages(size - size % 4).bytes.view(torch.float32).fill_(1)
    return size / min(_seconds(numbers.sum) for _ in range(5))


def _disk_rate(file: WeightFile) -> float:
    size = min(_SAMPLE_BYTES, len(file.bytes))
    buffers = [Pages(CHUNK_BYTES + 2 * ALIGNMENT).bytes.fill_(0).numpy().data for _ in range(READERS)]

    def read(reader: int) -> None:
        for offset in range(reader * CHUNK_BYTES, size, READERS * CHUNK_BYTES):
            file.read_uncached(offset, min(CHUNK_BYTES, size - offset), buffers[reader])

    with ThreadPoolExecutor(READERS) as pool:
        return size / min(_seconds(lambda: list(pool.map(read, range(READERS)))) for _ in range(2))
