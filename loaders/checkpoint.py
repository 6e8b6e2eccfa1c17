"""A lazy reader of safetensors checkpoints. Opening one reads only its headers."""

import json
import math
import re
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors
import torch
from safetensors.torch import save_file

from loaders.errors import CheckpointError, first_line
from loaders.files import Extent, WeightFile

DTYPES = {
    **{"BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64, "C64": torch.complex64},
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F4": torch.float4_e2m1fn_x2},
}


@dataclass(frozen=True)
class Header:
    """What a checkpoint says of one tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, name: str, dtype: str, shape: Sequence[int]) -> "Header":
        if dtype not in DTYPES:
            raise CheckpointError(f"Tensor {name} has dtype {dtype}, which torch cannot hold")
        if math.prod(filter(None, shape)) >= 2**63:  # an empty tensor's size says nothing of its other extents
            raise CheckpointError(f"Tensor {name} has shape {list(shape)}, which torch cannot hold")
        # torch counts 4-bit floats in pairs.
        if dtype == "F4" and (not shape or shape[-1] % 2):
            raise CheckpointError(f"Tensor {name} has rows of an odd number of 4-bit floats, which torch cannot hold")
        return cls(name, DTYPES[dtype], (*shape[:-1], shape[-1] // 2) if dtype == "F4" else tuple(shape))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """In bytes."""
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class Entry(Header):
    """A tensor, or a run of its rows, in a file."""

    file: WeightFile
    offset: int

    @property
    def extent(self) -> Extent:
        return Extent(self.file, self.offset, self.size)

    def rows(self, start: int, stop: int) -> "Entry":
        if not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"{self.name} has no rows {start} to {stop}")
        row_size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * row_size)

    def row(self, index: int) -> "Entry":
        return replace(self.rows(index, index + 1), shape=self.shape[1:])

    def tensor(self) -> torch.Tensor:
        """A read-only view of the mapping; a copy only where the file misaligns it."""
        if self.offset % self.dtype.itemsize:
            return self.read()
        return self.extent.bytes.view(self.dtype).view(self.shape)

    def read(self) -> torch.Tensor:
        """A copy that leaves nothing mapped."""
        target = torch.empty(self.size, dtype=torch.uint8)
        self.file.read(self.offset, target.numpy().data)
        return target.view(self.dtype).view(self.shape)

    def read_rows(self, indices: Sequence[int]) -> torch.Tensor:
        row_size = self.size // self.shape[0]
        target = bytearray(len(indices) * row_size)
        for at, index in zip(range(0, len(target), row_size), indices, strict=True):
            if not 0 <= index < self.shape[0]:
                raise IndexError(f"{self.name} has no row {index}")
            self.file.read(self.offset + index * row_size, memoryview(target)[at : at + row_size])
        return torch.frombuffer(target, dtype=self.dtype).view(len(indices), *self.shape[1:])


class Checkpoint:
    def __init__(self, shards: Iterable[Path]) -> None:
        self.entries: dict[str, Entry] = {}
        self.files: list[WeightFile] = []
        self.identity: list[str] = []  # changes whenever the weights may have
        for path in shards:
            try:
                _refuse_pointer(path)
                self.identity.append(_identity(path))
                self._add_pickle(path) if path.suffix == ".bin" else self._add(path)
            except FileNotFoundError as error:
                raise CheckpointError(f"{path} is missing: copy or download the checkpoint again") from error
            except (OSError, safetensors.SafetensorError) as error:
                raise CheckpointError(f"Cannot read {path} ({first_line(error)}): copy or download it again") from error

    def _add(self, path: Path) -> None:
        # The library checks dtypes, bounds, overlap and size. It does not tell offsets, and cannot map read-only.
        with safetensors.safe_open(path, "pt", backend="pread"):
            file = WeightFile(path)
        self.files.append(file)
        length = int.from_bytes(Entry("", torch.uint8, (8,), file, 0).read().numpy().tobytes(), "little")
        header = json.loads(Entry("", torch.uint8, (length,), file, 8).read().numpy().tobytes())
        header.pop("__metadata__", None)
        for name, fields in header.items():
            if name in self.entries:
                raise CheckpointError(f"Tensor {name} is in both {self.entries[name].file.path} and {path}")
            parsed = Header.parse(name, fields["dtype"], fields["shape"])
            self.entries[name] = Entry(name, parsed.dtype, parsed.shape, file, 8 + length + fields["data_offsets"][0])

    def _add_pickle(self, path: Path) -> None:
        try:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
        except Exception as error:
            raise CheckpointError(f"{path} is not a plain dictionary of tensors: {first_line(error)}") from error
        # safetensors refuses tensors that share memory.
        separate = {
            name: t.contiguous() if name in owners.values() else t.contiguous().clone() for name, t in tensors.items()
        }
        with tempfile.TemporaryDirectory() as folder:  # the open file outlives its name
            save_file(separate, converted := Path(folder, path.name))
            self._add(converted)


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is a git-lfs pointer, not weights: run `git lfs pull`")


def _identity(path: Path) -> str:
    real, status = path.resolve(), path.stat()
    # The hub's cache names a file by its content hash. The time still shows a write through its link.
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return f"{real.name} {status.st_mtime_ns}"
    return f"{real} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
