"""JSON as it comes in and goes out."""

import json
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import pydantic_core
from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import parse_json

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this


def from_json(body: bytes) -> Any:
    try:
        return parse_json(body.decode(json.detect_encoding(body)))
    except UnicodeDecodeError as error:
        raise HTTPException(400, f"The body is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON that can be used: {error}") from None


class _JsonRequest(HttpRequest):
    async def json(self) -> Any:
        return from_json(await self.body())


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[HttpRequest], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_with_our_reader(http: HttpRequest) -> Response:
            return await handle(_JsonRequest(http.scope, http.receive))

        return handle_with_our_reader


def new_router(protocol: str) -> APIRouter:
    """Its routes read their bodies with `from_json`."""
    return APIRouter(tags=[protocol], route_class=_JsonRoute)


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)
