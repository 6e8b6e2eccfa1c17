"""Vectors of the float types that checkpoints and the KV cache store, widened to fp32 in registers."""

import platform

import torch
from llvmlite import ir

from compute.emit import F32, I16, I32, Emitter, Value
from compute.target import FEATURES, LANES

FP32, FP16, BF16 = range(3)
FLOAT_TYPES = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
FLOAT_BYTES = (4, 2, 2)  # by float type

# Without these, LLVM would convert fp16 through a library function that Numba does not link.
_HAS_FP16 = "f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")
_FP16_RESCALE = 2.0**112  # moves an exponent from fp16's bias to fp32's
_FP16_MAX = 65504.0


def load_floats(e: Emitter, float_type: int, address: Value, lanes: int = LANES) -> Value:
    floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    if float_type == FP32:
        return e.load(floats, address)
    if float_type == FP16 and _HAS_FP16:
        return e.load(ir.VectorType(ir.HalfType(), lanes), address).convert("fpext", floats)
    bits = e.load(ir.VectorType(I16, lanes), address).convert("zext", words)
    if float_type == BF16:
        return (bits << 16).view(floats)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.view(floats) * _FP16_RESCALE).view(words)
    return ((magnitude < 0x7C00 << 13).choose(finite, magnitude | 0x7F800000) | (bits & 0x8000) << 16).view(floats)


def widen_half(words: Value, half: int) -> Value:
    """The first or second bf16 of each word: one shift or one mask."""
    return (words & -0x10000 if half else words << 16).view(ir.VectorType(F32, words.kind.count))


def narrow(values: Value, float_type: int) -> Value:
    """The vector as fp32 or fp16 is stored. Values beyond fp16's range become its largest."""
    if float_type == FP32:
        return values
    lanes = values.kind.count
    values = values.at_most(_FP16_MAX).at_least(-_FP16_MAX)
    if _HAS_FP16:
        return values.convert("fptrunc", ir.VectorType(ir.HalfType(), lanes))
    bits = (values * (1 / _FP16_RESCALE)).view(ir.VectorType(I32, lanes))
    return (((bits & 0x7FFFFFFF) + 0x1000) >> 13 | (bits >> 16) & 0x8000).convert("trunc", ir.VectorType(I16, lanes))


def exp(e: Emitter, x: Value) -> Value:
    """e to the x, within 2e-7 of its value. It is exactly 1 at 0, and exactly 0 below -87."""
    rounder = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
    shifted = e.multiply_add(x.at_least(-87.0).at_most(88.0), 1.4426950408889634, rounder)
    twos = shifted - rounder
    # x - twos * ln 2, with ln 2 in two parts so that the first product is exact.
    rest = e.multiply_add(twos, -1.42860682e-6, e.multiply_add(twos, -0.693145751953125, x.at_most(88.0)))
    series = rest.like(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = e.multiply_add(series, rest, coefficient)
    power = ((shifted.view(ir.VectorType(I32, x.kind.count)) + 127) << 23).view(x.kind)
    return (x < -87.0).choose(x.like(0.0), series * power)


def tanh(e: Emitter, x: Value) -> Value:
    # Near 0 the usual formula cancels, so a short series takes over.
    square = x * x
    series = e.multiply_add(e.multiply_add(e.multiply_add(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1.0)
    return (square < 0.04).choose(x * series, x.like(1.0) - x.like(2.0) / (exp(e, x * 2.0) + 1.0))
