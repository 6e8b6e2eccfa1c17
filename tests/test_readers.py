import json
import re

import pytest

from engine.readers import TemplateReader
from engine.response_templates import own_template

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
CALL, CONTROL = ("call", {"a": 1}), re.compile(r"<\|\w+\|>")
JSON_CALL = '{"name": "add", "arguments": {"a": 1}}'
CUT_OFF = "<tool_call><function=add><parameter=a>1</parameter><parameter=b>2"
BAR = "\N{FULLWIDTH VERTICAL LINE}"
DEEPSEEK = '<|tool▁calls▁begin|><|tool▁call▁begin|>add<|tool▁sep|>{"a": 1}<|tool▁call▁end|><|tool▁calls▁end|>'

# A mark in the chat template, what the prompt has opened, the reply, and its parts.
CASES = [
    (
        "</think>",
        "",
        "<think>\nhm, a < b\n</think>\n\nIt is  so.",
        [("reasoning", "hm, a < b"), ("content", "It is  so.")],
    ),
    ("<think>", "<think>", "hm</think>Yes", [("reasoning", "hm"), ("content", "Yes")]),
    (
        "",
        "",
        f"Wait.\n<tool_call>\n{JSON_CALL}\n</tool_call>\n<tool_call>{JSON_CALL}",
        [("content", "Wait."), CALL, CALL],
    ),
    ("", "", f"<tool_call>[{JSON_CALL}]</tool_call>", [CALL]),
    ("", "", "So<tool_call>{oops</tool_call> then", [("content", "So<tool_call>{oops</tool_call> then")]),
    (
        "<function=",
        "",
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        [CALL],
    ),
    ("<function=", "", CUT_OFF, [("content", CUT_OFF)]),
    ("<think>", "", "\n    return x ", [("content", "\n    return x ")]),
    ("<arg_key>", "", "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", [CALL]),
    ("[ARGS]", "", '[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[ARGS]{"a": 1}', [CALL, CALL]),
    ("[TOOL_CALLS]", "", f"[TOOL_CALLS] [{JSON_CALL}, {JSON_CALL}]", [CALL, CALL]),
    ("tool▁call▁begin", "", DEEPSEEK.replace("|", BAR), [CALL]),
    ("<|start_header_id|>", "", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}', [CALL]),
    (
        "<|channel|>",
        "",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        [("reasoning", "hm"), ("content", "Yes")],
    ),
    ("<|channel|>", "", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}', [CALL]),
]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(("mark", "opened", "reply", "expected"), CASES)
def test_each_family_s_reply_is_split_however_it_arrives(mark, opened, reply, expected, size):
    reader = TemplateReader(own_template(mark, tools=True, native_tools=True), opened, TOOLS, CONTROL, 9)
    tokens, found = re.findall(r"<\|\w+\|>|.", reply, re.DOTALL), []
    for at in range(0, len(tokens), size):
        for part in reader.read("".join(tokens[at : at + size]), last=at + size >= len(tokens)):
            if part.kind == "call":
                found.append(("call" if part.name == "add" else part.name, json.loads(part.text)))
            else:
                found.append((part.kind, (found.pop()[1] if found and found[-1][0] == part.kind else "") + part.text))
    assert found == expected
