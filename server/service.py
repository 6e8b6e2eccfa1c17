"""Connects HTTP requests on the event loop to the engine's thread."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from configs.settings import Settings
from engine.request import Reply, Request, UnavailableError

if TYPE_CHECKING:
    from engine.engine import Engine

_KEEP_ALIVE_SECONDS = 10


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._engine: Engine | None = None

    def load(self) -> "Engine":
        from engine.engine import Engine  # takes seconds, and the server must be listening before that

        self._engine = Engine(self.settings)
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    @property
    def failure(self) -> str | None:
        return self._engine.failure if self._engine else None

    @property
    def engine(self) -> "Engine":
        if not self._engine or self.failure:
            raise UnavailableError(self.failure or "The model is still loading")
        return self._engine


def engine_of(http: HttpRequest) -> "Engine":
    service: Service = http.app.state.service
    return service.engine


class Run:
    """The engine requests behind one HTTP request. They are cancelled when its client leaves."""

    def __init__(self, http: HttpRequest, requests: Sequence[Request], *, stream: bool = False) -> None:
        self._events: asyncio.Queue[tuple[int, Reply | Exception] | None] = asyncio.Queue()
        self._loop, self._unfinished = asyncio.get_running_loop(), len(requests)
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
                self._unfinished -= piece.finish is not None
                yield index, piece
        finally:
            timer.cancel()
            self._watcher.cancel()
            self._cancel()

    def _deliver(self, index: int, event: Reply | Exception) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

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
