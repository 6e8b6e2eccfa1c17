"""What a decoder layer does between its matrices and its attention. Every token is handled by itself."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from compute.emit import Emitter, Value, emitted
from compute.floats import exp, tanh
from compute.kv_cache import tile_at, tile_count
from compute.memory import copy_bytes, integer_at
from compute.program import Address, Kernel
from compute.rows import add_row, gate_row, normalise_row, row_total
from compute.team import Team, claim


class Norm(NamedTuple):
    """Normalises `runs` neighbouring runs of `size` numbers in each token's row, from `offset`."""

    source: Address  # Pointer to fp32 [tokens, width]
    target: Address  # Pointer to the same shape; may be the source
    weight: Address  # fp32 [size]
    bias: Address  # fp32 [size], or None
    width: int
    offset: int
    runs: int
    size: int
    centred: int  # 1 for a layer norm, 0 for an RMS norm
    epsilon: float


@Kernel
def normalise(job: Norm, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        for run in range(job.runs):
            at = 4 * (token * job.width + job.offset + run * job.size)
            source, target = integer_at(job.source) + at, integer_at(job.target) + at
            mean = row_total(source, job.size) / job.size if job.centred else 0.0
            normalise_row(target, source, job.size, job.weight, mean, job.epsilon)
            if job.bias:
                add_row(target, job.bias, job.size, 1.0)


class Residual(NamedTuple):
    """stream += branch * factor"""

    stream: Address  # Pointer to fp32 [tokens, width]
    branch: Address  # Pointer to the same shape
    width: int
    factor: float


@Kernel
def add_residual(job: Residual, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        at = 4 * token * job.width
        add_row(integer_at(job.stream) + at, integer_at(job.branch) + at, job.width, job.factor)


class Rotation(NamedTuple):
    """Rotary position embedding of the first `heads` heads of each row: number i pairs with number i + pairs."""

    qkv: Address  # Pointer to fp32 [tokens, width]
    angles: Address  # Pointer to fp32 [positions, cosines | sines]
    tiles: Address
    width: int
    heads: int
    head_size: int
    pairs: int


@emitted
def _rotate_head(e: Emitter, head: Value, angles: Value, pairs: Value) -> None:
    for at, kind in e.sweep(pairs):
        first, second = e.load(kind, head + at), e.load(kind, head + pairs * 4 + at)
        cosine, sine = e.load(kind, angles + at), e.load(kind, angles + pairs * 4 + at)
        e.store(first * cosine - second * sine, head + at)
        e.store(second * cosine + first * sine, head + pairs * 4 + at)


@Kernel
def rotate(job: Rotation, team: Team) -> None:
    for tile in claim(team, tile_count(job.tiles), 1):
        first, count, start, _ = tile_at(job.tiles, tile)
        for offset in range(count):
            row = integer_at(job.qkv) + 4 * (first + offset) * job.width
            angles = integer_at(job.angles) + 8 * (start + offset) * job.pairs
            for head in range(job.heads):
                _rotate_head(row + 4 * head * job.head_size, angles, job.pairs)


class Gates(NamedTuple):
    """For attention whose projection has a gate after each head's query."""

    projected: Address  # Pointer to fp32 [tokens, heads of query | gate, then keys | values]
    qkv: Address  # Pointer to the same without the gates
    attended: Address  # Pointer to fp32 [tokens, heads * size]
    heads: int
    size: int
    others: int  # numbers in the keys and values


@Kernel
def leave_out_gates(job: Gates, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        source = integer_at(job.projected) + 4 * token * (2 * job.heads * job.size + job.others)
        target = integer_at(job.qkv) + 4 * token * (job.heads * job.size + job.others)
        for head in range(job.heads + 1):
            size = job.size if head < job.heads else job.others
            copy_bytes(target + 4 * head * job.size, source + 8 * head * job.size, 4 * size)


@Kernel
def apply_gates(job: Gates, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        gates = integer_at(job.projected) + 4 * (token * (2 * job.heads * job.size + job.others) + job.size)
        for head in range(job.heads):
            attended = integer_at(job.attended) + 4 * (token * job.heads + head) * job.size
            gate_row(attended, gates + 8 * head * job.size, job.size, 0)


class Activation(NamedTuple):
    """x * sigmoid(linear * x + cubic * x^3), which is SiLU or the tanh form of GELU, times a second half if gated."""

    source: Address  # Pointer to fp32 [tokens, width], or [tokens, gate | up]
    target: Address  # Pointer to fp32 [tokens, width]
    width: int
    gated: int
    linear: float
    cubic: float


def activation_coefficients(function: Callable[[torch.Tensor], torch.Tensor]) -> tuple[float, float] | None:
    """`linear` and `cubic`, if the function is one of the two."""
    x, gelu = torch.linspace(-40, 40, 321), 2 * math.sqrt(2 / math.pi)
    known = {
        (1.0, 0.0): torch.nn.functional.silu(x),
        (gelu, gelu * 0.044715): torch.nn.functional.gelu(x, approximate="tanh"),
    }
    return next((pair for pair, y in known.items() if torch.allclose(function(x.clone()), y, atol=1e-6)), None)


@emitted
def _activate(e: Emitter, target: Value, source: Value, count: Value, up: Value, linear: Value, cubic: Value) -> None:
    for gated in e.cases(up.at_most(1), (0, 1)):
        for at, kind in e.sweep(count):
            x = e.load(kind, source + at)
            value = x / (exp(e, e.multiply_add(x * x, cubic, linear) * x * -1.0) + 1.0)
            e.store(value * e.load(kind, source + up + at) if gated else value, target + at)


_PIECE = 1024  # numbers in a task, so that threads share even one token


@Kernel
def activate(job: Activation, team: Team) -> None:
    pieces = (job.width + _PIECE - 1) // _PIECE
    for task in claim(team, team.tokens * pieces, 1):
        token, left = task // pieces, task % pieces * _PIECE
        source = integer_at(job.source) + 4 * (token * job.width * (1 + job.gated) + left)
        target = integer_at(job.target) + 4 * (token * job.width + left)
        _activate(target, source, min(_PIECE, job.width - left), 4 * job.width * job.gated, job.linear, job.cubic)


class LogitTransform(NamedTuple):
    logits: Address  # Pointer to fp32 [tokens, width]
    width: int
    divisor: float
    softcap: float  # 0 for none


@emitted
def _transform(e: Emitter, row: Value, count: Value, divisor: Value, softcap: Value) -> None:
    for at, kind in e.sweep(count):
        e.store(e.load(kind, row + at) / divisor, row + at)
        with e.when(softcap.like(0.0) < softcap):
            e.store(tanh(e, e.load(kind, row + at) / softcap) * softcap, row + at)


@Kernel
def transform_logits(job: LogitTransform, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        _transform(integer_at(job.logits) + 4 * token * job.width, job.width, job.divisor, job.softcap)
