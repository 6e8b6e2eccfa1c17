import gc

import pytest
import torch

from tests.gpu.cards import card


@pytest.fixture(autouse=True)
def describe(monkeypatch):
    """Sets the cards that the plan finds."""

    def use(*cards):
        monkeypatch.setattr("loaders.tiers.find_gpus", lambda limit: list(cards))

    monkeypatch.setattr("engine.gpu_setup.gpu_room", lambda device, limit: 256 << 20)
    use(card())
    yield use
    gc.collect()
    torch.cuda.empty_cache()
