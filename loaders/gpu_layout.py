"""Decides where each piece of one GPU's matrices lives: on the card, in pinned RAM or on disk.

As in the CPU's pager, the resident set is fixed and spread evenly, so that the link works while resident
pieces are computed. Experts that do not all fit are streamed when routed, and the recently used stay.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from loaders.pager import keeping_order
from loaders.ring import AHEAD
from loaders.stored import StoredMatrix, cut_rows

PIECE_BYTES = 32 << 20  # long enough on the link to hide the Python that queues it


@dataclass(frozen=True)
class Piece:
    stored: StoredMatrix
    rows: range
    int8: bool

    @property
    def size(self) -> int:
        """In bytes, with any scales."""
        return len(self.rows) * (self.stored.shape[1] + 4 if self.int8 else 2 * self.stored.shape[1])


def cut(stored: StoredMatrix, *, int8: bool) -> Iterator[Piece]:
    """No piece of a matrix that is stored by rows spans two runs, so each is one extent of a file."""
    (outputs, inputs), top = stored.shape, 0
    for height in [outputs] if stored.transposed else [run.shape[0] for run in stored.runs]:
        for rows in cut_rows(height, 2 * height * inputs, PIECE_BYTES):
            yield Piece(stored, range(top + rows.start, top + rows.stop), int8)
        top += height


def total_size(pieces: Iterable[Piece]) -> int:
    return sum(piece.size for piece in pieces)


@dataclass(frozen=True)
class Layout:
    resident: set[Piece]
    pinned: set[Piece]  # the rest is on disk
    expert_room: int = 0  # bytes of the card for recently used experts


def lay_out(pieces: Sequence[Piece], gpu_room: int, ram_room: int) -> Layout:
    """`pieces` are in the order of their use."""
    if total_size(pieces) <= gpu_room:
        return Layout(set(pieces), set())
    dense, experts = ([piece for piece in pieces if piece.stored.expert == kind] for kind in (False, True))
    dense_ring, expert_ring = (AHEAD * max((piece.size for piece in kind), default=0) for kind in (dense, experts))
    if total_size(dense) + expert_ring <= gpu_room:
        resident, expert_room = set(dense), gpu_room - total_size(dense)
    else:
        resident, expert_room = _spread(dense, gpu_room - dense_ring - expert_ring), 0
    away = [piece for piece in dense if piece not in resident]
    if total_size(away) + total_size(experts) > ram_room:
        ram_room -= dense_ring + expert_ring  # for reading the disk
    return Layout(resident, _spread(away, ram_room) | _spread(experts, ram_room - total_size(away)), expert_room)


def _spread(pieces: Sequence[Piece], room: int) -> set[Piece]:
    ranked = [pieces[place] for place in keeping_order(len(pieces))]
    return set(ranked[: bisect_right(list(accumulate(piece.size for piece in ranked)), room)])
