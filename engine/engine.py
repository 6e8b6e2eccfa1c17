"""The engine as other threads see it. One thread of its own loads the model, and then runs every step."""

import logging
import math
import queue
import secrets
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from compute.kv_cache import BLOCK
from configs.settings import Settings
from engine.assembly import Assembly, assemble
from engine.beams import BeamSearch
from engine.chat import Chat
from engine.embedding import Embedding
from engine.generation import Generation, TokenByToken
from engine.grammar import Grammars
from engine.prompts import Prompts
from engine.request import (
    SHUTTING_DOWN,
    GenerationError,
    Observer,
    OverloadedError,
    Reply,
    Request,
    RequestError,
    UnavailableError,
)
from engine.stepper import Stepper
from engine.text import Vocabulary
from engine.writer import Listener, ReplyWriter
from loaders.errors import LoadError

log = logging.getLogger("tierserve")
_IDLE_SECONDS = 0.25  # between rounds of housekeeping


class Engine:
    def __init__(self, settings: Settings, observer: Observer | None = None) -> None:
        """Returns once the model is ready. Raises `LoadError` if it cannot be."""
        self.settings, self._observer = settings, observer or Observer()
        self.failure: str | None = None  # why nothing more will be served
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._admission = threading.Lock()
        # Kept apart from the stepper, so that whatever state a fault leaves that in, everyone gets an answer.
        self._unanswered: dict[int, Listener] = {}
        self._tickets = count()
        self._waiting: dict[Generation, None] = {}  # for a place in the batch, oldest first
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=(ready,), name="tierserve-engine", daemon=True)
        self._thread.start()
        ready.result()

    def submit(self, requests: Sequence[Request], listeners: Sequence[Listener]) -> Callable[[], None]:
        """Accepts all of the requests or none. Returns a function that cancels what is left of them."""
        tickets = {next(self._tickets): listener for listener in listeners}
        generations = [self._generation(*pair) for pair in zip(requests, tickets, strict=True)]
        with self._admission:
            if self.failure:
                raise UnavailableError(self.failure)
            if len(self._unanswered) + len(tickets) > self.settings.max_queue:
                raise OverloadedError(f"The queue is full: it holds {self.settings.max_queue} sequences")
            self._unanswered.update(tickets)
            self._inbox.put(partial(self._waiting.update, dict.fromkeys(generations)))
        return partial(self._inbox.put, partial(self._cancel, generations, list(tickets)))

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        """Waits for whole replies."""
        futures: list[Future[Reply]] = [Future() for _ in requests]
        cancel = self.submit([replace(r, stream=False) for r in requests], [partial(_resolve, f) for f in futures])
        try:
            return [future.result() for future in futures]
        finally:
            cancel()

    def check_token_ids(self, tokens: Collection[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.token_count:
            raise RequestError(f"Token ids must be from 0 to {self.token_count - 1}", field)

    def room_after(self, prompt_tokens: int, beams: int = 1) -> int:
        """The longest reply that fits."""
        scheduler, memory = self.parts.scheduler, self.parts.memory
        # State was set aside for a batch. That of any further beams comes out of the KV cache.
        state_bytes = max(0, beams - scheduler.max_batch) * memory.state_bytes if memory else 0
        capacity = scheduler.pool.capacity - math.ceil(state_bytes / max(self.parts.block_bytes, 1))
        # Beams share their prompt's blocks only until one is preempted, and each may be copying a block.
        blocks = max(0, capacity // beams - (beams > 1))
        return min(self.context, blocks * BLOCK) - prompt_tokens

    def close(self) -> None:
        """Requests that are still running fail."""
        self._inbox.put(partial(self._stop, SHUTTING_DOWN))
        self._thread.join()

    def describe(self) -> dict[str, Any]:
        parts, pool = self.parts, self.parts.scheduler.pool
        kv = {"kv_used": pool.used, "kv_cached": pool.cached, "kv_held": pool.held, "kv_limit": pool.limit}
        requests = len(self._unanswered)
        running = min(requests, parts.scheduler.last_batch)
        memory: dict[str, Any] = parts.memory_figures()
        gpu, ram = memory.get("gpu_bytes", 0), memory["resident_bytes"]  # on a GPU tier, the RAM is pinned
        return {
            "tier": parts.model.plan.tier,
            "tier_reason": parts.model.plan.reason,
            "tiers_passed_over": parts.model.passed_over,
            "runner": parts.runner.name,
            "runners_passed_over": parts.findings.passed_over,
            "batch_invariant": parts.runner.invariant,
            "requests": requests,
            "running": running,
            "waiting": requests - running,
            "kv_blocks": {"tokens_each": BLOCK, "used": pool.used, "limit": pool.limit},
            "drafts": {"guessed": guesses.guessed, "accepted": guesses.accepted}
            if (guesses := parts.speculator)
            else None,
            "preemptions": parts.scheduler.preemptions,
            "placement": {"gpu": gpu, "ram": ram, "disk": max(0, memory["weight_bytes"] - gpu - ram)},
            "memory": memory | {f"{name}_bytes": blocks * parts.block_bytes for name, blocks in kv.items()},
        }

    def _generation(self, request: Request, ticket: int) -> Generation:
        request = self._checked(request)
        writer = ReplyWriter(request, self.vocabulary, self.parts.eos, partial(self._tell, ticket), self._observer)
        if request.embed:
            return Embedding(writer, self.parts.pooling, self.parts.runner)
        return BeamSearch(writer) if request.beams > 1 else TokenByToken(writer)

    def _checked(self, request: Request) -> Request:
        if not (length := len(request.prompt)):
            raise RequestError("The prompt is empty", "prompt")
        self.check_token_ids(request.prompt, "prompt")
        self.check_token_ids(request.sampling.logit_bias, "logit_bias")
        self.check_token_ids(request.stop_tokens, "stop_tokens")
        if request.adapter is not None and request.adapter not in self.adapter_names:
            raise RequestError(
                f"There is no such adapter; there are: {', '.join(self.adapter_names) or 'none'}", "adapter"
            )
        if request.grammar and (request.beams > 1 or request.ignore_eos or request.min_tokens):
            raise RequestError("It cannot be combined with beams, ignore_eos or min_tokens", "grammar")
        room = self.room_after(length, request.beams)
        wanted = max(room, 1) if request.max_tokens is None else request.max_tokens
        if wanted > room:
            message = (
                f"The prompt has {length} tokens and the reply may have {wanted}, but the context holds {length + room}"
            )
            raise RequestError(message, "prompt" if room < 1 else "max_tokens", too_long=True)
        seed = secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        return replace(request, max_tokens=wanted, sampling=replace(request.sampling, seed=seed))

    # The rest runs on the engine's thread.

    def _main(self, ready: Future[None]) -> None:
        torch.set_grad_enabled(False)
        try:
            self._load()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        try:
            self._serve()
            self._stepper.save()
        except BaseException as error:
            log.error("The engine stopped: %s", error, exc_info=not isinstance(error, LoadError))
            self._stop(str(error) if isinstance(error, LoadError) else f"The engine stopped: {type(error).__name__}")
        ending = UnavailableError if self.failure == SHUTTING_DOWN else GenerationError
        for ticket in list(self._unanswered):
            self._tell(ticket, ending(self.failure))
        self._stepper.close()

    def _load(self) -> None:
        self.parts: Assembly = assemble(self.settings)
        self.context, tokenizer = self.parts.context, self.parts.model.tokenizer
        self.vocabulary, self.prompts = Vocabulary(tokenizer), Prompts(tokenizer, self.context)
        self.grammars = Grammars(tokenizer, self.parts.eos)
        self.chat = Chat(tokenizer, self.prompts, self.grammars, self.vocabulary)
        self.adapter_names = self.parts.model.adapters.names
        self.token_count = self.parts.model.token_count
        self._stepper = Stepper(self.parts)

    def _serve(self) -> None:
        housekeeping = False
        while not self.failure:
            try:
                self._inbox.get(not (self._stepper.generations or self._waiting or housekeeping), _IDLE_SECONDS)()
                housekeeping = False
            except queue.Empty:
                self._admit()
                if self._stepper.generations:
                    self._stepper.step()
                else:
                    housekeeping = self._stepper.rest()

    def _admit(self) -> None:
        """A request takes a place for each beam from its start, since a beam keeps its state while it waits."""
        places = sum(generation.request.beams for generation in self._stepper.generations)
        while oldest := next(iter(self._waiting), None):
            if places and places + oldest.request.beams > self.parts.scheduler.max_batch:
                break
            del self._waiting[oldest]
            self._stepper.add(oldest)
            places += oldest.request.beams
        if self.parts.memory:
            self.parts.memory.places = places

    def _tell(self, ticket: int, event: Reply | Exception) -> None:
        last = isinstance(event, Exception) or event.finish
        (self._unanswered.pop(ticket) if last else self._unanswered[ticket])(event)

    def _cancel(self, generations: list[Generation], tickets: list[int]) -> None:
        for generation, ticket in zip(generations, tickets, strict=True):
            self._waiting.pop(generation, None)
            self._stepper.remove(generation)
            self._unanswered.pop(ticket, None)

    def _stop(self, reason: str) -> None:
        with self._admission:
            self.failure = self.failure or reason


def _resolve(future: Future[Reply], event: Reply | Exception) -> None:
    future.set_exception(event) if isinstance(event, Exception) else future.set_result(event)
