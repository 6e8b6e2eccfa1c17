"""What the GPU runners share: a pass that takes all it knows of a step from one table, and so can be recorded."""

import gc
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from compute.gpu.kv_cache import COLUMNS, GpuCache, StepTable
from compute.kv_cache import BLOCK
from engine.runners.runner import PackedStep, Runner
from engine.sequence import Work
from loaders.adapters import Adapters

Tables = Mapping[torch.device, StepTable]  # the same one, on each device
_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)  # tokens; a step is padded to the next


class GraphedRunner(Runner):
    cache: GpuCache

    def __init__(self, cache: GpuCache, home: torch.device, adapters: Adapters) -> None:
        self.cache, self._home, self._adapters = cache, home, adapters
        self._devices = {home, *(layer.device for layer in cache.layers)}
        self._sizes: list[int] = []
        self._graphs: dict[tuple[int, str | None], torch.cuda.CUDAGraph] = {}  # by size and adapter

    @abstractmethod
    def _forward(self, tables: Tables) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits and hidden states for the table's rows."""

    @property
    def graphed(self) -> bool:
        return bool(self._sizes)

    def run(self, works: Sequence[Work]) -> torch.Tensor:
        step, adapters = PackedStep(works, self.cache, 0, self._adapters), {work.sequence.adapter for work in works}
        size = next((size for size in self._sizes if size >= len(step.tokens) and len(adapters) == 1), 0)
        table = self.cache.table(step.tokens, step.rows, size)
        if size:
            self._graph(table, adapters.pop() if self._adapters else None).replay()
            logits, hidden = self._outputs
        else:
            logits, hidden = self._forward(
                {to: table._replace(numbers=table.numbers.to(to, non_blocking=True)) for to in self._devices}
            )
        self.hidden = hidden[: len(step.rows)]
        return logits[: len(step.rows)]

    def record_graphs(self, most_rows: int) -> None:
        """From now on a small step is one launch. Raises if the pass waits for the GPU, which no graph can."""
        sizes = [size for size in _GRAPH_SIZES if size <= most_rows]
        longest = sizes[-1] * (COLUMNS.value + self.cache.context // BLOCK + 2)
        self._numbers = torch.empty(longest, dtype=torch.int64, device=self._home)
        self._adapters.select([(None, 1, 1)])
        self.cache.begin_step([])
        padding = self._sent(self.cache.table([], [], sizes[-1]))
        self._outputs = [torch.empty_like(output) for output in self._forward(padding)]
        with _refusing_to_wait():
            self._forward(padding)
        gc.collect()  # freeing another model's graphs in mid-recording would spoil it
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._home)
        for size in reversed(sizes):  # the smaller ones fit in the memory of the largest
            self._graph(self.cache.table([], [], size), None)
        self._sizes = sizes

    def _sent(self, table: StepTable) -> Tables:
        self._numbers[: len(table.numbers)].copy_(table.numbers, non_blocking=True)
        return {self._home: table._replace(numbers=self._numbers)}

    def _graph(self, table: StepTable, adapter: str | None) -> torch.cuda.CUDAGraph:
        tables = self._sent(table)
        if (graph := self._graphs.get((table.tokens, adapter))) is None:
            self._forward(tables)  # compiles its kernels
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.device(self._home), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                for kept, output in zip(self._outputs, self._forward(tables), strict=True):
                    kept[: table.rows] = output
            self._graphs[table.tokens, adapter] = graph
        return graph


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
