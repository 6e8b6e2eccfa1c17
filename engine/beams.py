"""Beam search, with the result that transformers gives under its default length penalty and stopping rule."""

from typing import NamedTuple

import numpy as np
import torch

from compute.sampling import Draw
from engine.generation import Generation, check_drawn
from engine.scheduler import Scheduler
from engine.sequence import Sequence, Work
from engine.text import Detokeniser
from engine.writer import ReplyWriter


class _Path(NamedTuple):
    score: float  # the sum of penalised log-probabilities
    steps: tuple[tuple[int, float], ...]  # each token, and its own log-probability

    @property
    def mean_score(self) -> float:
        return self.score / len(self.steps)


class BeamSearch(Generation):
    def __init__(self, writer: ReplyWriter) -> None:
        super().__init__(writer)
        # Enough candidates that, whichever of them end, a full set of beams goes on.
        self._breadth = self.request.beams * max(2, 1 + len(writer.end_tokens))
        self._paths = {self.sequences[0]: _Path(0.0, ())}
        self._candidates: dict[Sequence, list[_Path]] = {}
        self._ended: list[_Path] = []

    def draw(self, sequence: Sequence, position: int, logits: int, width: int) -> Draw:
        return Draw(logits, width, width)

    def record(self, work: Work, logits: torch.Tensor, results: np.ndarray, scheduler: Scheduler) -> None:
        sequence = work.sequence
        sequence.computed, self.writer.cached_tokens = work.stop, sequence.cached_tokens or 0
        if not work.rows:
            return
        check_drawn(results[0]["token"])
        sequence.scored = len(sequence.tokens)
        logprobs = logits[work.first_row, : self.writer.vocabulary.size].cpu() - float(results[0]["log_total"])
        scores, seen = logprobs.clone(), torch.tensor(sequence.tokens.tolist())
        scores[seen[seen < len(scores)]] *= self.request.sampling.repetition_penalty
        path = self._paths[sequence]
        best = (scores + path.score).topk(min(self._breadth, len(scores)))
        pairs = zip(best.values.tolist(), best.indices.tolist(), logprobs[best.indices].tolist(), strict=True)
        self._candidates[sequence] = [_Path(score, (*path.steps, (token, logprob))) for score, token, logprob in pairs]
        if len(self._candidates) == len(self.sequences):
            self._advance(scheduler)

    def _advance(self, scheduler: Scheduler) -> None:
        width, going_on = self.request.beams, []
        ranked = [(path, parent) for parent in self.sequences for path in self._candidates.pop(parent)]
        for rank, (path, parent) in enumerate(sorted(ranked, key=lambda pair: -pair[0].score)[: self._breadth]):
            if not self._ends(path):
                going_on.append((path, parent))
            elif rank < width:
                self._ended.append(path)
        self._ended = sorted(self._ended, key=lambda path: -path.mean_score)[:width]
        hopeless = going_on and len(self._ended) == width and going_on[0][0].mean_score <= self._ended[-1].mean_score
        if hopeless or not going_on:
            for token, logprob in self._ended[0].steps:
                self.writer.add(token, logprob)
            return

        parents = {parent for _, parent in going_on[:width]}
        # Dropped before any fork, so that there are never more states than beams. A fork may run out of memory, so
        # `sequences` is kept true throughout.
        for sequence in [sequence for sequence in self.sequences if sequence not in parents]:
            scheduler.remove(sequence)
            self.sequences.remove(sequence)
        self._paths = {}
        for path, parent in going_on[:width]:
            if taken := parent in self._paths:
                self.sequences.append(scheduler.fork(parent))
            self._paths[self.sequences[-1] if taken else parent] = path
        self.sequences = list(self._paths)
        for sequence, path in self._paths.items():
            sequence.append(path.steps[-1][0])

    def _ends(self, path: _Path) -> bool:
        if path.steps[-1][0] in self.writer.end_tokens or len(path.steps) == self.writer.max_tokens:
            return True
        if not (stops := [stop for stop in self.request.stop if stop]):
            return False
        # No stop matched a token ago, so only the end of the text can hold one. A character takes at most 4 tokens.
        tokens, reach = [token for token, _ in path.steps], 4 * max(map(len, stops))
        text = Detokeniser(self.writer.vocabulary, [*self.request.prompt[-8:], *tokens[:-reach]])
        ending = "".join(text.add(token) for token in tokens[-reach:])
        return any(stop in ending for stop in stops)
