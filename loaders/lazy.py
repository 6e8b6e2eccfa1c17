"""A parameter that stays in its file.

To transformers it is an fp32 tensor, so its loader renames, merges and ties it as any other, and
every module's own `forward` runs unchanged. Products and row look-ups go to our kernels and reads,
rearrangements stay lazy, and any other use gets the real numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from compute.floats import FLOAT_TYPES
from loaders.checkpoint import Entry
from loaders.stored import StoredMatrix

if TYPE_CHECKING:
    from loaders.weights import Weights

aten = torch.ops.aten
_KEPT_BYTES = 4 << 20  # a tensor this small keeps its real numbers once something has needed them


class LazyTensor(torch.Tensor):
    """One matrix, or a stack of them. Each of `layers` is runs of rows; `flipped` swaps the last two sides."""

    weights: Weights
    layers: tuple[tuple[Entry, ...], ...]
    stacked: bool
    flipped: bool
    stack: LazyTensor | None = None  # the stack of experts that this was picked from
    _real: torch.Tensor | None = None

    @staticmethod
    def __new__(
        cls, weights: Weights, layers: Sequence[tuple[Entry, ...]], stacked: bool, flipped: bool = False,
        device: torch.device | None = None,
    ) -> Any:  # fmt: skip
        shape = (len(layers),) * stacked + StoredMatrix(layers[0], flipped).shape
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        tensor.weights, tensor.layers, tensor.flipped = weights, tuple(layers), flipped
        tensor.stacked = stacked
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({self.layers[0][0].name}, {tuple(self.shape)})"

    @classmethod
    def of(cls, weights: Weights, entry: Entry) -> torch.Tensor:
        """A lazy tensor where the entry could be a matrix, and otherwise its numbers."""
        if entry.dtype not in FLOAT_TYPES or len(entry.shape) not in (2, 3) or min(entry.shape[-2:]) < 2:
            return entry.read()
        stacked = len(entry.shape) == 3
        layers = [(entry.row(index),) for index in range(entry.shape[0])] if stacked else [(entry,)]
        return cls(weights, layers, stacked)

    def matrix(self, index: int = 0, *, transposed: bool = False) -> StoredMatrix:
        """This as `linear` would use it; or if `transposed`, as the right side of `matmul`."""
        return StoredMatrix(self.layers[index], self.flipped != transposed, self.stack is not None or self.stacked)

    def times(self, x: torch.Tensor, *, transposed: bool) -> torch.Tensor:
        if self.stack is not None and self.weights.rehearsing:  # which experts a rehearsal picks is chance
            experts = [StoredMatrix(layer, self.flipped != transposed, expert=True) for layer in self.stack.layers]
            for stored in experts:
                self.weights.enlist(stored)
                self.weights.stacks[stored] = experts[0]
        return self.weights.multiply(self.matrix(transposed=transposed), x)

    def numbers(self) -> torch.Tensor:
        if self._real is not None:
            return self._real
        layers = [torch.cat([run.read().float() for run in layer]) for layer in self.layers]
        real = torch.stack(layers) if self.stacked else layers[0]
        real = (real.mT.contiguous() if self.flipped else real).to(self.device)
        self._real = real if real.nbytes <= _KEPT_BYTES else None
        return real

    def alike(self, layers: Sequence[tuple[Entry, ...]], *, stacked: bool) -> LazyTensor:
        return LazyTensor(self.weights, layers, stacked, self.flipped, self.device)

    def on(self, device: torch.device) -> LazyTensor:
        return LazyTensor(self.weights, self.layers, self.stacked, self.flipped, device)

    def derive(self, layers: Sequence[tuple[Entry, ...]], stacked: bool, flipped: bool) -> LazyTensor:
        tensor = LazyTensor(self.weights, layers, stacked, flipped, self.device)
        tensor.stack = self if self.stacked and not stacked else self.stack
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def as_operators() -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

        return _apply(_FUNCTIONS, func, args, kwargs or {}, as_operators)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def on_real_numbers() -> Any:
            if func._schema.is_mutable and isinstance(args[0], LazyTensor):
                raise NotImplementedError(f"the model changes its weight {args[0].layers[0][0].name} in place")
            real_args, real_kwargs = tree_map_only(LazyTensor, LazyTensor.numbers, (args, kwargs or {}))
            return func(*real_args, **real_kwargs)

        with torch._C.DisableTorchFunctionSubclass():
            return _apply(_OPERATORS, func, args, kwargs or {}, on_real_numbers)


def _apply(
    table: dict[Any, Callable[..., Any]], func: Any, args: Any, kwargs: Any, otherwise: Callable[[], Any]
) -> Any:
    result = table[func](*args, **kwargs) if func in table else None
    return otherwise() if result is None else result


# Each of these returns None for a use that it does not cover.


def _is_matrix(tensor: Any) -> bool:
    return isinstance(tensor, LazyTensor) and not tensor.stacked


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    if not _is_matrix(weight) or isinstance(input, LazyTensor):
        return None
    y: torch.Tensor = weight.times(input, transposed=False)
    return y if bias is None else y.add_(bias)


def _matmul(x: torch.Tensor, weight: Any, **others: Any) -> torch.Tensor | None:
    covered = _is_matrix(weight) and not isinstance(x, LazyTensor) and not others
    return weight.times(x, transposed=True) if covered else None


def _addmm(bias: torch.Tensor, x: torch.Tensor, weight: Any, **others: Any) -> torch.Tensor | None:
    y = _matmul(x, weight, **others)
    return None if y is None else y.add_(bias)


def _bmm(x: torch.Tensor, stack: Any) -> torch.Tensor | None:
    if isinstance(x, LazyTensor):
        return None
    return torch.stack([stack.weights.multiply(stack.matrix(i, transposed=True), rows) for i, rows in enumerate(x)])


def _grouped_mm(x: torch.Tensor, stack: LazyTensor, offs: torch.Tensor, **_: Any) -> torch.Tensor:
    return stack.weights.grouped_products[stack.matrix(transposed=True)](x, offs)


def _embedding(table: LazyTensor, indices: torch.Tensor, *_: Any) -> torch.Tensor | None:
    if table.flipped or len(table.layers[0]) > 1 or not indices.numel():
        return None
    return table.weights.look_up(table.matrix(), indices)


def _same(tensor: LazyTensor) -> LazyTensor:
    return tensor.derive(tensor.layers, tensor.stacked, tensor.flipped)


def _transpose(tensor: LazyTensor, first: int = -1, second: int = -2) -> LazyTensor | None:
    last_two = {first % tensor.ndim, second % tensor.ndim} == {tensor.ndim - 1, tensor.ndim - 2}
    return tensor.derive(tensor.layers, tensor.stacked, not tensor.flipped) if last_two else None


def _permute(tensor: LazyTensor, order: Sequence[int]) -> LazyTensor | None:
    return _transpose(tensor) if list(order) in ([1, 0], [0, 2, 1]) else None


def _select(tensor: LazyTensor, dim: int, index: int) -> LazyTensor | None:
    return tensor.derive([tensor.layers[index]], False, tensor.flipped) if (tensor.ndim, dim) == (3, 0) else None


def _is_stored_rows(tensor: LazyTensor, dim: int) -> bool:
    return dim % tensor.ndim == tensor.ndim - (1 if tensor.flipped else 2)


def _slice(tensor: LazyTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    rows = range(tensor.shape[dim])[start:stop:step]
    if not _is_stored_rows(tensor, dim) or step != 1 or not rows:
        return None
    layers = [StoredMatrix(layer, False).stored_rows(rows.start, rows.stop) for layer in tensor.layers]
    return tensor.derive(layers, tensor.stacked, tensor.flipped)


def _split(tensor: LazyTensor, sizes: int | Sequence[int], dim: int = 0) -> list[Any] | None:
    if not _is_stored_rows(tensor, dim):
        return None
    parts = torch.arange(tensor.shape[dim]).split(sizes)
    return [_slice(tensor, dim, int(part[0]), int(part[-1]) + 1) for part in parts]


def _alike(tensors: Sequence[Any]) -> bool:
    if not all(isinstance(tensor, LazyTensor) for tensor in tensors):
        return False
    return len({(t.flipped, len(t.layers), t.layers[0][0].dtype, t.layers[0][0].shape[1]) for t in tensors}) == 1


def _stack(tensors: Sequence[Any], dim: int = 0) -> LazyTensor | None:
    if not _alike(tensors) or dim != 0 or len({t.shape for t in tensors}) > 1 or tensors[0].ndim != 2:
        return None
    return tensors[0].alike([tensor.layers[0] for tensor in tensors], stacked=True)


def _cat(tensors: Sequence[Any], dim: int = 0) -> LazyTensor | None:
    if not _alike(tensors) or not _is_stored_rows(tensors[0], dim):
        return None
    layers = [sum(runs, ()) for runs in zip(*(tensor.layers for tensor in tensors), strict=True)]
    return tensors[0].alike(layers, stacked=tensors[0].stacked)


def _equal(first: Any, second: Any) -> bool | None:
    """Compares in pieces: transformers asks this of a head and an embedding that may each exceed memory."""
    if not (_is_matrix(first) and _is_matrix(second) and first.shape == second.shape):
        return None
    pieces = [range(top, min(top + 1024, len(first))) for top in range(0, len(first), 1024)]
    return all(first.matrix().read(rows).float().equal(second.matrix().read(rows).float()) for rows in pieces)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
    **dict.fromkeys((torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), _matmul),
}
_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matmul,
    aten.bmm.default: _bmm,
    aten.embedding.default: _embedding,
    aten.detach.default: _same,
    aten.alias.default: _same,
    aten.clone.default: lambda tensor, **_: _same(tensor),
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.equal.default: _equal,
}
