"""Constrained output, through llguidance: which tokens may come next."""

import json
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import llguidance
import torch

from engine.request import Constraint, RequestError

_MAX_GRAMMAR = 256 << 10  # characters
_MAX_DEPTH = 128  # llguidance refuses anything deeper
_ITEMS, _SCHEMAS_BY_NAME = ("items", "prefixItems"), ("properties", "$defs", "definitions")
# Free white space would let a weak model go on for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any]) -> str:
    """The right side of a Lark rule. Each schema keeps its own root, so its references hold."""
    # Closing the parts of a combination could leave nothing that fits them all.
    schema = schema if '"allOf"' in json.dumps(schema) else _closed(schema, 0)
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _closed(schema: Any, depth: int) -> Any:
    """An object gets the properties that it lists and no others, unless its schema says otherwise."""
    if isinstance(schema, list):
        return [_closed(part, depth + 1) for part in schema] if depth < _MAX_DEPTH else schema
    if not isinstance(schema, dict) or depth >= _MAX_DEPTH:
        return schema
    # Where an object has properties of its own, its alternatives only refine it.
    inner = _ITEMS if schema.keys() & {"properties", "required", "$ref"} else (*_ITEMS, "anyOf", "oneOf")
    closed = schema | {key: _closed(schema[key], depth + 1) for key in inner if key in schema}
    for key in _SCHEMAS_BY_NAME:
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(part, depth + 1) for name, part in schema[key].items()}
    listed, required = schema.get("properties"), schema.get("required", [])
    complete = isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
    if complete and not schema.keys() & {"$ref", "anyOf", "oneOf", "minProperties"}:
        closed.setdefault("additionalProperties", False)
    return closed


class Grammars:
    """Safe to call from any thread."""

    def __init__(self, tokenizer: Any, eos: frozenset[int]) -> None:
        self._tokenizer, self._eos, self._lock = tokenizer, eos, threading.Lock()

    def compile(self, constraint: Constraint) -> llguidance.LLMatcher:
        match constraint.kind:
            case "json":
                grammar = f"start: {json_rule(constraint.value)}"
            case "regex":
                grammar = llguidance.LLMatcher.grammar_from_regex(constraint.value)
            case "choice":
                grammar = f"start: {' | '.join(json.dumps(choice, ensure_ascii=False) for choice in constraint.value)}"
            case "lark":
                grammar = constraint.value
        if len(grammar) > _MAX_GRAMMAR:
            raise RequestError(f"It is over the limit of {_MAX_GRAMMAR} characters", constraint.field)
        try:
            with self._lock:
                vocabulary = self._vocabulary
            matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        except ValueError as error:
            raise RequestError(f"It cannot be enforced: {error}", constraint.field) from error
        matcher.compute_bitmask()  # some grammars prove too costly only now
        if matcher.is_error():
            raise RequestError(f"It cannot be enforced: {matcher.get_error().strip()[:300]}", constraint.field)
        return matcher

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, eos_token=sorted(self._eos) or None)


class Follower:
    """One reply's place in a grammar. It moves back as well as on, since guesses may be wrong."""

    def __init__(self, start: llguidance.LLMatcher, end_tokens: frozenset[int]) -> None:
        self._matcher, self._end_tokens = start.deep_copy(), end_tokens
        self._consumed: list[int] = []

    def allowed_after(self, reply: Sequence[int]) -> torch.Tensor | None:
        """A bit for each token, or None if the reply ends in a guess that the grammar rules out."""
        matcher, shared = self._matcher, min(len(reply), len(self._consumed))
        while self._consumed[:shared] != reply[:shared]:
            shared -= 1
        if shared < len(self._consumed):
            matcher.rollback(len(self._consumed) - shared)
        new = list(reply[shared:])
        taken = matcher.try_consume_tokens(new) if new and self._end_tokens.isdisjoint(new) else 0
        self._consumed[shared:] = new[:taken]
        if taken < len(new) and not matcher.is_error():
            return None
        mask = torch.frombuffer(bytearray(matcher.compute_bitmask()), dtype=torch.uint8)
        return (
            mask.zero_() if matcher.is_error() else mask
        )  # or a failed matcher would end the reply as if it were whole
