"""What the tests of `tierserve tune` share."""

from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from configs.settings import load_settings
from loaders.shards import Shards
from loaders.source import Source
from tests.tiny import reference_model
from training.job import tune
from training.options import TuneOptions
from training.schedule import rate_factor
from training.store import Store
from training.tuner import Tuner

EVERYTHING = {"active_parameters": "all", "train_embeddings": True, "train_norms": True}


def counting(path):
    """Rows that count upwards, which a tiny model can learn. They are padded to differ in length."""
    chance = np.random.default_rng(0)
    rows = 4 + (chance.integers(0, 32, (200, 1)) + np.arange(24)) % 32
    rows[np.arange(24) >= chance.integers(12, 25, (200, 1))] = -100
    np.save(path, rows)
    return str(path)


def options_for(folder, output="tuned", **given):
    defaults = {"steps": 6, "batch_size": 4, "sequence_length": 32, "learning_rate": 1e-3, "device": "cpu"}
    data = given.pop("data", None) or [counting(folder / "counting.npy")]
    return TuneOptions(data=data, output=folder / output, **defaults | given)


def run(model, options, **flags):
    return tune(load_settings(model=str(model), **flags), options)


def run_until(steps, model, options):
    """As if Ctrl-C were pressed then."""
    step = Tuner.step

    def interrupted(tuner, batch):
        if tuner.done == steps:
            raise KeyboardInterrupt
        return step(tuner, batch)

    with mock.patch.object(Tuner, "step", interrupted), pytest.raises(KeyboardInterrupt):
        run(model, options)


def tuner_for(model, options, **flags):
    (folder := options.output / "checkpoint").mkdir(parents=True, exist_ok=True)
    source = Source(load_settings(model=str(model), **flags))
    return closing(Tuner(source, Shards(options.data), None, Store(folder), options))


def saved(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_steps_match_adamw(folder, tuner, options, tolerance=2e-3):
    """Of the parameters that are active, against transformers' model and torch's AdamW on the CPU."""
    model = reference_model(folder).train()
    active = {weight.name: weight for weight in tuner.parameters.weights if weight.held.requires_grad}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad_(name in active).requires_grad}
    before = {name: parameter.detach().clone() for name, parameter in trained.items()}
    optimiser = torch.optim.AdamW(
        {"params": [p], "weight_decay": options.weight_decay * (p.ndim > 1)} for p in trained.values()
    )
    with closing(tuner.batches()) as batches:
        for step, batch in zip(range(tuner.steps), batches, strict=False):
            with torch.enable_grad():
                logits = torch.cat([model(inputs.cpu()).logits.flatten(0, 1) for inputs, _ in batch.parts])
                loss = torch.nn.functional.cross_entropy(logits, torch.cat([t.flatten() for _, t in batch.parts]).cpu())
                loss.backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
            for group in optimiser.param_groups:
                group["lr"] = options.learning_rate * rate_factor(step, tuner.steps)
            optimiser.step()
            optimiser.zero_grad()
            assert abs(tuner.step(batch) - loss.item()) < tolerance / 10
    change = torch.cat([(trained[name] - before[name]).flatten() for name in trained])
    error = torch.cat([(trained[name] - active[name].held.cpu()).flatten() for name in trained])
    assert error.norm() < tolerance * change.norm()
