"""From a conversation with tools and a format to a prompt, a grammar, and a reader for the reply."""

import json
import re
from functools import partial
from typing import Any

from engine.grammar import Grammars, json_rule
from engine.prompts import Prompts
from engine.readers import EnforcedCallReader, TemplateReader, call_opening
from engine.request import Constraint, Conversation, RequestError, Turn
from engine.response_templates import FINAL_CHANNEL, REASONING_TAGS, own_template
from engine.text import Vocabulary

_TAIL = 64  # tokens of the prompt in which the template may have begun the reply


class Chat:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Any, prompts: Prompts, grammars: Grammars, vocabulary: Vocabulary) -> None:
        self._prompts, self._grammars, self._vocabulary = prompts, grammars, vocabulary
        self._source, self._shipped = prompts.template_text, getattr(tokenizer, "response_template", None)
        spellings = tokenizer.convert_ids_to_tokens(sorted(vocabulary.special))
        self._control_tokens = re.compile("|".join(map(re.escape, spellings)))

    def prompt(self, chat: Conversation) -> list[int]:
        return self._prompts.from_messages(
            chat.messages,
            tools=() if chat.tool_choice == "none" else chat.tools,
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

        native = self._prompts.shows_tools
        shipped = self._shipped if native or not functions else None
        template = shipped or own_template(self._source, tools=bool(functions), native_tools=native)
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
