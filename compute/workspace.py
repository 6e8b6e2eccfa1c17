"""The memory that a program's activations pass through. It costs only what is written, and can be given back."""

import torch

from compute.pages import Pages
from compute.program import Pointer


class Buffer(Pointer):
    """Room for floats. Each use lays out its own rows from the start."""

    def __init__(self, pages: Pages) -> None:
        super().__init__()
        self._floats = pages.bytes.view(torch.float32)
        self.aim(self._floats)

    def view(self, rows: int, width: int) -> torch.Tensor:
        return self._floats.as_strided((rows, width), (width, 1))


class Workspace:
    def __init__(self) -> None:
        self._pages: list[Pages] = []

    def buffer(self, rows: int, width: int) -> Buffer:
        self._pages.append(Pages(4 * rows * width))
        return Buffer(self._pages[-1])

    def release(self) -> None:
        for pages in self._pages:
            pages.release()
