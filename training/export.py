"""Writes the tuned model as an ordinary checkpoint, one shard at a time."""

import copy
import shutil
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from loaders.progress import track
from loaders.source import Source
from training.groups import Weight
from training.parameters import Parameters
from training.store import sync, write_json

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SHARD_BYTES = 256 << 20  # and less than a layer more


def export(model: Any, tokenizer: Any, source: Source, parameters: Parameters, dtype: torch.dtype, to: Path) -> None:
    """`to` is an empty folder."""
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    buffers = {name: buffer.cpu() for name, buffer in model.state_dict(keep_vars=True).items() if name not in tied}
    shards, size = list(_shards(parameters.weights, dtype)), 0
    places: dict[str, str] = {}
    for number, weights in enumerate(track(shards, "Saving the model"), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        tensors = {weight.name: parameters.exact(weight).to("cpu", dtype) for weight in weights}
        # Back to the names and shapes that the architecture's checkpoints have, which other programs expect.
        tensors = revert_weight_conversion(model, tensors | (buffers if number == 1 else {}))
        save_file({name: _alone(tensor) for name, tensor in tensors.items()}, to / file, {"format": "pt"})
        sync(to / file)
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if shards[1:]:
        write_json(to / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})

    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    config.save_pretrained(to)
    tokenizer.save_pretrained(to)
    code = source.folder.glob("*.py") if source.settings.trust_remote_code else ()
    for path in (*source.folder.glob("generation_config.json"), *code):
        shutil.copyfile(path, to / path.name)
    for path in to.glob("model*.safetensors*"):  # written for their owner alone, whatever the umask
        shutil.copymode(to / "config.json", path)
    for path in to.rglob("*"):
        sync(path)


def _shards(weights: list[Weight], dtype: torch.dtype) -> Iterator[list[Weight]]:
    """One module's weights stay together, and so do a layer's, since a conversion may need them all."""
    shard: list[Weight] = []
    size = 0
    for _, together in groupby(weights, lambda weight: weight.block or weight.name.rpartition(".")[0]):
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard += (added := list(together))
        size += dtype.itemsize * sum(weight.original.numel() for weight in added)
    yield shard


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses views that share memory."""
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
