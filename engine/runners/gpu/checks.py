"""Start-up checks of each GPU fast path against the plain one, on this card and this model."""

from array import array
from collections.abc import Callable
from typing import Any

import torch

from compute.gpu.matrix import GpuMatrix, Slab
from compute.gpu.product import product
from compute.gpu.sampling import GpuDrawer
from compute.kv_cache import BLOCK
from compute.sampling import Draw
from engine.runners.packed import UnsupportedError
from engine.runners.runner import Runner
from engine.sequence import Sequence, Work
from loaders.gpu_tier import GpuModel

_LENGTH, _ROWS = 150, 8  # tokens, past the largest graph and the first segment of keys; and those compared


def check_products(model: GpuModel) -> bool:
    """One matrix of each kind, at each tile size. Returns whether a token had the same bits in all of them."""
    kinds = {(m.outputs, m.inputs, m.device, m.whole and m.whole.values.dtype): m for m in model.matrices.values()}
    return all([_check_product(matrix) for matrix in kinds.values()])  # noqa: C419


def _check_product(matrix: GpuMatrix) -> bool:
    x = torch.randn(130, matrix.inputs, generator=torch.Generator().manual_seed(0)).to(matrix.device, matrix.dtype)
    whole, top = product(matrix, x), 0
    pieces = [product(matrix, x[:tokens]) for tokens in (1, 17, 33, 65)]
    for slab in matrix.slabs():
        rows = slice(0, len(slab.values), len(slab.values) // 256 + 1)
        expected = x.float() @ _numbers(slab, rows).T
        for found in (whole, *pieces):
            _require_close(found[:, top:][:, rows], expected[: len(found)], 1e-3)
        top += len(slab.values)
    return all(piece.equal(whole[: len(piece)]) for piece in pieces)


def _numbers(slab: Slab, rows: slice) -> torch.Tensor:
    return slab.values[rows].float() * (1 if slab.scales is None else slab.scales[rows, None] / 127)


def check_drawer(drawer: GpuDrawer, vocabulary: int) -> None:
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)).to(drawer.device)
    [best, second, *others], row = logits.topk(min(5, vocabulary)).indices.tolist(), (logits, vocabulary, vocabulary)
    draws = [Draw(*row, top_count=2), Draw(*row, history=torch.tensor([best]), length=1, presence_penalty=9.0)]
    draws += [Draw(*row, noise=noise << 20, temperature=1.0, top_k=5) for noise in range(14)]
    results = drawer(draws)
    greedy, penalised, *sampled = results["token"].tolist()
    right = [greedy, penalised] == results["top"][0, :2].tolist() == [best, second]
    if not (right and len(set(sampled)) > 1 and set(sampled) <= {best, second, *others}):
        raise UnsupportedError("it draws the wrong tokens")
    _require_close(torch.tensor([results["logprob"][0]]), logits.log_softmax(0)[best, None].cpu(), 1e-3)


class RunnerCheck:
    def __init__(self, module: Any, context: int, vocabulary: int) -> None:
        """The module must be set to its usual attention."""
        length = min(_LENGTH, context)
        tokens = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
        self._tokens, self._rows = tokens[0].tolist(), min(_ROWS, length - 1)
        self._expected = module(input_ids=tokens.to(module.device), use_cache=False).logits[0, -self._rows :].clone()

    def __call__(self, runner: Runner) -> bool:
        """Returns whether the logits had the same bits in a decode as in a prefill."""
        sequence, length, rows = Sequence(self._tokens), len(self._tokens), self._rows
        sequence.blocks = array("q", reversed(range(-(-length // BLOCK))))
        runner.run([Work(sequence, 0, length - rows, 0)])
        decoded = runner.run([Work(sequence, length - rows, length, rows)]).clone()
        prefilled = runner.run([Work(sequence, 0, length, rows)])
        for found in (decoded, prefilled):
            # By the middle row, since rounding can send a token to another expert.
            _require_close(found, self._expected, 0.1, torch.median)
        return decoded.equal(prefilled)


def _require_close(
    found: torch.Tensor,
    expected: torch.Tensor,
    tolerance: float,
    judge: Callable[[torch.Tensor], torch.Tensor] = torch.max,
) -> None:
    errors = (found - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-20)
    if not (error := float(judge(errors))) <= tolerance:
        raise UnsupportedError(f"its results come out {error:.1e} away from the plain path's")
