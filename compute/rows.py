"""Arithmetic on one row of fp32 numbers, of any length, for kernels to share."""

import math

from llvmlite import ir

from compute.emit import F32, Emitter, Value, emitted, emitted_float
from compute.floats import exp


@emitted
def scale_row(e: Emitter, target: Value, source: Value, count: Value, factor: Value) -> None:
    for at, kind in e.sweep(count):
        e.store(e.load(kind, source + at) * factor, target + at)


@emitted
def add_row(e: Emitter, target: Value, source: Value, count: Value, factor: Value) -> None:
    """target += source * factor"""
    for at, kind in e.sweep(count):
        e.store(e.load(kind, target + at) + e.load(kind, source + at) * factor, target + at)


@emitted
def gate_row(e: Emitter, row: Value, gates: Value, count: Value, silu: Value) -> None:
    """row *= sigmoid(gates), or with `silu` 1, their SiLU."""
    for is_silu in e.cases(silu, (0, 1)):
        for at, kind in e.sweep(count):
            gate, x = e.load(kind, gates + at), e.load(kind, row + at)
            e.store((x * gate if is_silu else x) / (exp(e, gate * -1.0) + 1.0), row + at)


@emitted_float
def row_maximum(e: Emitter, row: Value, count: Value) -> Value:
    return e.reduce(count, lambda at, kind: e.load(kind, row + at), Value.at_least, -math.inf)


@emitted_float
def row_total(e: Emitter, row: Value, count: Value) -> Value:
    return e.reduce(count, lambda at, kind: e.load(kind, row + at))


@emitted_float
def exponentiate_row(
    e: Emitter, target: Value, logits: Value, count: Value, maximum: Value, temperature: Value
) -> Value:
    """Write unnormalised probabilities, the largest being 1, and return their total."""

    def term(at: Value, kind: ir.VectorType) -> Value:
        weights = exp(e, (e.load(kind, logits + at) - maximum) / temperature)
        e.store(weights, target + at)
        return weights

    return e.reduce(count, term)


@emitted_float
def dot_rows(e: Emitter, first: Value, second: Value, count: Value) -> Value:
    return e.reduce(count, lambda at, kind: e.load(kind, first + at) * e.load(kind, second + at))


@emitted
def normalise_row(
    e: Emitter, target: Value, source: Value, count: Value, weight: Value, mean: Value, epsilon: Value
) -> None:
    """Root-mean-square normalisation about `mean`, which is 0 for an RMS norm."""

    def square(at: Value, kind: ir.VectorType) -> Value:
        centred = e.load(kind, source + at) - mean
        return centred * centred

    variance = e.reduce(count, square) / count.convert("sitofp", F32)
    factor = variance.like(1.0) / e.call("llvm.sqrt.f32", F32, variance + epsilon)
    for at, kind in e.sweep(count):
        e.store((e.load(kind, source + at) - mean) * factor * e.load(kind, weight + at), target + at)
