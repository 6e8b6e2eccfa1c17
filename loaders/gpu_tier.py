"""A model on a GPU tier, placed by transformers, accelerate and bitsandbytes."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from loaders.checkpoint import Checkpoint
from loaders.errors import CapacityError, CheckpointError, first_line
from loaders.model import build_model
from loaders.plan import Gpu, TierPlan
from loaders.source import Source


def load_on_gpu(
    source: Source, config: Any, checkpoint: Checkpoint, plan: TierPlan, gpus: Sequence[Gpu], ram_bytes: int
) -> Any:
    # A model trained in bf16 can overflow fp16.
    bf16 = any(entry.dtype == torch.bfloat16 for entry in checkpoint.entries.values()) and all(g.has_bf16 for g in gpus)
    free = sum(gpu.free_bytes for gpu in gpus)
    memory: dict[int | str, int] = {index: plan.room_bytes * gpu.free_bytes // free for index, gpu in enumerate(gpus)}
    memory["cpu"] = ram_bytes
    options: dict[str, Any] = {"dtype": torch.bfloat16 if bf16 else torch.float16, "device_map": "auto"}
    if plan.tier == "gpu-int8":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    else:
        options["offload_folder"] = source.settings.offload_folder / "offload"
    tensors = {name: entry.tensor() for name, entry in checkpoint.entries.items()}
    try:
        return build_model(source, config, tensors, max_memory=memory, **options)
    except torch.OutOfMemoryError as error:
        raise CapacityError(first_line(error)) from None
    except CheckpointError as error:
        if error.__cause__ is None:  # our own finding about the weights
            raise
        raise CapacityError(first_line(error.__cause__)) from None  # the libraries' placement, or their back end
