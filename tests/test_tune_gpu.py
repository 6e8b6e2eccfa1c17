import pytest
import torch

from tests.tiny import reference_model
from tests.tuning import EVERYTHING, assert_steps_match_adamw, options_for, run, run_until, saved, tuner_for
from training import tuner as tuner_module
from training.placement import Device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("active", [EVERYTHING, {"active_parameters": 60_000, "rotate_every": 99}])
def test_steps_on_a_gpu_match_adamw(llama, tmp_path, active):
    options = options_for(tmp_path, device="cuda", precision="fp32", **active)
    with tuner_for(llama, options) as tuner:
        assert all(parameter.is_cuda for parameter in tuner.model.parameters())
        assert_steps_match_adamw(llama, tuner, options, 1e-2)


def test_a_model_that_spans_two_devices_matches_adamw(llama, tmp_path, monkeypatch):
    """The CPU stands in for a second GPU."""
    devices = [Device("cuda:0", 1 << 30), Device("cpu", 1 << 30)]
    monkeypatch.setattr(tuner_module, "find_devices", lambda *_: (devices, False))
    options = options_for(tmp_path, gradient_checkpointing=True, **EVERYTHING)
    with tuner_for(llama, options) as tuner:
        assert {parameter.device.type for parameter in tuner.model.parameters()} == {"cuda", "cpu"}
        assert_steps_match_adamw(llama, tuner, options, 1e-2)


@pytest.mark.parametrize("quantize", [False, True])
def test_rotation_in_bf16_learns_and_resumes(llama, tmp_path, quantize):
    given = {"steps": 30, "active_parameters": 60_000, "learning_rate": 3e-3, "checkpoint_every": 10}
    options = options_for(tmp_path, device="auto", quantize=quantize, gradient_checkpointing=quantize, **given)
    run_until(15, llama, options)
    with tuner_for(llama, options) as tuner:
        assert (tuner.done, tuner.autocast, tuner.placement.shares[0].device) == (10, True, "cuda:0")
    report = run(llama, options)
    assert report["losses"][-1]["held_out"] < report["losses"][0]["held_out"] - 1
    assert all(group["moved"] > 0 for group in report["groups"].values())
    assert saved(options.output).keys() == saved(llama).keys()
    assert torch.isfinite(reference_model(options.output)(torch.tensor([[4, 5, 6]])).logits).all()
