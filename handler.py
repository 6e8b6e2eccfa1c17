"""The Hugging Face endpoint handler. `POST /` follows the same contract, through the same code."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, model_validator

from configs.settings import load_settings
from engine.parameters import MAX_BEAMS, MAX_CHOICES, Body, Count, Messages, SamplingFields, Stops, first_problem
from engine.request import Reply, Request, RequestError, Sampling

if TYPE_CHECKING:
    from engine.engine import Engine

DEFAULTS = {"temperature": 0.2, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.05}
FINISH_REASONS = {"length": "length", "eos": "eos_token", "stop": "stop_sequence"}
_MAX_NEW_TOKENS = 512


class Parameters(SamplingFields):
    model_config = ConfigDict(extra="forbid")  # a parameter that we ignored would change the result unseen

    max_new_tokens: Count | None = None
    num_beams: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 1
    do_sample: bool | None = None
    stop: Stops = []
    max_input_tokens: Count | None = None


class Payload(Body):
    messages: Messages | None = None
    inputs: str | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)] | Messages | None = None
    prompt: str | None = None
    parameters: Parameters = Field(default_factory=Parameters)

    @model_validator(mode="before")
    @classmethod
    def _without_slips(cls, given: Any) -> Any:
        """Fields that we do not know, such as a row's `id`, are ignored. These would change the result unseen."""
        stated = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
        for name in stated.keys() & {*Parameters.model_fields, "max_tokens", "max_completion_tokens"}:
            proper = name if name in Parameters.model_fields else "max_new_tokens"
            raise ValueError(f"`{name}` would be ignored here: give it as `parameters.{proper}`")
        inputs = stated.get("inputs")  # Hugging Face's toolkit demands it, so it may stand unused beside `messages`
        if stated.get("prompt") and (inputs or stated.get("messages")):
            raise ValueError("Give `prompt` or else `inputs` or `messages`, not both")
        if isinstance(inputs, list) and len(inputs) > MAX_CHOICES and isinstance(inputs[0], str):
            raise ValueError(f"`inputs` has {len(inputs)} texts, and the limit is {MAX_CHOICES}")
        return given


@dataclass(frozen=True)
class Job:
    request: Request
    params: dict[str, Any]  # the values used
    truncated_tokens: int

    def answer(self, reply: Reply) -> dict[str, Any]:
        assert reply.finish
        return {
            "generated_text": reply.text,
            "input_tokens": reply.finish.prompt_tokens,
            "generated_tokens": reply.finish.generated_tokens,
            "total_tokens": reply.finish.prompt_tokens + reply.finish.generated_tokens,
            "finish_reason": FINISH_REASONS[reply.finish.reason],
            "params": self.params | {"seed": reply.finish.seed},
            **({"truncated_tokens": self.truncated_tokens} if self.truncated_tokens else {}),
        }


def is_batch(payload: Payload) -> bool:
    return not payload.messages and isinstance(payload.inputs, list) and isinstance(payload.inputs[0], str)


def prepare(engine: "Engine", payload: Payload) -> list[Job]:
    given: Any = payload.messages or payload.inputs or payload.prompt
    prompts = []
    for one in given if is_batch(payload) else [given]:
        if not one:
            raise RequestError("Give `inputs`, `messages` or `prompt`, and not an empty one", "inputs")
        if isinstance(one, str) and not engine.prompts.has_template:
            prompts.append(engine.prompts.from_text(one))
        else:
            messages = [{"role": "user", "content": one}] if isinstance(one, str) else [m.for_template() for m in one]
            prompts.append(engine.prompts.from_messages(messages))
    return [job_for(engine, prompt, payload.parameters) for prompt in prompts]


def job_for(engine: "Engine", whole_prompt: list[int], parameters: Parameters) -> Job:
    prompt, beams = whole_prompt[-(parameters.max_input_tokens or 0) :], parameters.num_beams
    stated = parameters.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
    values = engine.parts.sampling_defaults | DEFAULTS | stated
    do_sample = values["temperature"] > 0 and (beams == 1 if parameters.do_sample is None else parameters.do_sample)
    if beams > 1 and (do_sample or values.get("presence_penalty") or values.get("frequency_penalty")):
        raise RequestError("Beam search takes no do_sample, presence_penalty or frequency_penalty", "num_beams")
    max_tokens = parameters.max_new_tokens or max(1, min(_MAX_NEW_TOKENS, engine.room_after(len(prompt), beams)))
    sampling = Sampling.merge({} if do_sample else {"temperature": 0}, values)
    request = Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, beams=beams, stop=tuple(parameters.stop))
    used = {"max_new_tokens": max_tokens, **values, "num_beams": beams, "do_sample": do_sample, "stop": parameters.stop}
    return Job(request, used | {"max_input_tokens": parameters.max_input_tokens}, len(whole_prompt) - len(prompt))


class EndpointHandler:
    """Settings other than the model come from `TIERSERVE_*` variables. Calls from several threads are batched."""

    def __init__(self, path: str = "") -> None:
        from engine.engine import Engine  # takes seconds, and the server must be listening before that

        self.engine = Engine(load_settings(model=str(path) or None))

    def __call__(self, data: dict[str, Any]) -> dict[str, Any] | list[dict[str, Any]]:
        try:
            payload = Payload.model_validate(data)
        except ValidationError as error:
            field, message = first_problem(error.errors())
            raise RequestError(message, field) from None
        jobs = prepare(self.engine, payload)
        replies = self.engine.generate([job.request for job in jobs])
        answers = [job.answer(reply) for job, reply in zip(jobs, replies, strict=True)]
        return answers if is_batch(payload) else answers[0]
