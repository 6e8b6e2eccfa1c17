"""The handler contract over HTTP."""

from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

import handler
from engine.parameters import Count
from engine.request import RequestError
from server.service import Run, engine_of
from server.streams import event_stream
from server.tgi_shapes import TgiFields, TokenEvents, details
from server.wire import json_response, new_router

router = new_router("Handler")


class HandlerParameters(TgiFields, handler.Parameters):
    """With what TGI's clients send as well."""

    max_input_tokens: Count | None = Field(default=None, validation_alias=AliasChoices("max_input_tokens", "truncate"))
    best_of: Literal[1] = 1


class HandlerBody(handler.Payload):
    parameters: HandlerParameters = HandlerParameters()
    stream: bool = False


@router.post("/")
@router.post("/predict")
async def predict(http: HttpRequest, body: HandlerBody) -> Response:
    engine, parameters = engine_of(http), body.parameters
    if body.stream and (handler.is_batch(body) or parameters.decoder_input_details):
        raise RequestError("A list of inputs, or decoder_input_details, cannot be streamed", "stream")
    if parameters.num_beams > 1 and (parameters.top_n_tokens or parameters.decoder_input_details):
        raise RequestError("Beam search gives no top_n_tokens or decoder_input_details", "num_beams")
    jobs = await run_in_threadpool(handler.prepare, engine, body)
    fields = await run_in_threadpool(parameters.request_fields, engine)
    run = Run(http, [replace(job.request, **fields) for job in jobs], stream=body.stream)

    texts = body.inputs if isinstance(body.inputs, list) and handler.is_batch(body) else [body.inputs or body.prompt]
    prefixes = [text if parameters.return_full_text and isinstance(text, str) else "" for text in texts]
    if body.stream:
        return event_stream(http, run, TokenEvents(engine.vocabulary, parameters, prefixes[0]))
    answers = [
        job.answer(reply) | {"generated_text": prefix + reply.text} | details(engine.vocabulary, reply, parameters)
        for job, prefix, reply in zip(jobs, prefixes, await run.replies(), strict=True)
    ]
    return json_response(answers if handler.is_batch(body) else answers[0])
