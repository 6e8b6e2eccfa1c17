"""The life of a server process: listen, load, serve, drain."""

import asyncio
import gc
import re
import resource
import socket
import threading
import time
from types import FrameType

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from configs.settings import Settings, SettingsError
from loaders.errors import in_units
from server.app import create_app
from server.logs import configure_logs, log
from server.service import Service

_LARGEST_HEAD = 1 << 20  # bytes of a request's line and headers
_IDLE_SECONDS = 75  # longer than a load balancer's usual 60, so that it never reuses a connection as we close it
_LAST_WORDS_SECONDS = 2  # for errors to reach the clients whose requests outlived the drain
_PLACES = {"gpu": "on the GPU", "ram": "in RAM", "disk": "on disk"}


class _Connection(HttpToolsProtocol):
    """uvicorn's own would hold headers of any size, and wait for them for ever."""

    _head_bytes: int | None = None  # None outside a head
    _head_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_timer = self.loop.call_later(_IDLE_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._head_timer.cancel()
        self._head_bytes, self._head_timer = 0, self.loop.call_later(_IDLE_SECONDS, self.transport.close)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_timer.cancel()
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > _LARGEST_HEAD:
                self.send_400_response(f"The headers are over the limit of {_LARGEST_HEAD} bytes")


class HttpServer(uvicorn.Server):
    """After a signal it goes on listening, to refuse new work and answer probes, until accepted work is done."""

    def __init__(self, service: Service) -> None:
        self._service, self._deadline = service, 0.0
        self.listener = _listen(service.settings)
        address, self.port = self.listener.getsockname()[:2]
        self.url = f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"
        options = {"log_config": None, "access_log": False, "timeout_keep_alive": _IDLE_SECONDS}
        super().__init__(uvicorn.Config(create_app(service), http=_Connection, ws="none", **options))  # type: ignore[arg-type]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain at once."""
        if not self._service.loaded:
            return super().handle_exit(sig, frame)
        gate = self._service.gate
        self._deadline = time.monotonic() + (0 if gate.closed else self._service.settings.drain_seconds)
        gate.closed = True

    async def main_loop(self) -> None:
        await super().main_loop()
        if (gate := self._service.gate).closed:
            log.info("Draining", extra={"fields": {"requests": gate.requests}})
            while gate.requests and time.monotonic() < self._deadline:
                await asyncio.sleep(0.05)
            log.info("Stopping", extra={"fields": {"unfinished_requests": gate.requests}})
        await asyncio.to_thread(self._service.close)
        # Finished replies may still be on their way out.
        self.config.timeout_graceful_shutdown = max(_LAST_WORDS_SECONDS, int(self._deadline - time.monotonic()))

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.gate.closed


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error
    # Connections inherit this: the kernel drops one whose client has taken nothing for so long.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * settings.stall_seconds)
    return listener


def run_server(settings: Settings) -> None:
    """Listens first, so that a taken port fails at once and health checks are answered while the model loads."""
    configure_logs(settings.log_format)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 is less than the queue
    service, failures = Service(settings), []
    server = HttpServer(service)

    def load() -> None:
        gc.disable()  # loading makes a million objects that all stay; looking through them costs a tenth of the start
        try:
            engine = service.load()
        except BaseException as error:
            failures.append(error)
            server.should_exit = True
            return
        gc.freeze()
        gc.enable()
        facts = engine.describe()
        places = [f"{in_units(size)} {_PLACES[place]}" for place, size in facts["placement"].items() if size]
        log.info(
            "Ready at %s: %s, %s runner, context %d, weights %s",
            *(server.url, facts["tier"], facts["runner"], engine.context, " and ".join(places)),
        )
        log.info("Try it at %s/playground", re.sub(r"//(0.0.0.0|\[::])", "//localhost", server.url))

    log.info("Loading %s", settings.model)
    threading.Thread(target=load, name="tierserve-load", daemon=True).start()
    server.run([server.listener])
    if failures:
        raise failures[0]
