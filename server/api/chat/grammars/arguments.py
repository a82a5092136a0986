"""The grammar of a tool's arguments in a syntax other than JSON, which llguidance can't derive from the schema."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence

from headway.api.chat.grammars import strings
from headway.api.chat.grammars.lark import ANY_TEXT, Lark, quoted
from headway.api.chat.grammars.shapes import COMBINING, Schemas, Shape, shapes_of
from headway.api.chat.parsing.parts import Tool
from headway.sampling.json_schema.subschemas import BOUNDS, read_schema
from headway.sampling.matchers import GrammarError, try_grammar

UNLISTED_KEY = "/[A-Za-z0-9_][A-Za-z0-9_.-]*/"
# The keywords that these rules enforce. llguidance knows a few more in JSON.
ENFORCED = {
    *(*COMBINING, "type", "enum", "const", "properties", "required", "additionalProperties"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format", *BOUNDS, "multipleOf"),
}
UNSUPPORTED = "this model's format of calls doesn't support it"


class ArgumentRules(ABC):
    """Writes the rules for one tool. It knows objects and strings, and a subclass knows how they are spelled."""

    separator = ""  # between two members

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self.lark = lark
        self.tool = tool

    def rule(self) -> str:
        root = read_schema(json.loads(self.lark.enforceable_schema(self.tool)))[0]
        return self.lark.rule(*(each for shape in shapes_of((root,)) for each in self.objects(shape)))

    @abstractmethod
    def objects(self, shape: Shape) -> list[str]:
        """The expressions for the objects of a shape."""

    @abstractmethod
    def member(self, key: str, schemas: Schemas) -> str:
        """The expression for a key and its value."""

    @abstractmethod
    def unlisted_member(self, keys: str, schemas: Schemas) -> str:
        """The same for any key that the terminal `keys` matches."""

    def in_order(self, keys: list[str]) -> list[str]:
        """The order in which the model is used to writing them."""
        return keys

    def members(self, shape: Shape) -> str | None:
        """The rule for what an object holds. None if no object has that shape."""
        self.check(shape)
        required, listed = shape.required, shape.keys
        keys = [key for key in self.in_order(listed) if shapes_of(shape.member(key))]
        if required.keys() - keys:
            return None
        # Built from the last key to the first: what may follow a member, and what may come when none was written.
        separator, following, opening = self.lark.literal([self.separator]), "", ""
        if shapes_of(shape.member(None)):
            unlisted = self.lark.rule(self.unlisted_member(none_of(listed, UNLISTED_KEY), shape.member(None)))
            following = self.lark.rule(f"({separator} {unlisted})*")
            opening = self.lark.rule(f"({unlisted} {following})?")
        for key in reversed(keys):
            from_here = self.lark.rule(f"{self.member(key, shape.member(key))} {following}")
            opening = from_here if key in required else self.lark.rule(from_here, opening)
            following = self.lark.rule(f"{separator} {from_here}", *([] if key in required else [following]))
        return opening

    def strings(self, shape: Shape, without: Sequence[str]) -> str:
        """The terminal for the strings of a shape. Unless it lists them, none matches a terminal in `without`."""
        self.check(shape)
        if (listed := shape.listed) is not None:
            limits = [f"({' | '.join(quoted(value) for value in listed if isinstance(value, str))})"]
        else:
            limits = [ANY_TEXT, *(f"~{each}" for each in without)]
        if (lengths := shape.counts("minLength", "maxLength")) != (0, None):
            limits.append(strings.of_length(*lengths))
        for name in shape.each("format"):
            if name in strings.FORMATS:
                limits.append(strings.terminal(strings.FORMATS[name]))
            else:
                self.pass_over("format", UNSUPPORTED)
        for pattern in map(strings.matching, shape.each("pattern")):
            if problem := try_grammar(f"start: {pattern}")[0]:
                self.pass_over("pattern", problem)
            else:
                limits.append(pattern)
        return " & ".join(limits)

    def check(self, shape: Shape) -> None:
        for part in shape.parts:
            for keyword in sorted(part.keywords.keys() - ENFORCED):
                if part.keywords[keyword] or keyword.startswith("max"):  # else it asks for nothing
                    self.pass_over(keyword, UNSUPPORTED)

    def pass_over(self, keyword: str, problem: str) -> None:
        if self.tool.strict:
            raise GrammarError(f"{keyword}: {problem.rstrip('.')}.")
        self.lark.enforcer.passed_over.add(keyword)


def none_of(texts: Sequence[str], terminal: str) -> str:
    return f"{terminal} & ~({' | '.join(map(quoted, texts))})" if texts else terminal
