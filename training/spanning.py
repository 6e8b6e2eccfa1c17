"""Makes a model whose layers are on several devices run."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from training.parameters import read


def connect(model: Any, devices: Mapping[str, str]) -> None:
    """Moves buffers to their blocks' devices, and has each block fetch its inputs from wherever they are."""
    for name, module in model.named_modules():
        block = next((block for block in devices if block and f"{name}.".startswith(f"{block}.")), "")
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, read(buffer).to(devices[block]))
        is_entry = name == block if block else next(module.parameters(recurse=False), None) is not None
        if is_entry and len(set(devices.values())) > 1:
            module.register_forward_pre_hook(partial(_fetch, devices[block]), with_kwargs=True)
    # Checkpointing replays dropout only on the device that a layer's input is on, so that must be the layer's own.
    for layer, following in pairwise(block for block in devices if block):
        if devices[layer] != devices[following]:
            model.get_submodule(layer).register_forward_hook(partial(_send, devices[following]))


def _send(device: str, module: torch.nn.Module, arguments: Any, output: Any) -> Any:
    return _fetch(device, module, output)[0]


def _fetch(device: str, module: torch.nn.Module, *arguments: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)
