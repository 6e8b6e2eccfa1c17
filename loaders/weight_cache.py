"""Repacked weights on disk. The folder is a cache: capped in size, and safe to delete at any time.

A file holds its chunks, each at a multiple of ALIGNMENT; then a JSON object from chunk name to
[offset, size, encoding]; then that object's length in 8 bytes. It gets its name only once it is whole
and synced, and the name is a hash of the format and of the checkpoint's identity.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeAlias

import psutil
import torch

from loaders.files import ALIGNMENT, Extent, WeightFile

Repacked: TypeAlias = dict[str, tuple[Extent, int]]  # where each chunk is, and its encoding
Pieces: TypeAlias = Iterable[tuple[str, torch.Tensor, int]]  # name, bytes, encoding

_FREE_DISK = 2 << 30  # never taken
_DIRTY_BYTES = 64 << 20  # written before a sync; unsynced pages count against a memory limit


class WeightCache:
    def __init__(self, folder: Path, limit: int, identity: Sequence[str]) -> None:
        self._folder, self._limit = folder / "weights", limit
        self._path = self._folder / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.weights"

    def open(self) -> Repacked | None:
        try:
            with suppress(OSError):  # the time of last use orders evictions; a read-only cache has none
                os.utime(self._path, ns=(time.time_ns(), self._path.stat().st_mtime_ns))
            return self._use()
        except (OSError, ValueError):  # absent or cut short
            return None

    def write(self, pieces: Pieces, size: int) -> Generator[None, None, Repacked]:
        """Writes about `size` bytes, yielding after each piece. Raises OSError, and leaves nothing, if it cannot."""
        self._make_room(size)
        descriptor, name = tempfile.mkstemp(".part", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # tells other processes that this is no leftover
                yield from _write(file, pieces)
                os.replace(name, self._path)
        finally:
            Path(name).unlink(missing_ok=True)
        return self._use()

    def _use(self) -> Repacked:
        file = WeightFile(self._path)
        file.mark_in_use()
        return _read(file)

    def _make_room(self, size: int) -> None:
        if size > self._limit:
            raise OSError(errno.ENOSPC, "they exceed --offload-size")
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_in_memory(self._folder):
            raise OSError(errno.ENOSPC, "that folder is itself held in memory")
        for leftover in filter(_is_unused, self._folder.glob("*.part")):
            leftover.unlink(missing_ok=True)
        # Deleting a file that a server holds open would free nothing.
        sizes = {path: path.stat().st_size for path in self._folder.glob("*.weights")}
        files = sorted((path.stat().st_atime, sizes[path], path) for path in filter(_is_unused, sizes))
        used = sum(file_size for _, file_size, _ in files)
        limit = self._limit - (sum(sizes.values()) - used)
        allowed = min(limit, used + shutil.disk_usage(self._folder).free - _FREE_DISK)
        if size > allowed:
            raise OSError(errno.ENOSPC, "the disk, or --offload-size, has too little room")
        for _, file_size, path in files:
            if used + size > allowed:
                path.unlink(missing_ok=True)
                used -= file_size


def _is_unused(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def hold_in_memory(pieces: Pieces) -> Repacked:
    """The same as a cache file, for when there is nowhere to write."""
    with open(os.memfd_create("tierserve-weights"), "wb") as file:
        for _ in _write(file, pieces):
            pass
        return _read(WeightFile(Path(f"/proc/self/fd/{file.fileno()}"), in_memory=True))


def _write(file: IO[bytes], pieces: Pieces) -> Generator[None, None, None]:
    index, synced = {}, 0
    for name, content, encoding in pieces:
        index[name] = file.tell(), len(content), encoding
        file.write(content.numpy().data)
        file.write(bytes(-len(content) % ALIGNMENT))
        if file.tell() - synced >= _DIRTY_BYTES:
            synced = _sync(file)
        yield
    text = json.dumps(index).encode()
    file.write(text + len(text).to_bytes(8, "little"))
    _sync(file)


def _sync(file: IO[bytes]) -> int:
    file.flush()
    os.fdatasync(file)
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return file.tell()


def _read(file: WeightFile) -> Repacked:
    length = int.from_bytes(file.bytes[-8:].numpy().tobytes(), "little")
    if not 2 <= length <= min(len(file.bytes) - 8, 1 << 30):
        raise ValueError("the file has no index")
    index = json.loads(file.bytes[-8 - length : -8].numpy().tobytes())
    return {name: (Extent(file, offset, size), encoding) for name, (offset, size, encoding) in index.items()}


def _is_in_memory(folder: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
