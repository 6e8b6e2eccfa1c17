"""A matrix as a checkpoint stores it, and the chunks that it is cut into."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from compute.column_major import ColumnMajor
from compute.floats import FLOAT_TYPES
from compute.matrix import Matrix, Slice
from compute.row_major import RowMajor
from loaders.checkpoint import Entry
from loaders.files import Extent

CHUNK_BYTES = 8 << 20
_ROW_MULTIPLE = 64  # whole tiles for every format


def cut_rows(rows: int, size: int, chunk_bytes: int = 0) -> Iterator[range]:
    """Even runs of about a chunk's bytes at most, for `rows` that take `size` bytes in all."""
    height = -(-rows // -(-size // (chunk_bytes or CHUNK_BYTES)))
    height += -height % _ROW_MULTIPLE
    return (range(top, min(top + height, rows)) for top in range(0, rows, height))


class Chunk(Slice):
    """A slice whose bytes are one extent of a file: the unit of paging."""

    def __init__(self, outputs: range, inputs: range, extent: Extent, encoding: int) -> None:
        super().__init__(outputs, inputs)
        self.extent, self.encoding = extent, encoding
        self.use_mapping()

    def use_mapping(self) -> None:
        self.fetch = None
        self.place(self.extent.file.bytes.data_ptr() + self.extent.offset, self.encoding)


@dataclass(frozen=True)
class StoredMatrix:
    """Runs of rows, one below the other. They are [outputs, inputs], or [inputs, outputs] if `transposed`."""

    runs: tuple[Entry, ...]
    transposed: bool
    expert: bool = field(default=False, compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs, then inputs."""
        rows, columns = sum(run.shape[0] for run in self.runs), self.runs[0].shape[1]
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def name(self) -> str:
        return self.runs[0].name

    def piece_name(self, outputs: range) -> str:
        return f"{self.name} {self.runs[0].offset} {self.shape} {self.transposed:d} {outputs.start}:{outputs.stop}"

    def stored_rows(self, start: int, stop: int) -> tuple[Entry, ...]:
        parts, top = [], 0
        for run in self.runs:
            if (first := max(start - top, 0)) < (last := min(stop - top, run.shape[0])):
                parts.append(run.rows(first, last))
            top += run.shape[0]
        return tuple(parts)

    def read(self, outputs: range) -> torch.Tensor:
        """A contiguous [outputs, inputs] in the stored dtype, which must not be written to."""
        if self.transposed:
            return torch.cat([run.tensor()[:, outputs.start : outputs.stop].T for run in self.runs], 1).contiguous()
        parts = [run.read() for run in self.stored_rows(outputs.start, outputs.stop)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def in_place(self) -> Matrix:
        """A matrix that reads the checkpoint's own bytes."""
        (outputs, inputs), float_type = self.shape, FLOAT_TYPES[self.runs[0].dtype]
        chunks, top = [], 0
        for run in self.runs:
            for rows in cut_rows(run.shape[0], run.size):
                span = range(top + rows.start, top + rows.stop)
                sides = (range(outputs), span) if self.transposed else (span, range(inputs))
                chunks.append(Chunk(*sides, run.rows(rows.start, rows.stop).extent, float_type))
            top += run.shape[0]
        return Matrix(outputs, inputs, ColumnMajor() if self.transposed else RowMajor(float_type), chunks)
