"""How much is let in: the number of requests in hand, the size of their bodies, and the time that those may take."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from configs.settings import Settings
from engine.request import SHUTTING_DOWN
from server.errors import error_response

_LARGEST_BODIES = 16  # held at once; their sum is what counts


class Gate:
    """Counts the POST requests in hand, from their first byte to their answer's last."""

    def __init__(self) -> None:
        self.closed = False  # to new ones
        self.requests = self.body_bytes = 0


class Admission:
    def __init__(self, app: ASGIApp, settings: Settings, gate: Gate) -> None:
        self._app, self._settings, self._gate = app, settings, gate
        self._too_large = f"The body is over the limit of {int(settings.max_body)} bytes (--max-body)"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":  # no other route reads a body, or gives the engine work
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await error_response(scope["path"], refusal)(scope, receive, send)
        gate, settings, received, unread = self._gate, self._settings, 0, True

        async def receive_within_limits() -> Message:
            nonlocal received, unread
            try:
                async with asyncio.timeout(settings.stall_seconds if unread else None):
                    message = await receive()
            except TimeoutError:
                stalled = f"No more of the body came for {settings.stall_seconds} seconds (--stall-seconds)"
                raise HTTPException(408, stalled, {"Connection": "close"}) from None
            size, unread = len(message.get("body", b"")), message.get("more_body", False)
            received, gate.body_bytes = received + size, gate.body_bytes + size
            if received > settings.max_body:
                raise HTTPException(413, self._too_large)
            if size and gate.body_bytes > _LARGEST_BODIES * settings.max_body:
                raise HTTPException(429, "The queue is full of large requests")
            return message

        gate.requests += 1
        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            gate.requests, gate.body_bytes = gate.requests - 1, gate.body_bytes - received

    def _refusal(self, scope: Scope) -> HTTPException | None:
        if int(Headers(scope=scope).get("content-length", 0)) > self._settings.max_body:
            return HTTPException(413, self._too_large)
        if self._gate.closed:
            return HTTPException(503, SHUTTING_DOWN, {"Connection": "close"})
        if self._gate.requests >= self._settings.max_queue:
            return HTTPException(429, f"The queue is full: it holds {self._settings.max_queue} requests")
        return None
