"""What the /v1 routes share."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from engine.parameters import MAX_CHOICES, Body, Count, RepetitionPenalty, SamplingFields, Stops
from engine.request import Finish, Request, RequestError, Sampling, Turn
from server.formats import FormatFields
from server.streams import DONE

if TYPE_CHECKING:
    from engine.engine import Engine

FINISH_REASONS = {"length": "length", "eos": "stop", "stop": "stop"}

# Other servers' fields that would change the result, with the value that does not.
_NOT_HONOURED: dict[str, Any] = {
    **dict.fromkeys(("suffix", "audio", "functions", "chat_template", "grammar", "guided_grammar", "bad_words")),
    **dict.fromkeys(("use_beam_search", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a")),
    **dict.fromkeys(("prompt_logprobs", "no_repeat_ngram_size", "logits_processors", "web_search_options", "lora")),
    **dict.fromkeys(("allowed_token_ids", "tools", "echo")),
    # Ours, on the routes that do not take them.
    **dict.fromkeys(("stop", "logit_bias", "min_tokens", "ignore_eos", "stop_token_ids", "truncate_prompt_tokens")),
    **dict.fromkeys(("chat_template_kwargs", "response_format", "structured_outputs", "repeat_penalty")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice")),
    "n": 1,
    **{"length_penalty": 1, "num_beams": 1, "tfs_z": 1, "best_of": 1, "modalities": ["text"]},
}

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = (
    str | Annotated[list[str], Field(fail_fast=True)] | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
)


def adapter_named(engine: "Engine", model: str) -> str | None:
    """Any name that is not an adapter's means the model itself."""
    return model if model in engine.adapter_names else None


def served_name(engine: "Engine", model: str) -> str:
    return adapter_named(engine, model) or engine.parts.model.source.name


def as_batch(prompts: Prompts) -> list[Any]:
    return list(prompts) if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else [prompts]


def each_prompt(
    engine: "Engine", prompts: Prompts, per_prompt: int = 1, *, add_special_tokens: bool = True
) -> list[list[int]]:
    if len(batch := as_batch(prompts)) * per_prompt > engine.settings.max_queue:
        raise RequestError(f"At most {engine.settings.max_queue} sequences fit in one request", "prompt")
    encode = partial(engine.prompts.from_text, add_special_tokens=add_special_tokens)
    return [encode(prompt) if isinstance(prompt, str) else prompt for prompt in batch]


def request_for(
    engine: "Engine", body: SamplingFields, model: str, turn: Turn, *, keep_special: bool = False, **fields: Any
) -> Request:
    """What every /v1 route that generates does with its body. `fields` are the route's own."""
    for name, value in (body.model_extra or {}).items():
        if name in _NOT_HONOURED and value and value != _NOT_HONOURED[name]:
            raise RequestError("This route cannot honour it", name)
    defaults = engine.parts.sampling_defaults
    greedy = {"temperature": 0} if defaults["do_sample"] is False else {}
    return Request(
        prompt=turn.prompt,
        grammar=turn.grammar,
        keep_special=turn.keep_special or keep_special,
        adapter=adapter_named(engine, model),
        sampling=Sampling.merge(dict(body), greedy, defaults, {"temperature": 1}),
        **fields,
    )


class StreamOptions(Body):
    include_usage: bool = False


class OpenAiBody(SamplingFields, FormatFields):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = []
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=4096)] = {}
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    # From vLLM and llama.cpp.
    repetition_penalty: RepetitionPenalty | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop_token_ids: Annotated[list[int], Field(max_length=1024)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Count | None = None

    def truncated(self, prompt: list[int]) -> list[int]:
        return prompt[-(self.truncate_prompt_tokens or 0) :]

    def request(self, engine: "Engine", turn: Turn, **fields: Any) -> Request:
        return request_for(
            engine,
            self,
            self.model,
            replace(turn, prompt=self.truncated(turn.prompt)),
            stop=tuple(self.stop),
            keep_stop=self.include_stop_str_in_output,
            stop_tokens=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            keep_special=not self.skip_special_tokens,
            **fields,
        )


class Envelope:
    """The fields around a reply's choices, and its usage. `per_prompt` requests in a row share a prompt."""

    def __init__(self, engine: "Engine", body: OpenAiBody, id_prefix: str, kind: str, per_prompt: int) -> None:
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": served_name(engine, body.model),
        }
        self._with_usage, self._per_prompt = body.stream_options.include_usage, per_prompt
        self._finishes: dict[int, Finish] = {}

    def count(self, index: int, finish: Finish | None) -> None:
        if finish:
            self._finishes[index] = finish

    def whole(self, choices: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "choices": [choice], **({"usage": None} if self._with_usage else {})}

    def closing(self) -> Iterator[Any]:
        if self._with_usage:
            yield self.whole([])
        yield DONE

    def _usage(self) -> dict[str, Any]:
        firsts = [finish for index, finish in self._finishes.items() if index % self._per_prompt == 0]
        prompt = sum(finish.prompt_tokens for finish in firsts)
        generated = sum(finish.generated_tokens for finish in self._finishes.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(finish.cached_tokens for finish in firsts)},
        }
