"""The ways in which clients ask for constrained output."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from engine.parameters import Body, parse_json
from engine.request import Constraint, RequestError

Schema = Annotated[
    dict[str, Any], BeforeValidator(lambda value: parse_json(value) if isinstance(value, str) else value)
]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Format(Body):
    """OpenAI's `response_format`, and the forms that TGI, llama.cpp and the Responses API give it."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"] | None = None
    value: dict[str, Any] | str | None = Field(
        default=None, validation_alias=AliasChoices("value", "json_schema", "schema")
    )

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "text" or (self.type is None and self.value is None):
            return None
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise RequestError("A regex needs a string as its value", field)
            return Constraint("regex", self.value, field)
        try:
            schema = parse_json(self.value) if isinstance(self.value, str) else self.value
        except ValueError as error:
            raise RequestError(f"The schema is not JSON: {error}", field) from error
        if (
            isinstance(schema, dict)
            and "schema" in schema
            and schema.keys() <= {"schema", "name", "description", "strict"}
        ):
            schema = schema["schema"]
        if not isinstance(schema, dict) and (schema is not None or self.type == "json_schema"):
            raise RequestError("It needs a JSON schema, as an object", field)
        return Constraint("json", {"type": "object"} if schema is None else schema, field)


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class FormatFields(Body):
    response_format: Format = Format()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = Field(default=None, validation_alias=AliasChoices("guided_json", "json_schema"))
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    def constraint(self) -> Constraint | None:
        outputs = self.structured_outputs
        stated: list[tuple[Any, Any, str]] = [
            ("json", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("choice", self.guided_choice, "guided_choice"),
            ("json", {"type": "object"} if outputs.json_object else outputs.json_schema, "structured_outputs"),
            ("regex", outputs.regex, "structured_outputs"),
            ("choice", outputs.choice, "structured_outputs"),
            ("lark", outputs.grammar, "structured_outputs"),
        ]
        found = [Constraint(*one) for one in stated if one[1] is not None]
        found += filter(None, [self.response_format.constraint("response_format")])
        if found[1:]:
            raise RequestError(f"It cannot be combined with {found[1].field}", found[0].field)
        return found[0] if found else None
