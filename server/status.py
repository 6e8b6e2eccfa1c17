"""Routes that describe the server."""

import time
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request as HttpRequest
from starlette.responses import RedirectResponse, Response

from engine.parameters import MAX_CHOICES, MAX_STOPS
from engine.request import SHUTTING_DOWN, UnavailableError
from server import VERSION
from server.openai_common import served_name
from server.service import engine_of, service_of
from server.wire import new_router

_STARTED = int(time.time())
router = new_router("Status")


@router.get("/health")
@router.get("/ping", include_in_schema=False)
async def health(http: HttpRequest) -> Response:
    """200 when ready to generate, otherwise 503."""
    service_of(http).check_ready()
    return Response()


@router.get("/", include_in_schema=False)
async def root(http: HttpRequest) -> Response:
    """The playground for a browser, and TGI's health check for anything else."""
    return RedirectResponse("playground") if "text/html" in http.headers.get("accept", "") else await health(http)


@router.get("/live")
async def live(http: HttpRequest) -> Response:
    """200 while loading and draining too; 503 only when a restart is needed."""
    if (failure := service_of(http).failure) and failure != SHUTTING_DOWN:
        raise UnavailableError(failure)
    return Response()


@router.get("/metrics")
async def metrics(http: HttpRequest) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(service_of(http).metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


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
    identity = {"id": served_name(engine, name), "object": "model", "created": _STARTED, "owned_by": "tierserve"}
    return identity | {"max_model_len": engine.context}
