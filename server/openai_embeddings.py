"""OpenAI's /v1/embeddings."""

import base64
import math
import struct
from typing import Any, Literal

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import Body, Count
from engine.request import Request, RequestError
from server.openai_common import Prompts, adapter_named, each_prompt, served_name
from server.service import Run, engine_of
from server.wire import json_response, new_router

router = new_router("OpenAI")


class EmbeddingsBody(Body):
    model: str = ""
    input: Prompts
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"

    def encode(self, numbers: list[float]) -> Any:
        if not numbers or (self.dimensions or 0) > len(numbers):
            raise RequestError(f"This model's embeddings have {len(numbers)}", "dimensions")
        if self.dimensions:
            length = math.hypot(*numbers[: self.dimensions]) or 1
            numbers = [number / length for number in numbers[: self.dimensions]]
        return (
            numbers
            if self.encoding_format == "float"
            else base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
        )


@router.post("/v1/embeddings")
async def embeddings(http: HttpRequest, body: EmbeddingsBody) -> Response:
    engine = engine_of(http)
    adapter = adapter_named(engine, body.model)
    prompts = await run_in_threadpool(each_prompt, engine, body.input)
    replies = await Run(http, [Request(prompt=p, max_tokens=0, embed=True, adapter=adapter) for p in prompts]).replies()
    data = await run_in_threadpool(
        list,
        ({"object": "embedding", "index": i, "embedding": body.encode(r.embedding)} for i, r in enumerate(replies)),
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts)))
    return json_response({"object": "list", "data": data, "model": served_name(engine, body.model), "usage": usage})
