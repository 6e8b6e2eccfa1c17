"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AliasChoices, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import Body, Count, Messages
from engine.request import Conversation, Part, Reply
from server.choices import repeated
from server.openai_common import FINISH_REASONS, Envelope, OpenAiBody
from server.service import Run, engine_of
from server.streams import event_stream
from server.turns import MAX_TOOLS, Function, call_id, whole_parts
from server.wire import finite, json_response, new_router

if TYPE_CHECKING:
    from engine.engine import Engine

router = new_router("OpenAI")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(OpenAiBody):
    messages: Messages
    max_tokens: Count | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        choice, effort = self.tool_choice, {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.function.for_template() for tool in self.tools],
            tool_choice="required" if isinstance(choice, Tool) else choice,
            tool_name=choice.function.name if isinstance(choice, Tool) else None,
            parallel_calls=self.parallel_tool_calls,
            constraint=self.constraint(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            keep_special=not self.skip_special_tokens,
            variables=effort | self.chat_template_kwargs,
        )


def _logprobs(engine: "Engine", piece: Reply) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        spelled = engine.vocabulary.piece_bytes(token)
        return {"token": spelled.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(spelled)}

    tokens = piece.tokens[:-1] if piece.finish and piece.finish.reason == "eos" else piece.tokens
    return {"content": [entry(t.id, t.logprob) | {"top_logprobs": [entry(*other) for other in t.top]} for t in tokens]}


@router.post("/v1/chat/completions")
async def chat(http: HttpRequest, body: ChatBody) -> Response:
    engine = engine_of(http)
    turn = await run_in_threadpool(engine.chat.turn, body.conversation())
    request = body.request(engine, turn, max_tokens=body.max_tokens, top_logprobs=body.top_logprobs)
    run = Run(http, repeated(request, body.n), stream=body.stream)
    envelope = Envelope(engine, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", body.n)
    calls_made: Counter[int] = Counter()

    def message(index: int, parts: list[Part]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for part in parts:
            if part.kind == "call":
                call = {"id": call_id(), "type": "function", "function": {"name": part.name, "arguments": part.text}}
                fields.setdefault("tool_calls", []).append(call | ({"index": calls_made[index]} if body.stream else {}))
                calls_made[index] += 1
            else:  # clients know reasoning by either name
                for name in ("content",) if part.kind == "content" else ("reasoning_content", "reasoning"):
                    fields[name] = fields.get(name, "") + part.text
        return fields

    def choice(index: int, piece: Reply, **content: Any) -> dict[str, Any]:
        envelope.count(index, piece.finish)
        reason = piece.finish and FINISH_REASONS[piece.finish.reason]
        reason = "tool_calls" if reason == "stop" and calls_made[index] else reason
        logprobs = _logprobs(engine, piece) if body.logprobs and piece.tokens else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def translate(index: int, piece: Reply) -> Iterator[dict[str, Any]]:
        delta = message(index, readers[index].read(piece.text, last=bool(piece.finish)))
        if delta or piece.finish or body.logprobs:
            yield envelope.chunk(choice(index, piece, delta=delta))

    def whole(replies: list[Reply]) -> Response:
        choices = []
        for index, reply in enumerate(replies):
            fields = message(index, whole_parts(turn, reply))
            empty = None if "tool_calls" in fields else ""
            choices.append(choice(index, reply, message={"role": "assistant", "content": empty, **fields}))
        return json_response(envelope.whole(choices))

    if body.stream:
        readers = [turn.new_reader() for _ in range(body.n)]
        opening = [
            envelope.chunk(choice(i, Reply(), delta={"role": "assistant", "content": ""})) for i in range(body.n)
        ]
        return event_stream(http, run, translate, opening=opening, closing=envelope.closing())
    return await run_in_threadpool(whole, await run.replies())
