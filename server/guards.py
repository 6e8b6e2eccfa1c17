"""What a request must pass before any route sees it: its Host, its API key and its size."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from configs.settings import Settings
from server.errors import error_response

_OPEN_PATHS = ("/health", "/ping", "/live")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._max_body = app, settings.max_body
        self._keys = [key.get_secret_value().encode() for key in settings.api_key]
        # A web page can point its own domain at 127.0.0.1, and so reach a server that trusts its own machine.
        self._checks_host = _is_loopback(settings.host) and not self._keys
        self._too_large = f"The body is over the limit of {self._max_body} bytes (--max-body)"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_body:
                raise HTTPException(413, self._too_large)
            return message

        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS and (refusal := self._refusal(scope)):
            await error_response(scope["path"], refusal)(scope, receive, send)
        else:
            await self._app(scope, receive_within_limit, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        if self._checks_host and not _is_loopback(_host_name(headers.get("host", ""))):
            return HTTPException(403, "The Host header is not a loopback name: set --api-key or --host to allow others")
        if self._keys:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            matches = [key for key in self._keys for one in offered if hmac.compare_digest(key, one.encode("latin-1"))]
            if not matches:
                return HTTPException(401, "The API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
            scope["tierserve.key"] = matches[0]
        if int(headers.get("content-length", 0)) > self._max_body:
            return HTTPException(413, self._too_large)
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
