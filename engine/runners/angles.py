"""The table that a fused runner rotates queries and keys by."""

import torch

from compute.program import Pointer

_PAGE = 256  # positions computed at once, always the same ones, so that their bits never vary


class Angles(Pointer):
    """[positions, cosines | sines] from the model's own rotary module, grown as sequences get longer."""

    def __init__(
        self, module: torch.nn.Module, arguments: tuple[str, ...], positions: range, device: torch.device | None = None
    ) -> None:
        super().__init__()
        self._module, self._arguments, self._positions, self._device = module, arguments, positions, device
        self.table = self._page(0)
        self.pairs = self.table.shape[1] // 2
        self.aim(self.table)

    def reach(self, stop: int) -> None:
        if stop > len(self.table):
            self.table = torch.cat([self.table, *map(self._page, range(len(self.table), stop, _PAGE))])
            self.aim(self.table)

    def _page(self, start: int) -> torch.Tensor:
        # Positions past the context would make a dynamic module rescale, for good.
        positions = (torch.arange(_PAGE, device=self._device) + self._positions[start]).clamp(max=self._positions[-1])
        like = torch.empty(0, device=self._device)
        cosines, sines = (half[0] for half in self._module(like, positions[None], *self._arguments))
        pairs = sines.shape[1] // 2
        repeated = sines[:, :pairs].equal(sines[:, pairs:])
        return torch.cat([cosines[:, :pairs], sines[:, :pairs]] if repeated else [cosines, sines], 1)
