"""Divides memory between frozen weights, activations and the active set, from byte counts alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loaders.errors import CapacityError, in_units

# fp32 weight, gradient and two moments, less the frozen copy; and autocast's copy and its gradient.
_ACTIVE_BYTES, _AUTOCAST_BYTES = 16, 4


@dataclass(frozen=True)
class Device:
    name: str  # as torch knows it
    free_bytes: int


@dataclass(frozen=True)
class Block:
    """What must stay on one device: a decoder layer, or all that is outside the layers."""

    name: str
    held_bytes: int  # while its groups are frozen
    groups: Mapping[str, int]  # parameters in each
    largest_matrix: int  # parameters


@dataclass(frozen=True)
class Work:
    """The bytes that one sequence's forward and backward pass take."""

    layer_bytes: int  # kept by each layer for the backward pass
    boundary_bytes: int  # kept by each layer instead, under gradient checkpointing
    logit_bytes: int
    sequences: int  # in a step
    frozen_bytes: int  # of one parameter in a frozen group
    autocast: bool


@dataclass(frozen=True)
class Share:
    device: str
    blocks: list[str]
    groups: dict[str, int]
    active_limit: int  # parameters
    spare_bytes: int


@dataclass(frozen=True)
class Placement:
    shares: list[Share]  # the first has the embeddings and the head
    checkpointing: bool
    micro_batch: int  # sequences of full length in one pass


def place(
    blocks: Sequence[Block], devices: Sequence[Device], work: Work, active: int | None, checkpointing: bool | None,
    *, resuming: bool = False,
) -> Placement:  # fmt: skip
    """`blocks` start with the one outside the layers. `active` and `checkpointing` are what the user asked for."""
    runs = _spread(blocks, devices)
    sizes = [{name: size for block in run for name, size in block.groups.items()} for run in runs.values()]
    total = sum(sum(groups.values()) for groups in sizes)
    cost = _ACTIVE_BYTES - work.frozen_bytes + _AUTOCAST_BYTES * work.autocast
    # Each device has the same fraction of its groups active, so that all finish a round together.
    least = [max(groups.values(), default=0) for groups in sizes]
    if active is not None:
        if active < max(least):
            raise CapacityError(f"--active-parameters must be at least the largest group's {max(least):,}")
        least = _limits(sizes, active / total)

    # A matrix that changes form, or whose gradient is added to, exists twice more for a moment.
    rooms = [
        device.free_bytes - sum(block.held_bytes for block in run) - 8 * max(block.largest_matrix for block in run)
        for device, run in runs.items()
    ]

    def passing_bytes(run: Sequence[Block], again: bool) -> int:
        layers = sum(bool(block.name) for block in run)
        kept = layers * work.boundary_bytes + 2 * work.layer_bytes if again else (layers + 1) * work.layer_bytes
        return kept + (work.logit_bytes if run[0] is blocks[0] else 0)

    def sequences_that_fit(again: bool) -> int:
        """Activations get a third of the room, unless the active set cannot use the rest."""
        counts = []
        for run, room, groups, smallest in zip(runs.values(), rooms, sizes, least, strict=True):
            most = smallest if active is not None else sum(groups.values())
            share = min(max(room // 3, room - most * cost), room - smallest * cost)
            counts.append(share // passing_bytes(run, again))
        return min(counts)

    again = sequences_that_fit(False) < 1 if checkpointing is None else checkpointing
    micro_batch = max(1, min(sequences_that_fit(again), work.sequences))
    left = [room - micro_batch * passing_bytes(run, again) for room, run in zip(rooms, runs.values(), strict=True)]
    for device, room, smallest in zip(runs, left, least, strict=True):
        if room < smallest * cost:
            remedies = ["--quantize"] * (work.frozen_bytes > 1) + ["a lower --active-parameters"] * (active is not None)
            remedy = f"try {' or '.join([*remedies, 'a shorter --sequence-length'])}"
            raise CapacityError(
                f"Tuning needs {in_units(smallest * cost - room + (1 << 20))} more memory on {device.name}: "
                f"free that much, or {'start anew with another --output' if resuming else remedy}"
            )
    fitting = min(room // cost / sum(groups.values()) for room, groups in zip(left, sizes, strict=True) if groups)
    limits = least if active is not None else _limits(sizes, fitting)
    shares = [
        Share(device.name, [block.name for block in run], groups, limit, room - limit * cost)
        for (device, run), groups, limit, room in zip(runs.items(), sizes, limits, left, strict=True)
    ]
    return Placement(shares, again, micro_batch)


def _limits(sizes: Sequence[Mapping[str, int]], fraction: float) -> list[int]:
    return [max([round(min(fraction, 1) * sum(groups.values())), *groups.values()]) for groups in sizes]


def _spread(blocks: Sequence[Block], devices: Sequence[Device]) -> dict[Device, list[Block]]:
    """Consecutive layers for each device, in proportion to its free memory, and the roomiest first."""
    devices = sorted(devices, key=lambda device: -device.free_bytes)
    scale = max(sum(device.free_bytes for device in devices), 1) / sum(block.held_bytes for block in blocks)
    runs, index, filled, bound = {devices[0]: [blocks[0]]}, 0, blocks[0].held_bytes, devices[0].free_bytes
    for block in blocks[1:]:
        while (filled + block.held_bytes / 2) * scale > bound and index + 1 < len(devices):
            index += 1
            bound += devices[index].free_bytes
        runs.setdefault(devices[index], []).append(block)
        filled += block.held_bytes
    return runs
