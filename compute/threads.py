"""Runs a C function on every thread of torch's OpenMP pool.

Sharing that pool matters: a second one would spin on the same cores between torch's operators.
"""

import ctypes
import logging

import torch

_process = ctypes.CDLL(torch._C.__file__)  # looks names up in the libraries that torch itself loaded

if hasattr(_process, "GOMP_parallel"):
    _parallel = _process.GOMP_parallel
    _parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _parallel.restype = None
    BARRIER = ctypes.cast(_process.GOMP_barrier, ctypes.c_void_p).value or 0
else:
    logging.getLogger("tierserve").warning("This build of torch has no GNU OpenMP: CPU kernels run on one thread")
    BARRIER = 0


def run_on_threads(function: int, argument: int, threads: int) -> None:
    """Call `function(argument)` on each thread, without the GIL, and wait for them all."""
    if BARRIER:
        _parallel(function, argument, threads, 0)
    else:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
