"""The several ways to ask for structured output."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from headway.api.schemas.body import Body, ClosedBody, must_be
from headway.errors import InvalidRequestError
from headway.sampling.params import StructuredOutputs
from headway.sizes import json_size

Schema = Annotated[dict[str, Any] | str, must_be("a JSON schema, as an object or as text")]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
FormatType = Literal["text", "json_object", "json_schema"]
Off = Annotated[Literal[False], must_be("false: it is not supported")]

ANY_OBJECT = {"type": "object"}
MAX_FORM_CHARACTERS = 2**20  # above the limit on its grammar, which is known only after slow work


class Structure(NamedTuple):
    param: str  # the field that asked for it
    form: StructuredOutputs


class SchemaFields(Body):
    strict: bool | None = None
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None


class NamedSchema(SchemaFields):
    name: str | None = None
    description: str | None = None


class ResponseFormat(SchemaFields):
    """OpenAI has the schema under `json_schema`, and llama.cpp beside `type`."""

    type: FormatType
    json_schema: NamedSchema | None = None

    @property
    def is_any_object(self) -> bool:
        return self.type == "json_object" and not (self.schema_ or (self.json_schema and self.json_schema.schema_))

    def to_structured_outputs(self) -> StructuredOutputs | None:
        named = self.json_schema or NamedSchema()
        if self.schema_ and named.schema_ is not None and self.schema_ != named.schema_:
            raise InvalidRequestError(
                "Send only one of response_format.schema and response_format.json_schema.schema.", "response_format"
            )
        schema = self.schema_ if named.schema_ is None else named.schema_
        return _of_type(self.type, schema, named.strict or self.strict, "response_format.json_schema.schema")


class TextFormat(NamedSchema):
    type: FormatType

    def to_structured_outputs(self) -> StructuredOutputs | None:
        return _of_type(self.type, self.schema_, self.strict, "text.format.schema")


class StructuredFields(ClosedBody):
    json_: Annotated[Schema | None, Field(alias="json")] = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_fallback: bool | None = None  # there is nothing to fall back on
    disable_additional_properties: Off | None = None
    structural_tag: Annotated[None, must_be("null: it is not supported")] = None

    def to_structured_outputs(self) -> StructuredOutputs | None:
        schema = ANY_OBJECT if self.json_object and self.json_ is None else self.json_
        whitespace = "" if self.disable_any_whitespace and schema is not None else self.whitespace_pattern
        if all(value is None for value in (schema, self.regex, self.choice, self.grammar, whitespace)):
            return None
        return StructuredOutputs(
            json=schema, regex=self.regex, choice=self.choice, grammar=self.grammar, whitespace_pattern=whitespace
        )


def the_only(forms: dict[str, StructuredOutputs | None]) -> Structure | None:
    """A client that is meant for several servers may send one form in several spellings."""
    given = [Structure(param, form) for param, form in forms.items() if form]
    for param, form in given:
        if replace(form, strict=True) != replace(given[0].form, strict=True):
            raise InvalidRequestError(f"Send only one of {given[0].param} and {param}.", param)
        parts = [part for name, part in vars(form).items() if part and name != "strict"]
        if json_size(parts, up_to=MAX_FORM_CHARACTERS) > MAX_FORM_CHARACTERS:
            raise InvalidRequestError(f"{param} may have at most {MAX_FORM_CHARACTERS} characters as JSON.", param)
    return max(given, key=lambda each: each.form.strict, default=None)


def _of_type(
    kind: FormatType, schema: dict[str, Any] | None, strict: bool | None, param: str
) -> StructuredOutputs | None:
    if kind == "text":
        return None
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{param} is required for the type json_schema.", param)
    return StructuredOutputs(json=schema if kind == "json_schema" else schema or ANY_OBJECT, strict=bool(strict))
