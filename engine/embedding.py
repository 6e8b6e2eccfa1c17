"""A request for a prompt's pooled hidden states."""

import numpy as np
import torch

from compute.sampling import Draw
from engine.generation import Generation, check_drawn
from engine.request import RequestError
from engine.runners.runner import Runner
from engine.scheduler import Scheduler
from engine.sequence import Sequence, Work
from engine.writer import ReplyWriter
from loaders.pooling import Pooling


class Embedding(Generation):
    def __init__(self, writer: ReplyWriter, pooling: Pooling, runner: Runner) -> None:
        if pooling.obstacle:
            raise RequestError(pooling.obstacle, "model")
        super().__init__(writer)
        self._pooling, self._runner = pooling, runner
        self._pooled: torch.Tensor | None = None
        if pooling.mode != "lasttoken":
            self.sequences[0].scored = 0

    def draw(self, sequence: Sequence, position: int, logits: int, width: int) -> Draw:
        return Draw(logits, width, 1)

    def record(self, work: Work, logits: torch.Tensor, results: np.ndarray, scheduler: Scheduler) -> None:
        sequence, mode, length = work.sequence, self._pooling.mode, len(self.request.prompt)
        sequence.computed, sequence.scored = work.stop, max(sequence.scored, work.stop)
        if not work.rows:
            return
        rows = self._runner.hidden[work.first_row : work.first_row + work.rows].cpu().double()
        for position, row, result in zip(range(work.stop - work.rows, work.stop), rows, results, strict=True):
            check_drawn(result["token"])
            weight = {"mean": 1 / length, "weightedmean": 2 * (position + 1) / (length * (length + 1))}.get(mode, 1)
            if self._pooled is None:
                self._pooled = row * weight
            elif mode != "cls":
                self._pooled = self._pooled.maximum(row) if mode == "max" else self._pooled + row * weight
        if work.stop == length and self._pooled is not None:
            pooled = torch.nn.functional.normalize(self._pooled, dim=0) if self._pooling.normalised else self._pooled
            self.writer.set_embedding(pooled.float().tolist())
