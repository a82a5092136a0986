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

A function's result comes back between <tool_response> and </tool_response>. If you need no function, answer as usual. \
To call a function, answer in this form, with the arguments as a JSON object:
{example}"""
QUOTED_RESULT = "<tool_response>\n{}\n</tool_response>"
PHI_SYSTEM = {"role": "system", "content": "You are a helpful assistant with some tools."}  # as in its model card


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool], call_format: CallFormat, *, takes_system: bool
) -> list[Message]:
    instructions = INSTRUCTIONS.format(
        tools="\n".join(_json(describe(tool)) for tool in tools),
        example=call_format.spell([("function_name", '{"argument_name": "value"}')]),
    )
    return with_instructions(messages, instructions, takes_system=takes_system)


def with_tools_in_system(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Phi-4-mini's template ignores `tools`, and prints that field of a system message."""
    system, *rest = messages if messages[0]["role"] == "system" else [PHI_SYSTEM, *messages]
    return [system | {"tools": _json([describe(tool)["function"] for tool in tools])}, *rest]


def with_instructions(messages: Sequence[Message], instructions: str, *, takes_system: bool) -> list[Message]:
    if takes_system and messages and messages[0]["role"] == "system":
        return [_joined(messages[0], messages[0]["content"], instructions), *messages[1:]]
    if takes_system:
        return [{"role": "system", "content": instructions}, *messages]
    for index, message in enumerate(messages):
        if message["role"] == "user":
            return [*messages[:index], _joined(message, instructions, message["content"]), *messages[index + 1 :]]
    return [{"role": "user", "content": instructions}, *messages]


def with_calls_as_text(
    messages: Sequence[Message], call_format: CallFormat, *, keep_results: bool = False
) -> list[Message]:
    """A rewritten message joins its neighbours of the same role, because many templates want the roles to alternate."""
    turns: list[list[Message]] = []
    was_rewritten = False
    for original in messages:
        message = original if keep_results and original["role"] == "tool" else _as_text(original, call_format)
        is_rewritten = message is not original
        if turns and turns[-1][0]["role"] == message["role"] and (is_rewritten or was_rewritten):
            turns[-1].append(message)
        else:
            turns.append([message])
        was_rewritten = is_rewritten
    return [_joined(turn[0], *(each["content"] for each in turn), separator="\n") for turn in turns]


def is_quoted_result(message: Message) -> bool:
    start, end = QUOTED_RESULT.split("{}")
    return bool(message["role"] == "user" and message["content"].startswith(start) and message["content"].endswith(end))


def _as_text(message: Message, call_format: CallFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": QUOTED_RESULT.format(message["content"])}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = call_format.spell([(function["name"], _json(function["arguments"])) for function in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _joined(rest, message["content"], calls, separator="\n")


def _joined(message: Message, *texts: str, separator: str = "\n\n") -> Message:
    return message | {"content": separator.join(filter(None, texts))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
