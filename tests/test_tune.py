import json
import subprocess
from contextlib import closing
from itertools import islice
from statistics import median

import pytest
import torch
from torch.nn.functional import linear

from engine.request import Request
from loaders.errors import CapacityError
from loaders.jobs import JobError
from loaders.shards import ShardError
from tests.servers import TIERSERVE, wait_for
from tests.tiny import reference_model, save_tiny, tiny_config
from tests.tuning import EVERYTHING, assert_steps_match_adamw, options_for, run, run_until, saved, tuner_for
from training import export, store
from training import tuner as tuner_module
from training.frozen import Frozen

_NO_DROPOUT = {"gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)}
_SOME = {"active_parameters": 60_000}


def tiny(tmp_path, kind, **overrides):
    return save_tiny(tmp_path / kind, tiny_config(kind, **_NO_DROPOUT.get(kind, {}), **overrides))


def assert_same_model(first, second):
    first, second = saved(first), saved(second)
    assert first.keys() == second.keys()
    assert all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gemma2"])
def test_with_every_group_active_the_steps_match_adamw(tmp_path, kind):
    folder, options = tiny(tmp_path, kind), options_for(tmp_path, weight_decay=0.1, **EVERYTHING)
    with tuner_for(folder, options) as tuner:
        assert all(parameter.requires_grad for parameter in tuner.model.parameters())
        assert_steps_match_adamw(folder, tuner, options)


@pytest.mark.parametrize(("kind", "again"), [("llama", False), ("llama", True), ("gpt2", True), ("mixtral", False)])
def test_gradients_pass_through_frozen_groups_exactly(tmp_path, kind, again):
    folder = tiny(tmp_path, kind)
    options = options_for(tmp_path, active_parameters=110_000, rotate_every=99, gradient_checkpointing=again)
    with tuner_for(folder, options) as tuner:
        assert 0 < len(tuner.active) < len(tuner.groups)
        assert tuner.model.is_activation_checkpointing == again
        assert_steps_match_adamw(folder, tuner, options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_frozen_weight_multiplies_as_its_numbers_do_and_autograd_keeps_it_small(dtype, autocast):
    weight, bias, x = torch.randn(70, 45), torch.randn(70), torch.randn(2, 9, 45, requires_grad=True)
    weight[3] = 0
    frozen, kept = Frozen.of(weight, dtype), []
    assert (frozen.numbers() - weight).norm() < 0.01 * weight.norm()

    def both_passes(matrix):
        with torch.enable_grad(), torch.autocast("cpu", enabled=autocast):
            y = linear(x, matrix, bias)
            return y, *torch.autograd.grad(y.square().sum(), x)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        ours = both_passes(frozen)
    torch.testing.assert_close(ours, both_passes(frozen.numbers()), rtol=1e-4, atol=1e-3)
    assert {type(tensor) for tensor in kept if tensor.numel() == weight.numel()} == {Frozen}


def test_a_weight_beyond_fp16_stays_finite():
    assert Frozen.of(torch.full((2, 2), 1e6), torch.float16).numbers().isfinite().all()


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("llama", {"quantize": True, "precision": "bf16"}),
        ("gpt2", {"train_embeddings": True, "train_norms": True}),
        ("mixtral", {"quantize": True, "active_parameters": 110_000}),
        ("qwen2", {"precision": "bf16", "output_dtype": "bf16"}),
    ],
)
def test_a_round_changes_every_group_and_gives_a_model_that_both_loaders_take(
    tmp_path, start, monkeypatch, kind, given
):
    monkeypatch.setattr(export, "_SHARD_BYTES", 300_000)
    folder = tiny(tmp_path, kind, tie_word_embeddings=kind != "llama")
    options = options_for(tmp_path, steps=24, learning_rate=3e-3, **_SOME | given)
    report = run(folder, options)
    assert report["losses"][-1]["held_out"] < report["losses"][0]["held_out"] - 0.5
    assert all(group["steps"] and group["moved"] for group in report["groups"].values())

    before, after = saved(folder), saved(options.output)
    unchanged = {name for name in before if before[name].float().equal(after[name].float())}
    assert after.keys() == before.keys()
    assert unchanged == {name for name in before if "norm" in name or "embed_tokens" in name}
    assert not (options.output / "checkpoint").exists()
    assert len({path.stat().st_mode for path in options.output.glob("*.*")}) == 1
    expected = reference_model(options.output).generate(torch.tensor([[4, 5, 6]]), max_new_tokens=5, do_sample=False)
    [reply] = start(options.output).generate([Request(prompt=[4, 5, 6], max_tokens=5)])
    assert [token.id for token in reply.tokens] == expected[0, 3:].tolist()


