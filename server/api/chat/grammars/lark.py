"""Writes a grammar in llguidance's Lark, out of tags, texts and the JSON schemas of tools."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headway.api.chat.parsing.parts import Tool
from headway.errors import InvalidRequestError
from headway.sampling.json_schema.enforcement import Enforcer
from headway.sampling.json_schema.subschemas import TYPES
from headway.sampling.matchers import MAX_GRAMMAR_CHARACTERS, GrammarError
from headway.text import well_formed
from headway.turns import give_way

ANY_TEXT = r"/(.|\n)*/"
NOTHING = r"/[^\s\S]/"
# Unlike ANY_TEXT, its negation is plainly empty. Beside a long `maxLength`, the lexer can't work that out for itself.
ANY_BYTES = f"(~{NOTHING})"
# One line, with or without spaces. Given more freedom, a weak model writes whitespace until its tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# All that the schema of a function without arguments says.
WITHOUT_ARGUMENTS = {"type", "properties", "required", "title", "description", "$schema"}


class Free(NamedTuple):
    """A piece of a call that the model makes up, such as an id."""

    regex: str
    example: str


Piece = str | Free  # each tag is a piece of its own, as it may be a token


def spelled(pieces: Sequence[Piece]) -> str:
    return "".join(piece.example if isinstance(piece, Free) else piece for piece in pieces)


def quoted(text: str) -> str:
    return json.dumps(well_formed(text))


def containing(*texts: str) -> str:
    """A terminal for any text that holds one of these."""
    return f"({ANY_TEXT} ({' | '.join(map(quoted, texts))}) {ANY_BYTES})"


class Lark:
    """Collects the rules of one grammar. Its methods return expressions, of which further rules are made."""

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` has the tags that are added tokens. llguidance matches those only by id."""
        self.enforcer = Enforcer()
        self._token_ids = token_ids
        self._numbers = itertools.count()
        self._lines: list[str] = []
        self._characters = 0
        # Their names, by their bodies. Most arguments are of a few types, which are so written once.
        self._rules: dict[str, str] = {}
        self._terminals: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        self.enforcer.log()
        return well_formed("\n".join([f"start: {start}", *self._lines, ""]))

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        give_way()
        self._lines.append(f"{name}: {body}")
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"as a grammar it has more than {MAX_GRAMMAR_CHARACTERS} characters, the limit.")
        return name

    def rule(self, *alternatives: str) -> str:
        if (body := " | ".join(each.strip() or '""' for each in alternatives) or NOTHING) not in self._rules:
            self._rules[body] = self.define(self.new_name(), body)
        return self._rules[body]

    def literal(self, pieces: Sequence[Piece]) -> str:
        expressions: list[str] = []
        for is_text, group in itertools.groupby(filter(None, pieces), self._is_text):
            run = list(group)
            expressions += [quoted(spelled(run))] if is_text else map(self._token_or_regex, run)
        return " ".join(expressions)

    def text_between(self, before: Sequence[str], terminal: str, after: Sequence[str]) -> str:
        """Free text and the pieces around it. Those that are no tokens join its terminal, so that they can end it."""
        leading = list(itertools.takewhile(self._is_text, reversed(before)))[::-1]
        trailing = list(itertools.takewhile(self._is_text, after))
        if (body := f"{self.literal(leading)} ({terminal}) {self.literal(trailing)}") not in self._terminals:
            self._terminals[body] = self.define(self.new_name().upper(), body)
        ahead, behind = self.literal(before[: len(before) - len(leading)]), self.literal(after[len(trailing) :])
        return f"{ahead} {self._terminals[body]} {behind}"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": JSON_STYLE}, ensure_ascii=False))

    def enforceable_schema(self, tool: Tool) -> str:
        """The JSON schema of a tool's arguments, less what llguidance can't enforce."""
        return self.enforcer.schema_text(_arguments_schema(tool), JSON_STYLE, strict=tool.strict)

    def _is_text(self, piece: Piece) -> bool:
        return isinstance(piece, str) and piece not in self._token_ids

    def _token_or_regex(self, piece: Piece) -> str:
        return f"/{piece.regex}/" if isinstance(piece, Free) else f"<[{self._token_ids[piece]}]>"


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.enforced() if tool.enforced else dict(tool.parameters or {"properties": {}})
    declared = schema.get("type", "object")
    types = declared if isinstance(declared, list) else [declared]
    # Some clients write "dict" or "OBJECT", and can only mean an object.
    if "object" not in types and (tool.strict or any(each in TYPES for each in types)):
        raise InvalidRequestError(
            f"The parameters of the tool {tool.name!r} must be a schema of type 'object', not {declared!r}.", "tools"
        )
    if schema.get("properties") == {} and not schema.get("required") and schema.keys() <= WITHOUT_ARGUMENTS:
        schema["additionalProperties"] = False
    return schema | {"type": "object"}
