"""Gives each HTTP request an id, and when it ends, a line in the log and a count in the metrics."""

import logging
import re
import time
import uuid
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.errors import error_response
from server.logs import fields_of, log, note_failure
from server.metrics import Metrics

_LEFT = 499  # nginx's status for a client that left before its answer was whole


class Tracking:
    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        """Only the `paths` are named in the log and in labels: any other is the client's own text."""
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if re.fullmatch(r"[\w.-]{1,128}", offered, re.ASCII) else uuid.uuid4().hex
        route = scope["path"] if scope["path"] in self._paths else "other"
        fields, began = fields_of(scope), time.monotonic()
        fields |= {"request_id": request_id, "method": scope["method"], "route": route}
        status, whole, left = None, False, False

        async def receive_noting_departure() -> Message:
            nonlocal left
            message = await receive()
            left = left or (message["type"] == "http.disconnect" and not whole)
            return message

        async def send_with_id(message: Message) -> None:
            nonlocal status, whole
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            else:
                whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive_noting_departure, send_with_id)
        except Exception as error:  # not passed on, since the server would log its message
            note_failure(scope, error)
            if status is None:
                await error_response(scope["path"], error)(scope, receive, send_with_id)
        finally:
            status = _LEFT if left or status is None else status
            seconds = time.monotonic() - began
            self._metrics.answered(route, status, seconds, failed_midway=status == 200 and "error" in fields)
            polled = scope["method"] != "POST" and status in (200, 503)
            fields |= {"status": status, "seconds": round(seconds, 3)}
            log.log(logging.DEBUG if polled else logging.INFO, "Request", extra={"fields": fields})
