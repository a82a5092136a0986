"""The kinds of tool that a request may offer, and its `tool_choice`."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from headway.api.http.schema import Body, JsonObject, Many, must_be
from headway.api.openai import common


def by_type(kinds: Mapping[str | None, type[Body]], other: type[Body] | str) -> WrapValidator:
    """Picks a union's member by its `type`. Any other type is an `other`, or is told what it must be.

    pydantic's own discriminator would put the type into an error's path, as if it were a field.
    """

    def validate(given: object, _: ValidatorFunctionWrapHandler) -> Body:
        name = given.get("type") if isinstance(given, dict) else None
        kind = kinds.get(name, other) if isinstance(name, str | None) else other
        if isinstance(kind, str):
            raise ValueError(f"must be {kind}")
        return kind.model_validate(given)

    return WrapValidator(validate)


class FunctionTool(common.Function, common.Typed):
    pass


class FreeText(Body):
    type: Literal["text"]


class InputGrammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


InputFormat = Annotated[
    FreeText | InputGrammar, by_type({"text": FreeText, "grammar": InputGrammar}, "of the type text or grammar")
]


class CustomTool(common.FunctionName):
    """A tool whose input is a text, and no JSON."""

    type: Literal["custom"]
    description: str | None = None
    format: InputFormat | None = None


CALLABLE_TOOLS: dict[str | None, type[Body]] = {None: FunctionTool, "function": FunctionTool, "custom": CustomTool}


class Namespace(Body):
    type: Literal["namespace"]
    name: Annotated[common.Name, Field(max_length=256)]  # each of its tools gets a copy
    description: str | None = None
    tools: Many[Annotated[FunctionTool | CustomTool, by_type(CALLABLE_TOOLS, "a function or a custom tool")]]


class ToolSearch(Body):
    """A tool that finds further tools. Unless the client runs it, it is a hosted one."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: JsonObject | None = None


class HostedTool(Body):
    type: common.Name


OfferedTool = Annotated[
    FunctionTool | CustomTool | Namespace | ToolSearch | HostedTool,
    by_type(CALLABLE_TOOLS | {"namespace": Namespace, "tool_search": ToolSearch}, HostedTool),
]


class NamedTool(common.FunctionName):
    type: Literal["function", "custom"] = "function"
    namespace: str | None = None


ToolChoice = Annotated[
    common.ToolMode | Annotated[NamedTool | HostedTool, by_type(dict.fromkeys(CALLABLE_TOOLS, NamedTool), HostedTool)],
    must_be("'none', 'auto', 'required', or an object that names a function or a custom tool"),
]
