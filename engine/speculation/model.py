"""Guesses from a cheaper model, drawn with the request's own settings and noise."""

import math
from collections.abc import Sequence

from compute.sampling import Draws
from engine.generation import Generation
from engine.runners.runner import Runner
from engine.sequence import Work
from engine.speculation.drafter import Drafter, Guess

_GRADES = 8  # by the draft's own probability for its guess


class ModelDrafter(Drafter):
    """The runner uses the sequences' own block numbers.

    If it `shares_cache`, it reads the exact keys and values, and what it writes is overwritten by the check.
    Otherwise it has a cache of its own, and first catches up on whatever it has not seen.
    """

    def __init__(self, runner: Runner, drawer: Draws, max_tokens: int, *, shares_cache: bool) -> None:
        self.runner, self._max_tokens, self._shares_cache = runner, max_tokens, shares_cache
        self._drawer = drawer
        lowest = 0.6 if shares_cache else 0.3
        self.chances = [lowest + (0.98 - lowest) * grade / (_GRADES - 1) for grade in range(_GRADES)]

    def guess(self, asked: Sequence[tuple[Work, Generation]]) -> list[Guess | None]:
        works, each = [], max(1, self._max_tokens // len(asked))
        for work, _ in asked:
            sequence, stop = work.sequence, len(work.sequence.tokens)
            start = max(sequence.drafted, work.start) if self._shares_cache else sequence.drafted
            while stop - start > each:
                self.runner.run([Work(sequence, start, start := min(start + self._max_tokens, stop - 1), 0)])
            works.append(Work(sequence, min(start, stop - 1), stop, 1))
            sequence.drafted = stop
        logits = self.runner.run(works).to(self._drawer.device)
        draws = [
            generation.draw(work.sequence, work.stop - 1, row.data_ptr(), len(row))
            for work, (_, generation), row in zip(works, asked, logits, strict=True)
        ]
        guesses: list[Guess | None] = []
        for result in self._drawer(draws):
            token = int(result["token"])
            grade = token >= 0 and min(int(_GRADES * math.exp(result["logprob"])), _GRADES - 1)
            guesses.append(Guess(token, grade) if token >= 0 else None)
        return guesses
