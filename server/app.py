"""Puts the protocols together."""

from fastapi import FastAPI
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from server import (
    anthropic,
    handler_routes,
    hosting,
    openai_chat,
    openai_completions,
    openai_embeddings,
    openai_responses,
    playground,
    status,
    tgi,
    tokenizing,
)
from server.admission import Admission
from server.errors import EXPECTED, error_response
from server.guards import Guards
from server.logs import note_failure
from server.service import Service
from server.tracking import Tracking
from server.wire import new_router

_PROTOCOLS = (tgi, openai_chat, openai_completions, openai_responses, openai_embeddings, anthropic, hosting)


def create_app(service: Service) -> FastAPI:
    async def explain(http: HttpRequest, error: Exception) -> Response:
        note_failure(http.scope, error)
        return error_response(http.scope["path"], error)

    settings, aliases = service.settings, new_router("Aliases")
    if settings.health_route:
        aliases.get(settings.health_route, include_in_schema=False)(status.health)
    if settings.predict_route:
        aliases.post(settings.predict_route, include_in_schema=False)(hosting.invoke)
    routers = [aliases, tgi.root_router if settings.pure_tgi else handler_routes.router]
    routers += [module.router for module in (*_PROTOCOLS, tokenizing, status, playground)]

    app = FastAPI(title="tierserve", version=status.VERSION, redoc_url=None)
    app.state.service = service
    for router in routers:
        app.include_router(router)
    for kind in EXPECTED:
        app.add_exception_handler(kind, explain)
    # The last to be added sees a request first.
    app.add_middleware(Admission, settings=settings, gate=service.gate)
    app.add_middleware(Guards, settings=settings)
    paths = {getattr(route, "path", "") for router in routers for route in router.routes}
    app.add_middleware(Tracking, metrics=service.metrics, paths=paths)
    return app
