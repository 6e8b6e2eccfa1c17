"""Puts the protocols together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from server import (
    anthropic,
    handler_routes,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_responses,
    status,
    tgi,
    tokenizing,
)
from server.errors import EXPECTED, error_response
from server.guards import Guards
from server.service import Service


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    async def explain(http: HttpRequest, error: Exception) -> Response:
        return error_response(http.url.path, error)

    app = FastAPI(title="tierserve", version=status.VERSION, lifespan=lifespan, redoc_url=None)
    app.state.service = service
    root = tgi.root_router if service.settings.pure_tgi else handler_routes.router
    app.include_router(root)
    for protocol in (
        tgi,
        openai_chat,
        openai_completions,
        openai_responses,
        openai_embeddings,
        anthropic,
        tokenizing,
        status,
    ):
        app.include_router(protocol.router)
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, explain)
    app.add_middleware(Guards, settings=service.settings)
    return app
