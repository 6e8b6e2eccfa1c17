"""Decides what each step computes. It handles plain integers, and needs no model.

Sequences are served oldest first. One that needs blocks takes them from the youngest, which is computed
again later, so memory pressure delays requests but never fails them.
"""

import copy
import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.blocks import BlockPool
from engine.sequence import Sequence, Work


@dataclass
class Step:
    works: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # blocks to copy first: source, target

    @property
    def tokens(self) -> int:
        return sum(work.count for work in self.works)

    @property
    def rows(self) -> int:
        return sum(work.rows for work in self.works)


class Scheduler:
    def __init__(
        self, pool: BlockPool, block_size: int, *, max_batch: int, max_tokens: int, max_rows: int, sharing: bool = True
    ) -> None:
        """Without `sharing`, blocks only stand for the memory of a cache that the model itself keeps."""
        self.pool, self._block_size, self._sharing = pool, block_size, sharing
        self.max_batch, self.max_tokens, self.max_rows = max_batch, max_tokens, max_rows  # in one step
        self.sequences: list[Sequence] = []  # oldest first
        self.restore: Callable[[bytes], int | None] = lambda key: None  # a block from a slower cache, by its key
        self.preemptions = 0
        self.last_batch = 0  # sequences in the latest step

    def add(self, sequence: Sequence) -> None:
        self.sequences.append(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """A twin that shares the parent's blocks until either writes to one."""
        twin = copy.deepcopy(parent)
        if self._sharing:
            for block in twin.blocks:
                self.pool.share(block)
        elif self.pool.available >= len(parent.blocks):
            twin.blocks = array("q", (self.pool.take() for _ in parent.blocks))
        else:
            twin.blocks = array("q")
            self._unload(twin)
        self.sequences.insert(self.sequences.index(parent) + 1, twin)
        return twin

    def remove(self, sequence: Sequence) -> list[bytes]:
        """Returns the keys of the blocks that it leaves in the cache."""
        self._publish(sequence, sequence.computed)
        keys = sequence.keys
        self._unload(sequence)
        self.sequences.remove(sequence)
        return keys

    def discard_computed(self) -> None:
        """After a failed step, whose blocks were published but may be half written."""
        for sequence in self.sequences:
            self._unload(sequence)
        self.pool.forget_cached()

    def schedule(self) -> Step:
        step, tokens_left, rows_left = Step(), self.max_tokens, self.max_rows
        for place, sequence in enumerate(self.sequences):
            if sequence.scored == len(sequence.tokens):  # a beam that waits for the others
                continue
            if not (tokens_left and rows_left and len(step.works) < self.max_batch and self._reserve(place, step)):
                break
            first_row = max(sequence.computed, sequence.scored)
            stop = min(len(sequence.tokens), sequence.computed + tokens_left, first_row + rows_left)
            work = Work(sequence, sequence.computed, stop, max(0, stop - first_row))
            # Published before they are written, so that a twin later in this step shares them.
            self._publish(sequence, stop)
            step.works.append(work)
            tokens_left, rows_left = tokens_left - work.count, rows_left - work.rows
        self.last_batch = len(step.works)
        return step

    def make_room_for_draft(self, work: Work) -> bool:
        """Make sure that one more token has a block, without preempting anyone. Returns whether it has."""
        blocks = work.sequence.blocks
        if len(blocks) * self._block_size == work.stop and self.pool.available > 0:
            blocks.append(self.pool.take())
        return len(blocks) * self._block_size > work.stop

    def _reserve(self, place: int, step: Step) -> bool:
        """Take blocks for all of a sequence's known tokens, so that a prefill is not begun only to be preempted."""
        sequence, pool = self.sequences[place], self.pool
        if not sequence.blocks:
            self._take_cached_prefix(sequence)
        writing = sequence.computed // self._block_size
        shared = writing < len(sequence.blocks) and pool.is_shared(sequence.blocks[writing])
        new = max(0, -(-len(sequence.tokens) // self._block_size) - len(sequence.blocks))
        if pool.available < new + shared:
            for younger in reversed(self.sequences[place + 1 :]):
                if younger.blocks and pool.available < new + shared:
                    self._unload(younger)
                    self.preemptions += 1
            if pool.available < new + shared and step.works:  # the first goes on whatever the limit
                return False
        if shared:
            original, sequence.blocks[writing] = sequence.blocks[writing], pool.take()
            step.copies.append((original, sequence.blocks[writing]))
            pool.give_back(original)
        sequence.blocks.extend(pool.take() for _ in range(new))
        return True

    def _take_cached_prefix(self, sequence: Sequence) -> None:
        while self.pool.cache_limit and sequence.computed + self._block_size <= sequence.scored:
            key = self._next_key(sequence)
            if (block := self.pool.find(key)) is not None:
                self.pool.share(block)
            elif (block := self.restore(key)) is None:
                break
            sequence.blocks.append(block)
            sequence.keys.append(key)
            sequence.computed += self._block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        for index in range(len(sequence.keys), tokens // self._block_size if self.pool.cache_limit else 0):
            sequence.keys.append(self._next_key(sequence))
            self.pool.publish(sequence.keys[-1], sequence.blocks[index])

    def _next_key(self, sequence: Sequence) -> bytes:
        """Stands for the scope and for every token up to the end of the next block."""
        start = len(sequence.keys) * self._block_size
        before = sequence.keys[-1] if sequence.keys else hashlib.sha256(sequence.scope).digest()
        return hashlib.sha256(before + sequence.tokens[start : start + self._block_size].tobytes()).digest()

    def _unload(self, sequence: Sequence) -> None:
        self._publish(sequence, sequence.computed)
        while sequence.blocks:  # from the end, so that a cached prompt loses its end first
            self.pool.give_back(sequence.blocks.pop())
        sequence.computed, sequence.drafted, sequence.keys, sequence.state = 0, 0, [], None
