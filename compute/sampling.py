"""Chooses a token from each row of logits, with no sorting and no state.

Filters apply in transformers' order: bias, penalties, temperature, top-k, top-p, min-p, typical-p.
The draw is a race: every token gets an exponential waiting time from (noise, token), divided by its
probability, and the first to arrive wins. The same noise on similar logits tends to pick the same token.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from llvmlite import ir

from compute.emit import F32, I32, I64, Emitter, Value, Variable, emitted, emitted_float
from compute.jit import helper
from compute.memory import copy_bytes, float_at, integer_at, set_float, set_integer, word_at
from compute.program import Address, Kernel, Program, as_record, job_at
from compute.rows import exponentiate_row, row_maximum
from compute.target import LANES
from compute.team import Team, claim

NOT_FINITE, NONE_ALLOWED = -1, -2  # in place of a token
MAX_TOP = 64
_SPARE_ROWS = 4  # for each candidate: its logit, weight, key and token
_ONE = 0x3F800000  # as bits


class Draw(NamedTuple):
    """One row and its settings."""

    logits: Address  # fp32 [vocabulary]
    vocabulary: int
    choosable: int  # tokens past these have no text
    top_count: int = 0  # how many of the likeliest tokens to list, up to MAX_TOP
    given: int = -1  # a token whose log-probability is wanted in place of the chosen one's
    history: Address = None  # int64 [length]: the prompt, then the reply so far
    length: int = 0
    prompt_length: int = 0
    bias_tokens: Address = None  # int64 [biases]
    bias_values: Address = None  # fp32 [biases]
    biases: int = 0
    allowed: Address = None  # a bit for each token
    noise: int = 0  # 64 random bits
    temperature: float = 0.0  # 0 for greedy
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    spare: Address = None  # fp32 [threads, _SPARE_ROWS, vocabulary]; the drawer sets this and the result
    result: Address = None


# All but the token describe the model's own logits, before any filter. `top` has `listed` tokens.
_OF_ROW = [("token", "i8"), ("log_total", "f4"), ("logprob", "f4"), ("listed", "i8")]
RESULT = np.dtype([*_OF_ROW, ("top", "i8", MAX_TOP), ("top_logprobs", "f4", MAX_TOP)])
_LOG_TOTAL, _LOGPROB, _LISTED, _TOP, _TOP_LOGPROBS = 8, 12, 16, 24, 24 + 8 * MAX_TOP


@emitted
def _first_above(e: Emitter, row: Value, start: Value, count: Value, bound: Value) -> Value:
    """The first index from `start` whose number exceeds `bound`, or `count`."""
    index = Variable(start)
    for lanes in (LANES, 1):
        with e.repeat() as leave_if:
            leave_if(count < index.value + lanes)
            values = e.load(ir.VectorType(F32, lanes), row + index.value * 4)
            leave_if((values.like(bound) < values).any())
            index.value += lanes
    return index.value


@helper
def _list_largest(row: int, count: int, wanted: int, top: int) -> int:
    """Write the indices of the largest numbers in order, the earlier first among equals. Returns how many."""
    found, index = 0, _first_above(row, 0, count, -math.inf)
    while index < count:
        found = min(found + 1, wanted)
        place = found - 1
        while place and float_at(row + 4 * integer_at(top + 8 * place - 8)) < float_at(row + 4 * index):
            set_integer(top + 8 * place, integer_at(top + 8 * place - 8))
            place -= 1
        set_integer(top + 8 * place, index)
        bound = float_at(row + 4 * integer_at(top + 8 * found - 8)) if found == wanted else -math.inf
        index = _first_above(row, index + 1, count, bound)
    return found


@emitted_float
def _from_bits(e: Emitter, bits: Value) -> Value:
    return bits.convert("trunc", I32).view(F32)


@emitted_float
def _mass(e: Emitter, keys: Value, weights: Value, count: Value, least: Value) -> Value:
    """The total weight of the tokens whose key is `least` or more; with no weights, their number."""
    total = Variable(least)
    for weighted in e.cases(weights.at_most(1), (0, 1)):

        def term(at: Value, kind: ir.VectorType, weighted: int = weighted) -> Value:
            weight = e.load(kind, weights + at) if weighted else e.constant(kind, 1.0)
            return (e.load(kind, keys + at) < least).choose(weight.like(0.0), weight)

        total.value = e.reduce(count, term)
    return total.value


@emitted
def _number_tokens(e: Emitter, tokens: Value, count: Value) -> None:
    for at, kind in e.sweep(count):
        first = (at >> 2).convert("trunc", I32)
        e.store(e.constant(ir.VectorType(I32, kind.count), list(range(kind.count))) + first, tokens + at)


@emitted
def _drop_below(e: Emitter, spare: Value, row_bytes: Value, keys: Value, count: Value, least: Value) -> Value:
    """Close up the spare rows over the candidates whose key is under `least`. Returns how many are left."""
    kept = Variable(count.like(0))
    for at, kind in e.sweep(count):
        key = e.load(kind, keys + at)
        wanted = (key < least) ^ 1
        with e.when(wanted.any()):
            for row in (spare + row_bytes * number for number in range(_SPARE_ROWS)):
                e.store_together(wanted, e.load(kind, row + at), row + kept.value * 4)
            kept.value += (
                wanted.convert("zext", ir.VectorType(I32, kind.count)).fold(Value.__add__).convert("zext", I64)
            )
    return kept.value


@helper
def _keep_mass(spare: int, row_bytes: int, keys: int, counted: int, count: int, wanted: float) -> int:
    """Keep the fewest candidates, by falling key in [0, 1], whose `counted` weights reach `wanted`."""
    # Positive floats are ordered as their bits are. A rough cut first leaves little for the bisection to read.
    high, drop = _ONE + 1, 2 << 23
    while high > drop and _mass(keys, counted, count, _from_bits(high - drop)) < wanted:
        high, drop = high - drop, drop + (1 << 23)
    low = max(high - drop, 0)
    count = _drop_below(spare, row_bytes, keys, count, _from_bits(low))
    while high - low > 1:
        middle = (low + high) // 2
        if _mass(keys, counted, count, _from_bits(middle)) >= wanted:
            low = middle
        else:
            high = middle
    return int(_drop_below(spare, row_bytes, keys, count, _from_bits(low)))


@emitted
def _typicality(
    e: Emitter, keys: Value, logits: Value, weights: Value, count: Value,
    maximum: Value, temperature: Value, total: Value,
) -> None:  # fmt: skip
    """Keys in (0, 1] that fall as a token's surprise departs from the entropy."""

    def log_weight(at: Value, kind: ir.VectorType) -> Value:
        return ((e.load(kind, logits + at) - maximum) / temperature).at_least(-1e4)

    mean = e.reduce(count, lambda at, kind: e.load(kind, weights + at) * log_weight(at, kind)) / total
    for at, kind in e.sweep(count):
        gap = log_weight(at, kind) - mean
        e.store(gap.like(1.0) / (gap.at_least(gap * -1.0) + 1.0), keys + at)


