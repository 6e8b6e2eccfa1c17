"""From text or chat messages to token ids."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from engine.request import RequestError
from engine.tool_text import with_tools_as_text

# Tokenising takes over 100 bytes of memory for each character, so hopeless text is refused before it.
_CHARACTERS_PER_TOKEN, _LEAST_CHARACTER_LIMIT = 16, 1 << 18
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError)
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_USER = {"role": "user", "content": "x"}
_QUOTED_WORD = re.compile(r"""(?<![\w\]]\[)["'](\w+)["']""")  # but not a key, as in message["content"]


class Prompts:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._character_limit = max(_LEAST_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN * context)
        renderers = (tokenizer.apply_chat_template, render_jinja_template)
        self._options = {"messages", *tokenizer.SPECIAL_TOKENS_ATTRIBUTES}.union(
            *(signature(f).parameters for f in renderers)
        )
        templates = tokenizer.chat_template or ""
        self.template_text: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self.has_template = bool(templates)

    def from_text(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._check(text, "prompt")
        with self._lock:
            # Stating these overrides any truncation or padding that training left in tokenizer.json.
            tokens: list[int] = self._tokenizer.encode(
                text, add_special_tokens=add_special_tokens, truncation=False, padding=False, verbose=False
            )
        doubled = add_special_tokens and tokens[:2] == [self._tokenizer.bos_token_id] * 2
        return tokens[1:] if doubled and not text.startswith(self._tokenizer.bos_token * 2) else tokens

    def from_messages(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[int]:
        """Control tokens typed into a message stay ordinary text."""
        if not self.has_template:
            remedy = "use a completion route, or add a chat_template.jinja to the model"
            raise RequestError(f"This model has no chat template: {remedy}", "messages")
        if reserved := self._options.intersection(variables or ()):  # such as a template of the client's own
            raise RequestError(f"{min(reserved)} is not a template variable", "chat_template_kwargs")
        self._check(json.dumps([messages, variables, tools], ensure_ascii=False, default=str), "messages")
        self.check_roles(messages)
        if not self.shows_tools:
            messages, tools = with_tools_as_text(messages, tools), ()
        try:
            with self._lock:
                tokens: list[int] = self._tokenizer.apply_chat_template(
                    list(messages),
                    add_generation_prompt=add_generation_prompt and not continue_final_message,
                    continue_final_message=continue_final_message,
                    tools=list(tools) or None,
                    sanitize_control_tokens=True,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                    **variables or {},
                )
        except _REFUSALS as error:
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from error
        return tokens

    def check_roles(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """Templates drop a message whose role they do not know, or write it as the model has never seen it."""
        for role in (message["role"] for message in messages if message["role"] not in self._roles):
            if role.lower() in self._roles:
                raise RequestError(f"Write the role `{role}` in lower case", "messages")
            usual = ", ".join(known for known in _USUAL_ROLES if known in self._roles)
            raise RequestError(f"The model's chat template has no role `{role}`; it has {usual}", "messages")

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[tuple[int, int, int]]:
        """Each token, with where in the text it starts and stops."""
        self._check(text, "prompt")
        with self._lock:
            encoded = self._tokenizer(
                text,
                add_special_tokens=add_special_tokens,
                truncation=False,
                padding=False,
                return_offsets_mapping=True,
            )
        return [(token, *span) for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)]

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template shows tools to the model. Some only mention the word."""
        function = {"name": "probe_text", "description": "x", "parameters": {"type": "object", "properties": {}}}
        return self._shows([_USER], tools=[{"type": "function", "function": function}]) is True

    @cached_property
    def _roles(self) -> set[str]:
        """Those that the template names, those with a control token, and the usual ones that it does not drop."""
        control_tokens = " ".join(self._tokenizer.get_added_vocab())
        named = {*_QUOTED_WORD.findall(self.template_text), *re.findall(r"<\|(\w+)\|>", control_tokens)}
        usual = {role for role in _USUAL_ROLES if role in named or not self._drops(role)}
        usual |= set() if self.shows_tools else {"tool"}
        return usual | {word for word in named if word.lower() not in usual}  # "User" is there as text to write

    def _drops(self, role: str) -> bool:
        probe = {"role": role, "content": "probe_text"}
        # A template that refuses the role will give its own reason.
        return self._shows({"system": [probe, _USER], "user": [probe]}.get(role, [_USER, probe])) is False

    def _shows(self, messages: list[dict[str, str]], **options: Any) -> bool | None:
        """Whether "probe_text" reaches the prompt, or None if the template refuses."""
        try:
            with self._lock:
                return "probe_text" in self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except _REFUSALS:
            return None

    def _check(self, text: str, field: str) -> None:
        if len(text) > self._character_limit:
            message = f"The prompt has {len(text)} characters, and the limit is {self._character_limit}"
            raise RequestError(message, field, too_long=True)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt holds half of a surrogate pair, which is not text", field) from error
