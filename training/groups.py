"""Sorts a model's parameters into the groups that take turns."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from loaders.repack import is_router

Kind = Literal["linear", "embedding", "small"]


@dataclass
class Weight:
    name: str
    kind: Kind  # a linear layer's bias counts as linear
    original: torch.Tensor  # a matrix stays in its file
    owners: list[tuple[torch.nn.Module, str]]  # several, if it is tied
    block: str  # the decoder layer that it is in, or "" outside them
    quantizable: bool

    @property
    def held(self) -> torch.Tensor:
        """What the model computes with now."""
        tensor: torch.Tensor = getattr(*self.owners[0])
        return tensor

    def hold(self, tensor: torch.Tensor, *, active: bool = False) -> None:
        parameter = torch.nn.Parameter(tensor, requires_grad=active)
        for module, attribute in self.owners:
            setattr(module, attribute, parameter)


@dataclass
class Group:
    name: str
    weights: list[Weight] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(weight.original.numel() for weight in self.weights)


def find_weights(model: Any) -> list[Weight]:
    weights: dict[int, Weight] = {}
    head, layers = model.get_output_embeddings(), _layers(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if id(parameter) not in weights:
            has_matrix = any(_is_matrix(other) for other in module.parameters(recurse=False))
            linear = _is_matrix(parameter) or (has_matrix and attribute.endswith("bias"))
            kind: Kind = "embedding" if isinstance(module, torch.nn.Embedding) else "linear" if linear else "small"
            block = next((layer for layer in layers if name.startswith(f"{layer}.")), "")
            # As on the serving tiers, the head and expert routers are too sensitive for 8 bits.
            sensitive = module is head or is_router(path)
            quantizable = kind == "linear" and _is_matrix(parameter) and not sensitive
            weights[id(parameter)] = Weight(name, kind, parameter, [], block, quantizable)
        weights[id(parameter)].owners.append((module, attribute))
    return list(weights.values())


def find_groups(weights: list[Weight], *, embeddings: bool) -> list[Group]:
    """Linear layers with one parent, such as a layer's attention or its MLP; or a layer's experts, or a table."""
    groups: dict[str, Group] = {}
    for weight in weights:
        if weight.kind == "linear" or (weight.kind == "embedding" and embeddings):
            path = weight.name.rpartition(".")[0]
            is_layer = weight.block and weight.name.endswith((".weight", ".bias"))
            name = path.rpartition(".")[0] if is_layer else path
            groups.setdefault(name, Group(name)).weights.append(weight)
    return list(groups.values())


def _is_matrix(parameter: torch.Tensor) -> bool:
    return parameter.ndim in (2, 3) and min(parameter.shape[-2:]) > 1


def _layers(model: Any) -> list[str]:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        return []
    name, largest = max(lists, key=lambda pair: sum(parameter.numel() for parameter in pair[1].parameters()))
    return [f"{name}.{index}" for index in range(len(largest))]
