"""The full-precision copies of frozen groups, and checkpoints, which are made of the same files.

A tensor file is written once and never changed. `state.json` names the files of the last checkpoint and is replaced
by renaming, so a crash at any moment leaves that checkpoint whole. Files that it does not name are leftovers.
"""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from loaders.checkpoint import Checkpoint


def sync(path: Path) -> None:
    """Also drops the pages, which count against a memory limit while they are unwritten."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    """Atomically."""
    (part := path.with_suffix(".part")).write_text(json.dumps(value, indent=1))
    sync(part)
    part.replace(path)
    sync(path.parent)


class Store:
    """Tensors by name: in RAM while `ram_bytes` last, and otherwise on disk."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._state_path = folder, folder / "state.json"
        self.staging, self.ram_bytes = folder / "model.staged", 0  # where the finished model is first written
        self.state: dict[str, Any] | None = None  # of the last checkpoint
        self._in_ram: dict[str, torch.Tensor] = {}
        self._files: dict[str, str] = {}  # of those whose file is up to date
        self._committed: set[str] = set()
        if self._state_path.exists():
            saved = json.loads(self._state_path.read_bytes())
            self.state, self._files, self._committed = saved["state"], saved["files"], set(saved["files"].values())

    def __contains__(self, name: str) -> bool:
        return name in self._in_ram or name in self._files

    def get(self, name: str) -> torch.Tensor:
        if name in self._in_ram:
            return self._in_ram[name]
        return Checkpoint([self.folder / self._files[name]]).entries[name].read()

    def put(self, name: str, tensor: torch.Tensor) -> None:
        self.discard(name)
        if tensor.nbytes <= self.ram_bytes:
            self._in_ram[name] = tensor.cpu()
            self.ram_bytes -= tensor.nbytes
        else:
            self._files[name] = self._write(name, tensor)

    def discard(self, name: str) -> None:
        if name in self._in_ram:
            self.ram_bytes += self._in_ram.pop(name).nbytes
        if (file := self._files.pop(name, None)) and file not in self._committed:
            (self.folder / file).unlink()

    def commit(self, state: dict[str, Any], live: Mapping[str, torch.Tensor]) -> None:
        """A checkpoint of all that is stored, of the `live` tensors that the caller holds, and of `state`."""
        self.folder.mkdir(exist_ok=True)
        for name in self._in_ram.keys() - self._files.keys():
            self._files[name] = self._write(name, self._in_ram[name])
        files = self._files | {name: self._write(name, tensor) for name, tensor in live.items()}
        sync(self.folder)
        write_json(self._state_path, {"state": state, "files": files})
        self.state, self._committed = state, set(files.values())
        for path in self.folder.glob("*.tensor"):
            if path.name not in self._committed:
                path.unlink()

    def remove(self) -> None:
        """Whatever else has been put in the folder stays."""
        shutil.rmtree(self.staging, ignore_errors=True)
        for path in (
            self._state_path,
            *(p for kind in ("*.tensor", "*.part", ".tmp*") for p in self.folder.glob(kind)),
        ):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _write(self, name: str, tensor: torch.Tensor) -> str:
        path = self.folder / f"{uuid.uuid4().hex}.tensor"
        save_file({name: tensor.detach().cpu().contiguous()}, path)
        sync(path)
        return path.name
