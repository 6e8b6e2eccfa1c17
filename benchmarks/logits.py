"""Whole rows of logits, straight from a runner."""

from collections.abc import Sequence as Many

import torch

from engine.assembly import Assembly
from engine.sequence import Sequence


@torch.no_grad()
def logits_of(parts: Assembly, prompts: Many[Many[int]]) -> list[torch.Tensor]:
    """[tokens, vocabulary] for each prompt. They run together, cut into steps as the scheduler sees fit."""
    sequences = [Sequence(prompt, score_all=True) for prompt in prompts]
    rows: dict[Sequence, list[torch.Tensor]] = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        parts.scheduler.add(sequence)
    while parts.scheduler.sequences:
        step = parts.scheduler.schedule()
        if parts.memory:
            parts.memory.settle(len(step.works), step.tokens, step.rows)
        logits = parts.runner.run(step.works).to("cpu", copy=True).split([work.rows for work in step.works])
        for work, own in zip(step.works, logits, strict=True):
            rows[work.sequence].append(own)
            work.sequence.computed, work.sequence.scored = work.stop, max(work.stop, work.sequence.scored)
            if work.stop == len(work.sequence.tokens):
                parts.scheduler.remove(work.sequence)
    return [torch.cat([piece for piece in pieces if len(piece)]) for pieces in rows.values()]