def test_changes_far_below_the_rounding_add_up_over_many_turns(llama, tmp_path):
    options = options_for(tmp_path, steps=40, quantize=True, learning_rate=1e-6, rotate_every=1, **_SOME)
    report = run(llama, options)
    assert 0 < report["moved"] < report["rounding"] / 10 < 0.001
    before, after = saved(llama), saved(options.output)
    # With no momentum, step n of a turn moves a weight by up to the rate times the root of n.
    for name, group in report["groups"].items():
        change = torch.cat([(after[key] - before[key]).flatten() for key in before if key.startswith(f"{name}.")])
        assert 0.6 * group["steps"] * 1e-6 < change.abs().max() < 1.6 * group["steps"] * 1e-6


def test_the_active_set_follows_the_budget_and_copies_wait_on_disk_when_memory_is_short(llama, tmp_path, monkeypatch):
    def tuned(free_bytes, output, **given):
        monkeypatch.setattr("training.layout.free_ram", lambda _: free_bytes)
        options = options_for(tmp_path, output, steps=12, batch_size=1, gradient_checkpointing=True, **given)
        with tuner_for(llama, options) as tuner, closing(tuner.batches()) as batches:
            for batch in islice(batches, 12):
                tuner.step(batch)
                assert sum(p.numel() for p in tuner.model.parameters() if p.requires_grad) <= tuner.active_limit
            exact = [tuner.parameters.exact(weight) for weight in tuner.parameters.weights]
        return tuner.active_limit, exact, len(list(options.output.glob("checkpoint/*")))

    limit, on_disk, files = tuned(1_900_000, "short")
    _, in_ram, no_files = tuned(1 << 30, "rich", active_parameters=limit)
    assert 24_576 <= limit < 100_000
    assert files > no_files == 0
    assert all(map(torch.equal, on_disk, in_ram))
    with pytest.raises(CapacityError, match=r"more memory on cpu.*--quantize"):
        tuned(800_000, "too short")


