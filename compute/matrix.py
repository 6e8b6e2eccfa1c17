"""What every weight format has in common: a matrix in slices, and how to multiply by one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from compute.jit import helper
from compute.memory import clear_bytes, copy_bytes
from compute.program import Address, Call, Paged, Pointer, Program


class Slice(Paged):
    """A block of a matrix whose logical shape is [outputs, inputs]."""

    def __init__(self, outputs: range, inputs: range) -> None:
        self.outputs, self.inputs = outputs, inputs
        self._placement = np.zeros(2, np.int64)

    def data_ptr(self) -> int:
        return self._placement.ctypes.data

    def place(self, address: int, encoding: int) -> None:
        """Say where the bytes are now, and how they are encoded. Kernels read both at every run."""
        self._placement[:] = address, encoding


class Product(NamedTuple):
    """y[:, outputs] = x[:, inputs] @ slice.T + bias[outputs], for a job's kernel to compute."""

    placement: Address  # the Slice: its address, then its encoding
    operand: Address  # Pointer to x as the format prepared it
    y: Address  # Pointer to fp32 [tokens, y_width]
    bias: Address  # fp32 [y_width], or None
    x_width: int
    y_width: int
    first_output: int
    outputs: int
    first_input: int
    inputs: int
    option: int = 0  # the format's own


class Preparation(NamedTuple):
    x: Address  # Pointer to fp32 [tokens, width]
    operand: Address  # Pointer
    width: int
    option: int = 0  # the format's own


class Format(ABC):
    """A way to multiply: activations are first prepared as an operand, which any number of slices then use."""

    @abstractmethod
    def operand_bytes(self, width: int) -> int:
        """The size of one token's operand."""

    @abstractmethod
    def prepare(self, x: Pointer, operand: Pointer, width: int) -> Call: ...

    @abstractmethod
    def multiply(self, product: Product, *, independent: bool) -> Call: ...


def operand_floats(width: int) -> int:
    """The most that one token's operand takes in any format: fp32, padding and tails."""
    return width * 5 // 4 + 64


@helper
def start_sums(job: Product, y: int, tokens: int, first: int, count: int) -> None:
    """Set `count` outputs of every token, from the slice's output `first`, to their bias."""
    for token in range(tokens):
        target = y + 4 * (token * job.y_width + first)
        if job.bias:
            copy_bytes(target, job.bias + 4 * (job.first_output + first), 4 * count)
        else:
            clear_bytes(target, 4 * count)


@dataclass(eq=False)
class Matrix:
    outputs: int
    inputs: int
    format: Format
    slices: Sequence[Slice]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """x[..., inputs] @ matrix.T, in fp32."""
        y = torch.empty(*x.shape[:-1], self.outputs)
        tokens = y.numel() // self.outputs
        operand = torch.empty(tokens * self.format.operand_bytes(self.inputs), dtype=torch.uint8)
        program, pointers = self._alone
        for pointer, target in zip(pointers, (x.to(torch.float32).contiguous(), operand, y), strict=True):
            pointer.aim(target)
        if tokens:
            program.run(tokens)
        for pointer in pointers:
            pointer.aim(None)
        return y

    @cached_property
    def _alone(self) -> tuple[Program, list[Pointer]]:
        x, operand, y = Pointer(), Pointer(), Pointer()
        return Program(project([self], x, operand, y)), [x, operand, y]


def project(
    matrices: Sequence[Matrix], x: Pointer, operand: Pointer, y: Pointer, bias: torch.Tensor | None = None
) -> list[Call]:
    """Calls that put x's products with the matrices side by side in y, plus a bias as wide as y."""
    calls, prepared, first = [], None, 0
    width = sum(matrix.outputs for matrix in matrices)
    for matrix in matrices:
        for part in matrix.slices:
            if fresh := matrix.format != prepared:
                prepared = matrix.format
                calls.append(prepared.prepare(x, operand, matrix.inputs))
            rows, columns = part.outputs, part.inputs
            product = Product(
                part, operand, y, bias, matrix.inputs, width, first + rows.start, len(rows), columns.start, len(columns)
            )
            calls.append(matrix.format.multiply(product, independent=not fresh))
        first += matrix.outputs
    return calls
