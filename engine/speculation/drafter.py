"""A source of guesses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from engine.generation import Generation
from engine.sequence import Work


class Guess(NamedTuple):
    token: int
    grade: int  # how sure the drafter is, as an index into its `chances`


class Drafter(ABC):
    chances: list[float]  # that a guess of each grade is right: a first estimate, which the speculator corrects
    ready = True
    free = False  # whether a guess costs next to nothing

    @abstractmethod
    def guess(self, asked: Sequence[tuple[Work, Generation]]) -> list[Guess | None]:
        """The token after each sequence's last, which may itself be a guess."""

    def learn(self, generation: Generation) -> None:  # noqa: B027
        """Take note of a finished reply."""
