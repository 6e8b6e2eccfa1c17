import random
import subprocess
import sys
from array import array

import pytest
import torch

from compute.attention import AttentionOptions
from compute.gpu.attention import attention
from compute.gpu.kv_cache import GpuCache
from compute.gpu.layer_parts import activate, normalise
from compute.gpu.matrix import GpuMatrix, Slab, quantised
from compute.gpu.product import grouped_product, product, split_sums
from compute.gpu.sampling import GpuDrawer
from compute.kv_cache import BLOCK, Heads
from compute.sampling import Draw, Drawer
from engine.runners.anatomy import Normaliser
from tests.gpu.cards import DEVICE, DTYPE, REAL
from tests.kernels.test_attention import CASES, reference, sizes


def random_matrix(outputs, inputs, int8):
    """With the numbers that it stands for."""
    weights = torch.randn(outputs, inputs, device=DEVICE).to(DTYPE)
    slab = Slab(*quantised(weights)) if int8 else Slab(weights)
    numbers = slab.values.float() * (slab.scales[:, None] / 127 if int8 else 1)
    assert (numbers - weights).norm() < 0.02 * numbers.norm()
    return GpuMatrix(outputs, inputs, DEVICE, DTYPE, [slab]), numbers


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("shape", [(64, 1024), (130, 72), (7, 1100), *([(4096, 14336)] if REAL else [])])
def test_products_match_torch_and_do_not_depend_on_the_batch(shape, int8):
    (matrix, numbers), bias = random_matrix(*shape, int8), torch.randn(shape[0], device=DEVICE)
    x = torch.randn(150, shape[1], device=DEVICE).to(DTYPE)
    whole, expected = split_sums(matrix, x, bias), x.float() @ numbers.T
    torch.testing.assert_close(whole.sum(0), expected + bias, atol=1e-2, rtol=1e-4)
    for tokens in (1, 9, 17, 33, 65):
        torch.testing.assert_close(
            split_sums(matrix, x[:tokens], bias), whole[:, :tokens], atol=0 if REAL else 1e-3, rtol=0
        )
    assert (matrix.plain_product(x) - expected).norm() < 0.03 * expected.norm()
    assert product(matrix, x[:0]).shape == matrix.plain_product(x[:0]).shape == (0, shape[0])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("counts", [[0, 1, 0, 0, 1], [40, 0, 3, 17, 0], [300, 2, 0]])
def test_each_group_of_tokens_meets_its_own_matrix(counts, int8):
    stack, numbers = random_matrix(len(counts) * 70, 96, int8)
    x, ends = torch.randn(sum(counts), 96, device=DEVICE).to(DTYPE), torch.tensor(counts, device=DEVICE).cumsum(0)
    expected = torch.cat([own.float() @ m.T for own, m in zip(x.split(counts), numbers.split(70), strict=True)])
    torch.testing.assert_close(grouped_product(stack, x, ends.int()), expected, atol=1e-3, rtol=1e-4)


def test_norms_and_activations_match_torch():
    sums, stream = torch.randn(3, 5, 72, device=DEVICE), torch.randn(5, 72, device=DEVICE)
    weight, bias, total = torch.randn(72, device=DEVICE), torch.randn(72, device=DEVICE), sums.sum(0)
    added = stream + 0.5 * total
    found = normalise(sums, Normaliser(weight, bias, True, 1e-5), torch.empty_like(stream), stream, 0.5)
    torch.testing.assert_close((stream, found), (added, torch.layer_norm(added, [72], weight, bias)))
    found = normalise(sums, Normaliser(weight[:18], None, False, 1e-5), torch.empty_like(stream))
    torch.testing.assert_close(found, torch.rms_norm(total.view(5, 4, 18), [18], weight[:18], 1e-5).flatten(1))
    gate, up = total.chunk(2, 1)
    torch.testing.assert_close(activate(sums, 1.0, 0.0, gate.clone()), torch.nn.functional.silu(gate) * up)


