"""One request's progress: what to draw from each row of its logits, and what to do with the result."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from compute.sampling import NOT_FINITE, Draw
from engine.grammar import Follower
from engine.request import GenerationError
from engine.scheduler import Scheduler
from engine.sequence import Sequence, Work
from engine.writer import ReplyWriter

_COLDEST = 1e-6  # a lower temperature is greedy in effect, and would underflow


class Generation(ABC):
    def __init__(self, writer: ReplyWriter) -> None:
        self.writer, self.request = writer, writer.request
        scope = f"{self.request.owner} {self.request.adapter!r}".encode()
        self.sequences = [Sequence(self.request.prompt, scope, score_all=self.request.score_prompt)]
        self.sequences[0].adapter = self.request.adapter

    @abstractmethod
    def draw(self, sequence: Sequence, position: int, logits: int, width: int) -> Draw:
        """What to draw from the `width` logits at an address, which follow the token at `position`."""

    @abstractmethod
    def record(self, work: Work, logits: torch.Tensor, results: np.ndarray, scheduler: Scheduler) -> None:
        """Take what was drawn from each of the work's rows. `logits` has all of the step's."""


def check_drawn(token: int) -> None:
    if token < 0:
        raise GenerationError(
            "The model's logits are not finite: its weights are damaged, or overflow this tier's number type"
            if token == NOT_FINITE
            else "No token can come next: the grammar is too costly here, or other settings forbid all that it allows"
        )


class TokenByToken(Generation):
    """Greedy or sampled. A position's noise comes from the seed and that position alone."""

    def __init__(self, writer: ReplyWriter) -> None:
        super().__init__(writer)
        sampling = self.request.sampling
        self._settings: dict[str, Any] = {
            "prompt_length": len(self.request.prompt),
            "temperature": sampling.temperature if sampling.temperature >= _COLDEST else 0.0,
            "top_k": max(sampling.top_k, 0),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "typical_p": sampling.typical_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }
        self._grammar = self.request.grammar and Follower(self.request.grammar, writer.end_tokens)
        too_early = dict.fromkeys(writer.end_tokens if self.request.min_tokens else (), -torch.inf)
        self._bias, self._early_bias = (
            _bias_fields(sampling.logit_bias),
            _bias_fields({**sampling.logit_bias, **too_early}),
        )

    def draw(self, sequence: Sequence, position: int, logits: int, width: int) -> Draw:
        choosable, top_count = min(width, self.writer.vocabulary.size), self.request.top_logprobs
        row: dict[str, Any] = {"logits": logits, "vocabulary": width, "choosable": choosable, "top_count": top_count}
        generated = position + 1 - len(self.request.prompt)
        if generated < 0:
            return Draw(**row, given=sequence.tokens[position + 1])
        noise = hashlib.blake2b(f"{self.request.sampling.seed} {generated}".encode(), digest_size=8).digest()
        return Draw(
            **row,
            history=sequence.tokens.buffer_info()[0],
            length=position + 1,
            allowed=self._grammar
            and self._grammar.allowed_after(sequence.tokens[len(self.request.prompt) : position + 1].tolist()),
            noise=int.from_bytes(noise, signed=True),
            **self._settings,
            **self._early_bias if generated < self.request.min_tokens else self._bias,
        )

    def record(self, work: Work, logits: torch.Tensor, results: np.ndarray, scheduler: Scheduler) -> None:
        sequence, writer = work.sequence, self.writer
        confirmed = work.stop - work.drafts
        drafts = sequence.tokens[confirmed : work.stop]
        del sequence.tokens[confirmed : work.stop]
        sequence.computed, writer.cached_tokens = confirmed, sequence.cached_tokens or 0
        for position, result in enumerate(results.tolist(), work.stop - work.rows):
            token, _, logprob, listed, others, logprobs = result
            check_drawn(token)
            top = tuple(zip(others[:listed].tolist(), logprobs[:listed].tolist(), strict=True)) if listed else ()
            if position + 1 < len(self.request.prompt):
                token, sequence.scored = sequence.tokens[position + 1], position + 1
                writer.add_prompt_token(token, logprob, top)
            elif not writer.max_tokens:
                writer.finish("length")
            else:
                writer.add(token, logprob, top)
                sequence.append(token)
                sequence.computed = position + 1
                # The next row is valid only if it was computed after this very token.
                if writer.finished or not drafts or drafts.pop(0) != token:
                    break


def _bias_fields(bias: Mapping[int, float]) -> dict[str, Any]:
    if not bias:
        return {}
    values = torch.tensor(list(bias.values()), dtype=torch.float32)
    return {"bias_tokens": torch.tensor(list(bias)), "bias_values": values, "biases": len(bias)}
