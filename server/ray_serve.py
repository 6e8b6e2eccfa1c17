"""A Ray Serve application: `serve run server.ray_serve:build model=MODEL`.

Each replica is a whole server without a socket. A front deployment guards the door, and has Ray route each request by
its prompt's beginning, so that a conversation comes back to the replica that has it cached.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.config import AutoscalingConfig, RequestRouterConfig
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from configs.settings import Settings, load_settings
from engine.request import GenerationError, OverloadedError, UnavailableError
from server.admission import Admission, Gate
from server.app import create_app
from server.errors import error_response
from server.guards import Guards
from server.logs import configure_logs, fields_of
from server.service import Service
from server.streams import error_event
from server.wire import from_json, to_json

# The public alias, in ray.serve.llm, cannot be imported without the rest of Ray's LLM stack.
_PREFIX_ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
_ROUTED_CHARACTERS = 16_384  # of a prompt
_GATHER_SECONDS = 0.02  # between a stream's pieces
_ATTEMPTS = 3  # replicas that one request may be given to, if each dies before it answers
_SCOPE_KEYS = ("type", "asgi", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")


class Arguments(BaseModel):
    """Any other argument is one of the server's settings."""

    model_config = ConfigDict(extra="allow")

    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(4, ge=1)
    target_requests: float = Field(16, gt=0, description="Running or queued, for each replica; more adds replicas")
    num_cpus: int = Field(2, ge=1, description="For each replica")
    num_gpus: float = Field(0, ge=0, description="For each replica")
    upscale_seconds: float = Field(15, ge=0)
    downscale_seconds: float = Field(600, ge=0)


@dataclass(frozen=True)
class Call:
    scope: dict[str, Any]
    body: bytes
    prompt: str  # Ray's router looks for this name


class Replica:
    def __init__(self, settings: Settings) -> None:
        configure_logs(settings.log_format)
        self._service = Service(settings)
        self._service.load()
        self._app = create_app(self._service)

    async def answer(self, call: Call) -> AsyncIterator[list[Message]]:
        """The response's ASGI messages, as many at a time as are ready: each of Ray's costs more than a token."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": call.body})
        ready: list[Message] = []
        changed = asyncio.Event()

        async def send(message: Message) -> None:
            ready.append(message)
            if message["type"] == "http.response.body":
                changed.set()

        task = asyncio.create_task(self._app(call.scope, incoming.get, send))
        task.add_done_callback(lambda _: changed.set())
        try:
            while ready or not task.done():
                await changed.wait()
                changed.clear()
                messages, ready[:] = ready[:], []
                yield messages
                await asyncio.sleep(_GATHER_SECONDS * (not task.done()))
        finally:
            task.cancel()

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        self._service.check_ready()

    def __del__(self) -> None:
        self._service.close()


@serve.ingress()
class Front:
    def __init__(self, settings: Settings, replicas: Any, max_replicas: int) -> None:
        self._replicas = replicas.options(stream=True).answer
        for_all = settings.model_copy(update={"max_queue": settings.max_queue * max_replicas})
        self._guarded = Guards(Admission(self._forward, for_all, Gate()), settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._guarded

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if scope["path"] == "/live":  # any other request may wait in Ray's queue, or wake a replica
            return await Response()(scope, receive, send)
        try:
            body = await HttpRequest(scope, receive).body() if scope["method"] == "POST" else b""
            call = Call({key: scope[key] for key in _SCOPE_KEYS}, body, _prompt(scope, body))
            await self._relay(call, send)
        except (HTTPException, ClientDisconnect, OverloadedError, UnavailableError) as error:
            await error_response(scope["path"], error)(scope, receive, send)

    async def _relay(self, call: Call, send: Send) -> None:
        """A client that leaves has Ray cancel this, and with it the replica's work."""
        for _ in range(_ATTEMPTS):
            last: Message | None = None  # until something has been sent, another replica can take over
            try:
                # The router reads only positional arguments, so a call without a prompt goes by load alone.
                async for messages in self._replicas.remote(call) if call.prompt else self._replicas.remote(call=call):
                    for last in messages:
                        await send(last)
                return
            except RayActorError:
                if last and last.get("more_body"):
                    event = error_event(call.scope["path"], GenerationError("The replica that was answering died"))
                    await send({"type": "http.response.body", "body": event})
                if last:
                    return
            except BackPressureError:
                raise OverloadedError("Every replica's queue is full") from None
            except DeploymentUnavailableError:
                break
        raise UnavailableError("No replica could answer")


def _prompt(scope: Scope, body: bytes) -> str:
    """Requests whose tokens begin alike get strings that do. Each key has its own cache, so it comes first."""
    with suppress(HTTPException):  # the replica will say what is wrong
        if isinstance(given := from_json(body), dict):
            names = ("system", "instructions", "tools", "messages", "input", "inputs", "prompt", "instances")
            text = "".join(_text(given.get(name)) for name in names)
            return f"{fields_of(scope).get('key_number', '')}{text[:_ROUTED_CHARACTERS]}"
    return ""


def _text(value: Any) -> str:
    """Without the JSON around it, which short prompts would otherwise seem to have in common."""
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return "".join(map(_text, value))
    if isinstance(value, dict) and (inner := value.get("content") or value.get("text")):
        return _text(inner)
    return value if isinstance(value, str) else to_json(value).decode() if value else ""


def build(arguments: Arguments) -> Any:
    """Settings are read here, once, so that every replica has the same."""
    settings = load_settings(**arguments.model_extra or {})
    settings = settings.model_copy(update={"threads": settings.threads or arguments.num_cpus})
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": arguments.num_cpus, "num_gpus": arguments.num_gpus},
        autoscaling_config=AutoscalingConfig(
            min_replicas=arguments.min_replicas,
            max_replicas=arguments.max_replicas,
            target_ongoing_requests=arguments.target_requests,
            upscale_delay_s=arguments.upscale_seconds,
            downscale_delay_s=arguments.downscale_seconds,
            look_back_period_s=max(2 * arguments.upscale_seconds, 2),
            metrics_interval_s=max(arguments.upscale_seconds / 3, 0.5),
        ),
        request_router_config=RequestRouterConfig(
            request_router_class=_PREFIX_ROUTER,
            # By default it would send a popular system prompt to one replica however busy, and forget nothing.
            request_router_kwargs={
                "imbalanced_threshold": arguments.target_requests / 2,
                "do_eviction": True,
                "eviction_threshold_chars": 4_000_000,
                "eviction_target_chars": 3_600_000,
            },
        ),
        # Past one batch, a request waits in Ray's queue, from which a new replica can still take it.
        max_ongoing_requests=min(settings.max_batch, settings.max_queue),
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    front = serve.deployment(
        Front,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * settings.max_queue * arguments.max_replicas,  # so that our 429 comes first
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return front.bind(settings, replicas.bind(settings), arguments.max_replicas)
