"""The ways in which model families spell a tool call, and the llguidance grammar that forces one."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.api.chat.parsing.parts import Tool
from headway.errors import InvalidRequestError
from headway.sampling.json_schema.enforcement import Enforcer
from headway.sampling.json_schema.subschemas import TYPES
from headway.sampling.matchers import GrammarError
from headway.text import well_formed

# Mistral's newer models write `[TOOL_CALLS]name[ARGS]{…}`, some with `[CALL_ID]id` after the name.
ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"
PLAIN_NAME = re.compile(r"[\w.:/-]+")
# One line, with or without spaces. Given more freedom, a weak model writes whitespace until its tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# All that the schema of a function without arguments says.
WITHOUT_ARGUMENTS = {"type", "properties", "required", "title", "description", "$schema"}


@dataclass(frozen=True)
class CallFormat:
    name: str
    opener: str
    closer: str = ""
    inner_tags: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    separator: str = ""  # between two calls
    is_bare: bool = False  # an answer may start with a call and leave out the opener
    is_list: bool = False  # all calls share one opener and one JSON list
    is_name_first: bool = False  # the name stands before the JSON, not in it
    has_short_ids: bool = False  # nine letters and digits

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(tag for tag in (self.opener, self.closer, *self.inner_tags) if tag)

    def around_calls(self) -> tuple[list[str], list[str]]:
        """What stands before the first call and after the last. Each tag is an item, as it may be a token."""
        return ([self.opener, "["], ["]", self.closer]) if self.is_list else ([], [])

    def around_arguments(self, name: str) -> tuple[list[str], list[str]]:
        """What stands before and after the arguments of one call."""
        if self.is_name_first:
            return [self.opener, name, ARGS], []
        # Escaped, so that no tokenizer takes part of an odd name for a tag.
        quoted = json.dumps(name, ensure_ascii=False).replace("<", r"\u003c").replace("[", r"\u005b")
        head = f'{{"name": {quoted}, "{self.arguments_key}": '
        if self.closer and not self.is_list:
            return [self.opener, "\n" + head], ["}\n", self.closer]
        return [head], ["}"]

    def spell(self, calls: Sequence[tuple[str, str]]) -> str:
        """The text of calls, each given as its name and its arguments."""
        spelled = []
        for name, arguments in calls:
            before, after = self.around_arguments(name)
            spelled.append("".join([*before, arguments, *after]))
        before, after = self.around_calls()
        return "".join([*before, self.separator.join(spelled), *after])


HERMES = CallFormat("hermes", "<tool_call>", "</tool_call>", separator="\n")
# For models that weren't trained on it. They go on to a new line whatever they mean to write there, so a grammar that
# took the new line for the start of another call would never let them end.
HERMES_BACK_TO_BACK = replace(HERMES, separator="")
LLAMA = CallFormat("llama3_json", "<|python_tag|>", arguments_key="parameters", separator="; ", is_bare=True)
MISTRAL = CallFormat(
    "mistral", "[TOOL_CALLS]", inner_tags=(ARGS, CALL_ID), separator=", ", is_list=True, has_short_ids=True
)
MISTRAL_NAME_FIRST = replace(MISTRAL, separator="", is_list=False, is_name_first=True)
PHI = CallFormat("phi4_mini_json", "<|tool_call|>", "<|/tool_call|>", separator=", ", is_bare=True, is_list=True)
# What vLLM's template for Phi-4-mini asks for, under the same parser's name.
FUNCTOOLS = replace(PHI, opener="functools", closer="")

# Those that need no tag come last.
FORMATS = {call_format.name: call_format for call_format in (HERMES, MISTRAL, LLAMA, PHI)}


def forced_call_grammar(
    call_format: CallFormat, tag_ids: Mapping[str, int], tools: Sequence[Tool], *, parallel: bool
) -> str:
    """`tag_ids` has the format's tags that are added tokens. llguidance matches those only by id."""
    if not tools:
        raise InvalidRequestError("`tool_choice` asks for a tool call, but there are no `tools`.", "tool_choice")
    if call_format.is_name_first and not all(PLAIN_NAME.fullmatch(tool.name) for tool in tools):
        call_format = MISTRAL  # only JSON can quote such a name

    def spelled(texts: Sequence[str]) -> str:
        return " ".join(f"<[{tag_ids[text]}]>" if text in tag_ids else json.dumps(text) for text in texts if text)

    before, after = call_format.around_calls()
    more = f"({spelled([call_format.separator])} call)*" if parallel else ""
    rules = [
        f"start: {spelled(before)} call {more} {spelled(after)}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
    ]
    enforcer = Enforcer()
    for index, tool in enumerate(tools):
        before, after = call_format.around_arguments(tool.name)
        rules.append(f"call_{index}: {spelled(before)} arguments_{index} {spelled(after)}")
        # A schema of its own for each tool, so that its references resolve as its author meant.
        rules.append(f"arguments_{index}: %json {_schema_text(tool, enforcer)}")
    enforcer.log()
    return well_formed("\n".join(rules) + "\n")


def _schema_text(tool: Tool, enforcer: Enforcer) -> str:
    try:
        return enforcer.schema_text(_arguments_schema(tool), JSON_STYLE, strict=tool.strict)
    except GrammarError as error:
        message = f"The parameters of the tool {tool.name!r:.80} can't be enforced: {error}"
        raise InvalidRequestError(message, "tools") from error


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = dict(tool.parameters or {"properties": {}})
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