def test_a_resumed_run_gives_the_same_bits_even_after_dying_within_a_checkpoint(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path / "gpt2", tiny_config("gpt2"))  # it has dropout
    given = {"steps": 16, "checkpoint_every": 3, "evaluate_every": 5, "rotate_every": 2, "train_norms": True, **_SOME}
    whole, broken = options_for(tmp_path, "whole", **given), options_for(tmp_path, "broken", **given)
    expected = run(folder, whole)
    run_until(7, folder, broken)
    with monkeypatch.context() as patch:
        patch.setattr(store, "write_json", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        with pytest.raises(JobError, match="No space left"):
            run(folder, broken)
    run_until(12, folder, broken)
    assert run(folder, broken)["losses"] == expected["losses"]
    assert_same_model(whole.output, broken.output)


def test_a_resume_that_lacks_memory_suggests_no_option_that_it_would_refuse(llama, tmp_path, monkeypatch):
    options = options_for(tmp_path, steps=2, checkpoint_every=1)
    run_until(1, llama, options)
    with monkeypatch.context() as tight:
        tight.setattr("training.layout.free_ram", lambda _: 800_000)
        with pytest.raises(CapacityError, match=r"on cpu: free that much, or start anew with another --output$"):
            run(llama, options)
    assert run(llama, options)["losses"][-1]["step"] == 2


def test_the_command_resumes_after_a_kill(llama, tmp_path):
    options = options_for(tmp_path, "whole", steps=60, checkpoint_every=5, **_SOME)
    flags = options.model_dump(exclude_unset=True, exclude={"data", "output"}) | {
        "threads": 1,
        "output": tmp_path / "o",
    }
    command = [*TIERSERVE, "tune", llama, "--data", *options.data]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for((tmp_path / "o/checkpoint/state.json").exists)
        process.kill()
    assert not (tmp_path / "o/config.json").exists()
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert all(part in log for part in ("Resuming after step", "60/60", "training loss", "held-out loss", "moved by"))
    run(llama, options)
    assert_same_model(options.output, tmp_path / "o")


@pytest.mark.parametrize(("kind", "context"), [("gpt2", "n_positions"), ("mpt", "max_seq_len")])
def test_sequences_are_cut_to_the_context_that_the_model_states(tmp_path, kind, context):
    report = run(tiny(tmp_path, kind, **{context: 16}), options_for(tmp_path, steps=1))
    assert report["moved"] > 0


def test_no_other_folder_or_run_is_overwritten(llama, tmp_path):
    before = {path: path.read_bytes() for path in llama.iterdir()}
    with pytest.raises(JobError, match="holds other files"):
        run(llama, options_for(tmp_path, llama.name))
    assert {path: path.read_bytes() for path in llama.iterdir()} == before

    options = options_for(tmp_path, checkpoint_every=2)
    (other := tmp_path / "other.jsonl").write_text('{"text": "other"}')
    for advance in (lambda: run_until(3, llama, options), lambda: run(llama, options)):
        advance()
        for change, cause in (({"seed": 1}, "another --seed"), ({"data": [str(other)]}, "another data")):
            with pytest.raises(JobError, match=cause):
                run(llama, options.model_copy(update=change))
    assert run(llama, options) == json.loads((options.output / "tuning.json").read_text())
    with pytest.raises(JobError, match="another model"):
        run(tiny(tmp_path, "gpt2"), options)


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_no_model(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner_module, "rate_factor", lambda *_: 1e30)
    with pytest.raises(JobError, match="not finite"):
        run(llama, options_for(tmp_path))
    assert not saved(tmp_path / "tuned")


def test_bad_data_stops_a_run_before_its_first_step(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("training.examples._POOL_TOKENS", 20)
    monkeypatch.setattr(tuner_module.Tuner, "step", None)
    (late := tmp_path / "late.jsonl").write_text('{"text": "fine"}\n' * 20 + "{}")
    (blank := tmp_path / "blank.jsonl").write_text('{"text": ""}')
    for data, cause in ((late, "row 21"), (blank, "nothing to learn")):
        with pytest.raises(ShardError, match=cause):
            run(llama, options_for(tmp_path, data=[str(data)], held_out=[str(late)]))


def test_the_default_rate_follows_the_weights_and_short_turns_get_little_momentum(llama, tmp_path):
    def first_step(**given):
        """A first step of AdamW moves each weight by the rate, and its first moment shows the momentum."""
        options = options_for(tmp_path, steps=12, learning_rate=None, **given)
        with tuner_for(llama, options) as tuner, closing(tuner.batches()) as batches:
            tuner.step(next(batches))
            live = tuner.parameters.live()
        name = next(iter(live))
        kept = live[f"{name}:exp_avg"].norm() / (1000 * live[f"{name}:exp_avg_sq"].sum()).sqrt()
        return float((live[name] - before[name]).abs().max()), 1 - float(kept)

    before = saved(llama)
    size = median(float(before[name].float().square().mean().sqrt()) for name in before if "proj" in name)
    assert first_step(active_parameters="all") == pytest.approx((size / 1400, 0.9), rel=0.01)
    assert first_step(active_parameters=24_576, rotate_every=5) == pytest.approx((4 * size / 1400, 0.5), rel=0.01)


def test_files_that_a_user_adds_to_the_output_are_kept(llama, tmp_path):
    options = options_for(tmp_path, steps=2, checkpoint_every=1)
    run_until(1, llama, options)
    mine = [options.output / "model-backup.safetensors", options.output / "checkpoint" / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    run(llama, options)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    (options.output / "tuning.json").write_text("[]")
    with pytest.raises(JobError, match="holds other files"):
        run(llama, options)
