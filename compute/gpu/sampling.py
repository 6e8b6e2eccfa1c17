"""The draw of `compute.sampling`, for logits on a GPU: the same filters, and the same race on the same noise.

A program takes one row, in several passes. A filter is a threshold on the weights, found by bisection.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from compute import sampling
from compute.gpu.launch import await_previous, launch
from compute.program import as_record, record_type
from compute.sampling import RESULT, Draw

_JOB = record_type(Draw)
_NOT_FINITE, _NONE_ALLOWED = tl.constexpr(sampling.NOT_FINITE), tl.constexpr(sampling.NONE_ALLOWED)
_JOB_BYTES, _RESULT_BYTES = tl.constexpr(_JOB.itemsize), tl.constexpr(RESULT.itemsize)
_OFFSETS = {name: field[1] for kind in (_JOB, RESULT) for name, field in (kind.fields or {}).items()}
_SPAN = tl.constexpr(8192)  # numbers at a time
_INFINITY = tl.constexpr(float("inf"))


@triton.constexpr_function
def _offset(name: str) -> int:
    return _OFFSETS[name]


@triton.jit
def _integer(record: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return (record + _offset(name)).to(tl.pointer_type(tl.int64))


@triton.jit
def _float(record: tl.tensor, name: tl.constexpr) -> tl.tensor:
    return (record + _offset(name)).to(tl.pointer_type(tl.float32))


@triton.jit
def _log_total(logits: tl.tensor, count: tl.tensor) -> tl.tensor:
    peaks, totals = tl.full([_SPAN], -3e38, tl.float32), tl.zeros([_SPAN], tl.float32)
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        logit = tl.load(logits + token, token < count, -_INFINITY)
        higher = tl.maximum(peaks, logit)
        peaks, totals = higher, totals * tl.exp(peaks - higher) + tl.exp(logit - higher)
    peak = tl.max(peaks)
    return peak + tl.log(tl.sum(totals * tl.exp(peaks - peak)))


@triton.jit
def _next_largest(row: tl.tensor, count: tl.tensor, bound: tl.tensor, after: tl.tensor) -> tuple:
    """The number and index that follow `bound` at `after`, in falling order with the earlier first among equals."""
    largest, places = tl.full([_SPAN], -_INFINITY, tl.float32), tl.zeros([_SPAN], tl.int32)
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        number = tl.load(row + token, token < count, -_INFINITY)
        better = (number > largest) & ((number < bound) | ((number == bound) & (token > after)))
        largest, places = tl.where(better, number, largest), tl.where(better, token, places)
    best = tl.max(largest)
    return best, tl.min(tl.where(largest == best, places, count))


@triton.jit
def _adjust(
    jobs: tl.tensor, job: tl.tensor, logits: tl.tensor, count: tl.tensor, row: tl.tensor, uses: tl.tensor
) -> None:
    """Writes the logits to `row` after bias, penalties and the grammar's mask."""
    lane = tl.arange(0, _SPAN)
    for first in range(0, count, _SPAN):
        tl.store(row + first + lane, tl.load(logits + first + lane, first + lane < count), first + lane < count)
        tl.store(uses + first + lane, 0, first + lane < count)
    tl.debug_barrier()
    biases, length = tl.load(_integer(job, "biases")), tl.load(_integer(job, "length"))
    bias_tokens = (jobs + tl.load(_integer(job, "bias_tokens"))).to(tl.pointer_type(tl.int64))
    bias_values = (jobs + tl.load(_integer(job, "bias_values"))).to(tl.pointer_type(tl.float32))
    for first in range(0, biases, _SPAN):
        token = tl.load(bias_tokens + first + lane, first + lane < biases, count)
        tl.atomic_add(row + token, tl.load(bias_values + first + lane, token < count), token < count)
    history = (jobs + tl.load(_integer(job, "history"))).to(tl.pointer_type(tl.int64))
    for first in range(0, length, _SPAN):  # the lowest bit is for the prompt, and the rest count the reply
        token = tl.load(history + first + lane, first + lane < length, count)
        in_reply = first + lane >= tl.load(_integer(job, "prompt_length"))
        tl.atomic_add(uses + token, 2, (token < count) & in_reply)
        tl.atomic_or(uses + token, 1, (token < count) & ~in_reply)
    tl.debug_barrier()

    repetition, masked = tl.load(_float(job, "repetition_penalty")), tl.load(_integer(job, "allowed"))
    presence, frequency = tl.load(_float(job, "presence_penalty")), tl.load(_float(job, "frequency_penalty"))
    allowed = (jobs + masked).to(tl.pointer_type(tl.int32))
    for first in range(0, count, _SPAN):
        token = first + lane
        logit = tl.load(row + token, token < count, cache_modifier=".cg")
        used = tl.load(uses + token, token < count, cache_modifier=".cg")
        logit = tl.where(used == 0, logit, tl.where(logit < 0, logit * repetition, logit / repetition))
        logit -= tl.where(used > 1, presence + frequency * (used >> 1), 0.0)
        word = tl.load(allowed + (token >> 5), (token < count) & (masked > 0), -1)
        tl.store(row + token, tl.where((word >> (token & 31)) & 1 == 1, logit, -_INFINITY), token < count)
    tl.debug_barrier()


