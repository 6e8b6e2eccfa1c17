"""From rows of data to shuffled batches of token ids and their targets."""

import random
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError

from engine.parameters import Body, Messages, first_problem
from engine.prompts import Prompts
from engine.request import RequestError
from loaders.ahead import ahead
from loaders.shards import LINE_LIMIT, Position, Row, ShardError, Shards, without_padding
from training import conversations

IGNORED = -100  # a target that has no loss
_POOL_TOKENS = 1 << 19  # shuffled together


class _Line(Body):
    text: str | None = None
    messages: Messages | None = None
    tools: list[dict[str, Any]] | None = None


class Example(NamedTuple):
    key: tuple[int, int, int]  # shard, row, and place among that row's
    inputs: np.ndarray
    targets: np.ndarray  # the token after each input, or IGNORED


class Cursor(NamedTuple):
    pool: Position = Position()  # where the pool of examples starts
    taken: int = 0  # of them


@dataclass(frozen=True)
class Batch:
    parts: list[tuple[torch.Tensor, torch.Tensor]]  # inputs and targets, [sequences, tokens], for each pass
    tokens: int  # that have a loss
    after: Cursor | None = None


class Encoder:
    def __init__(self, tokenizer: Any, vocabulary: int, length: int) -> None:
        self._prompts, self._vocabulary, self.length = Prompts(tokenizer, LINE_LIMIT), vocabulary, length
        self._end, self._pad = tokenizer.eos_token_id, tokenizer.pad_token_id
        self.cut: set[tuple[int, int]] = set()  # conversations that were too long

    def examples(self, row: Row) -> list[Example]:
        """A long text becomes several. A long conversation loses its end, since a reply needs what came before."""
        try:
            sequences = self._encode(row)
        except ValidationError as error:
            raise row.error(first_problem(error.errors())[1]) from error
        except RequestError as error:
            raise row.error(error) from error
        windows = [window for tokens, learned in sequences for window in self._windows(row, tokens, learned)]
        examples = (Example((row.after.shard, row.number, place), *window) for place, window in enumerate(windows))
        return [example for example in examples if (example.targets != IGNORED).any()]

    def _windows(self, row: Row, tokens: np.ndarray, learned: np.ndarray | None) -> list[tuple[np.ndarray, np.ndarray]]:
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self._vocabulary:
            raise row.error(f"Token ids must be from 0 to {self._vocabulary - 1}")
        inputs, targets = tokens[:-1], (tokens if learned is None else np.where(learned, tokens, IGNORED))[1:]
        starts = range(0, len(inputs), self.length)
        if learned is not None and (targets[self.length :] != IGNORED).any():
            self.cut.add((row.after.shard, row.number))
        windows = (slice(start, start + self.length) for start in (starts if learned is None else starts[:1]))
        return [(inputs[at], targets[at]) for at in windows]

    def _encode(self, row: Row) -> Sequence[tuple[np.ndarray, np.ndarray | None]]:
        """Tokens, and which of them are learned if not all."""
        if row.problem:
            raise row.error(row.problem)
        if row.is_tokens:
            return [(without_padding(row.value, self._pad, self._end), None)]
        if not isinstance(row.value, str | dict):
            raise row.error("It is not a JSON object")
        line = _Line(text=row.value) if isinstance(row.value, str) else _Line.model_validate(row.value)
        if line.messages:
            return self._conversation(row, [message.for_template() for message in line.messages], line.tools or [])
        if line.text is None:
            raise row.error("It has neither `text` nor `messages`")
        tokens = self._prompts.from_text(line.text) if line.text else []
        ended = not tokens or self._end is None or tokens[-1] == self._end
        return [(np.array(tokens if ended else [*tokens, self._end], np.int64), None)]

    def _conversation(
        self, row: Row, messages: list[dict[str, Any]], tools: list[dict[str, Any]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        def render(some: conversations.Messages, asking: bool) -> list[int]:
            return self._prompts.from_messages(some, add_generation_prompt=asking, tools=tools)

        self._prompts.check_roles(messages)  # even those after the last reply, which are never rendered
        if not conversations.learned_turns(messages):
            raise row.error("No message after the first is an `assistant` reply to learn from")
        return list(conversations.sequences(messages, render, self._end, self.length))


class Examples:
    """The training data, less what is held out."""

    def __init__(self, shards: Shards, held_out: Shards | None, most_held: int, encoder: Encoder, seed: int) -> None:
        self._shards, self._encoder, self._seed = shards, encoder, seed
        _, pool = next(self._pools(held_out or shards, Position(), cycle=False))
        self.held_out = pool[: most_held if held_out else min(most_held, len(pool) // 10)]
        self._kept_back = set() if held_out else {example.key for example in self.held_out}

    def count(self, enough: int | None = None) -> int:
        """Reads the data once, or until it has given `enough`, so that a bad row stops a run before its first step."""
        found = -len(self._kept_back)
        for _, pool in self._pools(self._shards, Position(), cycle=False):
            found += len(pool)
            if enough and found >= enough:
                break
        return found

    def batches(self, start: Cursor, size: int, pass_tokens: int, device: torch.device) -> Generator[Batch, None, None]:
        """Without end. A thread tokenises and pads ahead."""

        def make() -> Iterator[Batch]:
            stream = self._stream(start)
            while True:
                examples, cursors = zip(*islice(stream, size), strict=True)
                yield as_batch(list(examples), pass_tokens, device, cursors[-1])

        return ahead(make(), 2)

    def _stream(self, start: Cursor) -> Iterator[tuple[Example, Cursor]]:
        skipped = start.taken
        for position, pool in self._pools(self._shards, start.pool, cycle=True):
            for taken, example in enumerate(pool[skipped:], skipped + 1):
                if example.key not in self._kept_back:
                    yield example, Cursor(position, taken)
            skipped = 0

    def _pools(self, shards: Shards, start: Position, *, cycle: bool) -> Iterator[tuple[Position, list[Example]]]:
        """Shuffled runs of examples, none of which spans two epochs."""
        pool: list[Example] = []
        tokens, last, first = 0, start, start

        def shuffled() -> tuple[Position, list[Example]]:
            return start, random.Random(f"{self._seed} {start.epoch} {start.shard} {start.row}").sample(pool, len(pool))

        for row in shards.rows(start, cycle=cycle):
            if tokens >= _POOL_TOKENS or row.after.epoch != last.epoch:
                yield shuffled()
                start = last if row.after.epoch == last.epoch else Position(row.after.epoch)
                pool, tokens = [], 0
            examples = self._encoder.examples(row)
            pool += examples
            last = row.after
            tokens += sum(len(example.inputs) for example in examples)
        if not pool and start == first:
            raise ShardError(f"{shards.paths[0]} has nothing to learn within {self._encoder.length} tokens")
        yield shuffled()


def as_batch(examples: list[Example], pass_tokens: int, device: torch.device, after: Cursor | None = None) -> Batch:
    """Sequences of like length go together. Padding is on the right, where no real token attends to it."""
    waiting, parts = sorted(examples, key=lambda example: -len(example.inputs)), []
    while waiting:
        longest = len(waiting[0].inputs)
        # On a CPU a further pass costs less than padding does.
        alike = [e for e in waiting if device.type == "cuda" or len(e.inputs) >= longest * 0.75 - 16]
        part = alike[: max(1, pass_tokens // longest)]
        del waiting[: len(part)]
        parts.append((padded([e.inputs for e in part], 0, device), padded([e.targets for e in part], IGNORED, device)))
    return Batch(parts, sum(int((example.targets != IGNORED).sum()) for example in examples), after)


def padded(rows: Sequence[np.ndarray], fill: int, device: torch.device) -> torch.Tensor:
    """[rows, longest row] on the device, filled on the right."""
    batch = torch.full((len(rows), max(map(len, rows))), fill, pin_memory=device.type == "cuda")
    for target, row in zip(batch.numpy(), rows, strict=True):
        target[: len(row)] = row
    return batch.to(device, non_blocking=True)
