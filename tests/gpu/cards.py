"""These tests run on a GPU where there is one. Elsewhere RAM stands in for the card, and Triton interprets."""

import torch

from loaders.plan import Gpu

REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
DTYPE = torch.bfloat16 if REAL else torch.float16  # the interpreter cannot multiply bf16


def card(free_bytes=256 << 20, device=DEVICE, **fields):
    return Gpu("a described card", free_bytes, REAL, device, **fields)
