"""Puts our compiled experts in the place of a module that computes the same, an expert at a time in Python."""

from typing import Any

import torch

from compute.experts import Experts
from compute.layer_parts import activation_coefficients
from compute.matrix import Matrix
from loaders.lazy import LazyTensor
from loaders.stored import StoredMatrix
from loaders.weights import Weights


def compile_experts(model: torch.nn.Module, weights: Weights) -> None:
    for module in model.modules():
        if (activation := _activation(module)) and (routed := RoutedExperts(module, weights, activation)).agrees():
            module.forward = routed


def _activation(module: Any) -> tuple[float, float] | None:
    """For a module that transformers declares to be plain gated experts."""
    stacks = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    if not all(isinstance(stack, LazyTensor) and stack.stacked for stack in stacks):
        return None
    if getattr(module, "has_bias", True) or getattr(module, "has_post_expert_norm", True):
        return None
    # A large second half shows any limit on it.
    return activation_coefficients(lambda x: module._apply_gate(torch.cat([x, x * 0 + 1024])[None])[0] / 1024)


class RoutedExperts:
    def __init__(self, module: Any, weights: Weights, activation: tuple[float, float]) -> None:
        self._module, self._own, self._weights, self._activation = module, module.forward, weights, activation
        self._count = len(module.down_proj)
        self._compiled: dict[tuple[int, ...], Experts] = {}

    def agrees(self) -> bool:
        up, down = self._stored(0)
        x = torch.randn(2, up.shape[1], generator=torch.Generator().manual_seed(0))
        with self._weights.rehearsal():
            expected = self._own(x, torch.zeros(2, 1, dtype=torch.int64), torch.full((2, 1), 0.5))
            found = self._weights.multiply(down, self._module._apply_gate(self._weights.multiply(up, x))) * 0.5
        return torch.allclose(found, expected, atol=1e-6)

    def __call__(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        weights, given = self._weights, (hidden_states, top_k_index, top_k_weights)
        if weights.rehearsing or weights.share or not 0 <= top_k_index.numpy().max(initial=-1) < self._count:
            return self._own(*given)
        key = weights.edition, id(weights.matrices), top_k_index.shape[-1]  # a draft swaps in other matrices
        if key not in self._compiled:
            self._compiled[key] = Experts(self._matrices, self._count, key[-1], self._activation)
        return self._compiled[key](*given)

    def _stored(self, expert: int) -> list[StoredMatrix]:
        module = self._module
        return [
            stack.matrix(expert, transposed=module.is_transposed) for stack in (module.gate_up_proj, module.down_proj)
        ]

    def _matrices(self, expert: int) -> tuple[Matrix, Matrix]:
        up, down = map(self._weights.enlist, self._stored(expert))
        return up, down
