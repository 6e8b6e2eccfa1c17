"""Moves a model's parameters between their three states: active, frozen, and waiting in full precision."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence

import torch

from compute.pages import trim_heap
from loaders.lazy import LazyTensor
from loaders.progress import track
from training.frozen import Frozen
from training.groups import Group, Weight
from training.options import TuneOptions
from training.store import Store

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_GRADIENT_NORM = 1.0


def held_type(weight: Weight, *, quantize: bool, autocast: bool) -> torch.dtype:
    """Where the products can use them, fp16's three further bits keep more of a small change in sight."""
    if not isinstance(weight.original, LazyTensor) or weight.kind == "small":
        return torch.float32
    return torch.int8 if quantize and weight.quantizable else torch.bfloat16 if autocast else torch.float16


def read(stored: torch.Tensor) -> torch.Tensor:
    """A copy of its own. Detaching keeps a lazy tensor from remembering the numbers."""
    source = stored.detach()
    return source.numbers() if isinstance(source, LazyTensor) else source.clone()


class Parameters:
    def __init__(
        self,
        weights: list[Weight],
        groups: Sequence[Group],
        devices: Mapping[str, str],
        store: Store,
        options: TuneOptions,
        *,
        autocast: bool,
    ) -> None:
        """`devices` has the device of each block. Every weight starts frozen."""
        self._devices, self._store, self._options, self._autocast = devices, store, options, autocast
        self.weights, self._groups = weights, {group.name: group for group in groups}
        self._optimisers: dict[str, torch.optim.AdamW] = {}  # of the active groups
        sizes = []
        for weight in track(weights, "Loading weights"):
            self._freeze(weight, exact := self.exact(weight))
            if weight.quantizable:
                sizes.append(float(exact.norm()) / exact.numel() ** 0.5)
            del exact
        self.typical = statistics.median(sizes)  # root mean square of a matrix
        trim_heap()

    def exact(self, weight: Weight) -> torch.Tensor:
        """Its value now, in full precision."""
        if weight.held.requires_grad:
            return weight.held.detach()
        return self._store.get(weight.name) if weight.name in self._store else read(weight.original)

    def activate(self, names: Collection[str]) -> None:
        """Makes these the active groups."""
        for name in [name for name in self._optimisers if name not in names]:
            del self._optimisers[name]
            for weight in self._groups[name].weights:
                exact = self.exact(weight)
                self._freeze(weight, exact)
                self._store.put(weight.name, exact)
        trim_heap()
        for name in names:
            if name not in self._optimisers:
                self._optimisers[name] = self._thaw(self._groups[name])

    def step(self, rate: float, momentum: float) -> float:
        """Applies the gradients, unless they are not finite. Returns their norm."""
        # In the model's order, which unlike the order of activation is the same in a run that has resumed.
        active = [weight.held for weight in self.weights if weight.held.requires_grad]
        norm = float(torch.nn.utils.clip_grad_norm_(active, _GRADIENT_NORM))
        for optimiser in self._optimisers.values() if math.isfinite(norm) else ():
            for settings in optimiser.param_groups:
                settings["lr"], settings["betas"] = rate, (momentum, settings["betas"][1])
            optimiser.step()
            optimiser.zero_grad()
        return norm

    def live(self) -> dict[str, torch.Tensor]:
        """The active weights and their optimiser's state."""
        tensors = {}
        for name, optimiser in self._optimisers.items():
            for weight in self._groups[name].weights:
                tensors[weight.name] = weight.held
                tensors |= {f"{weight.name}:{key}": kept for key, kept in optimiser.state.get(weight.held, {}).items()}
        return tensors

    def movement(self) -> dict[str, dict[str, float]]:
        """For each group, how far it has moved and how far its frozen form is off, both relative to its size."""
        figures = {}
        for group in track(list(self._groups.values()), "Measuring the change"):
            size, moved, error = sum((self._squares(weight) for weight in group.weights), torch.zeros(3)).tolist()
            figures[group.name] = {"size": size**0.5, "moved": moved**0.5, "rounding": error**0.5}
        return figures

    def _squares(self, weight: Weight) -> torch.Tensor:
        exact, before = self.exact(weight).cpu(), read(weight.original)
        size, moved = before.norm(), before.sub_(exact).norm()
        del before
        dtype = self._held_type(weight)
        error = Frozen.of(exact, dtype).numbers().sub_(exact).norm() if dtype != torch.float32 else 0.0
        return torch.tensor([size, moved, error]).square()

    def _held_type(self, weight: Weight) -> torch.dtype:
        return held_type(weight, quantize=self._options.quantize, autocast=self._autocast)

    def _freeze(self, weight: Weight, exact: torch.Tensor) -> None:
        exact, dtype = exact.to(self._devices[weight.block]), self._held_type(weight)
        if dtype == torch.float32:
            weight.hold(exact)
        elif dtype == torch.bfloat16 and weight.quantizable:  # autocast takes it as it is, with no Python between
            weight.hold(exact.to(dtype))
        else:
            weight.hold(Frozen.of(exact, dtype))

    def _thaw(self, group: Group) -> torch.optim.AdamW:
        for weight in group.weights:
            weight.hold(self.exact(weight).to(self._devices[weight.block]), active=True)
            self._store.discard(weight.name)
        decay = self._options.weight_decay
        parts = [{"params": [w.held], "weight_decay": decay * (w.held.ndim > 1)} for w in group.weights]
        optimiser = torch.optim.AdamW(parts, fused=True)
        for weight in group.weights:  # a group that was active at the checkpoint
            for key in (key for key in _MOMENTS if f"{weight.name}:{key}" in self._store):
                optimiser.state[weight.held][key] = self._store.get(f"{weight.name}:{key}").to(weight.held.device)
                self._store.discard(f"{weight.name}:{key}")
        return optimiser
