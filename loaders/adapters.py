"""LoRA adapters as PEFT saves them. They stay apart from the base weights, so one step can mix several."""

import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from compute.low_rank import LowRank
from configs.settings import SettingsError
from loaders.checkpoint import Checkpoint, Entry
from loaders.errors import CheckpointError
from loaders.source import Source

_UNSUPPORTED = (
    "use_dora",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
)
_LORA_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<side>[AB])(\.weight)?")
# For each count of rows that a module may see, each adapter's rows among them.
_selected: ContextVar[dict[int, dict[str | None, slice | torch.Tensor]]] = ContextVar("selected")


class Adapter:
    def __init__(self, source: Source) -> None:
        self.name, self._config = source.name, source.read_json("adapter_config.json")
        if not source.is_adapter:
            raise CheckpointError(f"{source.name} has no adapter_config.json")
        features = [str(self._config.get("peft_type"))] * (self._config.get("peft_type") != "LORA")
        for feature in features + [name for name in _UNSUPPORTED if self._config.get(name)]:
            raise self.refusal(f"uses {feature}")
        pickled = source.settings.allow_pickle and (source.folder / "adapter_model.bin").exists()
        self.checkpoint = Checkpoint([source.fetch("adapter_model.bin" if pickled else "adapter_model.safetensors")])
        self.pairs: dict[str, dict[str, Entry]] = {}  # by module: its "A" and "B"
        self.saved: dict[str, Entry] = {}  # whole parameters, as `modules_to_save` leaves them
        for key, entry in self.checkpoint.entries.items():
            key = key.removeprefix("base_model.model.")
            if match := _LORA_KEY.fullmatch(key):
                self.pairs.setdefault(match["module"], {})[match["side"]] = entry
            elif "lora_" in key:
                raise self.refusal(f"has the tensor {key}")
            elif ".original_module." not in key:
                self.saved[re.sub(r"\.(base_layer|modules_to_save)\.", ".", key)] = entry

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter {self.name} {reason}: merge it with PEFT's merge_and_unload, and serve that"
        )

    def delta(self, path: str, module: Any, device: torch.device) -> LowRank:
        pair, weight = self.pairs[path], module.weight
        if pair.keys() != {"A", "B"} or any(len(entry.shape) != 2 for entry in pair.values()):
            raise self.refusal(f"does not hold two matrices for {path}")
        is_table = isinstance(module, torch.nn.Embedding)
        sides = tuple(weight.shape)[:: -1 if is_table or type(module).__name__ == "Conv1D" else 1]
        (rank, inputs), (outputs, inner) = pair["A"].shape, pair["B"].shape
        if (outputs, inputs, inner) != (*sides, rank):
            raise CheckpointError(f"The adapter {self.name} was made for another base model: {path} has another shape")
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alpha = next(
            (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", path)), self._config.get("lora_alpha", 8)
        )
        scale = (
            alpha
            / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
            * float(getattr(module, "embed_scale", 1))
        )
        down, up = pair["A"].read().float(), pair["B"].read().float().T * scale
        return LowRank(down.to(device, copy=True), up.contiguous().to(device))


class Adapters:
    """The one named None is the served model itself, where that is an adapter."""

    def __init__(self, model: Source) -> None:
        self._adapters: dict[str | None, Adapter] = {None: Adapter(model)} if model.is_adapter else {}
        self._saved = self._adapters[None].saved if model.is_adapter else {}
        self.saved_identity = self._adapters[None].checkpoint.identity if self._saved else []
        for stated in model.settings.adapters:
            name, _, place = stated.partition("=")
            if not (name and place) or name in self._adapters:
                raise SettingsError(f"Setting adapters: {stated!r} is not NAME=FOLDER_OR_HUB_ID with a name of its own")
            adapter = self._adapters[name] = Adapter(model.another(place))
            if whole := adapter.saved or self._saved:
                raise CheckpointError(
                    f"An adapter that replaces {min(whole)} cannot share its base: serve it by itself"
                )
        self.names = [name for name in self._adapters if name is not None]
        self.files = [file for adapter in self._adapters.values() for file in adapter.checkpoint.files]
        self.identity = [f"{name} {a.checkpoint.identity} {a._config}" for name, a in self._adapters.items()]
        tables = (entry for key, entry in self._saved.items() if re.search(r"(embed_tokens|lm_head|wte)\.weight$", key))
        self.vocabulary = max((entry.shape[0] for entry in tables), default=0)  # where training added tokens
        self._deltas: dict[torch.nn.Module, dict[str | None, LowRank]] = {}

    def __bool__(self) -> bool:
        return bool(self._adapters)

    def replace_saved(self, model: Any, load: Callable[[Entry], torch.Tensor]) -> None:
        for key, entry in self._saved.items():
            path, _, name = key.rpartition(".")
            module = self._module(model, self._adapters[None], path)
            before = getattr(module, name)
            if entry.shape[1:] != before.shape[1:] or entry.shape[0] not in (before.shape[0], self.vocabulary):
                raise CheckpointError(f"The adapter was made for another base model: {key} has another shape")
            setattr(module, name, torch.nn.Parameter(load(entry).to(before.device, before.dtype), requires_grad=False))

    def attach(self, model: Any, device_of: Callable[[torch.nn.Module], torch.device]) -> None:
        for name, adapter in self._adapters.items():
            for path in adapter.pairs:
                module = self._module(model, adapter, path)
                if module not in self._deltas:
                    module.register_forward_hook(lambda module, inputs, output: self.add(module, inputs[0], output))
                self._deltas.setdefault(module, {})[name] = adapter.delta(path, module, device_of(module))

    def detach(self) -> None:
        self._deltas = {}
        _selected.set({})

    def deltas(self, module: torch.nn.Module) -> list[LowRank | None]:
        """What each adapter adds to a module, in the order of `place`."""
        return [self._deltas.get(module, {}).get(name) for name in (None, *self.names)]

    def place(self, name: str | None) -> int:
        return 0 if name is None else 1 + self.names.index(name)

    def select(self, spans: Sequence[tuple[str | None, int, int]]) -> None:
        """For the step that follows: each sequence's adapter, its tokens, and how many of those need logits."""
        rows_of: dict[int, dict[str | None, slice | torch.Tensor]] = {}
        if len(names := {name for name, _, _ in spans}) == 1:
            rows_of[0] = dict.fromkeys(names, slice(None))
        for side in (1, 2) if len(names) > 1 else ():
            owners = [span[0] for span in spans for _ in range(int(span[side] or 0))]
            rows_of[len(owners) or -1] = {
                n: torch.tensor([i for i, o in enumerate(owners) if o == n]) for n in set(owners)
            }
        _selected.set(rows_of)

    def add(self, module: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
        """Add each selected adapter's part to a module's output."""
        deltas, rows_of, y = self._deltas.get(module, {}), _selected.get({}), y.view(-1, y.shape[-1])
        x = x.reshape(-1, x.shape[-1]) if x.is_floating_point() else x.flatten()
        for name, rows in (rows_of.get(0) or rows_of.get(len(y), {})).items():
            if name in deltas:
                y[rows] += deltas[name](x[rows]).to(y.dtype)

    @staticmethod
    def _module(model: Any, adapter: Adapter, path: str) -> Any:
        try:
            return model.get_submodule(path)
        except AttributeError as error:
            raise adapter.refusal(f"changes {path}, which this model does not have") from error
