"""Turns a request's tools into plain functions, which are all that a model knows, and finds the tool behind a call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Literal

from headway.api.chat.parsing.parts import Tool
from headway.api.http.wire import Json
from headway.api.openai.responses.input_patterns import pattern_of
from headway.api.openai.responses.tools import (
    CustomTool,
    FunctionTool,
    InputGrammar,
    NamedTool,
    Namespace,
    OfferedTool,
    ToolSearch,
)
from headway.errors import InvalidRequestError
from headway.turns import in_turns

DEFAULT_NAMESPACE = "functions"  # the same as none
SEARCH_NAME = "tool_search"
INPUT = "input"  # the one argument of a custom tool's function
ABOUT_INPUT = "The tool's whole input, as plain text."
ABOUT_GRAMMAR = {"lark": " It must follow this Lark grammar:\n", "regex": " It must match this regular expression:\n"}


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool. It depends on nothing else, so a past call reads the same when the tools change."""
    return name if namespace in (None, "", DEFAULT_NAMESPACE) else f"{namespace}__{name}"


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class Toolbox:
    """The functions that stand for a request's tools."""

    def __init__(self) -> None:
        self.hosted_types: list[str] = []
        self.unlisted: set[str] = set()
        self._functions: dict[str, Tool] = {}
        self._callees: dict[str, Callee] = {}

    @property
    def has_listed_tools(self) -> bool:
        return len(self._functions) > len(self.unlisted)

    @property
    def functions(self) -> list[Tool]:
        """There are none unless some are listed, since only the list teaches a model how to call them."""
        return list(self._functions.values()) if self.has_listed_tools else []

    def add(self, tools: Iterable[OfferedTool], *, is_listed: bool) -> list[Tool]:
        """Returns their functions. One that is known already keeps its place and its text in the prompt."""
        added = []
        for callee, function in self._translated(tools):
            known = self._callees.setdefault(function.name, callee)
            if known.name != callee.name:
                raise InvalidRequestError(
                    f"Two different tools would both be called {function.name!r:.80}. Rename one of them.", "tools"
                )
            if not is_listed and function.name not in self._functions:
                self.unlisted.add(function.name)
            self._functions.setdefault(function.name, function)
            added.append(function)
        return added

    def callee(self, name: str) -> Callee:
        """Instructions speak of a tool without its namespace, so a model may do the same."""
        if name in self._callees:
            return self._callees[name]
        namesakes = [callee for callee in self._callees.values() if callee.name == name]
        return namesakes[0] if len(namesakes) == 1 else Callee("function", name)

    def name_for(self, choice: NamedTool) -> str:
        """The function that `tool_choice` asks for."""
        callee = self.callee(function_name(choice.name, choice.namespace))
        return function_name(callee.name, callee.namespace)

    def _translated(self, tools: Iterable[OfferedTool]) -> Iterator[tuple[Callee, Tool]]:
        for tool in in_turns(tools):
            match tool:
                case FunctionTool() | CustomTool():
                    yield _function_for(tool, None)
                case Namespace():
                    for index, inner in enumerate(in_turns(sorted(tool.tools, key=attrgetter("name")))):
                        callee, function = _function_for(inner, tool.name)
                        # The namespace's own description may be long, so only one tool has it, whatever their order.
                        texts = None if index else tool.description, function.description
                        yield callee, replace(function, description="\n\n".join(filter(None, texts)))
                case ToolSearch(execution="client"):
                    yield Callee("tool_search", SEARCH_NAME), Tool(SEARCH_NAME, tool.description, tool.parameters)
                case _:
                    self.hosted_types.append(tool.type)


def _function_for(tool: FunctionTool | CustomTool, namespace: str | None) -> tuple[Callee, Tool]:
    function = tool.to_tool() if isinstance(tool, FunctionTool) else _with_one_argument(tool)
    return Callee(tool.type, tool.name, namespace), replace(function, name=function_name(tool.name, namespace))


def _with_one_argument(tool: CustomTool) -> Tool:
    if not isinstance(grammar := tool.format, InputGrammar):
        return Tool(tool.name, tool.description, _parameters(description=ABOUT_INPUT))
    shown = _parameters(description=ABOUT_INPUT + ABOUT_GRAMMAR[grammar.syntax] + grammar.definition)
    return Tool(
        tool.name, tool.description, shown, strict=True, enforced=lambda: _parameters(pattern=pattern_of(grammar))
    )


def _parameters(**keywords: str) -> Json:
    properties = {INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}
