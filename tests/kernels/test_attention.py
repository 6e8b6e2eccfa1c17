from array import array

import pytest
import torch

from compute.attention import AttentionOptions, attention
from compute.floats import FP16, FP32
from compute.kv_cache import BLOCK, Heads, KVCache
from compute.program import Pointer, Program

LENGTH = 600
CASES = {
    "plain": AttentionOptions(Heads(2, 2, 64, 64), 0.125),
    "grouped": AttentionOptions(Heads(9, 3, 16, 16), 0.25),
    "one key head for many": AttentionOptions(Heads(29, 1, 8, 8), 0.3),
    "unequal, ragged sizes": AttentionOptions(Heads(2, 1, 100, 70), 0.1),
    "window": AttentionOptions(Heads(4, 2, 32, 32), 0.2, window=37),
    "softcap": AttentionOptions(Heads(2, 2, 32, 32), 1.0, softcap=5.0),
    "sinks": AttentionOptions(Heads(3, 1, 32, 32), 0.2, window=300, sinks=torch.tensor([-1.0, 0.5, 4.0])),
}


def sizes(heads):
    return [heads.queries * heads.key_size, heads.keys * heads.key_size, heads.keys * heads.value_size]


def reference(qkv, options):
    heads = options.heads
    parts = zip(qkv.double().split(sizes(heads), 1), (heads.queries, heads.keys, heads.keys), strict=True)
    q, k, v = (p.unflatten(1, (n, -1)).repeat_interleave(heads.queries // n, 1).transpose(0, 1) for p, n in parts)
    scores = q @ k.mT * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    scores = scores.masked_fill((distance < 0) | (distance >= (options.window or len(qkv))), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(qkv), 1)], 2)
    return (scores.softmax(2)[..., : len(qkv)] @ v).transpose(0, 1).flatten(1).float()


def attend(qkv, options, cuts, float_type=FP32):
    """Feed one sequence in pieces, through shuffled blocks that start out full of NaNs."""
    count = LENGTH // BLOCK + 1
    cache, blocks = KVCache([options.heads] * 2, float_type, count), array("q", torch.randperm(count).tolist())
    cache.blocks.fill_(0xFF)
    source, target = Pointer(), Pointer()
    program = Program(attention(source, target, cache, 1, options))
    out = torch.empty(len(qkv), options.heads.queries * options.heads.value_size)
    for start, stop in zip([0, *cuts], [*cuts, len(qkv)], strict=True):
        cache.begin_step([(start, stop - start, blocks)])
        source.aim(qkv[start:stop])
        target.aim(out[start:stop])
        program.run(stop - start)
    return out


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_torch_however_the_sequence_is_cut(name):
    options = CASES[name]
    qkv = torch.randn(LENGTH, sum(sizes(options.heads)))
    whole = attend(qkv, options, [])
    torch.testing.assert_close(whole, reference(qkv, options), atol=2e-5, rtol=1e-5)
    assert attend(qkv, options, [1, 2, 5, 250, 255, 256, 257, 300, 598, 599]).equal(whole)
    narrow = attend(qkv, options, [], FP16)
    torch.testing.assert_close(narrow, whole, atol=1e-2, rtol=0)
    assert attend(qkv, options, list(range(1, LENGTH)), FP16).equal(narrow)
