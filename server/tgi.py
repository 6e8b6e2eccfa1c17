"""Text Generation Inference's routes."""

import time
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import MAX_CHOICES, Body, Count, SamplingFields, Stops
from engine.request import Request, RequestError, Sampling
from server.choices import best_first, repeated
from server.service import Run, engine_of
from server.streams import event_stream
from server.tgi_shapes import TgiFields, TokenEvents, details
from server.wire import json_response, new_router

if TYPE_CHECKING:
    from engine.engine import Engine

router, root_router = new_router("TGI"), new_router("TGI")


class GenerateParameters(TgiFields, SamplingFields):
    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    stop: Stops = []
    truncate: Count | None = None
    best_of: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1


class GenerateBody(Body):
    inputs: Annotated[str, Field(min_length=1)]
    parameters: GenerateParameters = Field(default_factory=lambda: GenerateParameters(do_sample=True))


class RootBody(GenerateBody):
    stream: bool = False


@router.post("/generate")
async def generate(http: HttpRequest, body: GenerateBody) -> Response:
    return await _answer(http, body)


@router.post("/generate_stream")
async def generate_stream(http: HttpRequest, body: GenerateBody) -> Response:
    return await _answer(http, body, stream=True)


@root_router.post("/")
@root_router.post("/predict")
async def generate_at_root(http: HttpRequest, body: RootBody) -> Response:
    return await _answer(http, body, stream=body.stream, at_root=True)


def _request(engine: "Engine", body: GenerateBody) -> Request:
    parameters, defaults = body.parameters, engine.parts.sampling_defaults
    # In TGI, asking for any warper is asking to sample.
    warped = parameters.temperature not in (None, 1) or any(
        (parameters.top_k, parameters.top_p, parameters.typical_p, parameters.min_p)
    )
    sampled = warped or (defaults["do_sample"] if parameters.do_sample is None else parameters.do_sample)
    sampling = Sampling.merge({} if sampled else {"temperature": 0}, dict(parameters), defaults, {"temperature": 1})
    if parameters.best_of > 1 and not sampling.temperature:
        raise RequestError("More than one needs sampling", "best_of")
    return Request(
        prompt=engine.prompts.from_text(body.inputs)[-(parameters.truncate or 0) :],
        max_tokens=parameters.max_new_tokens,
        sampling=sampling,
        stop=tuple(parameters.stop),
        keep_stop=True,
        **parameters.request_fields(engine),
    )


async def _answer(http: HttpRequest, body: GenerateBody, *, stream: bool = False, at_root: bool = False) -> Response:
    engine, parameters, started = engine_of(http), body.parameters, time.monotonic()
    if stream and (parameters.best_of > 1 or parameters.decoder_input_details):
        raise RequestError("This cannot be streamed", "best_of" if parameters.best_of > 1 else "decoder_input_details")
    request = await run_in_threadpool(_request, engine, body)
    validated = time.monotonic()
    run = Run(http, repeated(request, parameters.best_of), stream=stream)
    prefix = body.inputs if (at_root if parameters.return_full_text is None else parameters.return_full_text) else ""
    headers = {"x-compute-type": engine.parts.model.plan.tier, "x-compute-characters": str(len(body.inputs))}
    if stream:
        return event_stream(http, run, TokenEvents(engine.vocabulary, parameters, prefix), headers=headers)

    best, *others = best_first(await run.replies())
    answer: dict[str, Any] = {"generated_text": prefix + best.text, **details(engine.vocabulary, best, parameters)}
    if others and "details" in answer:
        answer["details"]["best_of_sequences"] = [
            {"generated_text": prefix + other.text, **details(engine.vocabulary, other, parameters)["details"]}
            for other in others
        ]
    assert best.finish
    ended, queued = time.monotonic(), best.finish.queue_seconds
    inference = ended - validated - queued
    seconds = {"total-time": ended - started, "validation-time": validated - started, "queue-time": queued}
    seconds |= {"inference-time": inference, "time-per-token": inference / best.finish.generated_tokens}
    headers |= {f"x-{name}": str(round(1000 * value)) for name, value in seconds.items()}
    headers["x-compute-time"] = f"{ended - started:.6f}"
    headers |= {
        "x-prompt-tokens": str(best.finish.prompt_tokens),
        "x-generated-tokens": str(best.finish.generated_tokens),
    }
    return json_response([answer] if at_root else answer, headers=headers)
