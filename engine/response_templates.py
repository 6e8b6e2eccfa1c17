"""How the common families write reasoning and tool calls, for models that ship no response template.

A family is recognised by its chat template, which a fine-tune may have changed, and not by its architecture.
"""

from typing import Any

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _calls(opening: str, closing: str | None, content: str = "json", **arguments: Any) -> dict[str, Any]:
    field = {"open_pattern": opening, "content": content, "content_args": arguments, "repeats": True}
    return (
        field | ({"close_pattern": closing} if closing else {}) | ({"transform": _NAMED} if "<name>" in opening else {})
    )


_HERMES = {"tool_calls": _calls("<tool_call>", "</tool_call>")}

# By a marker in the chat template; the first that is found wins.
_TOOL_FIELDS: dict[str, dict[str, Any]] = {
    "<function=": {  # Qwen3-Coder, Qwen 3.5
        "tool_calls": _calls(
            r"<tool_call>\s*<function=(?P<name>[\w.-]+)>",
            r"</function>\s*</tool_call>",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        )
    },
    "<arg_key>": {  # GLM
        "tool_calls": _calls(
            r"<tool_call>(?P<name>[\w.-]+)",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        )
    },
    "[ARGS]": {
        "tool_calls": _calls(r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])")
    },
    "[TOOL_CALLS]": {"tool_calls": _calls(r"\[TOOL_CALLS\]", None)},  # earlier Mistral models: a JSON list
    "tool▁call▁begin": {  # DeepSeek
        "tool_calls": _calls(
            r"<.tool▁call▁begin.>(?:function<.tool▁sep.>)?(?P<name>[\w.-]+)(?:<.tool▁sep.>|\s```json)",
            r"(?:```)?<.tool▁call▁end.>",
        ),
        "ignored": {"open_pattern": "<.tool▁calls▁(?:begin|end).>", "close_pattern": "(?=.)"},
    },
    "<|channel|>": {  # gpt-oss
        "tool_calls": _calls(r"to=functions\.(?P<name>[\w.-]+)(?:(?!<\|message\|>).)*<\|message\|>", r"<\|call\|>")
    },
    "<|start_header_id|>": {  # Llama 3
        "tool_calls": _calls(r'\{(?:"type": "function", )?"name": "(?P<name>[\w.-]+)", "parameters":', r"\}\s*\Z")
    },
}


REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_CHANNELS = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    "ignored": {"open_pattern": r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)", "close_pattern": "(?=.)"},
}
FINAL_CHANNEL = "<|channel|>final<|message|>"


def own_template(chat_template: str, *, tools: bool, native_tools: bool) -> dict[str, Any] | None:
    """None where there is nothing to separate from the answer."""
    fields: dict[str, Any] = dict(_CHANNELS) if "<|channel|>" in chat_template else {}
    for opening, closing in REASONING_TAGS.items():
        if opening in chat_template or closing in chat_template:
            fields["reasoning_content"] = {"open": opening, "close": closing}
    if tools:
        family = next((found for marker, found in _TOOL_FIELDS.items() if marker in chat_template), _HERMES)
        fields |= family if native_tools else _HERMES
    return {"start_anchor_pattern": r"\A", "fields": {**fields, "content": {}}} if fields else None
