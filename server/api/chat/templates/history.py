"""Rewrites copies of messages and tools into what a template expects, or into text where it has no place for them."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headway.api.chat.parsing.calls import decode
from headway.api.chat.parsing.formats import CallFormat
from headway.api.chat.parsing.parts import Tool
from headway.turns import in_turns

Message = dict[str, Any]

SHORT_ID_LENGTH = 9
SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")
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


def describe(tool: Tool) -> dict[str, Any]:
    """Has every field, because templates use them without looking whether they are there."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def normalized(messages: Sequence[Message], *, short_ids: bool) -> list[Message]:
    """Copies in which content is text, arguments are objects, a result has its tool's name, and no field is null."""
    names: dict[str, str] = {}
    result = []
    for original in in_turns(messages):
        message = {key: value for key, value in original.items() if value is not None}
        message.setdefault("content", "")
        if calls := message.pop("tool_calls", None):  # templates take even an empty list for a call
            message["tool_calls"] = [_call(call, short_ids) for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool":
            message["tool_call_id"] = _id(message.get("tool_call_id"), short_ids)
            if name := names.get(message["tool_call_id"]):
                message.setdefault("name", name)
        result.append(message)
    return result


def paired(messages: Sequence[Message], *, one_call_a_turn: bool) -> list[Message]:
    """Puts results in the order of their calls: most templates show no ids, so the order is all that a model has.

    With `one_call_a_turn`, parallel calls are told as if the model had made each after the result of the last.
    """
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in in_turns(messages):
        if message["role"] == "tool" and exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return [told for message, results in in_turns(exchanges) for told in _exchange(message, results, one_call_a_turn)]


def with_reasoning_as_part(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}


def _exchange(message: Message, results: list[Message], one_call_a_turn: bool) -> Iterator[Message]:
    calls = message.get("tool_calls", [])
    untold: defaultdict[str, deque[Message]] = defaultdict(deque)
    for result in results:
        untold[result["tool_call_id"]].append(result)
    yield message | {"tool_calls": calls[:1]} if calls and one_call_a_turn else message
    for index, call in enumerate(calls):
        if index and one_call_a_turn:
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        if untold[call["id"]]:
            yield untold[call["id"]].popleft()
    for unmatched in untold.values():
        yield from unmatched


def _call(call: Mapping[str, Any], short_ids: bool) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": _arguments(call["function"].get("arguments"))}
    return {"id": _id(call.get("id"), short_ids), "type": "function", "function": function}


def _arguments(text: str | None) -> dict[str, Any] | str:
    """Broken arguments stay text. A model may have written them, and a refusal would end the conversation for good."""
    value = decode(text) if text and text.strip() else None
    if text is None or value is None:
        return {}
    return value if isinstance(value, dict) else text


def _id(call_id: str | None, short: bool) -> str:
    call_id = call_id or ""
    if not short or SHORT_ID.fullmatch(call_id):
        return call_id
    # A hash keeps different ids apart, and gives the same prompt on each turn for the prefix cache.
    return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:SHORT_ID_LENGTH]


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
