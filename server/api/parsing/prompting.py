"""Writes tools, calls and results into the messages' text, for a template that can't."""

import json
from collections.abc import Sequence
from typing import Any

from headway.api.parsing.formats import CallFormat
from headway.api.parsing.history import Message, describe
from headway.api.parsing.parts import Tool

INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

To call a function, answer in this form, with the arguments as a JSON object:
{example}
Its result will come back between <tool_response> and </tool_response>. If you need no function, answer as usual."""


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool], call_format: CallFormat, *, takes_system: bool
) -> list[Message]:
    instructions = INSTRUCTIONS.format(
        tools="\n".join(_json(describe(tool)) for tool in tools),
        example=call_format.spell([("function_name", '{"argument_name": "value"}')]),
    )
    role = "system" if takes_system else "user"
    if not messages or messages[0]["role"] not in ("system", role):
        return [{"role": role, "content": instructions}, *messages]
    first, *rest = messages
    texts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    return [first | {"content": "\n\n".join(filter(None, texts))}, *rest]


def with_calls_as_text(messages: Sequence[Message], call_format: CallFormat) -> list[Message]:
    """A rewritten message joins its neighbours of the same role, because many templates want the roles to alternate."""
    turns: list[list[Message]] = []
    was_rewritten = False
    for original in messages:
        message = _as_text(original, call_format)
        is_rewritten = message is not original
        if turns and turns[-1][0]["role"] == message["role"] and (is_rewritten or was_rewritten):
            turns[-1].append(message)
        else:
            turns.append([message])
        was_rewritten = is_rewritten
    return [turn[0] | {"content": "\n".join(each["content"] for each in turn if each["content"])} for turn in turns]


def _as_text(message: Message, call_format: CallFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = call_format.spell([(function["name"], _json(function["arguments"])) for function in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{calls}" if message["content"] else calls}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