@emitted
def _handicap(
    e: Emitter, tokens: Value, uniforms: Value, bounds: Value, weights: Value, count: Value, noise: Value
) -> None:
    """Give each token a uniform u in (0, 1), and weight / u, which bounds its speed weight / -log(1 - u)."""
    for at, kind in e.sweep(count):
        bits = e.load(ir.VectorType(I32, kind.count), tokens + at)
        for key in (noise, noise >> 32):  # each round is MurmurHash3's finaliser
            bits = bits ^ key.convert("trunc", I32)
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
                bits = (bits ^ bits >> shift) * factor
            bits = bits ^ bits >> 16
        uniform = (((bits >> 1).convert("sitofp", kind) + 0.5) * 2.0**-31).at_most(1 - 2.0**-24)
        e.store(uniform, uniforms + at)
        e.store(e.load(kind, weights + at) / uniform, bounds + at)


@helper
def _race(tokens: int, weights: int, uniforms: int, bounds: int, count: int, noise: int) -> int:
    _handicap(tokens, uniforms, bounds, weights, count, noise)
    winner, best = 0, 0.0
    place = _first_above(bounds, 0, count, best)
    while place < count:
        speed = float_at(weights + 4 * place) / -math.log1p(-float_at(uniforms + 4 * place))
        if speed > best:
            winner, best = place, speed
        place = _first_above(bounds, place + 1, count, best)
    return int(word_at(tokens + 4 * winner))


@emitted
def _forbid(e: Emitter, logits: Value, count: Value, allowed: Value) -> None:
    for at, kind in e.sweep(count):
        token = at >> 2
        word = e.load(I32, allowed + (token >> 5) * 4) >> (token & 31).convert("trunc", I32)
        bits = e.constant(ir.VectorType(I32, kind.count), [1 << lane for lane in range(kind.count)]) & word
        e.store((bits.like(0) < bits).choose(e.load(kind, logits + at), -math.inf), logits + at)


