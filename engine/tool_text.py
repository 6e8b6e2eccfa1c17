"""Tools, calls and results as plain messages, for a template that would drop them without a word."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_TOOL_INSTRUCTIONS = """You may call these functions:
<tools>
{tools}
</tools>
To call one, write <tool_call>{{"name": its name, "arguments": a JSON object}}</tool_call>."""


def with_tools_as_text(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    plain: list[dict[str, Any]] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = f"{plain.pop()['content']}\n" if previous.get("role") == "tool" else ""
            plain.append({"role": "user", "content": f"{earlier}<tool_response>{message['content']}</tool_response>"})
        else:
            plain.append(own := dict(message))
            for call in own.pop("tool_calls", ()):  # or a template that writes calls would write each twice
                own["content"] += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
    if tools:  # into the first message, since some templates refuse a system role
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        plain[0] = plain[0] | {"content": f"{_TOOL_INSTRUCTIONS.format(tools=listed)}\n\n{plain[0]['content']}"}
    return plain
