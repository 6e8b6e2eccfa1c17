"""Sets up the drafters that `--speculate` names, and keeps a draft model's weights in memory while they pay."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from compute.floats import FP16
from compute.kv_cache import block_bytes
from compute.sampling import Drawer
from configs.settings import Settings, SettingsError, Tier
from engine.runners.probe import Findings, RunnerSizes, probe
from engine.runners.runner import Runner
from engine.sequence import Work
from engine.speculation.drafter import Drafter
from engine.speculation.model import ModelDrafter
from engine.speculation.ngram import NgramDrafter
from loaders.budget import Limits
from loaders.errors import CheckpointError
from loaders.paged_weights import PagedWeights
from loaders.tiers import LoadedModel, load
from loaders.weights import Weights

log = logging.getLogger("tierserve")
Made = TypeVar("Made")


class DraftModel:
    """A draft model's weights, and its drafter once they are whole."""

    def __init__(
        self, weights: PagedWeights, make_runner: Callable[[RunnerSizes], Runner], kv_block_bytes: int
    ) -> None:
        self.weights, self._make_runner, self.kv_block_bytes = weights, make_runner, kv_block_bytes
        self.drafter: ModelDrafter | None = None

    def start(self, sizes: RunnerSizes) -> ModelDrafter:
        runner, shares_cache = self._make_runner(sizes), not self.kv_block_bytes
        self.drafter = ModelDrafter(runner, Drawer(sizes.max_rows), sizes.max_tokens, shares_cache=shares_cache)
        self.drafter.ready = False  # until the memory keeper has made it resident
        return self.drafter


class _OnOtherWeights(Runner):
    """The same model's code on another set of matrices."""

    def __init__(self, weights: Weights, other: Weights, make_runner: Callable[[], Runner]) -> None:
        self._weights, self._other = weights, other
        with weights.replaced_by(other):
            self._runner = make_runner()

    def run(self, works: Sequence[Work]) -> torch.Tensor:
        with self._weights.replaced_by(self._other):
            return self._runner.run(works)


def free_drafters(settings: Settings, *, rewinds: bool) -> list[Drafter]:
    if not rewinds and settings.speculate not in ("auto", "off"):
        raise SettingsError("--speculate needs a cache that can be rewound, and here the model keeps its own state")
    return [NgramDrafter()] if rewinds and settings.speculate in ("auto", "ngram") else []


def draft_model(
    settings: Settings, limits: Limits, model: LoadedModel, findings: Findings, context: int
) -> DraftModel | None:
    if findings.attention is None or settings.speculate in ("off", "ngram"):
        return None
    if settings.speculate in ("auto", "self"):
        return _copy_of(model, findings, only_if_paged=settings.speculate == "auto")

    def drafting(small: LoadedModel, found: Findings) -> DraftModel:
        assert small.cpu
        one_block = block_bytes(found.heads, FP16)
        return DraftModel(small.cpu.paged, lambda sizes: found.runner(small, sizes, FP16), one_block)

    return small_model(settings, limits, model, "cpu-int8", context, drafting)


def small_model(
    settings: Settings, limits: Limits, model: LoadedModel, tier: Tier, context: int,
    finish: Callable[[LoadedModel, Findings], Made],
) -> Made:  # fmt: skip
    """Loads and probes the model that `--speculate` names."""

    def checked(small: LoadedModel) -> Made:
        if small.tokenizer.get_vocab() != model.tokenizer.get_vocab():
            raise SettingsError(f"--speculate {settings.speculate} has another tokenizer than {settings.model}")
        found = probe(small.module, small.held.weights, context, len(small.tokenizer))
        if found.attention is None:
            raise SettingsError(f"--speculate {settings.speculate} keeps its own state")
        if small.context < context:
            raise SettingsError(f"--speculate {settings.speculate} needs --max-context {small.context} or less")
        made = finish(small, found)
        model.held.draft = small.held
        return made

    own = {"model": settings.speculate, "tier": [tier], "revision": None, "subfolder": "", "adapters": []}
    try:
        return load(settings.model_copy(update=own), limits, checked)
    except CheckpointError as error:
        raise CheckpointError(f"--speculate takes auto, off, ngram, self or a model: {error}") from error


def _copy_of(model: LoadedModel, findings: Findings, *, only_if_paged: bool) -> DraftModel | None:
    cpu, plan = model.cpu, model.plan
    assert cpu
    # Guesses route to more experts, and each of those is another read.
    if only_if_paged and (plan.weight_bytes <= plan.room_bytes or plan.expert_bytes or plan.tier == "cpu-int4"):
        return None
    copy = cpu.int4_copy(plan.room_bytes - plan.buffer_bytes)
    if copy is None:
        log.info("Not drafting from a 4-bit copy: it would not fit in memory")
        return None

    def make_runner(sizes: RunnerSizes) -> Runner:
        return _OnOtherWeights(cpu.weights, copy.weights, lambda: findings.runner(model, sizes))

    return DraftModel(copy, make_runner, 0)