@helper
def _adjust(draw: Draw, biased: int, adjusted: int) -> None:
    copy_bytes(biased, draw.logits, 4 * draw.vocabulary)
    for index in range(draw.biases):
        at = biased + 4 * integer_at(draw.bias_tokens + 8 * index)
        set_float(at, float_at(at) + float_at(draw.bias_values + 4 * index))
    copy_bytes(adjusted, biased, 4 * draw.vocabulary)
    # Reading one row and writing the other penalises a token once, however often it occurs.
    for index in range(draw.prompt_length if draw.repetition_penalty == 1 else 0, draw.length):
        at = 4 * integer_at(draw.history + 8 * index)
        logit = float_at(biased + at)
        logit = logit * draw.repetition_penalty if logit < 0 else logit / draw.repetition_penalty
        set_float(adjusted + at, logit - draw.presence_penalty if index >= draw.prompt_length else logit)
    for index in range(draw.prompt_length, draw.length):
        at = adjusted + 4 * integer_at(draw.history + 8 * index)
        set_float(at, float_at(at) - draw.frequency_penalty)
    if draw.allowed:
        _forbid(adjusted, draw.choosable, draw.allowed)


@helper
def _choose(draw: Draw, spare: int) -> int:
    count, row_bytes = draw.choosable, 4 * draw.vocabulary
    logits, weights, keys, tokens = spare, spare + row_bytes, spare + 2 * row_bytes, spare + 3 * row_bytes
    _adjust(draw, weights, logits)
    maximum = row_maximum(logits, count)
    if maximum == -math.inf:
        return NONE_ALLOWED
    if draw.temperature == 0 or maximum == math.inf:
        _list_largest(logits, count, 1, keys)
        return int(integer_at(keys))

    exponentiate_row(weights, logits, count, maximum, draw.temperature)
    _number_tokens(tokens, count)
    if 0 < draw.top_k < count:
        count = _keep_mass(spare, row_bytes, weights, 0, count, draw.top_k)
    if draw.top_p < 1:
        count = _keep_mass(spare, row_bytes, weights, weights, count, draw.top_p * _mass(weights, weights, count, 0.0))
    if draw.min_p > 0:
        count = _drop_below(spare, row_bytes, weights, count, draw.min_p)
    if draw.typical_p < 1:
        total = _mass(weights, weights, count, 0.0)
        _typicality(keys, logits, weights, count, maximum, draw.temperature, total)
        count = _keep_mass(spare, row_bytes, keys, weights, count, max(draw.typical_p * total, 1e-30))
    return _race(tokens, weights, logits, keys, count, draw.noise)


@helper
def _describe(draw: Draw) -> None:
    log_total, top = float_at(draw.result + _LOG_TOTAL), draw.result + _TOP
    token = max(integer_at(draw.result), 0) if draw.given < 0 else draw.given
    set_float(draw.result + _LOGPROB, float_at(draw.logits + 4 * token) - log_total)
    listed = _list_largest(draw.logits, draw.choosable, draw.top_count, top) if draw.top_count else 0
    set_integer(draw.result + _LISTED, listed)
    for place in range(listed):
        logit = float_at(draw.logits + 4 * integer_at(top + 8 * place))
        set_float(draw.result + _TOP_LOGPROBS + 4 * place, logit - log_total)


@Kernel
def _draw(job: Draw, team: Team) -> None:
    for worker in claim(team, team.threads, 1):
        spare = job.spare + worker * _SPARE_ROWS * 4 * job.vocabulary
        for row in range(worker, team.tokens, team.threads):
            draw = job_at(job, row)
            maximum = row_maximum(draw.logits, draw.vocabulary)
            log_total = maximum + math.log(exponentiate_row(spare, draw.logits, draw.vocabulary, maximum, 1.0))
            set_float(draw.result + _LOG_TOTAL, log_total)
            set_integer(draw.result, _choose(draw, spare) if math.isfinite(log_total) else NOT_FINITE)
            _describe(draw)


class Draws(Protocol):
    device: torch.device

    def __call__(self, draws: Sequence[Draw]) -> np.ndarray: ...


class Drawer:
    """Draws for up to `capacity` rows at once."""

    device = torch.device("cpu")  # where its logits must be

    def __init__(self, capacity: int) -> None:
        self._call, self._results = _draw.over(capacity), np.zeros(capacity, RESULT)
        self._program = Program([self._call])
        self._spare = torch.empty(0)

    def __call__(self, draws: Sequence[Draw]) -> np.ndarray:
        """A RESULT for each draw, valid until the next call."""
        if not draws:
            return self._results[:0]
        self._spare.resize_(torch.get_num_threads(), _SPARE_ROWS, draws[0].vocabulary)
        jobs = self._call.record[: len(draws)]
        jobs[:] = [as_record(draw) for draw in draws]
        jobs["spare"] = self._spare.data_ptr()
        jobs["result"] = self._results.ctypes.data + RESULT.itemsize * np.arange(len(draws))
        self._program.run(len(draws))
        return self._results[: len(draws)]
