"""Which KV blocks are in use, free, or kept because their tokens may be asked for again."""

import heapq
from collections import OrderedDict


class BlockPool:
    """`limit` caps the blocks that hold memory. Past `cache_limit`, cached blocks are reused before new ones."""

    def __init__(self, capacity: int, cache_limit: int) -> None:
        self.capacity = self.limit = capacity
        self.cache_limit = cache_limit
        self._users: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # unused but findable, least recent first
        self._empty: list[int] = []  # unused, and still holding memory
        self._released: list[int] = []  # a heap of blocks that hold none
        self._fresh = 0  # blocks from here on have never been used

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        """Blocks that hold memory."""
        return self._fresh - len(self._released)

    @property
    def available(self) -> int:
        return self.limit - self.used

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._cached and (self.cached >= self.cache_limit or self.held >= self.limit):
            block = self._evict()
        else:
            block = self._new()
        self._users[block] = 1
        return block

    def grow_reserve(self, size: int) -> int | None:
        """Add an empty block, for the caller to give memory, unless `size` can already be taken without new ones."""
        if len(self._empty) >= size or self.held >= self.limit or self.cached >= self.cache_limit > 0:
            return None
        self._empty.append(self._new())
        return self._empty[-1]

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def is_shared(self, block: int) -> bool:
        return self._users[block] > 1

    def give_back(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            del self._users[block]
            if block in self._keys:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def publish(self, key: bytes, block: int) -> None:
        if key not in self._by_key and block not in self._keys:
            self._by_key[key], self._keys[block] = block, key

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def forget_cached(self) -> None:
        while self._cached:
            self._empty.append(self._evict())

    def shrink(self, *, empty: int, cached: int) -> list[int]:
        """Keep at most so many unused blocks of each kind. Returns those whose memory should be released."""
        dropped = [self._empty.pop() for _ in range(len(self._empty) - max(empty, 0))]
        dropped += [self._evict() for _ in range(self.cached - max(cached, 0))]
        for block in dropped:
            heapq.heappush(self._released, block)
        return dropped

    def _new(self) -> int:
        if self._released:
            return heapq.heappop(self._released)
        if self._fresh == self.capacity:
            raise MemoryError("the KV cache is full")
        self._fresh += 1
        return self._fresh - 1

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._by_key[self._keys.pop(block)]
        return block