@triton.jit
def _part(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, cut: tl.tensor) -> tuple:
    """The weight of the tokens whose key is `cut` or more, or with no weights their number; the least such key;
    and the greatest other one."""
    mass, below = tl.zeros([_SPAN], tl.float32), tl.zeros([_SPAN], tl.float32)
    above = below + 1
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        key = tl.load(keys + token, token < count, -1.0)
        if weights is None:
            mass += tl.where(key >= cut, 1.0, 0.0)
        else:
            mass += tl.where(key >= cut, tl.load(weights + token, token < count), 0.0)
        above, below = (
            tl.where(key >= cut, tl.minimum(above, key), above),
            tl.where(key < cut, tl.maximum(below, key), below),
        )
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _threshold(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, least: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The highest cut in [least, 1] whose part has the `wanted` weight. Floats are ordered as their bits are."""
    low, high = least, tl.full([], 1.0, tl.float32)
    while low < high:
        middle = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) // 2
        mass, above, below = _part(keys, weights, count, middle.to(tl.float32, bitcast=True))
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _typicality(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, least: tl.tensor, total: tl.tensor) -> None:
    """Keys in (0, 1] that fall as a token's surprise departs from the entropy; or -1 for a weight under `least`."""
    terms = tl.zeros([_SPAN], tl.float32)
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        weight = tl.load(weights + token, token < count, 0.0)
        terms += tl.where(weight >= least, weight * tl.log(tl.maximum(weight, 1e-37)), 0.0)
    mean = tl.sum(terms) / total
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        weight = tl.load(weights + token, token < count, 0.0)
        key = 1 / (tl.abs(tl.log(tl.maximum(weight, 1e-37)) - mean) + 1)
        tl.store(keys + token, tl.where(weight >= least, key, -1.0), token < count)
    tl.debug_barrier()


@triton.jit
def _stirred(bits: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits ^= key.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _race(keys: tl.tensor, weights: tl.tensor, count: tl.tensor, least: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Overwrites the weights with speeds."""
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        bits = _stirred(_stirred(token.to(tl.uint32), noise), noise >> 32)
        uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
        # The winner's uniform is tiny, and 1 - uniform would lose most of it.
        wait = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
        running = tl.load(keys + token, token < count, -1.0) >= least
        tl.store(weights + token, tl.where(running, tl.load(weights + token, token < count) / wait, 0.0), token < count)
    tl.debug_barrier()
    return _next_largest(weights, count, _INFINITY, -1)[1]


@triton.jit
def _sample(
    job: tl.tensor, logits: tl.tensor, count: tl.tensor, peak: tl.tensor, weights: tl.tensor, spare: tl.tensor
) -> tl.tensor:
    temperature = tl.load(_float(job, "temperature"))
    for first in range(0, count, _SPAN):
        token = first + tl.arange(0, _SPAN)
        logit = tl.load(logits + token, token < count, -_INFINITY)
        tl.store(weights + token, tl.exp((logit - peak) / temperature), token < count)
    tl.debug_barrier()
    top_k, top_p = tl.load(_integer(job, "top_k")), tl.load(_float(job, "top_p"))
    least, keys, typical_p = tl.zeros([], tl.float32), weights, tl.load(_float(job, "typical_p"))
    if (top_k > 0) & (top_k < count):
        least = _threshold(weights, None, count, least, top_k.to(tl.float32))
    if top_p < 1:
        least = _threshold(weights, weights, count, least, top_p * _part(weights, weights, count, least)[0])
    least = tl.maximum(least, tl.load(_float(job, "min_p")))
    if typical_p < 1:
        total, keys = _part(weights, weights, count, least)[0], spare
        _typicality(keys, weights, count, least, total)
        least = _threshold(keys, weights, count, tl.zeros([], tl.float32), tl.maximum(typical_p * total, 1e-30))
    return _race(keys, weights, count, least, tl.load(_integer(job, "noise")))


@triton.jit
def _draw(jobs: tl.tensor, spare: tl.tensor, results: tl.tensor, width: tl.tensor, CHAINED: tl.constexpr) -> None:
    await_previous(CHAINED)
    job, result = jobs + tl.program_id(0) * _JOB_BYTES, results + tl.program_id(0) * _RESULT_BYTES
    logits, count = (
        tl.load(_integer(job, "logits")).to(tl.pointer_type(tl.float32)),
        tl.load(_integer(job, "choosable")),
    )
    count, adjusted = count.to(tl.int32), spare + tl.program_id(0).to(tl.int64) * 2 * width
    log_total = _log_total(logits, tl.load(_integer(job, "vocabulary")).to(tl.int32))

    scores = logits
    if tl.load(_integer(job, "biases")) + tl.load(_integer(job, "length")) + tl.load(_integer(job, "allowed")) > 0:
        _adjust(jobs, job, logits, count, adjusted, (adjusted + width).to(tl.pointer_type(tl.int32)))
        scores = adjusted
    peak, token = _next_largest(scores, count, _INFINITY, -1)
    if (tl.load(_float(job, "temperature")) > 0) & (tl.abs(peak) < _INFINITY):
        token = _sample(job, scores, count, peak, adjusted + width, adjusted)
    token = tl.where(tl.abs(log_total) < _INFINITY, tl.where(peak > -_INFINITY, token, _NONE_ALLOWED), _NOT_FINITE)
    given = tl.load(_integer(job, "given"))
    tl.store(_integer(result, "token"), token)
    tl.store(_float(result, "log_total"), log_total)
    tl.store(_float(result, "logprob"), tl.load(logits + tl.where(given < 0, tl.maximum(token, 0), given)) - log_total)

    bound, after, listed = tl.full([], _INFINITY, tl.float32), tl.full([], -1, tl.int32), 0
    for place in range(tl.load(_integer(job, "top_count"))):
        bound, after = _next_largest(logits, count, bound, after)
        tl.store(_integer(result, "top") + place, after)
        tl.store(_float(result, "top_logprobs") + place, bound - log_total)
        listed += (bound > -_INFINITY).to(tl.int32)
    tl.store(_integer(result, "listed"), listed)


class GpuDrawer:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, draws: Sequence[Draw]) -> np.ndarray:
        """A RESULT for each draw. Its logits are on the device, and all else that it points at is not."""
        # With a row to spare there is always a copy, which waits for the step.
        results = torch.empty(len(draws) + 1, RESULT.itemsize, dtype=torch.uint8, device=self.device)
        if draws:
            jobs = torch.frombuffer(_with_attachments(draws), dtype=torch.uint8).to(self.device, non_blocking=True)
            spare = torch.empty(len(draws), 2, draws[0].vocabulary, device=self.device)
            launch(_draw, (len(draws),), jobs, spare, results, draws[0].vocabulary, num_warps=32)
        return results.cpu().numpy().reshape(-1).view(RESULT)[:-1]


def _with_attachments(draws: Sequence[Draw]) -> bytearray:
    """The draws' records, then what they point at. Addresses become offsets from the start."""
    jobs = np.array([as_record(draw) for draw in draws], _JOB)
    jobs["length"] *= (
        (jobs["repetition_penalty"] != 1) | (jobs["presence_penalty"] != 0) | (jobs["frequency_penalty"] != 0)
    )
    sizes = {
        "history": 8 * jobs["length"],
        "bias_tokens": 8 * jobs["biases"],
        "bias_values": 4 * jobs["biases"],
        "allowed": (jobs["allowed"] != 0) * ((jobs["choosable"] + 31) // 32 * 4),
    }
    whole = bytearray(jobs.nbytes)
    for name, size in sizes.items():
        for row in size.nonzero()[0]:
            content = ctypes.string_at(int(jobs[name][row]), int(size[row]))
            jobs[name][row] = len(whole)
            whole += content + bytes(-len(content) % 8)
    whole[: jobs.nbytes] = jobs.tobytes()
    return whole
