"""Answers one row of a batch job through the server's own routes, which are called in this process."""

import asyncio
import json
import logging
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request as HttpRequest
from starlette.types import Message

import handler
from engine.parameters import first_problem
from engine.request import RequestError
from loaders.shards import Row, without_padding
from server.app import create_app
from server.errors import EXPECTED, error_body
from server.service import Run, Service
from server.wire import to_json

log = logging.getLogger("tierserve")
_HANDLER_PATH = "/predict"


@dataclass(frozen=True)
class Answer:
    status: int | None  # None for a row that reached no route
    body: bytes = b""
    problem: str | None = None


def custom_id(row: Row) -> str | int | None:
    given = row.value.get("custom_id", row.value.get("id")) if isinstance(row.value, dict) else None
    return given if isinstance(given, str | int) else None


class Routes:
    def __init__(self, service: Service, parameters: dict[str, Any]) -> None:
        """`parameters` are the handler's, for rows that leave them out."""
        self._service, self._parameters, self._app = service, parameters, create_app(service)
        self._app.user_middleware.clear()  # keys, queue limits and request logs are for strangers on a network

    async def answer(self, row: Row) -> Answer:
        if row.problem:
            return Answer(None, problem=row.problem)
        if row.is_tokens:
            return await self._continue(row)
        line = {"inputs": row.value} if isinstance(row.value, str) else row.value
        if not isinstance(line, dict):
            return Answer(None, problem="It is neither a JSON object nor a text")
        if ("url" in line or "body" in line) and not line.keys() & {"inputs", "prompt", "messages"}:
            path, body = line.get("url"), line.get("body")
            if line.get("method", "POST") != "POST" or not isinstance(path, str) or not isinstance(body, dict):
                return Answer(None, problem='An OpenAI batch line needs "method": "POST", a `url` and a `body` object')
        else:
            own = line.get("parameters") or {}
            stated = (
                {name: value for name, value in own.items() if value is not None} if isinstance(own, dict) else None
            )
            path, body = _HANDLER_PATH, line if stated is None else line | {"parameters": self._parameters | stated}
        if body.get("stream") or path.endswith("_stream"):
            return Answer(None, problem="A batch job cannot stream")
        return await self._post(path, json.dumps(body).encode())

    async def _post(self, path: str, body: bytes) -> Answer:
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        http = self._request(path, body)
        try:
            await self._app(http.scope, http.receive, send)
        except Exception as error:
            return self._failure(path, error)
        status, reply = sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:])
        if b"json" not in dict(sent[0]["headers"]).get(b"content-type", b""):
            return Answer(None, problem=f"{path} does not answer with JSON")
        return Answer(status, reply, None if status == 200 else _message(json.loads(reply)))

    async def _continue(self, row: Row) -> Answer:
        """The handler contract has no field for token ids, so they join it after its tokenising."""
        try:
            engine = self._service.engine
            tokenizer = engine.parts.model.tokenizer
            tokens = without_padding(row.value, tokenizer.pad_token_id, None).tolist()
            job = handler.job_for(engine, tokens, handler.Parameters(**self._parameters))
            [reply] = await Run(self._request(_HANDLER_PATH, b""), [job.request]).replies()
        except Exception as error:
            return self._failure(_HANDLER_PATH, error)
        return Answer(200, to_json(job.answer(reply)))

    def _failure(self, path: str, error: Exception) -> Answer:
        if not isinstance(error, EXPECTED):
            log.error("A row failed", exc_info=error)
        status, body = error_body(path, error)
        return Answer(status, to_json(body), _message(body))

    def _request(self, path: str, body: bytes) -> HttpRequest:
        """From a client that never leaves."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        return HttpRequest(scope | {"app": self._app}, messages.get)


def read_parameters(text: str) -> dict[str, Any]:
    """Raises `RequestError` unless they are the handler's."""
    try:
        return handler.Parameters.model_validate_json(text).model_dump(exclude_unset=True)
    except ValidationError as error:
        field, message = first_problem(error.errors())
        raise RequestError(message.removeprefix("body: "), field) from None


def _message(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)
