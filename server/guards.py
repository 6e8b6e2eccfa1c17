"""Who may call: a request's Host and its API key."""

import base64
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from configs.settings import Settings
from server.errors import error_response
from server.logs import fields_of


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._keys = [key.get_secret_value().encode() for key in settings.api_key]
        self._health_paths = {"/health", "/ping", "/live", settings.health_route}
        self._public_metrics = settings.public_metrics
        self._hosts = {name.lower() for name in settings.allowed_hosts}
        # A web page can point its own domain at 127.0.0.1, and so reach a server that trusts its own machine.
        self._checks_host = bool(self._hosts) or (_is_loopback(settings.host) and not self._keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_probe = scope["type"] != "http" or (scope["method"] != "POST" and scope["path"] in self._health_paths)
        refusal = None if is_probe else self._refusal(scope)
        await (error_response(scope["path"], refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        if self._checks_host and not self._allows(headers.get("host", "")):
            return HTTPException(403, "This server does not go by the Host header's name: add it to --allowed-hosts")
        if self._keys and not (self._public_metrics and scope["path"] == "/metrics"):
            offered = _offered_keys(headers)
            matches = [n for n, key in enumerate(self._keys) for one in offered if hmac.compare_digest(key, one)]
            if not matches:
                # Basic makes a browser ask for the key, and send it with the page's own requests.
                scheme = 'Basic realm="tierserve"' if "text/html" in headers.get("accept", "") else "Bearer"
                return HTTPException(401, "The API key is missing or wrong", {"WWW-Authenticate": scheme})
            scope["tierserve.key"], fields_of(scope)["key_number"] = self._keys[matches[0]], matches[0] + 1
        return None

    def _allows(self, host_header: str) -> bool:
        """An address is always safe: only a name can be pointed somewhere else."""
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            return name in self._hosts or _is_loopback(name) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    offered = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == b"bearer":
        return [credentials.strip(), *offered]
    try:
        return [base64.b64decode(credentials).partition(b":")[2], *offered] if scheme.lower() == b"basic" else offered
    except ValueError:
        return offered
