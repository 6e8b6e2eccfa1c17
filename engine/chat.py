"""From a conversation with tools and a format to a prompt, a grammar, and a reader for the reply."""

import json
import re
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from engine.grammar import Grammars, json_rule
from engine.prompts import Prompts
from engine.readers import EnforcedCallReader, TemplateReader, call_opening
from engine.request import Constraint, Conversation, RequestError, Turn
from engine.response_templates import FINAL_CHANNEL, REASONING_TAGS, own_template
from engine.text import Vocabulary

_TOOL_INSTRUCTIONS = """You may call these functions:
<tools>
{tools}
</tools>
To call one, write <tool_call>{{"name": its name, "arguments": a JSON object}}</tool_call>."""
_TAIL = 64  # tokens of the prompt in which the template may have begun the reply


class Chat:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Any, prompts: Prompts, grammars: Grammars, vocabulary: Vocabulary) -> None:
        self._prompts, self._grammars, self._vocabulary = prompts, grammars, vocabulary
        self._source, self._shipped = prompts.template_text, getattr(tokenizer, "response_template", None)
        spellings = tokenizer.convert_ids_to_tokens(sorted(vocabulary.special))
        self._control_tokens = re.compile("|".join(map(re.escape, spellings)))

    @cached_property
    def _native_tools(self) -> bool:
        """Whether the template shows tools to the model. Some only mention the word."""
        function = {"name": "probe_tool", "description": "x", "parameters": {"type": "object", "properties": {}}}
        try:
            tokens = self._prompts.from_messages(
                [{"role": "user", "content": "x"}], tools=[{"type": "function", "function": function}]
            )
        except RequestError:
            return False
        return "probe_tool" in self._vocabulary.decode(tokens)

    def prompt(self, chat: Conversation) -> list[int]:
        chat = replace(chat, tools=[]) if chat.tool_choice == "none" else chat
        return self._prompts.from_messages(
            chat.messages if self._native_tools else _with_tools_as_text(chat.messages, chat.tools),
            tools=chat.tools if self._native_tools else (),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            variables=chat.variables,
        )

    def turn(self, chat: Conversation) -> Turn:
        functions = [tool["function"] for tool in chat.tools if chat.tool_name in (None, tool["function"]["name"])]
        required = chat.tool_choice == "required" or chat.tool_name is not None
        if required and not functions:
            raise RequestError("It asks for a tool that is not among the tools", "tool_choice")
        functions = functions if chat.tool_choice != "none" else []

        prompt = self.prompt(chat)
        tail = self._vocabulary.decode(prompt[-_TAIL:])
        opened = next((tag for tag in REASONING_TAGS if tail.rstrip().endswith(tag)), "")
        if required or chat.constraint:
            # A grammar holds from the first token, so the reply must start at its answer.
            lead = f"{REASONING_TAGS[opened]}\n\n" if opened else FINAL_CHANNEL * ("<|channel|>" in self._source)
            prompt += self._prompts.from_text(lead, add_special_tokens=False)
            if not functions and chat.constraint:
                return Turn(prompt, grammar=self._grammars.compile(chat.constraint))
            grammar = self._grammars.compile(_call_constraint(functions, None if required else chat.constraint))
            return Turn(prompt, partial(EnforcedCallReader, [function["name"] for function in functions]), grammar)

        shipped = self._shipped if self._native_tools or not functions else None
        template = shipped or own_template(self._source, tools=bool(functions), native_tools=self._native_tools)
        if template is None:
            return Turn(prompt)
        most_calls = 0 if not functions else 1 << 30 if chat.parallel_calls else 1
        hidden = re.compile("(?!)") if chat.keep_special else self._control_tokens
        reader = partial(TemplateReader, template, tail if shipped else opened, chat.tools, hidden, most_calls)
        return Turn(prompt, reader, keep_special=True)


def _call_constraint(functions: list[dict[str, Any]], answer: Constraint | None) -> Constraint:
    if answer and answer.kind != "json":
        raise RequestError("Only a JSON format can be combined with tools", answer.field)
    ways = [f'{json.dumps(call_opening(f["name"]))} arguments{n} "}}"' for n, f in enumerate(functions)]
    rules = [f"arguments{n}: {json_rule(f['parameters'])}" for n, f in enumerate(functions)]
    if answer:
        ways, rules = [*ways, "answer"], [*rules, f"answer: {json_rule(answer.value)}"]
    return Constraint("lark", "\n".join([f"start: {' | '.join(ways)}", *rules]), "tools")


def _with_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that would drop tools, calls and results without a word."""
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
