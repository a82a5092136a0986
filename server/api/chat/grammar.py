"""The llguidance grammar that makes a model call a tool."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from headway.api.chat.parsing.calls import PLAIN_NAME
from headway.api.chat.parsing.formats import MISTRAL, CallFormat
from headway.api.chat.parsing.parts import Tool
from headway.errors import InvalidRequestError
from headway.sampling.json_schema.enforcement import Enforcer
from headway.sampling.json_schema.subschemas import TYPES
from headway.sampling.matchers import GrammarError
from headway.text import well_formed

# One line, with or without spaces. Given more freedom, a weak model writes whitespace until its tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# All that the schema of a function without arguments says.
WITHOUT_ARGUMENTS = {"type", "properties", "required", "title", "description", "$schema"}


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
