"""A model on a GPU tier. It is built and probed on the CPU, where that costs nothing, and then placed."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compute.gpu.matrix import GpuMatrix
from loaders.adapters import Adapters
from loaders.checkpoint import Checkpoint
from loaders.errors import CapacityError, in_units
from loaders.files import WeightFile
from loaders.gpu_layout import Piece, cut, lay_out, total_size
from loaders.gpu_weights import GpuWeights
from loaders.lazy import LazyTensor
from loaders.lazy_model import LazyModel
from loaders.plan import TierPlan, stays_16_bit, weight_room
from loaders.source import Source
from loaders.stored import StoredMatrix
from loaders.weight_cache import WeightCache


class GpuModel(LazyModel):
    """Activations are fp32 between products. The first GPU holds whatever belongs to no layer."""

    def __init__(
        self, source: Source, config: Any, checkpoint: Checkpoint, plan: TierPlan, ram_room: int, adapters: Adapters,
    ) -> None:  # fmt: skip
        self.matrices: dict[StoredMatrix, GpuMatrix] = {}  # once placed
        self._held: list[GpuWeights] = []
        super().__init__(source, config, checkpoint, adapters)
        self.gpus, self.home = plan.gpus, plan.gpus[0].device
        self._ram_room, self._settings = ram_room, source.settings
        self._context_bytes = plan.context_bytes
        self._int8 = plan.tier == "gpu-int8"
        # A model trained in bf16 can overflow fp16. Beside 8-bit weights, bf16's precision is enough for any.
        wide = self._int8 or any(entry.dtype == torch.bfloat16 for entry in checkpoint.entries.values())
        self.dtype = torch.bfloat16 if wide and all(gpu.has_bf16 for gpu in self.gpus) else torch.float16

        lists = (part for part in self.module.get_decoder().modules() if isinstance(part, torch.nn.ModuleList))
        self._layers = max(lists, key=_lazy_numbers, default=torch.nn.ModuleList())
        for part in self._layers.modules():  # experts that are modules of their own, and that no rehearsal routed to
            if isinstance(part, torch.nn.Linear) and isinstance(part.weight, LazyTensor):
                self.weights.enlist(part.weight.matrix())
        self._pieces = [piece for stored in self.weights.matrices for piece in self._cut(stored)]
        self._owners = {part: owner for layer, owner in self._share_layers() for part in layer.modules()}

    @property
    def paging(self) -> bool:
        return any(held.uploads for held in self._held)

    def device_of(self, module: torch.nn.Module) -> torch.device:
        return self.gpus[self._owners.get(module, 0)].device

    def place(self, beside: "GpuModel | None" = None) -> None:
        """`beside` is a model that has been placed since the plan was made."""
        self._limit(self._settings.gpu_memory)
        owners = {run: self._owners[part] for part in self._owners for run in _lazy_runs(part)}
        only_looked_up = [stored for stored in self.weights.tables if stored not in self.weights.matrices]
        tables = [piece for stored in only_looked_up for piece in cut(stored, int8=False)]
        free = sum(gpu.free_bytes for gpu in self.gpus)
        for index, gpu in enumerate(self.gpus):
            pieces = [piece for piece in self._pieces if owners.get(piece.stored.runs[0].name, 0) == index]
            left = gpu.free_bytes - (beside.bytes_on(gpu.device) if beside else 0)
            room = weight_room(left, total_size(pieces), self._context_bytes * gpu.free_bytes // free)
            if index == 0 and total_size(pieces + tables) <= room:  # or else their rows are read as needed
                pieces += tables
            if self._int8 and (size := total_size(pieces)) > room:
                raise CapacityError(f"{in_units(size)} of weights, {in_units(room)} for them on {gpu.name}")
            layout = lay_out(pieces, room, self._ram_room * gpu.free_bytes // free)
            self._held.append(GpuWeights(pieces, layout, gpu.device, self.dtype, self._cache))
            self.matrices |= self._held[-1].matrices
        self.check_files()
        self.weights.tables = {
            stored: matrix.whole.values if (matrix := self.matrices.get(stored)) and matrix.whole else None
            for stored in self.weights.tables
        }
        self.multiply_by(GpuMatrix.plain_product)
        self._move_the_rest()

    def bytes_on(self, device: torch.device) -> int:
        return sum(held.gpu_bytes for gpu, held in zip(self.gpus, self._held, strict=True) if gpu.device == device)

    def multiply_by(self, product: Callable[[GpuMatrix, torch.Tensor], torch.Tensor]) -> None:
        self.weights.products = {stored: partial(product, matrix) for stored, matrix in self.matrices.items()}

    def figures(self) -> dict[str, int | str]:
        rings = [uploads for held in self._held for uploads in held.uploads.values()]
        return {
            "weight_bytes": sum(held.total_bytes for held in self._held),
            "gpu_bytes": sum(held.gpu_bytes for held in self._held),
            "resident_bytes": sum(held.ram_bytes for held in self._held),
            "bytes_uploaded": sum(uploads.bytes_read for uploads in rings),
            "bytes_read": sum(uploads.disk.bytes_read for uploads in rings),
        }

    def check_cards(self) -> None:
        """Raises after a fault that CUDA never recovers from."""
        for gpu in self.gpus:
            torch.get_device_module(gpu.device).synchronize(gpu.device)

    def close(self) -> None:
        self._limit(None)
        super().close()

    def _limit(self, limit: int | None) -> None:
        """Past the limit, torch then raises as it would on a full card."""
        for device in (gpu.device for gpu in self.gpus if gpu.device.type == "cuda" and self._settings.gpu_memory):
            whole = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min((limit or whole) / whole, 1.0), device)

    @property
    def _cache_files(self) -> set[WeightFile]:
        return {file for held in self._held for file in held.files}

    def _expect_experts(self, matrices: list[StoredMatrix]) -> None:
        for held in self._held:
            held.expect_experts(matrices)

    def _cut(self, stored: StoredMatrix) -> list[Piece]:
        exact = stored in self.weights.tables or stays_16_bit(stored.runs[0], self._vocabulary)
        return list(cut(stored, int8=self._int8 and not exact))

    def _cache(self, names: list[str]) -> WeightCache:
        return WeightCache(self._settings.offload_folder, self._settings.offload_size, [*self._identity, *names])

    def _share_layers(self) -> list[tuple[torch.nn.Module, int]]:
        """Each GPU takes a run of layers, so that its bytes of weights are in proportion to its free memory."""
        by_name: dict[str, int] = {}
        for piece in self._pieces:
            by_name[piece.stored.name] = by_name.get(piece.stored.name, 0) + piece.size
        sizes = [
            sum(by_name.pop(name, 0) for part in layer.modules() for name in _lazy_runs(part)) for layer in self._layers
        ]
        stops = list(accumulate(sizes, initial=sum(by_name.values())))  # the first GPU starts with the head
        limits = list(accumulate(gpu.free_bytes for gpu in self.gpus))
        middles = ((stop - size / 2) / max(stops[-1], 1) for stop, size in zip(stops[1:], sizes, strict=True))
        owners = (bisect_right(limits[:-1], middle * limits[-1]) for middle in middles)
        return list(zip(self._layers, owners, strict=True))

    def _move_the_rest(self) -> None:
        for part in self.module.modules():
            device = self.device_of(part)
            for name, value in list(part._parameters.items()):
                if value is not None:
                    moved = value.on(device) if isinstance(value, LazyTensor) else value.to(device)
                    part._parameters[name] = torch.nn.Parameter(moved, requires_grad=False)
            for holder in (part._buffers, vars(part)):
                plain = [name for name, value in holder.items() if type(value) is torch.Tensor]
                holder.update({name: holder[name].to(device) for name in plain})
        for layer in self._layers:
            if (device := self.device_of(layer)) != self.home:
                layer.register_forward_pre_hook(lambda _, *given, to=device: _moved(given, to), with_kwargs=True)
                layer.register_forward_hook(lambda _module, _inputs, output: _moved(output, self.home))


def _moved(tensors: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tensors)


def _lazy_runs(module: torch.nn.Module) -> set[str]:
    """Names of the checkpoint's tensors behind the module's own lazy parameters."""
    lazy = (tensor for tensor in module.parameters(recurse=False) if isinstance(tensor, LazyTensor))
    return {run.name for tensor in lazy for layer in tensor.layers for run in layer}


def _lazy_numbers(module: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters() if isinstance(tensor, LazyTensor))
