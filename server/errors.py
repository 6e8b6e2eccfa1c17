"""Every failure as a status and a body in the shape of the protocol that was called."""

from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from engine.parameters import first_problem
from engine.request import GenerationError, OverloadedError, RequestError, UnavailableError
from server.wire import json_response

EXPECTED = (
    RequestValidationError,
    RequestError,
    OverloadedError,
    UnavailableError,
    GenerationError,
    HTTPException,
    ClientDisconnect,
)

# What each protocol calls the engine's fields.
_TGI_FIELDS = {"prompt": "inputs", "max_tokens": "max_new_tokens", "adapter": "adapter_id"}
_V1_FIELDS = {
    "/v1/completions": {"stop_tokens": "stop_token_ids"},
    "/v1/chat/completions": {"prompt": "messages", "stop_tokens": "stop_token_ids"},
    "/v1/responses": {"prompt": "input", "messages": "input", "max_tokens": "max_output_tokens"},
    "/v1/embeddings": {"prompt": "input"},
    "/v1/messages": {"prompt": "messages"},
}


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    code: str | None = None


def error_body(path: str, error: Exception) -> tuple[int, dict[str, Any]]:
    if path.startswith("/v1/"):
        problem = _problem(error, _V1_FIELDS.get(path, {}))
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(problem.status, "invalid_request_error")
        if path.startswith("/v1/messages"):
            detail = {"type": "api_error" if problem.status >= 500 else kind, "message": problem.message}
            return problem.status, {"type": "error", "error": detail}
        kind = "server_error" if problem.status >= 500 else kind
        return problem.status, {
            "error": {"message": problem.message, "type": kind, "param": problem.field, "code": problem.code}
        }
    problem = _problem(error, _TGI_FIELDS)
    status = {400: 422, 500: 424 if isinstance(error, GenerationError) else 500}.get(problem.status, problem.status)
    kinds = {424: "generation", 429: "overloaded", 500: "incomplete_generation", 503: "overloaded"}
    return status, {"error": problem.message, "error_type": kinds.get(status, "validation")}


def error_response(path: str, error: Exception) -> Response:
    status, body = error_body(path, error)
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    return json_response(body, status, retry | dict(getattr(error, "headers", None) or {}))


def _problem(error: Exception, fields: dict[str, str]) -> Problem:
    match error:
        case RequestValidationError() if isinstance(error.body, bytes):
            return Problem(415, "Send the body with Content-Type: application/json")
        case RequestValidationError():
            field, message = first_problem(error.errors())
            return Problem(400, message, field)
        case RequestError():
            field = fields.get(error.field, error.field)
            message = str(error) if str(error).startswith(f"{field}:") else f"{field}: {error}"
            return Problem(400, message, field, "context_length_exceeded" if error.too_long else None)
        case HTTPException():
            return Problem(error.status_code, error.detail)
        case ClientDisconnect():
            return Problem(499, "The client left")
        case OverloadedError():
            return Problem(429, str(error))
        case UnavailableError():
            return Problem(503, str(error))
        case GenerationError():
            return Problem(500, str(error))
    return Problem(500, "Internal error: see the server's log")
