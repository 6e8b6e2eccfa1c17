"""What a decoder layer does between its matrices and its attention. Each takes a product's split sums."""

from typing import Protocol

import torch
import triton
import triton.language as tl

from compute.gpu.launch import admit_next, await_previous, launch

_PIECE = 1024  # numbers that one program activates


class Norm(Protocol):
    @property
    def weight(self) -> torch.Tensor: ...
    @property
    def bias(self) -> torch.Tensor | None: ...
    @property
    def centred(self) -> bool: ...
    @property
    def epsilon(self) -> float: ...


@triton.jit
def load_total(sums: tl.tensor, mask: tl.tensor, split_stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(sums, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * split_stride, mask, 0.0)
    return total


@triton.jit
def _normalise(
    sums: tl.tensor, stream: tl.tensor, target: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    split_stride: tl.tensor, width: tl.tensor, size: tl.tensor, factor: tl.tensor, epsilon: tl.tensor,
    SPLITS: tl.constexpr, CENTRED: tl.constexpr, SIZE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    admit_next(CHAINED)
    column = tl.arange(0, SIZE)
    real, at = column < size, tl.program_id(0).to(tl.int64) * width + tl.program_id(1) * size + column
    if weight is not None:
        gain = tl.load(weight + column, real)
    await_previous(CHAINED)
    x = load_total(sums + at, real, split_stride, SPLITS)
    if stream is not None:
        x = tl.load(stream + at, real, 0.0) + x * factor
        tl.store(stream + at, x, real)
    if CENTRED:
        x = tl.where(real, x - tl.sum(x) / size, 0.0)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / size + epsilon) * gain
    if bias is not None:
        x += tl.load(bias + column, real)
    tl.store(target + at, x, real)


def normalise(
    sums: torch.Tensor, norm: Norm | None, target: torch.Tensor, stream: torch.Tensor | None = None, factor: float = 1.0
) -> torch.Tensor:
    """target = norm(total); or with a stream, stream += total * factor and target = norm(stream).

    All are [tokens, width] with the same strides. A norm that is narrower applies to each run of its own size.
    """
    size = len(norm.weight) if norm else target.shape[1]
    padded = triton.next_power_of_2(size)
    launch(
        _normalise, (len(target), target.shape[1] // size),
        sums, stream, target, norm and norm.weight, norm and norm.bias, sums.stride(0), target.stride(0), size,
        float(factor), norm.epsilon if norm else 0.0, len(sums), bool(norm and norm.centred), padded,
        num_warps=min(max(padded // 256, 1), 16),
    )  # fmt: skip
    return target


@triton.jit
def _activate(
    sums: tl.tensor, target: tl.tensor, split_stride: tl.tensor, width: tl.tensor, linear: tl.tensor, cubic: tl.tensor,
    SPLITS: tl.constexpr, GATED: tl.constexpr, PIECE: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    admit_next(CHAINED)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    source, real = sums + token * width * (1 + GATED) + column, column < width
    await_previous(CHAINED)
    x = load_total(source, real, split_stride, SPLITS)
    y = x * tl.sigmoid(x * (linear + cubic * x * x))
    if GATED:
        y *= load_total(source + width, real, split_stride, SPLITS)
    tl.store(target + token * width + column, y, real)


def activate(sums: torch.Tensor, linear: float, cubic: float, target: torch.Tensor) -> torch.Tensor:
    """x * sigmoid(linear * x + cubic * x^3), times a second half where the sums are twice as wide as the target."""
    tokens, width = target.shape
    launch(
        _activate, (tokens, triton.cdiv(width, _PIECE)),
        sums, target, sums.stride(0), width, linear, cubic, len(sums), int(sums.shape[2] == 2 * width), _PIECE,
    )  # fmt: skip
    return target
