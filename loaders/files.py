"""A file of weights, which may be far larger than memory: mapped read-only, or read around the page cache."""

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from loaders.errors import CheckpointError

ALIGNMENT = 4096  # of a direct read's offset, size and buffer
_POPULATE_READ = 22  # Python does not name it
_READ_AHEAD = 512 << 10  # the kernel cuts longer advice short
_madvise = ctypes.CDLL(None, use_errno=True).madvise  # unlike mmap's method, this lets go of the GIL
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class WeightFile:
    def __init__(self, path: Path, *, in_memory: bool = False) -> None:
        self.path, self.in_memory = path, in_memory
        self._descriptor = self._open(os.O_RDONLY)
        self._status, self._written = os.fstat(self._descriptor), False
        with warnings.catch_warnings(action="ignore"):  # that the tensor is not writable
            self.bytes = torch.frombuffer(mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ), dtype=torch.uint8)
        self._direct = self._open_direct()
        self._leased = self._take_lease()

    def check_unchanged(self) -> None:
        """A file that was replaced by renaming still counts as unchanged, since we hold the old one."""
        before, now = self._status, os.fstat(self._descriptor)
        if self._leased and fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            # A writer has asked, and may have given up. Had it got in, ctime would tell: no program can set that back.
            self._written |= not self._renew_lease() or os.fstat(self._descriptor).st_ctime_ns != before.st_ctime_ns
        self._written |= (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
        self._status = now
        if self._written:
            raise CheckpointError(f"{self.path.name} was written to while it was being served: restart to load it")

    def mark_in_use(self) -> None:
        """A shared lock, held for as long as the file is open."""
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def admit_writers(self) -> None:
        if self._leased:
            self._leased = False
            with suppress(OSError):  # the kernel has ended the lease already
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def read(self, offset: int, target: memoryview) -> None:
        self._read(self._descriptor, offset, target, len(target))

    def read_uncached(self, offset: int, size: int, buffer: memoryview) -> int:
        """Read into an aligned buffer with 2 * ALIGNMENT bytes to spare. Returns where in it the bytes start."""
        lead = offset % ALIGNMENT
        target = buffer[: lead + size + -(lead + size) % ALIGNMENT]
        self._read(self._direct or self._descriptor, offset - lead, target, lead + size)
        if not self._direct:
            os.posix_fadvise(self._descriptor, offset - lead, len(target), os.POSIX_FADV_DONTNEED)
        return lead

    def keep(self, offset: int, size: int, *, exactly: bool) -> None:
        """Bring a range into the mapping. Unless `exactly`, in huge pages that may reach past it."""
        start = offset - offset % mmap.PAGESIZE
        address, size = self.bytes.data_ptr() + start, offset + size - start
        _madvise(self.bytes.data_ptr(), len(self.bytes), mmap.MADV_NOHUGEPAGE if exactly else mmap.MADV_HUGEPAGE)
        if exactly:
            for at in range(0, size, _READ_AHEAD):
                _madvise(address + at, min(_READ_AHEAD, size - at), mmap.MADV_WILLNEED)
        # Kernels before 5.14 do not know this advice, and read each page at its first use.
        if _madvise(address, size, _POPULATE_READ) and ctypes.get_errno() == errno.EFAULT:
            raise CheckpointError(f"Cannot read {self.path.name} at byte {offset}")

    def drop(self, offset: int, size: int) -> None:
        """Give a range's pages back to the system."""
        lead = offset % mmap.PAGESIZE
        _madvise(self.bytes.data_ptr() + offset - lead, size + lead, mmap.MADV_DONTNEED)
        os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    def _read(self, descriptor: int, offset: int, target: memoryview, needed: int) -> None:
        done = 0
        while done < needed:
            try:
                count = os.preadv(descriptor, [target[done:]], offset + done)
            except OSError as error:
                raise CheckpointError(f"Cannot read {self.path.name} at byte {offset}: {error.strerror}") from error
            if not count:
                raise CheckpointError(f"{self.path.name} ends before byte {offset + needed}")
            done += count

    def _open(self, flags: int) -> int:
        descriptor = os.open(self.path, flags)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _open_direct(self) -> int | None:
        try:
            descriptor = self._open(os.O_RDONLY | os.O_DIRECT)
            os.preadv(descriptor, [mmap.mmap(-1, ALIGNMENT)], 0)
        except OSError:  # this file system has no direct reads
            return None
        return descriptor

    def _take_lease(self) -> bool:
        """Make writers wait until we have seen them: truncating a mapped file in mid-step would kill the process."""
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would be fatal
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:  # not our file, a file system without leases, or a writer that has it open or waits to
            return False
        return True

    def _renew_lease(self) -> bool:
        """A lease that a writer has asked for runs out, unless it is given up and taken anew."""
        if not self._take_lease():  # a writer that still waits goes on waiting
            return False
        self.admit_writers()
        self._leased = self._take_lease()
        return self._leased


class Extent(NamedTuple):
    file: WeightFile
    offset: int
    size: int

    @property
    def bytes(self) -> torch.Tensor:
        """Zero-copy and read-only."""
        return self.file.bytes[self.offset : self.offset + self.size]
