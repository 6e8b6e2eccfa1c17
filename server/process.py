"""The life of a server process: listen, load, serve, drain."""

import gc
import logging
import resource
import socket
import threading

import uvicorn

from configs.settings import Settings, SettingsError
from loaders.errors import in_units
from server.app import create_app
from server.service import Service

log = logging.getLogger("tierserve")


def run_server(settings: Settings) -> None:
    """Listens first, so that a taken port fails at once and health checks are answered while the model loads."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 is less than the queue
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error
    host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"

    service, failures = Service(settings), []
    options = uvicorn.Config(
        create_app(service), log_level="warning", ws="none", timeout_graceful_shutdown=settings.drain_seconds
    )
    server = uvicorn.Server(options)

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
        memory = facts["memory"]
        resident = f", {in_units(memory['resident_bytes'])} resident" if "resident_bytes" in memory else ""
        log.info(
            "Ready at %s: %s, %s runner, %s of weights%s, context %d",
            *(url, facts["tier"], facts["runner"], in_units(memory["weight_bytes"]), resident, engine.context),
        )

    log.info("Loading %s", settings.model)
    threading.Thread(target=load, name="tierserve-load", daemon=True).start()
    server.run([listener])
    if failures:
        raise failures[0]
