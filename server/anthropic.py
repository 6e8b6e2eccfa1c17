"""Anthropic's /v1/messages."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import MAX_MESSAGES, Body, Count, SamplingFields, Stops, Text, as_parts, joined, parse_json
from engine.request import Conversation, Finish, Part, Reply
from server.formats import Format
from server.openai_common import request_for, served_name
from server.service import Run, engine_of
from server.streams import event_stream
from server.turns import MAX_TOOLS, Function, call_id, whole_parts
from server.wire import json_response, new_router

router = new_router("Anthropic")
_STOP_REASONS = {"eos": "end_turn", "length": "max_tokens", "stop": "stop_sequence"}


class Block(Body):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Text = []


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(as_parts, str | list[Block])]

    def for_template(self) -> Iterator[dict[str, Any]]:
        def of(kind: str) -> list[Block]:
            return [block for block in self.content if block.type == kind]

        for result in of("tool_result"):
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": joined(result.content)}
        message: dict[str, Any] = {"role": self.role, "content": "\n".join(block.text for block in of("text"))}
        if uses := of("tool_use"):
            message["tool_calls"] = [
                {"id": u.id, "type": "function", "function": {"name": u.name, "arguments": u.input}} for u in uses
            ]
        if thoughts := of("thinking"):
            message["reasoning_content"] = "\n".join(block.thinking for block in thoughts)
        if message["content"] or not of("tool_result"):
            yield message


class AnthropicTool(Function):
    type: Literal["custom"] = "custom"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputConfig(Body):
    format: Format = Format()
    effort: str | None = None


class CountBody(Body):
    model: str = ""
    messages: Annotated[list[AnthropicMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Text = []
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    def conversation(self) -> Conversation:
        system, choice = [{"role": "system", "content": joined(self.system)}] if self.system else [], self.tool_choice
        thinking: dict[str, Any] = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Conversation(
            messages=system + [turn for message in self.messages for turn in message.for_template()],
            tools=[tool.for_template() for tool in self.tools],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            constraint=self.output_config.format.constraint("output_config"),
            continue_final_message=self.messages[-1].role == "assistant",
            variables=thinking | ({"reasoning_effort": effort} if (effort := self.output_config.effort) else {}),
        )


class MessagesBody(CountBody, SamplingFields):
    model_config = ConfigDict(extra="allow")

    max_tokens: Count
    stop_sequences: Stops = []
    stream: bool = False


def _block(part: Part) -> dict[str, Any]:
    if part.kind == "call":
        try:
            arguments = parse_json(part.text)
        except ValueError:  # the model wrote them as a string
            arguments = {"arguments": part.text}
        return {"type": "tool_use", "id": call_id(), "name": part.name, "input": arguments}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _ending(finish: Finish, called: bool) -> dict[str, Any]:
    reason = "tool_use" if called and finish.reason == "eos" else _STOP_REASONS[finish.reason]
    return {"stop_reason": reason, "stop_sequence": finish.stop}


def _usage(finish: Finish) -> dict[str, int]:
    fresh = finish.prompt_tokens - finish.cached_tokens  # Anthropic counts cached tokens apart
    return {
        "input_tokens": fresh,
        "cache_read_input_tokens": finish.cached_tokens,
        "output_tokens": finish.generated_tokens,
    }


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: HttpRequest, body: CountBody) -> dict[str, int]:
    return {"input_tokens": len(await run_in_threadpool(engine_of(http).chat.prompt, body.conversation()))}


@router.post("/v1/messages")
async def messages(http: HttpRequest, body: MessagesBody) -> Response:
    engine = engine_of(http)
    turn = await run_in_threadpool(engine.chat.turn, body.conversation())
    request = request_for(engine, body, body.model, turn, max_tokens=body.max_tokens, stop=tuple(body.stop_sequences))
    run = Run(http, [request], stream=body.stream)
    name = served_name(engine, body.model)
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": name}
    if not body.stream:
        [reply] = await run.replies()
        parts = await run_in_threadpool(whole_parts, turn, reply)
        assert reply.finish
        ending = _ending(reply.finish, any(part.kind == "call" for part in parts))
        return json_response(head | {"content": list(map(_block, parts)), **ending, "usage": _usage(reply.finish)})

    reader = turn.new_reader()
    kinds: list[str] = []  # of the blocks so far

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{kind}", "index": len(kinds) - 1, **fields}

    def translate(_index: int, piece: Reply) -> Iterator[dict[str, Any]]:
        for part in reader.read(piece.text, last=bool(piece.finish)):
            if part.kind == "call" or kinds[-1:] != [part.kind]:
                yield from [event("stop")] if kinds else ()
                kinds.append(part.kind)
                yield event(
                    "start", content_block=_block(Part(part.kind, "{}" if part.kind == "call" else "", part.name))
                )
            kind, field = {"call": ("input_json", "partial_json"), "reasoning": ("thinking",) * 2}.get(
                part.kind, ("text",) * 2
            )
            yield event("delta", delta={"type": f"{kind}_delta", field: part.text})
        if piece.finish:
            yield from [event("stop")] if kinds else ()
            yield {
                "type": "message_delta",
                "delta": _ending(piece.finish, "call" in kinds),
                "usage": _usage(piece.finish),
            }

    usage = {"input_tokens": len(turn.prompt), "output_tokens": 0}
    start = {
        "type": "message_start",
        "message": head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage},
    }
    return event_stream(http, run, translate, opening=[start], closing=[{"type": "message_stop"}])
