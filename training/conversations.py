"""Finds the assistant's tokens in a conversation, by what the chat template adds for each reply."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Messages = Sequence[dict[str, Any]]
Render = Callable[[Messages, bool], list[int]]  # with a generation prompt, or without


def learned_turns(messages: Messages) -> list[int]:
    """A `weight` of 0 is how OpenAI's format marks a reply to skip."""
    return [n for n, own in enumerate(messages) if n and own["role"] == "assistant" and own.get("weight") != 0]


def sequences(
    messages: Messages, render: Render, end: int | None, length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens, and which of them are learned. Each reply follows the prompt that the server would make for it.

    That is one sequence, unless the template rewrites the past, as those do that drop earlier reasoning.
    """
    tokens: list[int] = []
    learned: list[bool] = []
    for turn in learned_turns(messages):
        through, start = _through_reply(messages[: turn + 1], render)
        kept = _shared(tokens, through)
        if tokens[kept:] not in ([], [end]):  # an end token may close the whole conversation
            yield np.array(tokens, np.int64), np.array(learned)
            kept = 0
        learned = [*learned[:kept], *[False] * (start - kept)][:start] + [True] * (len(through) - start)
        tokens = through
        if start > length:
            break
    yield np.array(tokens, np.int64), np.array(learned)


def _through_reply(messages: Messages, render: Render) -> tuple[list[int], int]:
    """The tokens up to the end of the last message, and where the reply starts in them."""
    prompt, through = render(messages[:-1], True), render(messages, False)
    if through[: len(prompt)] == prompt:
        return through, len(prompt)
    others = (render([*messages[:-1], {"role": "assistant", "content": text}], False) for text in "a1")
    start = min(_shared(through, other) for other in others)
    if through[start - 3 : start] == prompt[-3:]:  # only the history differs, as where a system message moves
        return prompt + through[start:], len(prompt)
    return through, start


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
