"""Turns on each GPU fast path that passes its check. One that fails gives way, with a line in the log."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from compute.gpu.kv_cache import GpuCache, fits_kernels
from compute.gpu.launch import choose_cache_folder
from compute.gpu.matrix import GpuMatrix
from compute.gpu.product import grouped_product, product
from compute.gpu.sampling import GpuDrawer
from compute.kv_cache import BLOCK
from engine.runners import packed
from engine.runners.gpu.checks import RunnerCheck, check_drawer, check_products
from engine.runners.gpu.fused import GpuFusedRunner
from engine.runners.gpu.graphed import GraphedRunner
from engine.runners.gpu.packed import GpuPackedRunner
from engine.runners.packed import UnsupportedError
from engine.runners.probe import Findings, RunnerSizes, use_attention
from engine.sequence import Sequence, Work
from loaders.errors import LoadError, first_line
from loaders.stored import StoredMatrix
from loaders.tiers import LoadedModel

log = logging.getLogger("tierserve")
Result = TypeVar("Result")


class FastPaths:
    def __init__(self, model: LoadedModel, findings: Findings) -> None:
        """Puts our product in the plain one's place."""
        assert model.gpu
        self._model, self._gpu, self._findings = model, model.gpu, findings
        choose_cache_folder()
        self._steady_products = self._tried("Triton products", partial(check_products, self._gpu))
        if self._steady_products is not None:
            self._gpu.multiply_by(product)
        possible = self._steady_products is not None and bool(findings.attention)
        self.can_page_attention = possible and bool(self._tried("paged attention", self._heads_fit))

    def _heads_fit(self) -> bool:
        if not all(map(fits_kernels, self._findings.heads)):
            raise UnsupportedError("its heads are too large for our kernel")
        return True

    def drawer(self) -> GpuDrawer | None:
        def checked() -> GpuDrawer:
            check_drawer(drawer := GpuDrawer(self._gpu.home), self._model.shape.vocabulary)
            return drawer

        return None if self._steady_products is None else self._tried("sampling on the GPU", checked)

    def runner(self, sizes: RunnerSizes) -> GraphedRunner | None:
        findings, gpu, module = self._findings, self._gpu, self._gpu.module
        if not (self.can_page_attention and findings.attention):
            return None
        use_attention(module, findings.usual_attention)
        self._model.adapters.select([(None, 1, 1)])  # the model itself may be one
        check = RunnerCheck(module, sizes.context, self._model.token_count)
        use_attention(module, packed.NAME)
        heads, devices = findings.heads, list(map(gpu.device_of, findings.attending))
        given = gpu, GpuCache(heads, devices, gpu.dtype, sizes.blocks, sizes.context), self._model.adapters
        makers: dict[str, Callable[[], GraphedRunner]] = {
            "packed": partial(GpuPackedRunner, findings.attention, *given)
        }
        if findings.anatomy:
            makers = {"fused": partial(GpuFusedRunner, findings.anatomy, *given)} | makers

        def checked(make: Callable[[], GraphedRunner], *, graphs: bool = False) -> GraphedRunner:
            runner = make()
            if graphs:
                runner.record_graphs(sizes.max_rows)
            steady = check(runner) and bool(self._steady_products)
            ours = runner.name == "fused" and findings.anatomy is not None and findings.anatomy.wholly_ours
            runner.invariant = steady and ours
            return runner

        for name, make in makers.items():
            if runner := self._tried(name, partial(checked, make)):
                if self._group_experts() and not self._tried("grouped experts", partial(checked, make)):
                    module.set_experts_implementation("eager")
                if gpu.home.type == "cuda" and len(gpu.gpus) == 1 and not gpu.paging:
                    runner = self._tried("CUDA graphs", partial(checked, make, graphs=True)) or runner
                if gpu.home.type != "cuda" or gpu.paging or self._tried(name, partial(_warms_up, runner, sizes)):
                    return runner
        return None

    def _group_experts(self) -> bool:
        """Where every expert is resident, one kernel takes all of a layer's and nothing waits for the routing."""
        gpu, stacks = self._gpu, defaultdict[StoredMatrix, list[StoredMatrix]](list)
        for stored, first in gpu.weights.stacks.items():
            stacks[first].append(stored)
        stacked = {first: GpuMatrix.stacked([gpu.matrices[stored] for stored in own]) for first, own in stacks.items()}
        if not (stacked and all(stack.whole for stack in stacked.values())):
            return False
        if not gpu.module._can_set_experts_implementation():
            return False
        gpu.weights.grouped_products = {first: partial(grouped_product, stack) for first, stack in stacked.items()}
        gpu.module.set_experts_implementation("grouped_mm")
        return True

    def _tried(self, name: str, attempt: Callable[[], Result]) -> Result | None:
        try:
            return attempt()
        except (LoadError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the compiler's, the driver's or the model's
            self._findings.passed_over[name] = first_line(error)
            log.warning("Doing without the GPU's fast path %r: %s", name, first_line(error))
            log.debug("It failed here", exc_info=True)
            return None


def _warms_up(runner: GraphedRunner, sizes: RunnerSizes) -> bool:
    """A step of each size, so that no request waits for a kernel to be compiled."""
    for power in range(min(sizes.max_tokens, sizes.context).bit_length()):
        sequence = Sequence([0] * (count := 1 << power))
        sequence.blocks = array("q", range(-(-count // BLOCK)))
        runner.run([Work(sequence, 0, count, min(count, sizes.max_rows))])
    return True
