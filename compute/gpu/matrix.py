"""A matrix on a GPU, in 8 or 16 bits, and the libraries' own way to multiply by it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Slab(NamedTuple):
    """Rows of a matrix, on the device."""

    values: torch.Tensor  # contiguous [outputs, inputs]
    scales: torch.Tensor | None = None  # fp32 [outputs], for int8 values: the weight that 127 stands for

    def plain_product(self, x: torch.Tensor) -> torch.Tensor:
        if self.scales is None:
            return torch.nn.functional.linear(x.to(self.values.dtype), self.values)
        import bitsandbytes

        state = bitsandbytes.MatmulLtState()
        state.CB, state.SCB, state.threshold, state.has_fp16_weights = self.values, self.scales, 6.0, False
        y: torch.Tensor = bitsandbytes.matmul(x.half(), self.values, state=state)
        return y

    def extended(self, below: "Slab") -> "Slab | None":
        """Both as one, if the other's rows come next in memory."""
        values = _joined(self.values, below.values)
        if values is None or self.scales is None or below.scales is None:
            return None if values is None else Slab(values)
        scales = _joined(self.scales, below.scales)
        return None if scales is None else Slab(values, scales)


def _joined(above: torch.Tensor, below: torch.Tensor) -> torch.Tensor | None:
    alike = (above.dtype, above.shape[1:], above.untyped_storage().data_ptr()) == (
        below.dtype,
        below.shape[1:],
        below.untyped_storage().data_ptr(),
    )
    if not alike or above.data_ptr() + above.nbytes != below.data_ptr():
        return None
    return above.as_strided((len(above) + len(below), *above.shape[1:]), above.stride())


def quantised(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A slab's int8 values and its scales."""
    import bitsandbytes

    values, scales, _ = bitsandbytes.functional.int8_vectorwise_quant(weights.half())
    return values, scales


# Rows that are streamed are a function, whose result holds for the work that is queued before the next such call.
Part = Slab | Callable[[], Slab]


@dataclass(eq=False)
class GpuMatrix:
    outputs: int
    inputs: int
    device: torch.device
    dtype: torch.dtype  # 16 bits, to which activations are rounded
    parts: Sequence[Part]  # from the top

    @classmethod
    def stacked(cls, matrices: Sequence["GpuMatrix"]) -> "GpuMatrix":
        """One below the other, in as few parts as their places allow."""
        parts: list[Part] = []
        for part in (part for matrix in matrices for part in matrix.parts):
            above = parts[-1] if parts else None
            if isinstance(above, Slab) and isinstance(part, Slab) and (both := above.extended(part)):
                parts[-1] = both
            else:
                parts.append(part)
        first = matrices[0]
        return cls(sum(matrix.outputs for matrix in matrices), first.inputs, first.device, first.dtype, parts)

    @property
    def whole(self) -> Slab | None:
        """All the rows, if they are resident in one piece."""
        return self.parts[0] if len(self.parts) == 1 and isinstance(self.parts[0], Slab) else None

    def slabs(self) -> Iterator[Slab]:
        return (part if isinstance(part, Slab) else part() for part in self.parts)

    def plain_product(self, x: torch.Tensor) -> torch.Tensor:
        """x[..., inputs] @ matrix.T, in fp32."""
        rows = x.reshape(-1, self.inputs).to(self.device)
        if not len(rows):
            return x.new_empty(*x.shape[:-1], self.outputs, dtype=torch.float32)
        y = torch.cat([slab.plain_product(rows) for slab in self.slabs()], 1)
        return y.to(x.device).float().view(*x.shape[:-1], self.outputs)
