"""The GPU tiers' loading and running, with RAM in the card's place."""

import pytest
import torch

from configs.settings import load_settings
from engine.runners.general import GeneralRunner
from engine.runners.probe import probe
from engine.sequence import Sequence, Work
from loaders.checkpoint import Checkpoint
from loaders.gpu_tier import load_on_gpu
from loaders.model import load_config
from loaders.plan import TierPlan
from loaders.source import Source
from tests.tiny import random_prompts, reference_model


@pytest.mark.parametrize(("tier", "ram_bytes"), [("gpu-int8", 1 << 30), ("gpu-fp16", 1 << 30), ("gpu-fp16", 200_000)])
def test_a_gpu_tier_s_model_follows_the_checkpoint(llama, tier, ram_bytes):
    source, [prompt] = Source(load_settings(model=str(llama))), random_prompts(20)
    checkpoint = Checkpoint([llama / "model.safetensors"])
    model = load_on_gpu(source, load_config(source), checkpoint, TierPlan(tier, True, ""), [], ram_bytes)
    runner, sequence = GeneralRunner(model, probe(model, None, 256, 260).continuation), Sequence(prompt)
    logits = torch.cat([runner.run([Work(sequence, start, start + 10, 10)]) for start in (0, 10)])
    expected = reference_model(llama)(torch.tensor([prompt])).logits[0]
    assert (logits - expected).norm() < 0.1 * expected.norm()
    assert model.model.layers[0].mlp.up_proj.weight.dtype == (torch.int8 if tier == "gpu-int8" else torch.bfloat16)
    assert ("disk" in getattr(model, "hf_device_map", {}).values()) == (ram_bytes < 1 << 20)
