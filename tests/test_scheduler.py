from hypothesis import given
from hypothesis import strategies as st

from engine.blocks import BlockPool
from engine.scheduler import Scheduler
from engine.sequence import Sequence

BLOCK = 4


class World:
    """A scheduler, and a stand-in for the KV cache that holds each position's whole history."""

    def __init__(self, blocks=64, cache=64, max_tokens=16):
        self.pool = BlockPool(blocks, cache)
        self.scheduler = Scheduler(self.pool, BLOCK, max_batch=4, max_tokens=max_tokens, max_rows=4)
        self.slots, self.computed = {}, 0

    def add(self, tokens, scope=b""):
        self.scheduler.add(sequence := Sequence(tokens, scope))
        return sequence

    def step(self, longest):
        step = self.scheduler.schedule()
        assert step.works
        assert step.tokens <= self.scheduler.max_tokens
        for source, target in step.copies:
            self.slots |= {(target, slot): self.slots.get((source, slot)) for slot in range(BLOCK)}
        for work in step.works:
            self.slots |= dict(self._history(work.sequence, at) for at in range(work.start, work.stop))
        for work in step.works:
            sequence = work.sequence
            assert all(
                self.slots[slot] == history
                for slot, history in (self._history(sequence, at) for at in range(work.stop))
            )
            sequence.computed, self.computed = work.stop, self.computed + work.count
            if work.rows and len(sequence.tokens) >= longest:
                self.scheduler.remove(sequence)
            elif work.rows:
                sequence.append(id(sequence) // 64 % 2)
        return step

    def finish(self, longest=0):
        while self.scheduler.sequences:
            self.step(longest)

    def _history(self, sequence, at):
        return (sequence.blocks[at // BLOCK], at % BLOCK), (sequence.scope, sequence.tokens[: at + 1].tolist())


ACTIONS = st.tuples(
    st.sampled_from(["add", "add", "step", "step", "step", "fork", "cancel", "limit", "fail", "shrink"]),
    st.lists(st.integers(0, 1), min_size=1, max_size=20),
)


@given(st.lists(ACTIONS, max_size=60), st.integers(0, 12))
def test_every_token_sees_its_own_history_and_no_block_leaks(actions, cache):
    world = World(blocks=12, cache=cache, max_tokens=7)
    scheduler = world.scheduler
    for action, numbers in actions:
        some = scheduler.sequences and scheduler.sequences[len(numbers) % len(scheduler.sequences)]
        if action == "add":
            world.add(numbers, bytes(len(numbers) % 2))
        elif action == "limit":
            world.pool.limit = min(len(numbers), 12)
        elif action == "fail":
            scheduler.discard_computed()
        elif action == "shrink":
            for block in world.pool.shrink(empty=0, cached=numbers[0]):
                world.slots |= {(block, slot): None for slot in range(BLOCK)}
        elif some and action == "step":
            world.step(24)
        elif some:
            scheduler.fork(some) if action == "fork" else scheduler.remove(some)
    world.finish(24)
    assert world.pool.used == 0


def test_twins_share_one_prefill_and_the_last_token_is_always_computed():
    world = World(max_tokens=64)
    twins = [world.add(range(16)) for _ in range(3)]
    world.finish()
    assert [twin.cached_tokens for twin in twins] == [0, 12, 12]
    assert world.computed == 16 + 4 + 4


def test_other_scopes_and_other_beginnings_miss():
    world = World()
    world.add(range(13), b"one")
    world.finish()
    later = [world.add(range(13), b"one"), world.add(range(13), b"two"), world.add([99, *range(1, 13)], b"one")]
    world.finish()
    assert [sequence.cached_tokens for sequence in later] == [12, 0, 0]


def test_a_short_request_between_turns_leaves_the_conversation_cached():
    world = World(cache=16)
    for tokens in (range(40), range(100, 109)):
        world.add(tokens)
        world.finish()
    turn = world.add(range(50))
    world.finish()
    assert turn.cached_tokens == 40


def test_the_youngest_is_preempted_and_resumed():
    world = World(blocks=6, cache=0)
    older, younger = world.add(range(8)), world.add(range(10, 18))
    while not world.scheduler.preemptions:
        world.step(24)
    assert (bool(older.blocks), bool(younger.blocks)) == (True, False)
    world.finish(24)
    assert len(younger.tokens) == 24


def test_a_step_is_filled_with_all_the_decode_and_prefill_that_fits():
    world = World(max_tokens=16)
    world.add(range(2))
    world.step(24)
    world.add(range(10, 20))
    world.add(range(30, 40))
    assert [(work.count, work.rows) for work in world.step(24).works] == [(1, 1), (10, 1), (5, 0)]
