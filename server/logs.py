"""The log. It holds nothing that a client wrote but a well-formed request id: no prompt, reply, key or path."""

import json
import logging
import os
import time
import traceback
from datetime import UTC, datetime
from typing import Any

from starlette.types import Scope

from server.errors import EXPECTED

log = logging.getLogger("tierserve")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        return f"{when} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname, "message": record.getMessage()}
        failure = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}) | failure)


def configure_logs(log_format: str) -> None:
    """Ours, uvicorn's and Python's warnings all go to standard error in one format."""
    output = logging.StreamHandler()
    output.setFormatter(_Json() if log_format == "json" else _Text())
    if log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # a bar would spoil the line after it
    logging.captureWarnings(True)
    for name, level in (("tierserve", logging.INFO), ("uvicorn", logging.WARNING), ("py.warnings", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [output], False
        logger.setLevel(level)


def fields_of(scope: Scope) -> dict[str, Any]:
    """What the request's line in the log will say. Whatever handles the request may add to it."""
    fields: dict[str, Any] = scope.setdefault("tierserve.log", {})
    return fields


def note_failure(scope: Scope, error: Exception) -> None:
    """An error's message may quote the request, so only its kind is kept, and for a fault of ours, its place."""
    fields = fields_of(scope)
    fields["error"] = type(error).__name__
    if not isinstance(error, EXPECTED):
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed", extra={"fields": fields | {"traceback": frames}})
