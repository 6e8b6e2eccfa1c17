"""Cached KV blocks on disk, so that a restart keeps its prompts. A damaged or stale entry is a miss.

An entry is a file named by a hash of the block's key and of what computed it. It holds a CRC-32 of its name
and content in 4 bytes, then the block.
"""

import hashlib
import logging
import os
import tempfile
import zlib
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("tierserve")


class BlockStore:
    def __init__(self, folder: Path, limit: int, identity: str) -> None:
        """`identity` covers everything but the tokens that a block's bits depend on."""
        self._folder, self._limit, self._identity = folder / "prompts", limit, identity.encode()
        self._sizes: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._writable = True
        with suppress(OSError):
            for _, name, size in sorted((p.stat().st_mtime, p.name, p.stat().st_size) for p in self._folder.iterdir()):
                self._sizes[name] = size
        self._used = sum(self._sizes.values())

    def __contains__(self, key: bytes) -> bool:
        return self._name(key) in self._sizes

    def read(self, key: bytes, block: memoryview) -> bool:
        name = self._name(key)
        with suppress(OSError), (self._folder / name).open("rb") as file:
            check = file.read(4)
            if file.readinto(block) == len(block) and check == _checksum(name, block):
                self._sizes.move_to_end(name)
                with suppress(OSError):
                    os.utime(file.fileno())
                return True
        self._remove(name)
        return False

    def write(self, key: bytes, block: memoryview) -> None:
        name, size = self._name(key), 4 + len(block)
        if not self._writable or size > self._limit or name in self._sizes:
            return
        while self._used + size > self._limit:
            self._remove(next(iter(self._sizes)))
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # a block gives its prompt away
            with tempfile.NamedTemporaryFile(dir=self._folder) as file:
                file.writelines((_checksum(name, block), block))
                file.flush()
                with suppress(FileExistsError):  # another server was first
                    os.link(file.name, self._folder / name)
        except OSError as error:
            log.warning("No longer keeping prompts in %s: %s", self._folder, error.strerror)
            self._writable = False
        else:
            self._sizes[name], self._used = size, self._used + size

    def _name(self, key: bytes) -> str:
        return hashlib.sha256(self._identity + key).hexdigest()

    def _remove(self, name: str) -> None:
        self._used -= self._sizes.pop(name, 0)
        with suppress(OSError):
            (self._folder / name).unlink()


def _checksum(name: str, block: memoryview) -> bytes:
    return zlib.crc32(block, zlib.crc32(name.encode())).to_bytes(4, "little")
