"""Compiles kernels once, and keeps the machine code on disk."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

from compute.target import FEATURES, TARGET
from configs.folders import cache_folder

log = logging.getLogger("tierserve")
Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing and raise nothing, so they need neither Numba's runtime nor its checks.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def helper(function: Function) -> Function:
    """Let kernels call a function. To Python it stays an ordinary one."""
    register_jitable(forceinline=True, **_OPTIONS)(function)
    return function


def compile_function(function: Callable[..., None], *argument_types: Any) -> Any:
    """A C function. Its code lives as long as the returned object."""
    signature = numba.void(*argument_types)
    if folder := _kernel_folder():
        shared_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        except OSError as error:
            log.warning("Cannot keep compiled kernels in %s: %s", folder, error.strerror)
        finally:
            numba.config.CACHE_DIR = shared_folder
    return numba.cfunc(signature, **_OPTIONS)(function)


@cache
def kernel_version() -> str:
    """Changes whenever the machine code may. Numba itself notices a change to a kernel's own file only."""
    digest = hashlib.sha256(f"{numba.__version__} {TARGET} {sorted(FEATURES)}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def can_keep_kernels(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Compiling kernels, as at every start while %s is not writable (%s)", folder, error.strerror)
        return False
    return True


@cache
def _kernel_folder() -> Path | None:
    folder = cache_folder() / "kernels" / kernel_version()
    if not can_keep_kernels(folder):
        return None
    if not any(folder.iterdir()):
        log.info("Compiling CPU kernels for this processor (%s). Later starts reuse them.", TARGET.name)
    return folder
