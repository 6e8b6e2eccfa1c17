import json
import os
import re
import subprocess

import psutil
import pytest
import torch

from configs.settings import SettingsError, load_settings
from loaders.budget import Budget, Limits
from loaders.checkpoint import Header
from loaders.errors import CheckpointError
from loaders.forecast import forecast
from loaders.plan import Gpu, Shape, plan_tiers
from server.plan_view import show_plan
from tests.servers import SMOL, TIERSERVE, running_server

GIB = 1 << 30
HOST = {"proc/meminfo": f"MemAvailable: {200 << 20} kB", "proc/self/status": f"Name: x\nRssAnon: {1 << 20} kB"}
V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 4 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"active_file {GIB}\ninactive_file {GIB}",
    "sys/fs/cgroup/pod/box/cpu.max": "250000 100000",
}
V1 = {  # as a container without a cgroup namespace sees it
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 250000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(("files", "total", "threads"), [({}, 201 * GIB, 32), (V1, 3 * GIB, 2), (V2, 3 * GIB, 2)])
def test_the_tightest_limit_counts_and_page_cache_is_free(tmp_path, monkeypatch, files, total, threads):
    for name, content in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    assert (Limits(root=tmp_path).budget().total, Limits(root=tmp_path).threads()) == (total, threads)
    assert Limits(2 * GIB, tmp_path).budget() == Budget(2 * GIB, GIB, "--memory")


def plans(gpu_gib, ram_bytes):
    """For 16 GiB of bf16 weights."""
    headers = [Header(f"model.layers.{n}.mlp.weight", torch.bfloat16, (1 << 14, 1 << 14)) for n in range(32)]
    gpus = [Gpu("described", gib * GIB, True, torch.device("cuda")) for gib in gpu_gib]
    settings = load_settings(tier="gpu-int8,gpu-fp16,cpu-fp32")
    return plan_tiers(
        settings, headers, Shape(50_000, 65_536, 300_000, 1, False), Budget(ram_bytes, GIB // 4, "x"), gpus
    )


@pytest.mark.parametrize(
    ("gpu_gib", "ram_gib", "tier", "words"),
    [
        ([24], 64, "gpu-int8", "8.00 GiB of weights"),
        ([6, 6], 64, "gpu-int8", "10.20 GiB of GPU memory"),
        ([6], 64, "gpu-fp16", "offloaded"),
        ([], 64, "cpu-fp32", "fit in"),
        ([], 2, "cpu-fp32", "page through"),
    ],
)
def test_the_first_tier_that_fits_is_taken(gpu_gib, ram_gib, tier, words):
    chosen = next(plan for plan in plans(gpu_gib, ram_gib * GIB) if plan.usable)
    assert chosen.tier == tier
    assert words in chosen.reason


@pytest.mark.parametrize(("gpu_gib", "used"), [([24, 80], [80]), ([7, 2, 8], [7, 8]), ([0.25, 4, 3], [4, 3])])
def test_no_more_cards_are_used_than_help(gpu_gib, used):
    assert [gpu.free_bytes / GIB for gpu in plans(gpu_gib, 64 * GIB)[0].gpus] == used


def test_the_least_budget_that_a_refusal_names_is_enough():
    least = int(re.search(r"at least (\d+) MiB", plans([], GIB // 4)[-1].reason)[1])
    assert plans([], least << 20)[-1].usable
    assert not plans([], least - 32 << 20)[-1].usable


def test_plan_command_accounts_for_every_weight():
    command = [*TIERSERVE, "plan", SMOL, "--memory", "720MiB"]
    report = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)
    resident, streamed = (sum(part[key] for part in report["parts"]) for key in ("resident_bytes", "streamed_bytes"))
    assert resident + streamed == pytest.approx(134.5e6 * 1.5, rel=0.02)
    assert streamed > 0
    assert "output head" in subprocess.run(command, capture_output=True, check=True, text=True).stdout


def test_the_least_budget_that_plan_names_starts_a_server():
    refusal = subprocess.run([*TIERSERVE, "plan", SMOL, "--memory", "100MiB", "--json"], capture_output=True, text=True)
    least = re.search(r"at least (\d+) MiB", refusal.stdout)[1]
    with running_server(SMOL, "--memory", f"{least}MiB") as server:
        assert server.ok("/generate", inputs="Hi", parameters={"max_new_tokens": 1})["generated_text"]


def test_plan_names_a_broken_file_that_would_stop_a_start(llama):
    (llama / "tokenizer_config.json").write_text('{"a": 1,}')
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json"):
        forecast(load_settings(model=str(llama)))


def test_plan_shows_where_a_gpu_tier_puts_its_weights(monkeypatch, capsys):
    monkeypatch.setattr("loaders.forecast.find_gpus", lambda limit: [Gpu("small", 1 << 28, True, torch.device("cuda"))])
    monkeypatch.setattr("loaders.plan.LEAST_GPU_BYTES", 0)
    monkeypatch.setattr("loaders.forecast.pinned_room", lambda budget: 50 << 20)
    settings = load_settings(model=SMOL, tier="gpu-fp16")
    card, ram, disk = (place["weight_bytes"] for place in forecast(settings)["places"])
    assert (0 < card < 1 << 28, ram, card + ram + disk) == (True, 50 << 20, pytest.approx(134.5e6 * 2, rel=0.01))
    show_plan(settings, as_json=False)
    assert "cuda (small)" in capsys.readouterr().out


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "settings.toml"
    config.write_bytes(b'\xef\xbb\xbfport = 1\r\nmemory = "1GiB"\r\nthreads = 3\r\nrevision = "file"\r\n')
    monkeypatch.setenv("TIERSERVE_PORT", "2")
    monkeypatch.setenv("CPU_MAX_MEM", "1.5GiB")
    monkeypatch.setenv("HF_REVISION", "variable")
    settings = load_settings(config, revision="flag")
    assert (settings.revision, settings.port, settings.memory, settings.threads) == ("flag", 2, 1.5 * GIB, 3)
    config.write_text("prot = 1")
    with pytest.raises(SettingsError, match="prot"):
        load_settings(config)


def test_a_misspelt_variable_or_a_bare_size_is_refused_and_kubernetes_own_variables_are_not(monkeypatch):
    for name in ("SERVICE_HOST", "PORT_80_TCP", "A_PORT", "URL"):
        monkeypatch.setenv(f"TIERSERVE_{name}", "x")
    with pytest.raises(SettingsError, match="memory: it needs a unit"):
        load_settings(memory="2")
    monkeypatch.setenv("TIERSERVE_APIKEY", "secret")
    with pytest.raises(SettingsError, match="did you mean TIERSERVE_API_KEY"):
        load_settings()


@pytest.mark.parametrize("keys", ["", "secret,"])
def test_an_empty_api_key_is_refused_since_it_would_match_no_key_at_all(keys):
    with pytest.raises(SettingsError, match="api_key"):
        load_settings(api_key=keys)
