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


def event_stream(
    http: HttpRequest,
    run: Run,
    translate: Callable[[int, Reply], Iterable[Any]],
    *,
    opening: Iterable[Any] = (),
    closing: Iterable[Any] = (),
    named: bool = False,
    headers: Mapping[str, str] | None = None,
) -> StreamingResponse:
    """Sends the opening, each piece's translation, and the closing. If `named`, an event's name is its "type"."""

    def encode(events: Iterable[Any]) -> bytes:
        return b"".join(
            (b"event: %s\n" % event["type"].encode() if named else b"")
            + b"data: %s\n\n" % (DONE.encode() if event is DONE else to_json(event))
            for event in events
        )

    async def body() -> AsyncIterator[bytes]:
        try:
            if first := encode(opening):
                yield first
            async for event in run.pieces():
                if chunk := encode(translate(*event)) if event else b": keep-alive\n\n":
                    yield chunk
            if last := encode(closing):
                yield last
        except ClientDisconnect:
            pass
        except Exception as error:
            note_failure(http.scope, error)
            failure = error_body(http.scope["path"], error)[1]
            yield encode([{"type": "error", **failure} if named else failure])

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
    return StreamingResponse(body(), media_type="text/event-stream", headers=headers)
