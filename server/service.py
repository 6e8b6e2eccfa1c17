"""Connects HTTP requests on the event loop to the engine's thread."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from configs.settings import Settings
from engine.request import SHUTTING_DOWN, OverloadedError, Reply, Request, RequestError, UnavailableError
from server.admission import Gate
from server.buckets import with_local_model
from server.logs import fields_of
from server.metrics import Metrics

if TYPE_CHECKING:
    from engine.engine import Engine

_MOST_UNREAD = 16_384  # pieces of a stream, beyond what the socket holds
_KEEP_ALIVE_SECONDS = 10  # well within any proxy's usual timeout


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.gate, self.metrics = settings, Gate(), Metrics(self._describe)
        self._engine: Engine | None = None

    def load(self) -> "Engine":
        from engine.engine import Engine  # takes seconds, and the server must be listening before that

        self._engine = Engine(with_local_model(self.settings), self.metrics)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def check_ready(self) -> None:
        if self.engine and self.gate.closed:  # `engine` raises while loading, and after a failure
            raise UnavailableError(SHUTTING_DOWN)

    @property
    def loaded(self) -> bool:
        return self._engine is not None

    @property
    def failure(self) -> str | None:
        return self._engine.failure if self._engine else None

    @property
    def engine(self) -> "Engine":
        if not self._engine or self.failure:
            raise UnavailableError(self.failure or "The model is still loading")
        return self._engine

    def _describe(self) -> dict[str, Any]:
        if not (engine := self._engine):
            return {"ready": False}
        return engine.describe() | {"ready": not (engine.failure or self.gate.closed), "adapters": engine.adapter_names}


def service_of(http: HttpRequest) -> Service:
    service: Service = http.app.state.service
    return service


def engine_of(http: HttpRequest) -> "Engine":
    return service_of(http).engine


class Run:
    """The engine requests behind one HTTP request. They are cancelled when its client leaves."""

    def __init__(self, http: HttpRequest, requests: Sequence[Request], *, stream: bool = False) -> None:
        if len(requests) > (most := service_of(http).settings.max_queue):
            raise RequestError(f"At most {most} sequences fit in one request (--max-queue)", "n")
        self._events: asyncio.Queue[tuple[int, Reply | Exception] | None] = asyncio.Queue()
        self._loop, self._unfinished = asyncio.get_running_loop(), len(requests)
        self._most_unread = _MOST_UNREAD + len(requests)
        self._log, self._overflowed = fields_of(http.scope), False
        owner = hashlib.sha256(http.scope.get("tierserve.key", b"")).hexdigest()
        self._cancel = engine_of(http).submit(
            [replace(request, stream=stream, owner=owner) for request in requests],
            [partial(self._deliver, index) for index in range(len(requests))],
        )
        self._watcher = asyncio.create_task(self._watch(http))

    async def replies(self) -> list[Reply]:
        """Of a run that is not streamed, in the order of its requests."""
        replies = dict([event async for event in self.pieces() if event])
        return [replies[index] for index in range(len(replies))]

    async def pieces(self) -> AsyncIterator[tuple[int, Reply] | None]:
        """Each piece with its request's index, or None every so often, so that a stream can show it is alive."""
        timer = self._loop.create_task(self._tick())
        try:
            while self._unfinished:
                if (event := await self._events.get()) is None:
                    yield None
                    continue
                index, piece = event
                if isinstance(piece, Exception):
                    raise piece
                if finish := piece.finish:
                    self._unfinished -= 1
                    for name in ("prompt_tokens", "cached_tokens", "generated_tokens"):
                        self._log[name] = self._log.get(name, 0) + getattr(finish, name)
                yield index, piece
        finally:
            timer.cancel()
            self._watcher.cancel()
            self._cancel()

    def _deliver(self, index: int, event: Reply | Exception) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._keep, index, event)

    def _keep(self, index: int, event: Reply | Exception) -> None:
        if self._overflowed:
            return
        if self._events.qsize() >= self._most_unread:
            self._overflowed, event = True, OverloadedError("The client has fallen too far behind in reading")
            self._cancel()
            while not self._events.empty():
                self._events.get_nowait()
        self._events.put_nowait((index, event))

    async def _watch(self, http: HttpRequest) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._cancel()
        self._events.put_nowait((0, ClientDisconnect()))

    async def _tick(self) -> None:
        while not self._watcher.done():
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            if self._events.empty():
                self._events.put_nowait(None)
