"""Routes that describe the server."""

import time
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import MAX_CHOICES, MAX_STOPS
from engine.request import UnavailableError
from server.service import engine_of
from server.turns import adapter_named

VERSION = "0.1.0"
_STARTED = int(time.time())
router = APIRouter(tags=["Status"])


@router.get("/health")
@router.get("/ping", include_in_schema=False)
@router.get("/", include_in_schema=False)
async def health(http: HttpRequest) -> Response:
    """200 when ready to generate, otherwise 503."""
    engine_of(http)
    return Response()


@router.get("/live")
async def live(http: HttpRequest) -> Response:
    """200 while loading too; 503 only when a restart is needed."""
    if failure := http.app.state.service.failure:
        raise UnavailableError(failure)
    return Response()


@router.get("/info")
async def info(http: HttpRequest) -> dict[str, Any]:
    engine = engine_of(http)
    return {
        "model_id": engine.parts.model.source.name,
        "model_sha": engine.parts.model.source.commit,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": engine.settings.max_queue,
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": engine.context - 1,
        "max_total_tokens": engine.context,
        "max_client_batch_size": MAX_CHOICES,
        "validation_workers": 1,
        "router": "tierserve",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
        **engine.describe(),
    }


@router.get("/v1/models")
async def models(http: HttpRequest) -> dict[str, Any]:
    return {"object": "list", "data": [await model(http, name) for name in ("", *engine_of(http).adapter_names)]}


@router.get("/v1/models/{name:path}")
async def model(http: HttpRequest, name: str) -> dict[str, Any]:
    """Any name that is not an adapter's stands for the model itself."""
    engine = engine_of(http)
    identity = {
        "id": adapter_named(engine, name) or engine.parts.model.source.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tierserve",
    }
    return identity | {"max_model_len": engine.context}
