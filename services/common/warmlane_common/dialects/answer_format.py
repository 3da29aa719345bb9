"""TGI's `grammar` and OpenAI's `response_format`. Clients send either in the other's form."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Fields, JsonText, Refused
from warmlane_common.dialects.errors import Json


class _NamedSchema(Fields):
    harmless = ("name", "description", "strict")  # A schema is enforced without `strict` too.

    text: JsonText | None = Field(default=None, alias="schema")


class AnswerFormat(Fields):
    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    json_schema: _NamedSchema = _NamedSchema()  # As OpenAI has it.
    value: JsonText | None = None  # As TGI has it.
    text: JsonText | None = Field(default=None, alias="schema")  # As llama-server has it.

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        match given:
            case {"type": "json_schema", "value": {"schema": schema}}:
                return given | {"value": schema}
        return given

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if len({self.json_schema.text, self.value, self.text} - {None, ""}) > 1:
            raise Refused("schema", "is given twice, and differently. Keep one")
        if self.type == "text" and self._source:
            raise Refused("type", 'is "text", which takes no schema')
        if self.type in ("json", "json_schema", "regex") and not self._source:
            name = "json_schema.schema" if self.type == "json_schema" else "value"
            raise Refused(name, "is required")
        return self

    @property
    def _source(self) -> str:
        return self.json_schema.text or self.value or self.text or ""

    def constraint(self) -> dict[str, Any]:
        """The field of a GenerateRequest that enforces this format, if one is needed."""
        if self.type == "regex":
            return {"regex": self._source}
        return {} if self.type == "text" else {"json_schema": self._source or '{"type": "object"}'}


ANY_TEXT = AnswerFormat(type="text")


def unenforced(finish: api.Finish, asked: Fields) -> Json:
    """The member of a response that names the keywords that its answer was not held to, if any."""
    places = (place.partition("#") for place in finish.unenforced)
    named = [f"{asked.name_of(field)}#{pointer}" for field, _, pointer in places]
    return {"unenforced": named} if named else {}
