"""The ranges of request parameters, which every interface validates alike."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic_core
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_STOPS, MAX_STOP_LENGTH, MAX_CHOICES, MAX_BEAMS, MAX_MESSAGES = 64, 1024, 128, 16, 10_000
_PLAINER = {"extra_forbidden": "There is no such field", "none_required": "This server does not support it"}

Temperature = Annotated[float, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


def parse_json(text: str) -> Any:
    """Unlike `json.loads`, it refuses what would break us later: half a surrogate pair, or nesting past 200."""
    try:
        return pydantic_core.from_json(text.encode(errors="surrogatepass"))
    except ValueError as error:
        cause = re.sub("recursion limit exceeded", "it is nested more than 200 deep", str(error))
        raise ValueError(re.sub(".* hex escape", "half of a surrogate pair", cause)) from None


class Body(BaseModel):
    """Clients send null for what they leave unset."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class SamplingFields(Body):
    """Named as `Sampling` names them."""

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    typical_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Seed | None = None


def _text_only(kind: str) -> str:
    if kind not in ("text", "input_text", "output_text", "reasoning_text"):
        raise ValueError("Only text is accepted")
    return kind


class TextPart(Body):
    type: Annotated[str, AfterValidator(_text_only), Field(examples=["text"])]
    text: str


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Text = Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(as_parts, str | list[TextPart])]


def joined(text: list[TextPart]) -> str:
    return "\n".join(part.text for part in text)


def _as_object(arguments: Any) -> Any:
    """Templates want arguments decoded. Those that a model once got wrong stay as it wrote them."""
    try:
        return parse_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


class CalledFunction(Body):
    name: str
    arguments: Annotated[Any, BeforeValidator(_as_object)] = {}


class ToolCall(Body):
    id: str = ""
    type: str = "function"
    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="allow")  # templates read fields of their own, such as `name`

    role: Annotated[str, Field(pattern=r"^\w{1,32}$")]
    content: Text = []
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        calls = {"tool_calls": [call.model_dump() for call in self.tool_calls]} if self.tool_calls else {}
        return {**(self.model_extra or {}), "role": role, "content": joined(self.content), **calls}


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


def first_problem(problems: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
    """From pydantic's errors: the field at fault, and a message that names it."""
    problem = max(problems, key=lambda problem: len(problem["loc"]))  # of a union, the closest match
    # Locations also name a union's members, such as "str" and "list[int]".
    path = [
        str(part) for part in problem["loc"] if str(part).replace("_", "").isalnum() and part not in ("str", "body")
    ]
    field = ".".join(path) or "body"
    return field, f"{field}: {_PLAINER.get(problem['type']) or problem['msg'].removeprefix('Value error, ')}"
