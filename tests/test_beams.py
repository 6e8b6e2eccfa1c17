"""The memory that beams take, where each holds a recurrent state."""

import pytest

from engine.request import GenerationError, Request, RequestError
from tests.servers import fail_with, slow_down, wait_for
from tests.tiny import random_prompts, save_tiny, tiny_config


@pytest.fixture
def engine(tmp_path, start):
    return start(save_tiny(tmp_path, tiny_config("qwen3_5_text")), max_batch=4)


@pytest.mark.parametrize("beams", [3, 6])
def test_every_beam_s_state_is_counted_and_a_crowd_waits_its_turn(engine, monkeypatch, beams):
    requests = [Request(prompt=p, max_tokens=6, beams=beams, ignore_eos=True) for p in random_prompts(9, 9, 9, 9)]
    alone = [engine.generate([request])[0] for request in requests]
    scheduler, memory, fork, held = engine.parts.scheduler, engine.parts.memory, engine.parts.scheduler.fork, []

    def fork_and_count(parent):
        twin = fork(parent)
        held.append(sum(sequence.state.nbytes for sequence in scheduler.sequences if sequence.state is not None))
        return twin

    monkeypatch.setattr(scheduler, "fork", fork_and_count)
    assert engine.generate(requests) == alone
    assert max(held) == beams * memory.state_bytes <= memory._workspace_bytes


def test_a_request_that_waits_for_a_place_can_be_cancelled(engine, monkeypatch):
    request, heard = Request(prompt=[5], max_tokens=6, beams=4, ignore_eos=True), []
    slow_down(monkeypatch, engine, 0.02)
    engine.submit([request], [heard.append])
    engine.submit([request], [heard.append])()
    wait_for(lambda: heard)
    assert engine.generate([request]) == heard


def test_more_beams_than_memory_has_states_for_are_refused(engine):
    engine.parts.memory.state_bytes = engine.parts.scheduler.pool.capacity * engine.parts.block_bytes
    with pytest.raises(RequestError, match="context holds 0"):
        engine.generate([Request(prompt=[5], max_tokens=2, beams=5)])


def test_beams_that_each_copy_the_model_s_own_cache_each_take_its_blocks(tmp_path, start, monkeypatch):
    engine = start(save_tiny(tmp_path, tiny_config("bloom")))
    scheduler, fork, used = engine.parts.scheduler, engine.parts.scheduler.fork, []
    monkeypatch.setattr(scheduler, "fork", lambda parent: (fork(parent), used.append(scheduler.pool.used))[0])
    engine.generate([Request(prompt=random_prompts(40)[0], max_tokens=3, beams=4, ignore_eos=True)])
    assert (max(used), scheduler.pool.used) == (4 * 3, 0)


def test_a_fork_that_runs_out_of_memory_fails_only_its_request(engine, monkeypatch):
    scheduler, fork, forks = engine.parts.scheduler, engine.parts.scheduler.fork, iter(range(4))
    monkeypatch.setattr(
        scheduler, "fork", lambda parent: fork(parent) if next(forks) < 3 else fail_with(MemoryError())()
    )
    with pytest.raises(GenerationError, match="MemoryError"):
        engine.generate([Request(prompt=[5], max_tokens=40, beams=4, ignore_eos=True)])
    assert engine.generate([Request(prompt=[5], max_tokens=2, ignore_eos=True)])[0].tokens
    assert not scheduler.sequences
