"""What a format of tool calls must provide: how a call is spelled, how it is read, and the grammar that forces one."""

import re
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from headway.api.chat.grammars.lark import Free, Lark, Piece, spelled
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Prose, Tool
from headway.api.chat.parsing.reader import Waiting
from headway.errors import InvalidRequestError
from headway.sampling.matchers import GrammarError

PLAIN_NAME = re.compile(r"[\w.:/-]+")
NAME_CHARACTERS = re.compile(r"[^<>{\n]*")  # what a format without quotes can have in a name
CALL_ID_LENGTH = 24


class Frame(NamedTuple):
    """What stands before and after something."""

    before: Sequence[Piece]
    after: Sequence[Piece]


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    """A family's way to write tool calls. Unless a subclass says otherwise, their arguments are JSON."""

    name: str  # that of vLLM's parser
    opener: str
    closer: str = ""
    inner_tags: tuple[str, ...] = ()
    inner_opener: str = ""  # a later tag, with which a model that leaves out the opener begins
    separator: str = ""  # between two calls
    is_bare: bool = False  # an answer may start with a call's JSON and no tag
    end_tokens: tuple[str, ...] = ()  # they end an answer, even if the checkpoint doesn't list them

    may_end_reasoning: ClassVar[bool] = False  # its models may go from reasoning to a call without the tag between

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.inner_opener)))

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, *self.inner_tags)))

    @abstractmethod
    def read(self, state: ParseState, content: Prose) -> Waiting[None]:
        """Reads on from an opener, which it must consume. What proves to be no call goes to the content."""

    @abstractmethod
    def around_arguments(self, name: str) -> list[Frame]:
        """The ways to write a call of that tool, the usual one first."""

    def around_calls(self) -> Frame:
        """What stands before the first call and after the last."""
        return Frame([], [])

    def spell_arguments(self, arguments: str) -> str:
        """They are given as JSON."""
        return arguments

    def arguments_rule(self, lark: Lark, tool: Tool) -> str:
        # A schema of its own for each tool, so that its references resolve as its author meant.
        return lark.rule("%json " + lark.enforceable_schema(tool))

    def can_spell(self, name: str) -> bool:
        return bool(name and name == name.strip() and NAME_CHARACTERS.fullmatch(name))

    def new_call_id(self) -> str:
        return "call_" + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))

    def id_in_history(self, call_id: str, name: str, index: int) -> str:
        """The id that the template gets for a call, which is the conversation's call of that index."""
        return call_id

    def for_template(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """A tool's schema as the family's template can show it."""
        return parameters

    def spell(self, calls: Sequence[tuple[str, str]]) -> str:
        """The text of calls, each given as its name and its JSON arguments."""
        texts = []
        for name, arguments in calls:
            before, after = self.around_arguments(name)[0]
            texts.append(spelled([*before, self.spell_arguments(arguments), *after]))
        before, after = self.around_calls()
        return spelled([*before, self.separator.join(texts), *after])

    def is_spelled_in(self, text: str, name: str, arguments: str) -> bool:
        """Whether the text has such a call, exactly as this format begins it."""
        pieces = [*self.around_arguments(name)[0].before, self.spell_arguments(arguments)[:1]]
        regex = "".join(piece.regex if isinstance(piece, Free) else re.escape(piece) for piece in pieces)
        return bool(re.search(regex, text))

    def grammar(self, tools: Sequence[Tool], token_ids: Mapping[str, int], *, parallel: bool) -> str:
        """A grammar for one call of any of the tools or, if `parallel`, for one or more."""
        if not tools:
            raise InvalidRequestError("`tool_choice` asks for a tool call, but there are no `tools`.", "tool_choice")
        lark = Lark(token_ids)
        return lark.grammar(self.start_rule(lark, tools, parallel=parallel))

    def start_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = lark.rule(*(self._call_rule(lark, tool) for tool in tools))
        before, after = map(lark.literal, self.around_calls())
        more = f"({lark.literal([self.separator])} {call})*" if parallel else ""
        return f"{before} {call} {more} {after}"

    def _call_rule(self, lark: Lark, tool: Tool) -> str:
        if not self.can_spell(tool.name):
            message = f"The name of the tool {tool.name!r:.80} can't be written in this model's format, {self.name}."
            raise InvalidRequestError(message, "tools")
        try:
            arguments = self.arguments_rule(lark, tool)
        except GrammarError as error:
            message = f"The parameters of the tool {tool.name!r:.80} can't be enforced: {error}"
            raise InvalidRequestError(message, "tools") from error
        frames = self.around_arguments(tool.name)
        return lark.rule(*(f"{lark.literal(before)} {arguments} {lark.literal(after)}" for before, after in frames))


def is_a_name(name: str, state: ParseState) -> bool:
    """A call of a tool that doesn't exist still goes out, so that the client can tell the model."""
    return name in state.tools or bool(PLAIN_NAME.fullmatch(name))
