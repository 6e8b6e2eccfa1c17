"""Turns a request's chosen tokens into its reply, and knows when that is finished."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeAlias

from engine.request import Finish, Observer, Reply, Request, Token
from engine.text import Detokeniser, StopScanner, Vocabulary

Listener: TypeAlias = Callable[[Reply | Exception], None]  # called on the engine's thread
_NOBODY = Observer()


class ReplyWriter:
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        eos: frozenset[int],
        listener: Listener,
        observer: Observer = _NOBODY,
    ) -> None:
        assert request.max_tokens is not None
        self.request, self.vocabulary, self.max_tokens = request, vocabulary, request.max_tokens
        self.end_tokens = request.stop_tokens | (frozenset() if request.ignore_eos else eos)
        self.generated = self.cached_tokens = 0
        self.finished = False
        self.accepted_at = time.monotonic()
        self.started_at: float | None = None  # of its first step
        self._listener, self._pending = listener, Reply()
        self._observer, self._observed, self._observed_at = observer, 0, 0.0
        self._text = Detokeniser(vocabulary, request.prompt, keep_special=request.keep_special)
        self._stops = StopScanner(request.stop, keep=request.keep_stop)
        if request.score_prompt:
            self._prompt_texts = vocabulary.pieces(request.prompt)
            self.add_prompt_token(request.prompt[0], None, ())

    def add_prompt_token(self, token: int, logprob: float | None, top: tuple[tuple[int, float], ...]) -> None:
        self._pending.prompt.append(Token(token, next(self._prompt_texts), logprob, top))

    def add(self, token: int, logprob: float, top: tuple[tuple[int, float], ...] = ()) -> None:
        self.generated += 1
        ends = token in self.end_tokens
        last = ends or self.generated == self.max_tokens
        text = ("" if ends else self._text.add(token)) + (self._text.flush() if last else "")
        if self.generated >= self.request.min_tokens:
            text = self._stops.add(text)
        self._pending.tokens.append(Token(token, text, logprob, top))
        if self._stops.matched is not None:
            self.finish("stop")
        elif last:
            self._pending.tokens[-1] = replace(self._pending.tokens[-1], text=text + self._stops.flush())
            self.finish("eos" if ends else "length")

    def set_embedding(self, numbers: list[float]) -> None:
        self._pending.embedding = numbers
        self.finish("length")

    def finish(self, reason: Literal["eos", "stop", "length"]) -> None:
        sampling = self.request.sampling
        counts = len(self.request.prompt), self.cached_tokens, self.generated
        seed = sampling.seed if sampling.temperature else None
        self._pending.finish = Finish(reason, self._stops.matched, *counts, seed, self._queue_seconds)
        self.finished = True

    def send(self) -> None:
        """After each step that the request was part of."""
        if self.finished or self.generated > self._observed:
            self._observe()
        if self.finished or (self.request.stream and self._pending.tokens):
            piece, self._pending = self._pending, Reply()
            self._listener(piece)

    def fail(self, error: Exception) -> None:
        self.finished = True
        self._listener(error)

    @property
    def _queue_seconds(self) -> float:
        return (self.started_at or self.accepted_at) - self.accepted_at

    def _observe(self) -> None:
        now = time.monotonic()
        if not self._observed:
            waited = now - self.accepted_at
            self._observer.began(len(self.request.prompt), self.cached_tokens, self._queue_seconds, waited)
        self._observer.generated(self.generated - self._observed, now - self._observed_at if self._observed else None)
        self._observed, self._observed_at = self.generated, now
