"""OpenAI's /v1/completions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AliasChoices, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import MAX_CHOICES
from engine.request import Reply, Request, RequestError, Token, Turn
from server.choices import best_first, repeated
from server.openai_common import FINISH_REASONS, Envelope, OpenAiBody, Prompts, as_batch, each_prompt
from server.service import Run, engine_of
from server.streams import event_stream
from server.wire import finite, json_response, new_router

if TYPE_CHECKING:
    from engine.engine import Engine

router = new_router("OpenAI")
_MAX_TOKENS = 16


class CompletionBody(OpenAiBody):
    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0)] | None = Field(
        None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens", "n_predict")
    )
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    best_of: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    add_special_tokens: bool = True


def _requests(engine: "Engine", body: CompletionBody, per_prompt: int) -> list[Request]:
    if per_prompt < body.n or (per_prompt > body.n and body.stream):
        raise RequestError("It must be at least n, and equal to n when streaming", "best_of")
    requests, constraint = [], body.constraint()
    grammar = constraint and engine.grammars.compile(constraint)
    for tokens in each_prompt(engine, body.prompt, per_prompt, add_special_tokens=body.add_special_tokens):
        default = max(1, min(_MAX_TOKENS, engine.room_after(len(body.truncated(tokens)))))
        limit = default if body.max_tokens is None else body.max_tokens
        scored = body.echo and body.logprobs is not None
        request = body.request(
            engine,
            Turn(tokens, grammar=grammar),
            max_tokens=limit,
            top_logprobs=body.logprobs or 0,
            score_prompt=scored,
        )
        requests += repeated(request, per_prompt)
    return requests


class _Choices:
    """Writes each choice, whole or piece by piece."""

    def __init__(self, engine: "Engine", body: CompletionBody, firsts: list[Request]) -> None:
        self._vocabulary, self._body, self._firsts = engine.vocabulary, body, firsts
        self._lengths: Counter[int] = Counter()  # of each choice's text so far

    def __call__(self, index: int, piece: Reply) -> dict[str, Any]:
        echo = ""
        if self._body.echo and index not in self._lengths:
            prompt = as_batch(self._body.prompt)[index // self._body.n]
            used = self._firsts[index // self._body.n].prompt
            whole = isinstance(prompt, str) and len(used) != self._body.truncate_prompt_tokens
            echo = prompt if whole else self._vocabulary.decode(used)
            if piece.prompt and not echo.startswith(piece.prompt[0].text):  # a BOS that the tokenizer added
                piece.prompt[0] = replace(piece.prompt[0], text="")
        logprobs = (
            None
            if self._body.logprobs is None
            else self._logprobs([*piece.prompt, *piece.tokens], self._lengths[index])
        )
        self._lengths[index] += len(echo) + len(piece.text)
        reason = piece.finish and FINISH_REASONS[piece.finish.reason]
        return {"index": index, "text": echo + piece.text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, tokens: list[Token], offset: int) -> dict[str, Any]:
        offsets, alternatives = [], []
        for token in tokens:
            offsets.append(offset)
            offset += len(token.text)
            # Parts of characters all read alike; the likeliest keeps the name.
            listed: dict[str, float | None] = {}
            for other, logprob in (*token.top, (token.id, token.logprob)):
                listed.setdefault(self._vocabulary.piece(other), finite(logprob))
            alternatives.append(None if token.logprob is None else listed)
        return {
            "tokens": [self._vocabulary.piece(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": alternatives,
            "text_offset": offsets,
        }


@router.post("/v1/completions")
async def completions(http: HttpRequest, body: CompletionBody) -> Response:
    engine, per_prompt = engine_of(http), body.best_of or body.n
    requests = await run_in_threadpool(_requests, engine, body, per_prompt)
    run = Run(http, requests, stream=body.stream)
    envelope, choice = (
        Envelope(engine, body, "cmpl", "text_completion", per_prompt),
        _Choices(engine, body, requests[::per_prompt]),
    )

    def translate(index: int, piece: Reply) -> Iterator[dict[str, Any]]:
        envelope.count(index, piece.finish)
        yield envelope.chunk(choice(index, piece))

    def whole(replies: list[Reply]) -> Response:
        for index, reply in enumerate(replies):
            envelope.count(index, reply.finish)
        groups = [replies[first : first + per_prompt] for first in range(0, len(replies), per_prompt)]
        kept = [reply for group in groups for reply in (best_first(group)[: body.n] if per_prompt > body.n else group)]
        return json_response(envelope.whole([choice(index, reply) for index, reply in enumerate(kept)]))

    if body.stream:
        return event_stream(http, run, translate, closing=envelope.closing())
    return await run_in_threadpool(whole, await run.replies())
