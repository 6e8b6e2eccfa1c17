"""The commonest way to route tokens: the experts with the highest softmax, and perhaps one that all tokens share."""

import math
from typing import NamedTuple

from compute.memory import copy_bytes, float_at, integer_at, set_float, set_integer
from compute.program import Address, Kernel
from compute.rows import add_row, dot_rows, exponentiate_row, row_maximum, row_total, scale_row
from compute.team import Team, claim


class Choice(NamedTuple):
    scores: Address  # Pointer to fp32 [tokens, experts], which are overwritten
    chosen: Address  # Pointer to int64 [tokens, routed]
    shares: Address  # Pointer to fp32 [tokens, routed]
    experts: int
    routed: int
    normalised: int  # 1 if a token's shares add up to 1


@Kernel
def choose(job: Choice, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        scores, shares = (
            integer_at(job.scores) + 4 * token * job.experts,
            integer_at(job.shares) + 4 * token * job.routed,
        )
        total = exponentiate_row(scores, scores, job.experts, row_maximum(scores, job.experts), 1.0)
        for rank in range(job.routed):
            best, highest = 0, row_maximum(scores, job.experts)
            while best < job.experts - 1 and float_at(scores + 4 * best) < highest:
                best += 1
            set_integer(integer_at(job.chosen) + 8 * (token * job.routed + rank), best)
            set_float(shares + 4 * rank, float_at(scores + 4 * best) / total)
            set_float(scores + 4 * best, -1.0)
        if job.normalised:
            scale_row(shares, shares, job.routed, 1 / row_total(shares, job.routed))


class Sharing(NamedTuple):
    """y = routed + shared * sigmoid(gate)"""

    y: Address  # Pointer to fp32 [tokens, width], as are the next two
    routed: Address
    shared: Address
    x: Address  # Pointer to the same shape; may be y
    weight: Address  # fp32 [width], which gives the gates from x
    gates: Address  # Pointer to fp32 [tokens]
    width: int


@Kernel
def find_gates(job: Sharing, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        gate = dot_rows(integer_at(job.x) + 4 * token * job.width, job.weight, job.width)
        set_float(integer_at(job.gates) + 4 * token, gate)


@Kernel
def add_shared(job: Sharing, team: Team) -> None:
    for token in claim(team, team.tokens, 1):
        at, gate = 4 * token * job.width, float_at(integer_at(job.gates) + 4 * token)
        copy_bytes(integer_at(job.y) + at, integer_at(job.routed) + at, 4 * job.width)
        add_row(integer_at(job.y) + at, integer_at(job.shared) + at, job.width, 1 / (1 + math.exp(-gate)))
