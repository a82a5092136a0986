"""Function tools, and the choice among them, as chat completions and responses spell them."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from headway.api.chat.parsing.parts import Tool
from headway.api.http.schema import Body, JsonObject, Many, T, check_size, must_be

FunctionType = Annotated[Literal["function"], must_be("'function': other kinds of tool are not supported")]
Name = Annotated[str, Field(min_length=1)]
ToolMode = Literal["none", "auto", "required"]
Tools = Annotated[Many[T], BeforeValidator(check_size)]


class FunctionName(Body):
    name: Name


class Function(FunctionName):
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class Typed(Body):
    """A base of its own, so that a wrong type is the first fault to be found."""

    type: FunctionType = "function"


class ChatTool(Typed):
    function: Function


class NamedChatTool(Typed):
    function: FunctionName


class ResponsesTool(Function, Typed):
    pass


class NamedResponsesTool(FunctionName, Typed):
    pass


TOOL_CHOICES = must_be("'none', 'auto', 'required', or an object that names a function")
ChatToolChoice = Annotated[ToolMode | NamedChatTool, TOOL_CHOICES]
ResponsesToolChoice = Annotated[ToolMode | NamedResponsesTool, TOOL_CHOICES]
