"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter
from pydantic import AliasChoices, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import Count, Messages
from engine.request import Reply, Request
from server.choices import repeated
from server.openai_common import FINISH_REASONS, Envelope, OpenAiBody
from server.service import Run, engine_of
from server.streams import event_stream
from server.wire import finite, json_response

if TYPE_CHECKING:
    from engine.engine import Engine

router = APIRouter(tags=["OpenAI"])


class ChatBody(OpenAiBody):
    messages: Messages
    max_tokens: Count | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


def _request(engine: "Engine", body: ChatBody) -> Request:
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    prompt = engine.prompts.from_messages(
        [message.for_template() for message in body.messages],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        variables=effort | body.chat_template_kwargs,
    )
    return body.request(engine, prompt, max_tokens=body.max_tokens, top_logprobs=body.top_logprobs)


def _logprobs(engine: "Engine", piece: Reply) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        spelled = engine.vocabulary.piece_bytes(token)
        return {"token": spelled.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(spelled)}

    tokens = piece.tokens[:-1] if piece.finish and piece.finish.reason == "eos" else piece.tokens
    return {"content": [entry(t.id, t.logprob) | {"top_logprobs": [entry(*other) for other in t.top]} for t in tokens]}


@router.post("/v1/chat/completions")
async def chat(http: HttpRequest, body: ChatBody) -> Response:
    engine = engine_of(http)
    run = Run(http, repeated(await run_in_threadpool(_request, engine, body), body.n), stream=body.stream)
    envelope = Envelope(engine, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", body.n)

    def choice(index: int, piece: Reply, **content: Any) -> dict[str, Any]:
        envelope.count(index, piece.finish)
        reason = piece.finish and FINISH_REASONS[piece.finish.reason]
        logprobs = _logprobs(engine, piece) if body.logprobs and piece.tokens else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def translate(index: int, piece: Reply) -> Iterator[dict[str, Any]]:
        if piece.text or piece.finish or body.logprobs:
            yield envelope.chunk(choice(index, piece, delta={"content": piece.text} if piece.text else {}))

    def whole(replies: list[Reply]) -> Response:
        choices = [choice(i, r, message={"role": "assistant", "content": r.text}) for i, r in enumerate(replies)]
        return json_response(envelope.whole(choices))

    if body.stream:
        opening = [
            envelope.chunk(choice(i, Reply(), delta={"role": "assistant", "content": ""})) for i in range(body.n)
        ]
        return event_stream(http, run, translate, opening=opening, closing=envelope.closing())
    return await run_in_threadpool(whole, await run.replies())
