"""The tools of a request, and its choice among them."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Tag, model_validator

from headway.api.anthropic.content import Name, joined, type_of
from headway.api.chat.parsing.json_values import encode
from headway.api.chat.parsing.parts import Tool
from headway.api.generation.hosted_tools import leave_out_hosted_tools
from headway.api.http.schema import Body, JsonObject, Many, check_size


class ClientTool(Body):
    """A tool that the client describes and runs."""

    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: JsonObject
    input_examples: Many[JsonObject] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None

    def to_tool(self) -> Tool:
        examples = (f"Example input: {encode(example)}" for example in self.input_examples or ())
        return Tool(self.name, joined([self.description or "", *examples]), self.input_schema, bool(self.strict))


class ServerTool(Body):
    """A tool that Anthropic runs, or whose schema only its models know."""

    type: str
    name: str | None = None


def _tag_of(tool: object) -> str:
    """One in OpenAI's shape is a mistake, and must not be left out in silence."""
    return "custom" if type_of(tool) in (None, "custom", "function") else "hosted"


AnyTool = Annotated[Annotated[ClientTool, Tag("custom")] | Annotated[ServerTool, Tag("hosted")], Discriminator(_tag_of)]
Tools = Annotated[Many[AnyTool], BeforeValidator(check_size)]


class MessagesToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> "MessagesToolChoice":
        if (self.type == "tool") != bool(self.name):
            raise ValueError("must have a name if its type is 'tool', and only then")
        return self

    @property
    def mode(self) -> Literal["none", "auto", "required"]:
        return self.type if self.type == "auto" or self.type == "none" else "required"


def client_tools(tools: Sequence[ClientTool | ServerTool], choice: MessagesToolChoice) -> list[ClientTool]:
    """Leaves out the others, unless the choice can't be met without them."""
    custom = [tool for tool in tools if isinstance(tool, ClientTool)]
    hosted = [tool for tool in tools if isinstance(tool, ServerTool)]
    named = [tool for tool in hosted if choice.name and tool.name == choice.name]
    is_demanded = bool(named) or (choice.type == "any" and not custom)
    leave_out_hosted_tools([tool.type for tool in named or hosted], is_demanded=is_demanded)
    return custom


def deferred_names(tools: Sequence[ClientTool | ServerTool], choice: MessagesToolChoice) -> frozenset[str]:
    """The tools that the model learns of only when a search finds them. Without a way to search, there are none."""
    custom = [tool for tool in tools if isinstance(tool, ClientTool)]
    is_search_hosted = any(isinstance(tool, ServerTool) and tool.type.startswith("tool_search") for tool in tools)
    if is_search_hosted or all(tool.defer_loading for tool in custom):
        return frozenset()
    return frozenset(tool.name for tool in custom if tool.defer_loading and tool.name != choice.name)
