"""What the chat protocols share: tools, and a reply as runs of answer, reasoning and calls."""

import secrets
import string
from itertools import groupby
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from engine.parameters import Body
from engine.request import Part, Reply, Turn

MAX_TOOLS = 512


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default={}, validation_alias=AliasChoices("parameters", "input_schema"))

    def for_template(self) -> dict[str, Any]:
        parameters = {"type": "object"} | (self.parameters or {"properties": {}})
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": parameters},
        }


def call_id() -> str:
    """Nine letters and digits: Mistral's templates refuse any other form when it comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def whole_parts(turn: Turn, reply: Reply) -> list[Part]:
    """Neighbouring text of one kind is joined."""
    parts: list[Part] = []
    for kind, run in groupby(turn.new_reader().read(reply.text, last=True), lambda part: part.kind):
        alike = list(run)
        parts += alike if kind == "call" else [Part(kind, "".join(part.text for part in alike))]
    return parts
