"""Starts kernels, each of which may begin while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds. From compute capability 9 they are chained:
each is set up during its predecessor, and waits only where it first touches activations.
"""

import os
import tempfile
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from compute.jit import can_keep_kernels
from configs.folders import cache_folder


class Card(NamedTuple):
    chains: bool
    processors: int
    shared_bytes: int  # for one program


@cache
def card(device: torch.device) -> Card:
    if device.type == "cpu":  # Triton's interpreter
        return Card(False, 4, 1 << 20)
    stated: Any = torch.cuda.get_device_properties(device)
    return Card(stated.major >= 9, stated.multi_processor_count, stated.shared_memory_per_block_optin)


def choose_cache_folder() -> None:
    """Triton cannot compile without one, and its default is in a home folder that may be read-only."""
    if "TRITON_CACHE_DIR" not in os.environ:
        folder = cache_folder() / "kernels" / "triton"
        os.environ["TRITON_CACHE_DIR"] = str(folder) if can_keep_kernels(folder) else tempfile.mkdtemp("-triton")


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *others: Any, **options: Any) -> None:
    """On the device of its first argument."""
    chained = card(first.device).chains
    with torch.cuda.device(first.get_device()):
        kernel[grid](first, *others, CHAINED=chained, launch_pdl=chained, **options)


@triton.jit
def admit_next(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Before this a kernel may write nothing, and read only what no kernel writes."""
    if CHAINED:
        gdc_wait()


@triton.jit
def prefetch(rows: tl.tensor, size: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Start `size` bytes from each address on their way to the L2 cache. Both are multiples of 16."""
    if CHAINED:
        instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l,r", [rows.to(tl.int64), size], tl.int32, False, 1)
