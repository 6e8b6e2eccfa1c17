"""Splits a chat reply's text, as it comes, into answer, reasoning and tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from engine.request import Part, Reader


def _calls(value: Any) -> list[Part]:
    parts = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("parameters", {}))
        if not isinstance(function["name"], str):
            raise TypeError("a tool's name must be a string")
        parts.append(
            Part(
                "call",
                arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
                function["name"],
            )
        )
    return parts


def call_opening(name: str) -> str:
    """How a call starts where a grammar enforces it. A closing brace ends it."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


class EnforcedCallReader(Reader):
    """For a reply that a grammar holds to one call, or to an answer instead."""

    def __init__(self, names: Sequence[str]) -> None:
        self._openings, self._text = {call_opening(name): name for name in names}, ""

    def read(self, text: str, *, last: bool) -> list[Part]:
        self._text += text
        if not last:
            return []
        for opening, name in self._openings.items():
            if self._text.startswith(opening) and _is_json(self._text):
                return [Part("call", self._text[len(opening) : -1], name)]
        return super().read(self._text, last=True)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class TemplateReader(Reader):
    """Follows a response template. From a call that cannot be parsed onwards, all is answer, so nothing is lost."""

    def __init__(
        self, template: Any, prefix: str, tools: Any, control_tokens: re.Pattern[str], most_calls: int
    ) -> None:
        self._parser: Any = ResponseParser(template, prefix=prefix, tools=tools)
        self._control_tokens, self._most_calls, self._calls = control_tokens, most_calls, 0
        # A cut-off JSON call fails to parse. One in tags would pass, without its last arguments.
        calls = template["fields"].get("tool_calls", {})
        self._closing = calls.get("close_pattern") or re.escape(str(calls.get("close", "")))
        self._closing = self._closing if calls.get("content") == "xml-inline" else ""
        self._unparsed = ""  # text that has given no part yet
        self._kind = "content"
        self._spaces = ""  # withheld, since those around a tag belong to neither side

    def read(self, text: str, *, last: bool) -> list[Part]:
        if self._parser is None:
            return super().read(self._control_tokens.sub("", text), last=last)
        parts: list[Part] = []
        # Each piece holds at most one tag, so a call that fails takes none of the text before it along.
        pieces = re.findall(r"[<\[{]?[^<\[{]*", text)
        try:
            while pieces:
                self._unparsed += (piece := pieces.pop(0))
                parts += self._translate(self._parser.feed(piece))
            if last:
                parts += self._translate(self._parser.finalize()[1])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._parser = None
            return parts + self.read(
                self._spaces * (self._kind == "content") + self._unparsed + "".join(pieces), last=last
            )
        return parts + (super().read(self._spaces, last=True) if last and self._kind == "content" else [])

    def _translate(self, events: list[dict[str, Any]]) -> Iterator[Part]:
        for event in events:
            field, chunk = event["field"], event.get("text", "")
            if field == "tool_calls" and event["type"] == "region_close":
                if not (self._most_calls and re.search(self._closing, self._unparsed)):
                    raise ValueError("the call is unwanted or unfinished")
                calls = _calls(event["value"])[: self._most_calls - self._calls]
                self._calls, self._kind, self._unparsed = self._calls + len(calls), "call", ""
                yield from calls
            elif chunk and field in ("content", "reasoning_content", "reasoning", "thinking"):
                self._unparsed = self._unparsed.partition(chunk)[2]
                yield from self._text("content" if field == "content" else "reasoning", chunk)

    def _text(self, kind: Any, chunk: str) -> Iterator[Part]:
        text = self._control_tokens.sub("", chunk)
        text = self._spaces + text if kind == self._kind else text.lstrip()
        if shown := text.rstrip():
            self._kind = kind
            yield Part(kind, shown)
        if kind == self._kind:
            self._spaces = text[len(shown) :]
