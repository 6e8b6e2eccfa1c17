"""OpenAI's /v1/responses, without stored state."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from engine.parameters import MAX_MESSAGES, Body, Count, Message, SamplingFields, Text, joined
from engine.request import Conversation, Finish, Part, Reply, RequestError
from server.formats import Format
from server.openai_common import request_for, served_name
from server.service import Run, engine_of
from server.streams import event_stream
from server.turns import MAX_TOOLS, Function, call_id
from server.wire import json_response, new_router

router = new_router("OpenAI")


class Item(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: Text = []
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Text = []


class FlatTool(Function):
    type: Literal["function"]


class TextOptions(Body):
    format: Format = Format()


class Reasoning(Body):
    effort: str | None = None


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class ResponsesBody(SamplingFields):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES),
        Field(fail_fast=True),
        BeforeValidator(_as_items, str | list[Item]),
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FlatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FlatTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    stream: bool = False
    # These need stored state, or would change the result.
    previous_response_id: None = None
    conversation: None = None
    prompt: None = None
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = []

    def as_conversation(self) -> Conversation:
        turns: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type == "message":
                turns.append({"role": item.role, "content": joined(item.content)})
            elif item.type == "function_call_output":
                turns.append({"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)})
            elif item.type == "function_call":
                turns += [] if turns and turns[-1]["role"] == "assistant" else [{"role": "assistant"}]
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                turns[-1].setdefault("tool_calls", []).append(call)
        if not turns:
            raise RequestError("It holds no message", "input")
        choice = self.tool_choice
        return Conversation(
            messages=[Message.model_validate(turn).for_template() for turn in turns],
            tools=[tool.for_template() for tool in self.tools],
            tool_choice="required" if isinstance(choice, FlatTool) else choice,
            tool_name=choice.name if isinstance(choice, FlatTool) else None,
            parallel_calls=self.parallel_tool_calls,
            constraint=self.text.format.constraint("text.format"),
            variables={"reasoning_effort": self.reasoning.effort} if self.reasoning.effort else {},
        )


class _Output:
    """Builds a response's items, and gives the events that describe each step of that."""

    def __init__(self, head: dict[str, Any]) -> None:
        self.response: dict[str, Any] = head | {"status": "in_progress", "output": [], "usage": None}
        self._numbers, self.reasoning_tokens = count(), 0
        self._open: Part | None = None  # the last item's kind, and its text so far

    def event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def add(self, part: Part) -> Iterator[dict[str, Any]]:
        if not self._open or self._open.kind != part.kind or part.kind == "call":
            yield from self._close()
            yield from self._start(part)
        self._open = Part(part.kind, (self._open.text if self._open else "") + part.text, part.name)
        yield self._on_text(part, "delta", delta=part.text)

    def finish(self, finish: Finish) -> Iterator[dict[str, Any]]:
        yield from self._close()
        cut = finish.reason == "length"
        self.response |= {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "output_tokens": finish.generated_tokens,
                "total_tokens": finish.prompt_tokens + finish.generated_tokens,
                "input_tokens_details": {"cached_tokens": finish.cached_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            },
        }
        yield self.event(self.response["status"], response=self.response)

    def _start(self, part: Part) -> Iterator[dict[str, Any]]:
        shapes: dict[str, dict[str, Any]] = {
            "content": {"type": "message", "role": "assistant", "content": []},
            "reasoning": {"type": "reasoning", "summary": [], "content": []},
            "call": {"type": "function_call", "call_id": call_id(), "name": part.name, "arguments": ""},
        }
        self.response["output"].append(
            item := shapes[part.kind] | {"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"}
        )
        yield self.event("output_item.added", output_index=len(self.response["output"]) - 1, item=item)
        if part.kind != "call":
            yield self.event("content_part.added", **self._place(part), part=_content(Part(part.kind, "")))

    def _close(self) -> Iterator[dict[str, Any]]:
        if not (part := self._open):
            return
        self._open, items = None, self.response["output"]
        if part.kind == "call":
            yield self._on_text(part, "done", arguments=part.text, name=part.name)
        else:
            yield self._on_text(part, "done", text=part.text)
            yield self.event("content_part.done", **self._place(part), part=_content(part))
        filled = {"arguments": part.text} if part.kind == "call" else {"content": [_content(part)]}
        items[-1] = items[-1] | filled | {"status": "completed"}
        yield self.event("output_item.done", output_index=len(items) - 1, item=items[-1])

    def _on_text(self, part: Part, stage: str, **fields: Any) -> dict[str, Any]:
        name = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}[part.kind]
        return self.event(
            f"{name}.{stage}", **self._place(part), **fields, **{"logprobs": []} if part.kind == "content" else {}
        )

    def _place(self, part: Part) -> dict[str, Any]:
        items = self.response["output"]
        return {"item_id": items[-1]["id"], "output_index": len(items) - 1} | (
            {} if part.kind == "call" else {"content_index": 0}
        )


def _content(part: Part) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}


@router.post("/v1/responses")
async def responses(http: HttpRequest, body: ResponsesBody) -> Response:
    engine = engine_of(http)
    turn = await run_in_threadpool(engine.chat.turn, body.as_conversation())
    request = request_for(engine, body, body.model, turn, max_tokens=body.max_output_tokens)
    run, reader = Run(http, [request], stream=body.stream), turn.new_reader()
    head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time()), "store": False}
    echoed = body.model_dump(
        include={"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
    )
    output = _Output(head | echoed | {"model": served_name(engine, body.model)})

    def translate(_index: int, piece: Reply) -> Iterator[dict[str, Any]]:
        for token in piece.tokens:
            parts = reader.read(token.text, last=bool(piece.finish) and token is piece.tokens[-1])
            output.reasoning_tokens += any(part.kind == "reasoning" for part in parts)
            for part in parts:
                yield from output.add(part)
        if piece.finish:
            yield from output.finish(piece.finish)

    if body.stream:
        opening = [output.event(kind, response=output.response | {"output": []}) for kind in ("created", "in_progress")]
        return event_stream(http, run, translate, opening=opening)
    await run_in_threadpool(list, translate(0, (await run.replies())[0]))
    return json_response(output.response)
