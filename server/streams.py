"""Server-sent events."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import StreamingResponse

from engine.request import Reply
from server.errors import error_body
from server.logs import note_failure
from server.service import Run
from server.wire import to_json

DONE = "[DONE]"
_NAMED_EVENTS = ("/v1/messages", "/v1/responses")  # where an event's name is its "type"


def event_stream(
    http: HttpRequest,
    run: Run,
    translate: Callable[[int, Reply], Iterable[Any]],
    *,
    opening: Iterable[Any] = (),
    closing: Iterable[Any] = (),
    headers: Mapping[str, str] | None = None,
) -> StreamingResponse:
    """Sends the opening, each piece's translation, and the closing."""
    path = http.scope["path"]

    async def body() -> AsyncIterator[bytes]:
        try:
            if first := _encode(path, opening):
                yield first
            async for event in run.pieces():
                if chunk := _encode(path, translate(*event)) if event else b": keep-alive\n\n":
                    yield chunk
            if last := _encode(path, closing):
                yield last
        except ClientDisconnect:
            pass
        except Exception as error:
            note_failure(http.scope, error)
            yield error_event(path, error)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
    return StreamingResponse(body(), media_type="text/event-stream", headers=headers)


def error_event(path: str, error: Exception) -> bytes:
    failure = error_body(path, error)[1]
    return _encode(path, [{"type": "error", **failure} if path.endswith(_NAMED_EVENTS) else failure])


def _encode(path: str, events: Iterable[Any]) -> bytes:
    return b"".join(
        (b"event: %s\n" % event["type"].encode() if path.endswith(_NAMED_EVENTS) else b"")
        + b"data: %s\n\n" % (DONE.encode() if event is DONE else to_json(event))
        for event in events
    )
