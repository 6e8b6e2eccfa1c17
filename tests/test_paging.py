import errno
import fcntl
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from benchmarks.logits import logits_of
from configs.settings import load_settings
from engine.assembly import assemble
from engine.request import GenerationError, Request, UnavailableError
from loaders import stored, weight_cache
from loaders.budget import Limits
from loaders.errors import CheckpointError
from loaders.files import WeightFile
from loaders.pager import keeping_order
from loaders.weight_cache import WeightCache
from tests.servers import wait_for
from tests.tiny import random_prompts, save_tiny, tiny_config

REQUEST = Request(prompt=[5, 6, 7, 8], max_tokens=8, ignore_eos=True)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(stored, "CHUNK_BYTES", 8192)  # so that the head is cut too


def squeeze(monkeypatch, engine, room):
    """As if other programs had left us only `room` bytes to divide."""
    memory, budget = engine.parts.memory, Limits().budget()
    private = memory._runtime_bytes
    total = (private + room + (112 << 20)) * 64 // 63
    monkeypatch.setattr(memory._limits, "budget", lambda: replace(budget, total=total, private=private))
    wait_for(lambda: memory.budget.total == total)


@pytest.mark.parametrize("tier", ["cpu-fp32", "cpu-int4"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt2"])
def test_paged_logits_equal_resident_ones_bit_for_bit(tmp_path, model_type, tier):
    parts = assemble(load_settings(model=str(save_tiny(tmp_path, tiny_config(model_type, hidden_size=256))), tier=tier))
    cpu, prompts = parts.model.cpu, random_prompts(30, 1, 9)
    resident = logits_of(parts, prompts)
    while cpu.paged.repack_a_little():
        pass
    for share in (0.9, 0, 0.5, 2, 0.7):
        room, before = int(share * cpu.pager.total_bytes), cpu.pager.figures()["bytes_read"]
        parts.memory.settle = lambda *_, room=room: cpu.pager.fit(room)
        assert all(a.equal(b) for a, b in zip(logits_of(parts, prompts), resident, strict=True))
        figures = cpu.pager.figures()
        assert (figures["bytes_read"] > before) == (share < 1)
        assert figures["resident_bytes"] + figures["buffer_bytes"] <= max(room, cpu.pager.least_bytes)


def test_only_routed_experts_are_read_and_recent_ones_are_kept(tmp_path):
    config = tiny_config("mixtral", num_local_experts=64, num_hidden_layers=2)
    parts = assemble(load_settings(model=str(save_tiny(tmp_path, config))))
    pager = parts.model.cpu.pager
    parts.memory.settle = lambda *_: pager.fit(pager.total_bytes // 2)
    for _ in range(2):
        logits_of(parts, [[5]])
        assert pager.figures()["bytes_read"] == 2 * 2 * 3 * 64 * 128 * 2  # layers, experts, matrices, their bytes


@pytest.mark.parametrize("kept", [10, 50, 90])
def test_resident_chunks_are_spread_evenly(kept):
    places = sorted(keeping_order(100)[:kept])
    assert max(b - a for a, b in pairwise(places)) <= 2 * 100 / kept + 1


def test_memory_is_given_back_and_taken_again_and_no_request_fails(llama, start, monkeypatch):
    engine = start(llama, speculate="off")
    requests = [Request(prompt=prompt, max_tokens=100, ignore_eos=True) for prompt in random_prompts(*[60] * 6)]
    expected = [reply.tokens for reply in engine.generate(requests)]
    wait_for(lambda: engine.parts.model.cpu.paged.repacked)
    with monkeypatch.context() as tight:
        squeeze(tight, engine, 0)
        wait_for(lambda: engine.describe()["memory"]["resident_bytes"] == 0)
        assert [reply.tokens for reply in engine.generate(requests)] == expected
    wait_for(lambda: engine.describe()["memory"]["resident_chunks"] == engine.describe()["memory"]["chunks"])

    squeeze(monkeypatch, engine, engine.parts.memory._largest_step_bytes + 30 * engine.parts.block_bytes)
    assert [reply.tokens for reply in engine.generate(requests)] == expected
    assert engine.describe()["preemptions"] > 0


def test_a_failed_read_fails_the_request_and_the_next_is_right(llama, start, monkeypatch):
    engine = start(llama)
    request = replace(REQUEST, prompt=random_prompts(50)[0])
    expected = start(llama).generate([request])[0].tokens
    squeeze(monkeypatch, engine, 0)
    wait_for(lambda: engine.describe()["memory"]["resident_bytes"] == 0)
    reads, real_read = iter(range(20)), os.preadv

    def read_then_fail(descriptor, buffers, offset):
        if len(buffers[0]) >= 4096 and next(reads, None) is None:
            raise OSError(errno.EIO, "Input/output error")
        return real_read(descriptor, buffers, offset)

    with monkeypatch.context() as broken:
        broken.setattr(os, "preadv", read_then_fail)
        with pytest.raises(GenerationError, match="Input/output error"):
            engine.generate([request])
    assert engine.generate([request])[0].tokens == expected


def test_a_checkpoint_written_to_while_serving_fails_clearly(llama, tmp_path, start):
    engine, other = start(llama), save_tiny(tmp_path / "other", tiny_config("llama"))
    running = [Request(prompt=[5], max_tokens=250, ignore_eos=True)] * 900
    events = []
    engine.submit(running, [events.append] * len(running))
    subprocess.run(["cp", other / "model.safetensors", llama / "model.safetensors"], check=True)  # truncates first
    wait_for(lambda: len(events) == len(running))
    assert "model.safetensors was written to" in str(events[-1])
    assert len({event.text for event in events if not isinstance(event, Exception)}) <= 1
    with pytest.raises(UnavailableError, match="restart"):
        engine.generate([REQUEST])


def test_a_draft_model_s_checkpoint_is_watched_too(llama, tmp_path, start):
    engine = start(llama, speculate=str(draft := save_tiny(tmp_path / "draft", tiny_config("llama"))))
    with (draft / "model.safetensors").open("r+b"):  # returns once the engine has let go
        assert "was written to" in engine.failure


def test_a_writer_that_gives_up_stops_nothing_and_the_next_is_still_seen(llama, start):
    engine, path = start(llama), llama / "model.safetensors"
    expected = engine.generate([REQUEST])[0].tokens
    for _ in range(3):
        path.chmod(0o600)  # changes its ctime, and none of its bytes
        engine.generate([REQUEST])
        with pytest.raises(BlockingIOError):
            os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        assert engine.generate([REQUEST])[0].tokens == expected
    with path.open("r+b"):  # returns once the engine has let go
        assert "was written to" in engine.failure


def test_a_write_that_outwaits_the_lease_and_restores_the_time_is_seen(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    file, times = WeightFile(path), path.stat()
    fcntl.fcntl(file._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # as the kernel does once a writer has waited long
    time.sleep(0.02)  # a tick of the file system's clock
    path.write_bytes(b"new")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="was written to"):
            file.check_unchanged()


@pytest.mark.parametrize("tier", ["cpu-fp32", "cpu-int8"])
def test_an_overwritten_checkpoint_never_gets_the_old_cache(llama, tmp_path, start, tier):
    other = save_tiny(tmp_path / "other", tiny_config("llama"))
    first = start(llama, tier=tier)
    wait_for(lambda: first.parts.model.cpu.paged.repacked)
    old = first.generate([REQUEST])
    first.close()
    times = (llama / "model.safetensors").stat()
    shutil.copyfile(other / "model.safetensors", llama / "model.safetensors")
    os.utime(llama / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert start(llama, tier=tier).generate([REQUEST]) == start(other, tier=tier).generate([REQUEST]) != old


@pytest.mark.parametrize("tier", ["cpu-fp32", "cpu-int8"])
@pytest.mark.parametrize("trouble", ["unwritable", "full", "over the cap"])
def test_without_a_usable_cache_folder_the_reply_is_the_same(llama, tmp_path, start, monkeypatch, tier, trouble):
    expected, folder = start(llama, tier=tier).generate([REQUEST]), tmp_path / "cache"
    real_sync = weight_cache._sync

    def sync_unless_on_disk(file):
        if os.readlink(f"/proc/self/fd/{file.fileno()}").startswith(str(folder)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_sync(file)

    if trouble == "unwritable":
        folder.write_text("a file, so that not even root can make the folder")
    elif trouble == "full":
        monkeypatch.setattr(weight_cache, "_sync", sync_unless_on_disk)
    engine = start(llama, tier=tier, offload_folder=folder, offload_size=1 if trouble == "over the cap" else None)
    wait_for(lambda: not engine.parts.model.cpu.paged._work)
    assert engine.generate([REQUEST]) == expected
    assert not list(tmp_path.glob("cache/weights/*"))


def test_a_kill_while_writing_leaves_nothing_trusted_and_old_files_make_way(tmp_path):
    script = (
        "import os, sys, torch, pathlib; from loaders.weight_cache import WeightCache\n"
        "cache = WeightCache(pathlib.Path(sys.argv[1]), 1 << 20, ['a'])\n"
        "work = cache.write([('x', torch.ones(9999).byte(), 0)] * 2, 1)\n"
        "next(work); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
    caches = [WeightCache(tmp_path, 250_000, [name]) for name in "abc"]
    assert [path.suffix for path in tmp_path.glob("weights/*")] == [".part"]
    assert caches[0].open() is None
    for cache in caches:
        list(cache.write([("x", torch.ones(100_000).byte(), 0)], 100_000))
        time.sleep(0.02)
    assert [path.suffix for path in tmp_path.glob("weights/*")] == [".weights"] * 2
    assert [cache.open() is not None for cache in caches] == [False, True, True]
    os.truncate(caches[1]._path, 50_000)
    assert caches[1].open() is None


def test_repacked_weights_in_use_are_never_evicted(tmp_path):
    first, second = (WeightCache(tmp_path, 150_000, [name]) for name in "ab")
    pieces = [("x", torch.ones(100_000).byte(), 0)]
    list(first.write(pieces, 100_000))
    held = first.open()
    with pytest.raises(OSError, match="too little room"):
        list(second.write(pieces, 100_000))
    assert first.open().keys() == held.keys()


def test_beams_are_right_when_memory_is_gone(llama, start, monkeypatch):
    engine, request = start(llama), Request(prompt=random_prompts(21)[0], max_tokens=20, beams=4, ignore_eos=True)
    expected = start(llama).generate([request])[0].tokens
    squeeze(monkeypatch, engine, 0)
    assert engine.generate([request])[0].tokens == expected


def test_serving_goes_on_while_the_budget_cannot_be_read(llama, start, monkeypatch):
    def no_descriptors():
        attempts.append(1)
        raise OSError(errno.EMFILE, "Too many open files")

    engine, attempts = start(llama), []
    monkeypatch.setattr(engine.parts.memory._limits, "budget", no_descriptors)
    wait_for(lambda: len(attempts) > 1, seconds=10)
    assert len(engine.generate([REQUEST])[0].tokens) == 8
