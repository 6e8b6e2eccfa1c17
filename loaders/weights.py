"""The matrices that a model multiplies by, in the order of their first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from compute.matrix import Matrix
from loaders.stored import StoredMatrix


class Weights:
    def __init__(self) -> None:
        self.matrices: dict[StoredMatrix, Matrix] = {}
        self.stacks: dict[StoredMatrix, StoredMatrix] = {}  # for each expert's, the first of its stack
        self.tables: dict[StoredMatrix, torch.Tensor | None] = {}  # whose rows are looked up, and any copy on a GPU
        # On a GPU tier: what stands in for each matrix, and for a stack of experts by its first.
        self.products: dict[StoredMatrix, Callable[[torch.Tensor], torch.Tensor]] = {}
        self.grouped_products: dict[StoredMatrix, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {}
        self.edition = 0  # rises when matrices are replaced, which outdates programs built on them
        self.rehearsing = False
        self.share: Callable[[StoredMatrix, torch.Tensor], torch.Tensor] | None = None  # batches products, where set

    def enlist(self, stored: StoredMatrix) -> Matrix:
        if (matrix := self.matrices.get(stored)) is None:
            matrix = self.matrices[stored] = stored.in_place()
        return matrix

    def multiply(self, stored: StoredMatrix, x: torch.Tensor) -> torch.Tensor:
        self.enlist(stored)
        # Inside an operator's dispatch torch holds per-thread state that another sequence must not see.
        if self.share and torch._C._is_torch_function_enabled():
            return self.share(stored, x)
        return self.product(stored, x)

    def product(self, stored: StoredMatrix, x: torch.Tensor) -> torch.Tensor:
        if self.rehearsing:
            return _stand_in(stored, x)
        if on_gpu := self.products.get(stored):
            return on_gpu(x)
        return self.matrices[stored](x) if x.is_cpu else self.matrices[stored](x.cpu()).to(x.device)

    def look_up(self, stored: StoredMatrix, indices: torch.Tensor) -> torch.Tensor:
        if (table := self.tables.setdefault(stored, None)) is not None:
            return torch.embedding(table, indices.to(table.device)).to(indices.device, torch.float32)
        rows = stored.runs[0].read_rows(indices.flatten().tolist())
        return rows.to(indices.device).float().view(*indices.shape, -1)

    @contextmanager
    def replaced_by(self, other: "Weights") -> Iterator[None]:
        own, self.matrices = self.matrices, other.matrices
        try:
            yield
        finally:
            self.matrices = own

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Within this every matrix is a cheap, exact stand-in, so a model can be probed without reading it."""
        before, self.rehearsing = self.rehearsing, True
        try:
            yield
        finally:
            self.rehearsing = before


def _stand_in(stored: StoredMatrix, x: torch.Tensor) -> torch.Tensor:
    """Each output is one input times a factor, both by chance, and differently for each stored matrix."""
    outputs, inputs = stored.shape
    chance = torch.Generator().manual_seed(stored.runs[0].offset)
    columns = torch.randint(inputs, (outputs,), generator=chance)
    # Pulling the scale halfway to 1 keeps every part of a layer visible in the result, and a wrong scale too.
    x = x.float() / (x.float().square().mean(-1, keepdim=True) + 1e-12) ** 0.25
    return x.index_select(-1, columns) * torch.empty(outputs).uniform_(-1.5, 1.5, generator=chance)
