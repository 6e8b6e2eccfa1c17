"""Places a probed model on its GPUs, and divides what is left of them between a step and the KV cache."""

import logging
from collections import Counter

import torch

from compute.kv_cache import BLOCK
from compute.sampling import Drawer, Draws
from configs.settings import Settings
from engine.runners.general import GeneralRunner
from engine.runners.probe import Findings, RunnerSizes, use_attention
from engine.runners.runner import Runner
from engine.sequence import Sequence, Work
from loaders.errors import CapacityError, first_line
from loaders.plan import LEAST_STEP, gpu_room, logit_rows
from loaders.tiers import LoadedModel

log = logging.getLogger("tierserve")
_STEP = 2048  # tokens, where memory allows
_LOGIT_COPIES = 5  # a pass's own, a graph's two, and the drawer's two
_ANGLE_COPIES = 4  # of the rotary table: two kinds, and two more while one is built
_MARGIN = 256 << 20  # for kernels, graphs and fragments


class GpuSetup:
    def __init__(
        self, settings: Settings, model: LoadedModel, findings: Findings, beside: "GpuSetup | None" = None
    ) -> None:
        assert model.gpu
        self._settings, self._model, self._gpu, self._findings = settings, model, model.gpu, findings
        self._gpu.place(beside._gpu if beside else None)
        self._fast = None
        try:
            if not all(gpu.has_triton for gpu in self._gpu.gpus):
                raise ImportError("they need an NVIDIA card of compute capability 8.0")
            from engine.runners.gpu.choice import FastPaths
        except ImportError as error:  # or Triton is missing, or too old for our kernels
            findings.passed_over["Triton products"] = first_line(error)
            log.warning("The GPU's fast paths are off: %s", first_line(error))
        else:
            self._fast = FastPaths(model, findings)
        self._paged = bool(self._fast and self._fast.can_page_attention)

    def block_bytes(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        if self._paged:
            for module, layer in zip(self._findings.attending, self._findings.attention or (), strict=True):
                heads = layer.heads
                sizes[self._gpu.device_of(module)] += 2 * BLOCK * heads.keys * (heads.key_size + heads.value_size)
        else:
            whole, free = self._findings.own_block_bytes(self._model.shape), sum(g.free_bytes for g in self._gpu.gpus)
            for gpu in self._gpu.gpus:
                sizes[gpu.device] += whole * gpu.free_bytes // free
        return sizes

    def sizes(self, context: int, block_bytes: Counter[torch.device]) -> RunnerSizes:
        """The KV cache takes what a full batch at the full context and the prefix cache could use, or all there is."""
        torch.cuda.empty_cache()
        settings, shape = self._settings, self._model.shape
        rooms = {gpu.device: gpu_room(gpu.device, settings.gpu_memory) for gpu in self._gpu.gpus}
        share, row_bytes = min(rooms.values()) // 6, _LOGIT_COPIES * 4 * shape.vocabulary
        max_tokens = max(LEAST_STEP, min(_STEP, share // shape.activation_bytes))
        max_rows = logit_rows(settings.max_batch, share // row_bytes)
        taken = max_tokens * shape.activation_bytes + max_rows * row_bytes + min(_MARGIN, share)
        angles = (
            _ANGLE_COPIES * 4 * BLOCK * max((own.heads.key_size for own in self._findings.attention or ()), default=0)
        )
        blocks = min(
            (rooms[device] * 19 // 20 - taken) // (size + angles) for device, size in block_bytes.items() if size
        )
        cached = blocks // 8 if settings.prefix_cache is None else settings.prefix_cache // block_bytes.total()
        return RunnerSizes(
            max_tokens, max_rows, context, min(blocks, settings.max_batch * -(-context // BLOCK) + cached)
        )

    def runner(self, sizes: RunnerSizes) -> Runner:
        if runner := self._fast and self._fast.runner(sizes):
            return runner
        use_attention(self._gpu.module, self._findings.usual_attention)
        self._paged = False
        plain = GeneralRunner(self._gpu.module, self._findings.continuation, self._gpu.weights, self._model.adapters)
        # The first pass on the card. If it raises, the next tier is tried.
        if not plain.run([Work(Sequence([1, 2]), 0, 2, 2)]).isfinite().all():
            raise CapacityError(f"the model's logits are not finite in {self._gpu.dtype}")
        return plain

    def drawer(self, max_rows: int) -> Draws:
        return (self._fast and self._fast.drawer()) or Drawer(max_rows)
