"""Puts our compiled experts in the place of a module that computes the same, an expert at a time in Python."""

from collections.abc import Callable
from typing import Any

import torch

from compute.experts import Experts, route_floats
from compute.layer_parts import activation_coefficients
from compute.program import Pointer, Program
from loaders.lazy import LazyTensor
from loaders.stored import StoredMatrix
from loaders.weights import Weights


def compile_experts(
    model: torch.nn.Module, weights: Weights, expect: Callable[[list[StoredMatrix]], None]
) -> list["RoutedExperts"]:
    """`expect` is told of matrices that are about to be paged in."""
    for module in model.modules():
        if activation := _activation(module):
            routed = RoutedExperts(module, weights, activation, expect)
            if routed.agrees():
                module.forward = routed
    return [module.forward for module in model.modules() if isinstance(module.forward, RoutedExperts)]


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
    def __init__(
        self,
        module: Any,
        weights: Weights,
        activation: tuple[float, float],
        expect: Callable[[list[StoredMatrix]], None],
    ) -> None:
        self._module, self._own, self._weights = module, module.forward, weights
        self._activation, self._expect = activation, expect
        self._stored = [
            [stack.matrix(expert, transposed=module.is_transposed) for stack in (module.gate_up_proj, module.down_proj)]
            for expert in range(len(module.down_proj))
        ]
        self.route_floats = route_floats(*self._stored[0][1].shape)
        self._compiled: dict[int, tuple[int, Experts]] = {}  # for each set of matrices, since a draft has its own
        self._programs: dict[tuple[Experts, int], Program] = {}
        self._pointers = Pointer(), Pointer(), Pointer(), Pointer(), Pointer()

    def agrees(self) -> bool:
        up, down = self._stored[0]
        x = torch.randn(2, up.shape[1], generator=torch.Generator().manual_seed(0))
        with self._weights.rehearsal():
            expected = self._own(x, torch.zeros(2, 1, dtype=torch.int64), torch.full((2, 1), 0.5))
            found = self._weights.multiply(down, self._module._apply_gate(self._weights.multiply(up, x))) * 0.5
        return torch.allclose(found, expected, atol=1e-6)

    def compiled(self) -> Experts:
        """On the matrices as they are now."""
        weights = self._weights
        if self._compiled.get(id(weights.matrices), (None,))[0] != weights.edition:
            matrices = [list(map(weights.enlist, pair)) for pair in self._stored]
            experts = Experts(matrices, self._activation, self._expect_numbers)
            self._compiled[id(weights.matrices)], self._programs = (weights.edition, experts), {}
        return self._compiled[id(weights.matrices)][1]

    def __call__(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        weights, chosen = self._weights, top_k_index.numpy()
        known = chosen.size and 0 <= chosen.min() <= chosen.max() < len(self._stored)
        if weights.rehearsing or weights.share or not known:
            return self._own(hidden_states, top_k_index, top_k_weights)
        key = experts, routed = self.compiled(), chosen.shape[-1]
        if key not in self._programs:
            self._programs[key] = Program(experts.calls(*self._pointers, routed))
        y, workspace = torch.empty(hidden_states.shape), torch.empty(chosen.size * self.route_floats)
        targets = hidden_states.float(), y, top_k_index.long(), top_k_weights.float(), workspace
        for pointer, target in zip(self._pointers, targets, strict=True):
            pointer.aim(target.contiguous())
        self._programs[key].run(len(y))
        for pointer in self._pointers:
            pointer.aim(None)
        return y

    def _expect_numbers(self, experts: list[int]) -> None:
        self._expect([stored for expert in experts for stored in self._stored[expert]])
