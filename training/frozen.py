"""A frozen weight, held in 16 or 8 bits.

To the model and to autograd it is an fp32 tensor, so every architecture's own code runs unchanged. It is widened
only for the moment of a product, and what autograd keeps for the backward pass is this small form.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compute.column_major import ColumnMajor
from compute.floats import FLOAT_TYPES
from compute.matrix import Matrix, Slice
from compute.row_major import RowMajor

aten = torch.ops.aten
_VIEWS = {aten.detach.default, aten.alias.default, aten.t.default, aten.transpose.int, aten.select.int}


class Frozen(torch.Tensor):
    """`codes` are 16-bit floats; or int8, with `scales` that are expanded to the same shape."""

    codes: torch.Tensor
    scales: torch.Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, codes: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=dtype, device=codes.device)
        tensor.codes, tensor.scales = codes, scales
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Frozen({self.codes.dtype}, {tuple(self.shape)})"

    @classmethod
    def of(cls, weight: torch.Tensor, dtype: torch.dtype) -> Frozen:
        """In bf16, fp16, or int8 with a scale for each row."""
        if dtype == torch.int8:
            scales = torch.linalg.vector_norm(weight, torch.inf, -1, keepdim=True).clamp_min(1e-30) / 127
            return cls((weight / scales).round_().to(dtype), scales.expand_as(weight))
        too_large = torch.linalg.vector_norm(weight, torch.inf) > torch.finfo(dtype).max
        return cls(weight.to(torch.bfloat16 if too_large else dtype), None)

    def numbers(self) -> torch.Tensor:
        if self.scales is None:
            return self.codes.to(self.dtype)
        return torch.mul(self.codes, self.scales, out=torch.empty_like(self.codes, dtype=self.dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, last, kwargs = args[0], args[-1], kwargs or {}
        if func in _VIEWS:
            scales = None if first.scales is None else func(first.scales, *args[1:])
            return cls(func(first.codes, *args[1:]), scales, first.dtype)
        if func is aten._to_copy.default and kwargs.keys() == {"dtype"}:  # autocast
            return cls(first.codes, first.scales, kwargs["dtype"])
        if func is aten.embedding.default and first.scales is None:
            return func(first.codes, *args[1:]).to(first.dtype)
        if func is aten.mm.default and _suits_kernels(*args):
            return _multiply(first, last)
        if func is aten.addmm.default and not kwargs and _suits_kernels(*args[1:]):
            return _multiply(args[1], last).add_(first)
        if func._schema.is_mutable and isinstance(first, Frozen):
            raise NotImplementedError("the model changes a frozen weight in place")
        args, kwargs = tree_map_only(Frozen, Frozen.numbers, (args, kwargs))
        return func(*args, **kwargs)


def _suits_kernels(x: torch.Tensor, weight: torch.Tensor) -> bool:
    exact = x.is_cpu and x.dtype == torch.float32 and not isinstance(x, Frozen)
    return exact and isinstance(weight, Frozen) and (weight.is_contiguous() or weight.codes.T.is_contiguous())


def _multiply(x: torch.Tensor, weight: Frozen) -> torch.Tensor:
    """By the CPU tier's kernels. The forward pass reads the bytes in one order, and the backward in the other."""
    held, (inputs, outputs) = weight.codes if weight.scales is None else weight.numbers(), weight.shape
    whole, float_type = Slice(range(outputs), range(inputs)), FLOAT_TYPES[held.dtype]
    whole.place(held.data_ptr(), float_type)
    return Matrix(outputs, inputs, ColumnMajor() if held.is_contiguous() else RowMajor(float_type), [whole])(x)
