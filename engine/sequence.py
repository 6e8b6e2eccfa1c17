"""A run of tokens being computed, and the part of it that one step computes."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class Sequence:
    def __init__(self, tokens: Iterable[int], scope: bytes = b"", *, score_all: bool = False) -> None:
        self.tokens = array("q", tokens)
        self.scope = scope  # cached blocks are shared only within a scope
        self.adapter: str | None = None
        self.computed = 0  # tokens whose keys and values are held
        self.scored = 0 if score_all else len(self.tokens) - 1  # the first position whose logits are still needed
        self.blocks = array("q")
        self.keys: list[bytes] = []  # of the blocks that have been published
        self.cached_tokens: int | None = None  # found in the prefix cache when first scheduled
        self.drafted = 0  # tokens that a draft model has seen
        self.state: Any = None  # a runner's own, for models that keep no blocks

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.scored = len(self.tokens) - 1


@dataclass
class Work:
    sequence: Sequence
    start: int
    stop: int
    rows: int  # how many of the last positions need logits
    first_row: int = 0  # among the step's
    drafts: int = 0  # how many of the last tokens are guesses

    @property
    def count(self) -> int:
        return self.stop - self.start
