"""The one route that SageMaker and Vertex AI each send every request to."""

import asyncio
import json
from typing import Annotated, Any, Literal

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import MAX_CHOICES, Body
from server import handler_routes, openai_chat, openai_completions, tgi
from server.service import service_of
from server.wire import json_response, new_router

router = new_router("SageMaker and Vertex AI")


class Instance(Body, extra="allow"):
    """Any body whose reply is one string."""

    inputs: str | None = None
    prompt: str | None = None
    parameters: dict[str, Any] = {}
    stream: Literal[False] = False
    n: Literal[1] = 1
    tools: Annotated[list[Any], Field(max_length=0)] = []


class Instances(Body):
    instances: Annotated[list[Instance], Field(min_length=1, max_length=MAX_CHOICES)]
    parameters: dict[str, Any] = {}  # for every instance that does not state its own


@router.post("/invocations")
async def invoke(http: HttpRequest, body: dict[str, Any]) -> Response:
    """The body of `/`, `/v1/chat/completions` or `/v1/completions`; or Vertex AI's `instances`, a list of them."""
    if "instances" not in body:
        return await _answer(http, body)
    batch = _validated(Instances, body)
    bodies = [one.model_dump(exclude_unset=True, exclude={"parameters"}) for one in batch.instances]
    for given, instance in zip(bodies, batch.instances, strict=True):
        if parameters := batch.parameters | instance.parameters:
            given["parameters"] = parameters
    answers = [asyncio.create_task(_answer(http, given, ("instances", n))) for n, given in enumerate(bodies)]
    try:
        return json_response({"predictions": list(map(_text, await asyncio.gather(*answers)))})
    finally:
        for answer in answers:
            answer.cancel()


async def _answer(http: HttpRequest, body: dict[str, Any], place: tuple[str | int, ...] = ()) -> Response:
    # OpenAI's routes would pass over `parameters`, which belongs to the handler contract.
    if body.get("inputs") is None and body.get("parameters") is None:
        if body.get("messages") is not None:
            return await openai_chat.chat(http, _validated(openai_chat.ChatBody, body, place))
        if body.get("prompt") is not None:
            return await openai_completions.completions(
                http, _validated(openai_completions.CompletionBody, body, place)
            )
    if service_of(http).settings.pure_tgi:
        return await (tgi.generate if place else tgi.generate_at_root)(http, _validated(tgi.RootBody, body, place))
    return await handler_routes.predict(http, _validated(handler_routes.HandlerBody, body, place))


def _validated(kind: type[BaseModel], body: dict[str, Any], place: tuple[str | int, ...] = ()) -> Any:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError([one | {"loc": (*place, *one["loc"])} for one in error.errors()]) from None


def _text(answer: Response) -> str:
    reply = json.loads(bytes(answer.body))
    if "choices" not in reply:
        return str(reply["generated_text"])
    [choice] = reply["choices"]
    return str(choice["message"]["content"] if "message" in choice else choice["text"])
