"""Decides how many guesses a step carries: each one that is expected to save more time than it costs.

A guess is kept only if it equals the token that the request draws at that position anyway, so no
choice made here can change a reply.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine import sequence
from engine.generation import Generation, TokenByToken
from engine.scheduler import Scheduler, Step
from engine.speculation.costs import Costs, toward
from engine.speculation.drafter import Drafter, Guess

_MOST_GUESSES = 23  # for one sequence in one step
_MARGIN = 1.25  # costs are noisy, so a guess that would only just pay is not made
_SURE = 0.7  # a free guess that is less likely than this is left to the model, where there is one


@dataclass
class _Chain:
    work: sequence.Work
    generation: Generation
    chance: float = 1.0  # that all of its guesses are right
    guesses: list[tuple[Drafter, Guess]] = field(default_factory=list)  # with a last one that may not be checked


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], scheduler: Scheduler) -> None:
        """Drafters are asked in order, each going on from the guesses of those before it."""
        self.drafters, self._scheduler, self._costs = list(drafters), scheduler, Costs()
        self._round_seconds: dict[Drafter, float] = {}
        self._mean_chance: dict[Drafter, float] = {}
        self._chains: list[_Chain] = []
        self.guessed = self.accepted = 0

    def extend(self, step: Step, owners: Mapping[sequence.Sequence, Generation]) -> None:
        """Add guesses to a step that only decodes. One with a prefill has no arithmetic to spare."""
        self._started, self._chains = time.perf_counter(), []
        self._decoding = all(work.count == work.rows == 1 for work in step.works)
        worth = self._costs.token_worth(len(step.works))
        if self._decoding and worth:
            self._room = min(self._scheduler.max_tokens, self._scheduler.max_rows) - len(step.works)
            pairs = ((work, owners[work.sequence]) for work in step.works if work.stop == len(work.sequence.tokens))
            self._chains = [
                _Chain(work, generation) for work, generation in pairs if isinstance(generation, TokenByToken)
            ]
            ready = [drafter for drafter in self.drafters if drafter.ready]
            for drafter in ready:
                self._draft(drafter, worth, 0.0 if drafter is ready[-1] else _SURE)
        self._drafted = time.perf_counter()

    def review(self, step: Step) -> None:
        """Learn from a step that has been recorded."""
        now, guesses, accepted = time.perf_counter(), 0, 0
        for chain in self._chains:
            work = chain.work
            first = work.stop - work.drafts
            for (drafter, guess), actual in zip(chain.guesses, work.sequence.tokens[first:], strict=False):
                right = guess.token == actual
                drafter.chances[guess.grade] = toward(drafter.chances[guess.grade], right, 0.04)
                self._mean_chance[drafter] = toward(self._mean_chance.get(drafter, 0.7), right, 0.03)
                if not right:
                    break
            guesses, accepted = guesses + work.drafts, accepted + len(work.sequence.tokens) - first - 1
            work.sequence.drafted = min(work.sequence.drafted, len(work.sequence.tokens) - 1)
        self.guessed, self.accepted = self.guessed + guesses, self.accepted + accepted
        if self._decoding:
            count = len(step.works)
            self._costs.note_decode(count, guesses, count + accepted, now - self._drafted, now - self._started)
        else:
            self._costs.note_prefill(step.tokens, now - self._drafted)

    def learn(self, generation: Generation) -> None:
        for drafter in self.drafters:
            drafter.learn(generation)

    def _draft(self, drafter: Drafter, worth: float, least_chance: float) -> None:
        check, chains = _MARGIN * (self._costs.check or 0.0), self._chains
        # A model that has not been asked for a while is given the benefit of the doubt again.
        likely = max(drafter.chances) if drafter.free else self._mean_chance.get(drafter, 0.7)
        if not drafter.free:
            self._mean_chance[drafter] = max(likely, toward(likely, 0.7, 0.01))
            self._round_seconds[drafter] = 0.995 * self._round_seconds.get(drafter, 0.0)
        while chains := [chain for chain in chains if chain.chance * likely * worth > check and self._has_room(chain)]:
            gain = sum(chain.chance * likely * worth - check for chain in chains)
            if gain <= self._round_seconds.get(drafter, 0.0):
                return
            going_on, started = [], time.perf_counter()
            catching_up = any(chain.work.sequence.drafted == 0 for chain in chains)
            for chain, guess in zip(chains, drafter.guess([(c.work, c.generation) for c in chains]), strict=True):
                if guess:
                    chain.guesses[chain.work.drafts :] = [(drafter, guess)]
                    chance = drafter.chances[guess.grade]
                    if chance >= least_chance and chain.chance * chance * worth > check and self._room:
                        self._append(chain, guess.token, chance)
                        going_on.append(chain)
            if not (drafter.free or catching_up):
                self._round_seconds[drafter] = toward(self._round_seconds[drafter], time.perf_counter() - started, 0.2)
            chains = going_on

    def _has_room(self, chain: _Chain) -> bool:
        work, writer = chain.work, chain.generation.writer
        within = self._room and work.drafts < min(_MOST_GUESSES, writer.max_tokens - writer.generated - 1)
        return bool(within) and self._scheduler.make_room_for_draft(work)

    def _append(self, chain: _Chain, token: int, chance: float) -> None:
        work = chain.work
        work.sequence.tokens.append(token)
        work.stop, work.rows, work.drafts = work.stop + 1, work.rows + 1, work.drafts + 1
        chain.chance *= chance
        self._room -= 1
