"""JSON as it goes out."""

from collections.abc import Mapping
from typing import Any

import pydantic_core
from starlette.responses import Response

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)