def attend(qkv, options, cuts):
    """Feed one sequence in pieces, through shuffled blocks that start out full of NaNs."""
    count = len(qkv) // BLOCK + 1
    cache = GpuCache([options.heads] * 2, [DEVICE] * 2, DTYPE, count, len(qkv))
    cache.layers[1].fill_(torch.nan)
    blocks, pieces = array("q", torch.randperm(count).tolist()), []
    for start, stop in zip([0, *cuts], [*cuts, len(qkv)], strict=True):
        cache.begin_step([(start, stop - start, blocks)])
        table = cache.table([0] * (stop - start), [])
        table = table._replace(numbers=table.numbers.to(DEVICE))
        pieces.append(attention(qkv[None, start:stop].to(DEVICE), None, table, cache, 1, options))
    return torch.cat(pieces).float().cpu()


_LARGE = {f"heads of {size}": AttentionOptions(Heads(8, 2, size, size), size**-0.5) for size in (128, 256)}


@pytest.mark.parametrize("name", [*CASES, *(_LARGE if REAL else ())])
def test_attention_matches_torch_however_the_sequence_is_cut(name):
    options, length = (CASES | _LARGE)[name], 1500 if REAL else 70 if name == "one key head for many" else 200
    qkv = torch.randn(length, sum(sizes(options.heads))).to(DTYPE).float()
    expected = reference(qkv, options)
    if options.sinks is not None:
        options = AttentionOptions(**vars(options) | {"sinks": options.sinks.to(DEVICE)})
    whole, cut = attend(qkv, options, []), attend(qkv, options, [1, 60, 66, length - 2, length - 1])
    torch.testing.assert_close(whole, expected, atol=3e-2 if REAL else 4e-3, rtol=0)
    torch.testing.assert_close(cut, whole, atol=0 if REAL else 2e-3, rtol=0)


_HISTORY = {"history": torch.tensor([5, 9, 9, 30, 30, 30, 7]), "length": 7, "prompt_length": 3}
_BIAS = {"bias_tokens": torch.tensor([7, 100]), "bias_values": torch.tensor([4.0, 6.0]), "biases": 2}
_SETTINGS = [
    {"temperature": 0.0, "top_count": 5, "given": 11},
    {"temperature": 0.0, "repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.4, **_HISTORY},
    {},
    {"top_k": 7, **_BIAS},
    {"top_p": 0.6},
    {"top_p": 1e-9},
    {"min_p": 0.1},
    {"typical_p": 0.5},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.8, "repetition_penalty": 2.0, **_HISTORY},
    {"allowed": torch.randint(256, (2048,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))},
    {"allowed": torch.zeros(2048, dtype=torch.uint8)},
]


def test_the_gpu_draws_what_the_cpu_draws():
    settings, noises = _SETTINGS * (30 if REAL else 3), random.Random(0)
    logits = torch.randn(len(settings), 9001) * 2
    logits[:, _HISTORY["history"]] += 6
    logits[-3, 77], logits[-4, 8999] = torch.nan, torch.inf
    settings = [{"temperature": 0.8, "noise": noises.getrandbits(64) - (1 << 63)} | own for own in settings]
    found, expected = (
        drawer([Draw(row, 9001, 8990, **own) for row, own in zip(logits.to(drawer.device), settings, strict=True)])
        for drawer in (GpuDrawer(DEVICE), Drawer(len(settings)))
    )
    assert found["token"].tolist() == expected["token"].tolist()
    for ours, theirs in zip(found[expected["token"] >= 0], expected[expected["token"] >= 0], strict=True):
        assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=1e-4)
        assert ours["top"][: ours["listed"]].tolist() == theirs["top"][: theirs["listed"]].tolist()
        assert ours["top_logprobs"][: ours["listed"]] == pytest.approx(
            theirs["top_logprobs"][: ours["listed"]], abs=1e-4
        )


@pytest.mark.skipif(REAL, reason="the other tests compile them for this card")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_ahead_of_time(capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", str(capability)]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    kernels = {line.split()[0] for line in compiled.stdout.splitlines()}
    assert kernels == {"_multiply", "_normalise", "_activate", "_store", "_attend", "_merge_parts", "_draw"}
