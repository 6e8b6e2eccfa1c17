"""Turns a checkpoint's matrices into a CPU tier's format, one chunk at a time, and keeps the result on disk."""

import logging
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import torch

from compute import panels
from compute.column_major import ColumnMajor, encode_panels
from compute.matrix import Format, Matrix
from compute.panel_shape import EXACTLY, HAS_BF16, INT8_OFFSET, PANEL, WITH_BF16, WITH_INT8
from compute.target import LANES
from configs.settings import Settings, Tier
from loaders.checkpoint import Header
from loaders.errors import CapacityError, in_units
from loaders.files import WeightFile
from loaders.progress import track
from loaders.stored import Chunk, StoredMatrix, cut_rows
from loaders.weight_cache import Pieces, Repacked, WeightCache, hold_in_memory
from loaders.weights import Weights

log = logging.getLogger("tierserve")
_SPIKE = 60  # times the root mean square
_LAYOUT_VERSION = 4  # of the bytes that any recipe writes


@dataclass(frozen=True)
class Recipe:
    name: str
    bits: float  # for each weight, about
    format: Format
    encode: Callable[[torch.Tensor], tuple[torch.Tensor, int]]  # to bytes, and their encoding
    lossless: bool = False


_TWELVE_BITS = Recipe("12-bit", 12.1, panels.Panels(EXACTLY), panels.encode_exactly, lossless=True)
_BF16 = Recipe("bf16", 12.1, panels.Panels(WITH_BF16), panels.encode_bf16)
_INT8 = Recipe("int8", 8.25, panels.Panels(WITH_INT8), panels.encode_int8)
_INT4 = Recipe("int4", 4.3, panels.Panels(WITH_INT8), panels.encode_int4)


def is_router(name: str) -> bool:
    """No tier quantises one: it is tiny, and a small error in it picks another expert."""
    return name.removesuffix(".weight").endswith(("gate", "router", "router.layer"))


def choose_recipe(tier: Tier, header: Header, vocabulary: int, *, transposed: bool = False) -> Recipe | None:
    """How a tier holds a matrix, or None for as it is stored."""
    if tier == "cpu-fp32" or (tier == "cpu-bf16" and not HAS_BF16) or is_router(header.name):
        packable = header.dtype == torch.bfloat16 and not transposed and header.shape[-2] >= PANEL
        return _TWELVE_BITS if packable else None
    if tier == "cpu-bf16":
        return _BF16
    # The head and the values are small, and their errors count several times as much as others'.
    sensitive = header.shape[0] == vocabulary or ".v_proj." in header.name
    return _INT8 if tier == "cpu-int8" or sensitive else _INT4


def _reordered(stored: StoredMatrix) -> Recipe:
    bits = 8 * stored.runs[0].dtype.itemsize
    return Recipe("reordered", bits, ColumnMajor(in_panels=True), encode_panels, lossless=True)


class Repacker:
    def __init__(
        self,
        files: list[WeightFile],
        identity: list[str],
        vocabulary: int,
        settings: Settings,
        room: int,
        weights: Weights,
        tier: Tier,
    ) -> None:
        self._weights, self._files, self._folder = weights, files, settings.offload_folder
        chosen = {s: choose_recipe(tier, s.runs[0], vocabulary, transposed=s.transposed) for s in weights.matrices}
        self._room = room
        self.fits_as_stored = sum(run.size for stored in chosen for run in stored.runs) <= room
        if self.fits_as_stored:  # this copy is no smaller, and so is of no use to a model that pages
            chosen |= {s: _reordered(s) for s, recipe in chosen.items() if s.transposed and not recipe}
        self._recipes = {stored: recipe for stored, recipe in chosen.items() if recipe}
        self._pieces = [(stored, rows) for stored, own in self._recipes.items() for rows in _cuts(stored, own.bits)]
        self.lossless = all(recipe.lossless for recipe in self._recipes.values())
        self.name = "losslessly repacked" if self.lossless else tier.removeprefix("cpu-")
        self.size = int(sum(s.shape[0] * s.shape[1] * recipe.bits / 8 for s, recipe in self._recipes.items()))
        names = [f"{stored.piece_name(rows)} {self._recipes[stored].name}" for stored, rows in self._pieces]
        identity = [f"{_LAYOUT_VERSION} {LANES} {INT8_OFFSET}", *identity, *names]
        self._cache = WeightCache(self._folder, settings.offload_size, identity)

    def from_cache(self) -> Repacked | None:
        return self._cache.open() if self._pieces else {}

    def build(self, *, in_background: bool = False) -> Generator[None, None, Repacked | None]:
        """Yields after each chunk. Gives None if weights that we can do without cannot be kept."""
        try:
            return (yield from self._cache.write(self._encode(in_background), self.size))
        except OSError as error:
            log.warning("Cannot keep repacked weights in %s: %s", self._folder, error.strerror)
        if self.lossless or in_background:
            return None
        if self.size > self._room:
            raise CapacityError(
                f"{in_units(self.size)} of weights do not fit in memory, and {self._folder} cannot take them"
            )
        return hold_in_memory(self._encode(quietly=False))

    def apply(self, repacked: Repacked) -> None:
        for stored, recipe in self._recipes.items():
            outputs, inputs = stored.shape
            cuts = _cuts(stored, recipe.bits)
            chunks = [Chunk(rows, range(inputs), *repacked[stored.piece_name(rows)]) for rows in cuts]
            self._weights.matrices[stored] = Matrix(outputs, inputs, recipe.format, chunks)
        self._weights.edition += 1

    def _encode(self, quietly: bool) -> Pieces:
        pieces: Iterator[tuple[StoredMatrix, range]] = iter(
            self._pieces if quietly else track(self._pieces, "Repacking weights")
        )
        for stored, rows in pieces:
            if rows.start == 0:
                recipe = _INT8 if self._recipes[stored] is _INT4 and _has_spike(stored) else self._recipes[stored]
            yield stored.piece_name(rows), *recipe.encode(stored.read(rows))
        for file in self._files:  # or a mix of old and new weights would be kept under the old name
            file.check_unchanged()


def _has_spike(stored: StoredMatrix) -> bool:
    """In an MLP's last matrix, a huge weight marks a huge activation, which magnifies any error in its column."""
    outputs, inputs = stored.shape
    if inputs <= outputs:
        return False
    parts = (stored.read(rows).float() for rows in _cuts(stored))
    peaks, norms = torch.tensor([(part.abs().max(), part.norm()) for part in parts]).T
    return bool(peaks.max() > _SPIKE * norms.norm() / (outputs * inputs) ** 0.5)


def _cuts(stored: StoredMatrix, bits: float = 16) -> Iterator[range]:
    return cut_rows(stored.shape[0], int(max(bits, 16)) // 8 * stored.shape[0] * stored.shape[1])
