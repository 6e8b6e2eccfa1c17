"""One run of fine-tuning by rotation: its model, data and state, and its step."""

import math
from collections import Counter
from collections.abc import Generator
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from configs.settings import Settings
from loaders.checkpoint import Checkpoint
from loaders.errors import CapacityError
from loaders.jobs import JobError
from loaders.model import build_model, load_config, load_tokenizer, stated_context
from loaders.shards import Position, Shards
from loaders.source import Source
from loaders.weights import Weights
from training.examples import IGNORED, Batch, Cursor, Encoder, Examples, as_batch
from training.groups import Group, find_groups, find_weights
from training.layout import find_devices, free_ram, measure_blocks, measure_work
from training.options import TuneOptions
from training.parameters import Parameters
from training.placement import place
from training.rotation import Rotation, rotations_for_a_round
from training.schedule import MOMENTUM, default_rate, momentum_for, rate_factor
from training.spanning import connect
from training.store import Store

_ROTATE_EVERY = 10
_NORMS = "norms"  # the group that is always active


class Tuner:
    """Starts from the store's checkpoint, if it has one."""

    def __init__(
        self, source: Source, data: Shards, held_out: Shards | None, store: Store, options: TuneOptions
    ) -> None:
        self._options, self._store, saved = options, store, store.state or {}
        config = load_config(source)
        self.tokenizer = load_tokenizer(source, config)
        self._checkpoint = Checkpoint([source.fetch(name) for name in source.shard_names()])
        self.model = build_model(source, config, self._checkpoint, Weights())  # its matrices are only ever read

        length = min(options.sequence_length, stated_context(config) or options.sequence_length)
        encoder = Encoder(self.tokenizer, config.get_text_config().vocab_size, length)
        self.encoder, self.examples = encoder, Examples(data, held_out, options.held_out_size, encoder, options.seed)
        count = self.examples.count(options.steps and options.steps * options.batch_size)
        self.steps: int = options.steps or -(-count // options.batch_size)
        self.done: int = saved.get("done", 0)
        self._cursor = Cursor(Position(*saved["cursor"][0]), saved["cursor"][1]) if saved else Cursor()
        self.active_steps = Counter[str](saved.get("active_steps"))
        self._rotated: int = saved.get("rotated", 0)

        self._lay_out(source.settings, saved.get("active_limit", options.active_parameters))
        rounds = max(rotations_for_a_round(*pair) for pair in self._new_rotations())
        self.rotate_every: int = (
            saved.get("rotate_every") or options.rotate_every or max(1, min(_ROTATE_EVERY, self.steps // (rounds + 1)))
        )
        self.round_steps = rounds * self.rotate_every + 1
        share = self.active_limit / sum(group.size for group in self.groups)
        self.rate: float = saved.get("rate") or options.learning_rate or default_rate(self.parameters.typical, share)
        rotates = rounds and self.rotate_every < self.steps
        self._momentum = momentum_for(self.rotate_every / options.rotate_fraction) if rotates else MOMENTUM
        self._rotations = [rotation for rotation, _ in self._new_rotations()]
        self._rotate(self._rotated)

    @property
    def active(self) -> list[str]:
        return [name for rotation in self._rotations for name in rotation.active] + [g.name for g in self._always]

    def batches(self) -> Generator[Batch, None, None]:
        return self.examples.batches(self._cursor, self._options.batch_size, self._pass_tokens, self._device)

    def step(self, batch: Batch) -> float:
        """Returns the batch's loss before the step."""
        if self.done // self.rotate_every > self._rotated:
            self._rotated += 1
            self._rotate(1)
        torch.manual_seed(self._options.seed << 32 | self.done ^ self._options.seed)  # for dropout
        with torch.enable_grad():
            loss = self._loss(batch, training=True)
        norm = self.parameters.step(self.rate * rate_factor(self.done, self.steps), self._momentum)
        if not math.isfinite(loss + norm):
            raise JobError(f"The loss is not finite at step {self.done + 1}: start again with a lower --learning-rate")
        self.done, self._cursor = self.done + 1, batch.after or self._cursor
        self.active_steps.update(self.active)
        return loss

    def held_out_loss(self) -> float | None:
        if not self.examples.held_out:
            return None
        with torch.no_grad():
            return self._loss(as_batch(self.examples.held_out, self._pass_tokens, self._device), training=False)

    def save(self, **extra: Any) -> None:
        self.check_source()
        state = {
            **{"rate": self.rate, "done": self.done, "cursor": self._cursor, "active_steps": self.active_steps},
            **{"rotated": self._rotated, "rotate_every": self.rotate_every, "active_limit": self.active_limit},
        }
        self._store.commit(state | extra, self.parameters.live())

    def check_source(self) -> None:
        """Groups are read from it at their first turn."""
        for file in self._checkpoint.files:
            file.check_unchanged()

    def close(self) -> None:
        for file in self._checkpoint.files:
            file.admit_writers()

    def _lay_out(self, settings: Settings, active: int | None) -> None:
        options, weights = self._options, find_weights(self.model)
        self.groups = find_groups(weights, embeddings=options.train_embeddings)
        devices, self.autocast = find_devices(settings, options)
        on_cpu = devices[0].name == "cpu"
        work = measure_work(self.model, self.encoder.length, options, autocast=self.autocast, on_cpu=on_cpu)
        again = options.gradient_checkpointing
        if not self.model.supports_gradient_checkpointing:
            if again:
                raise CapacityError(f"{type(self.model).__name__} does not support --gradient-checkpointing")
            again = False
        blocks = measure_blocks(weights, self.groups, options)
        self.placement = place(blocks, devices, work, active, again, resuming=bool(self._store.state))
        shares = self.placement.shares
        self.active_limit = sum(share.active_limit for share in shares)
        self._device = torch.device(shares[0].device)
        self._pass_tokens = self.placement.micro_batch * self.encoder.length
        self._store.ram_bytes = (shares[0].spare_bytes if on_cpu else free_ram(settings)) * 3 // 4

        homes = {block: share.device for share in shares for block in share.blocks}
        small = [weight for weight in weights if weight.kind == "small" and weight.original.is_floating_point()]
        self._always = [Group(_NORMS, small)] if options.train_norms and small else []
        groups = self.groups + self._always
        self.parameters = Parameters(weights, groups, homes, self._store, options, autocast=self.autocast)
        connect(self.model, homes)
        if self.placement.checkpointing:
            self.model.activation_checkpointing_enable()
            self.model.disable_input_require_grads()  # so that the backward pass ends at the first active group

    def _new_rotations(self) -> list[tuple[Rotation, int]]:
        fraction, seed = self._options.rotate_fraction, self._options.seed
        return [(Rotation(s.groups, s.active_limit, fraction, seed), len(s.groups)) for s in self.placement.shares]

    def _rotate(self, times: int) -> None:
        for rotation in self._rotations * times:
            rotation.rotate()
        self.parameters.activate(self.active)

    def _loss(self, batch: Batch, *, training: bool) -> float:
        """The mean over the batch's tokens, however it is split into passes."""
        self.model.train(training)
        total = torch.zeros((), device=self._device)
        for inputs, targets in batch.parts:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self.autocast):
                logits = self.model(input_ids=inputs, use_cache=False).logits.flatten(0, 1).float()
            loss = cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum") / batch.tokens
            del logits  # the backward pass does not need them
            if loss.requires_grad:  # not so if the active groups are experts that no token chose
                loss.backward()
            total += loss.detach()
        return float(total)
