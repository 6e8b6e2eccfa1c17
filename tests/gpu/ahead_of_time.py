"""Compiles each kernel to machine code for the compute capability given, at Llama-3-8B's sizes, and runs none."""

import sys
from array import array
from functools import partialmethod
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from compute.gpu import launch

CAPABILITY = int(sys.argv[1])
SHARED_BYTES = 227 << 10 if CAPABILITY >= 90 else 99 << 10  # the least of the cards of that generation
launch.card = lambda device: launch.Card(CAPABILITY >= 90, 132, SHARED_BYTES)


def compile_only(kernel, *arguments, run, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_BYTES, (compiled.name, compiled.metadata.shared)
    print(compiled.name, compiled.metadata.shared)


def main():
    from compute.attention import AttentionOptions
    from compute.gpu import attention, kv_cache, layer_parts, matrix, product, sampling
    from compute.kv_cache import Heads
    from compute.sampling import Draw
    from engine.runners.anatomy import Normaliser

    target = GPUTarget("cuda", CAPABILITY, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    triton.JITFunction.run = partialmethod(compile_only, run=triton.JITFunction.run)

    cpu, x, sums = torch.device("cpu"), torch.empty(150, 4096, dtype=torch.bfloat16), torch.empty(4, 150, 6144)
    for slab in (matrix.Slab(x[:128]), matrix.Slab(x[:128].char(), torch.empty(128))):
        own = matrix.GpuMatrix(128, 4096, cpu, x.dtype, [slab])
        for tokens in (1, 150):
            product.split_sums(own, x[:tokens])
    product.grouped_product(own, x[:8], torch.zeros(8, dtype=torch.int32))
    layer_parts.normalise(sums, Normaliser(torch.empty(4096), None, False, 1e-5), x, x.float())
    layer_parts.activate(sums, 1.0, 0.0, x[:, :3072])
    options = AttentionOptions(Heads(32, 8, 128, 128), 0.1)
    cache = kv_cache.GpuCache([options.heads], [cpu], x.dtype, 10, 8192)
    for tokens in (1, 150):
        cache.begin_step([(0, tokens, array("q", range(10)))])
        attention.attention(sums[:, :tokens], torch.empty(150, 128), cache.table([0] * tokens, []), cache, 0, options)
    sampling.GpuDrawer(cpu)([Draw(sums, 4096, 4096)])


if __name__ == "__main__":
    main()
