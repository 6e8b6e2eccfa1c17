"""What every interface gives the engine, and what it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

SHUTTING_DOWN = "The server is shutting down"
STEP_FAILED = "The model failed to run"


class RequestError(ValueError):
    """The request cannot be served as it stands. `field` is "prompt", "messages" or a field of `Request`."""

    def __init__(self, message: str, field: str, *, too_long: bool = False) -> None:
        super().__init__(message)
        self.field, self.too_long = field, too_long


class OverloadedError(RuntimeError):
    """The queue is full."""


class UnavailableError(RuntimeError):
    """The engine is loading, stopping or has failed."""


class GenerationError(RuntimeError):
    """An accepted request failed."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 or less for all
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    @classmethod
    def merge(cls, *sources: Mapping[str, Any]) -> "Sampling":
        """Each setting from the first source that has it. None is an omission; 0 is a value."""
        names = {known.name for known in fields(cls)}
        stated = (item for source in reversed(sources) for item in source.items())
        return cls(**{name: value for name, value in stated if name in names and value is not None})


@dataclass(frozen=True)
class Constraint:
    """A JSON schema, a regular expression, a list of choices or a Lark grammar; and the field that gave it."""

    kind: Literal["json", "regex", "choice", "lark"]
    value: Any
    field: str


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A chat as every protocol states it. Messages and tools are in the form that chat templates take."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that must be called
    parallel_calls: bool = True
    constraint: Constraint | None = None  # on the answer
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    keep_special: bool = False
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


@dataclass(frozen=True)
class Part:
    """Some of a chat reply's answer or reasoning, or a whole call: its JSON arguments and its tool's name."""

    kind: Literal["content", "reasoning", "call"]
    text: str
    name: str = ""


class Reader:
    """Splits a reply's text into parts as it comes. This one passes everything on as the answer."""

    def read(self, text: str, *, last: bool) -> list[Part]:
        return [Part("content", text)] if text else []


@dataclass(frozen=True)
class Turn:
    """A conversation made ready for a request."""

    prompt: list[int]
    new_reader: Callable[[], Reader] = Reader
    grammar: Any = None
    keep_special: bool = False  # the reader needs control tokens, and removes them itself


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: list[int]
    max_tokens: int | None = None  # None for as many as the context has room for
    sampling: Sampling = field(default_factory=Sampling)
    beams: int = 1
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # leave the stop string in the text
    stop_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False
    min_tokens: int = 0
    keep_special: bool = False  # write special tokens into the text
    top_logprobs: int = 0  # alternatives to list beside each token
    score_prompt: bool = False
    grammar: Any = None  # from `Grammars.compile`
    adapter: str | None = None  # None for the model as it was named
    embed: bool = False  # give the prompt's pooled hidden states instead of tokens
    stream: bool = False
    owner: str = ""  # requests share cached prompts and drafts only with the same owner


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # what this token lets the reply's text grow by, which may be nothing yet
    logprob: float | None  # under the model's own distribution; None for a prompt's first token
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Finish:
    reason: Literal["eos", "stop", "length"]
    stop: str | None  # the string that matched
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    seed: int | None  # None if nothing was drawn
    queue_seconds: float = field(compare=False)


class Observer:
    """Told of every request's progress, on the engine's thread. This one takes no notice."""

    def began(self, prompt_tokens: int, cached_tokens: int, queue_seconds: float, first_token_seconds: float) -> None:
        """A prompt has been computed. Both times count from its acceptance."""

    def generated(self, tokens: int, seconds: float | None) -> None:
        """`seconds` is the time since the reply last grew, or None for its first tokens."""


@dataclass
class Reply:
    """A whole reply, or the next piece of a streamed one. The last piece has `finish`."""

    tokens: list[Token] = field(default_factory=list)
    prompt: list[Token] = field(default_factory=list)  # in the first piece, where scores were asked for
    embedding: list[float] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)
