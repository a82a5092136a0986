"""Rewrites copies of messages and tools into what a template expects, or into text where it has no place for them."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headway.api.chat.formats.call_format import CallFormat
from headway.api.chat.formats.turn_format import Message
from headway.api.chat.parsing.json_values import decode, encode
from headway.api.chat.parsing.parts import Tool
from headway.turns import in_turns

INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

{results}If you need no function, answer as usual. To call a function, answer in this form{arguments}:
{example}"""
ABOUT_QUOTED_RESULTS = "A function's result comes back between <tool_response> and </tool_response>. "
ABOUT_JSON = ", with the arguments as a JSON object"
EXAMPLE_ARGUMENTS = '{"argument_name": "value"}'
QUOTED_RESULT = "<tool_response>\n{}\n</tool_response>"
PHI_SYSTEM = {"role": "system", "content": "You are a helpful assistant with some tools."}  # as in its model card


def describe(tool: Tool) -> dict[str, Any]:
    """Has every field, because templates use them without looking whether they are there."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def normalized(messages: Sequence[Message], *, arguments_as_text: bool) -> list[Message]:
    """Copies with text for content, arguments as the template takes them, names on results, and no field null."""
    names: dict[str, str] = {}
    result = []
    for original in in_turns(messages):
        message = {key: value for key, value in original.items() if value is not None}
        message.setdefault("content", "")
        if calls := message.pop("tool_calls", None):  # templates take even an empty list for a call
            message["tool_calls"] = [_call(call, arguments_as_text) for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if message["role"] == "tool":
            message.setdefault("tool_call_id", "")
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


def with_ids_of(call_format: CallFormat, messages: Sequence[Message]) -> list[Message]:
    """Gives calls the ids that the family expects, and each result that of its call."""
    indices = itertools.count()
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    told = []
    for message in in_turns(messages):
        if calls := message.get("tool_calls"):
            unanswered.clear()
            ids = [call_format.id_in_history(call["id"], call["function"]["name"], next(indices)) for call in calls]
            for call, call_id in zip(calls, ids, strict=True):
                unanswered[call["id"]].append(call_id)
            message = message | {"tool_calls": [call | {"id": each} for call, each in zip(calls, ids, strict=True)]}
        elif message["role"] == "tool":
            given, name = message["tool_call_id"], message.get("name", "")
            call_id = unanswered[given].popleft() if unanswered[given] else call_format.id_in_history(given, name, 0)
            message = message | {"tool_call_id": call_id}
        told.append(message)
    return told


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


def _call(call: Mapping[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    text = call["function"].get("arguments")
    arguments = _arguments(text)
    if arguments_as_text:
        arguments = text if arguments else "{}"
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id") or "", "type": "function", "function": function}


def _arguments(text: str | None) -> dict[str, Any] | str:
    """Broken arguments stay text. A model may have written them, and a refusal would end the conversation for good."""
    value = decode(text) if text and text.strip() else None
    if text is None or value is None:
        return {}
    return value if isinstance(value, dict) else text


def with_tools_as_text(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    call_format: CallFormat,
    *,
    takes_system: bool,
    quotes_results: bool,
) -> list[Message]:
    example = call_format.spell([("function_name", EXAMPLE_ARGUMENTS)])
    instructions = INSTRUCTIONS.format(
        tools="\n".join(encode(describe(tool)) for tool in tools),
        results=ABOUT_QUOTED_RESULTS if quotes_results else "",
        arguments=ABOUT_JSON if EXAMPLE_ARGUMENTS in example else "",
        example=example,
    )
    return with_instructions(messages, instructions, takes_system=takes_system)


def with_tools_in_system(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Phi-4-mini's template ignores `tools`, and prints that field of a system message."""
    system, *rest = messages if messages[0]["role"] == "system" else [PHI_SYSTEM, *messages]
    return [system | {"tools": encode([describe(tool)["function"] for tool in tools])}, *rest]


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
    for original in in_turns(messages, every=16):  # each call is written as JSON
        message = original if keep_results and original["role"] == "tool" else as_text(original, call_format)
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


def as_text(message: Message, call_format: CallFormat) -> Message:
    """A result as a user's message, or a message with its calls in its content."""
    if message["role"] == "tool":
        return {"role": "user", "content": QUOTED_RESULT.format(message["content"])}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = call_format.spell([(function["name"], _as_json(function["arguments"])) for function in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _joined(rest, message["content"], calls, separator="\n")


def _joined(message: Message, *texts: str, separator: str = "\n\n") -> Message:
    return message | {"content": separator.join(filter(None, texts))}


def _as_json(arguments: dict[str, Any] | str) -> str:
    text = encode(_arguments(arguments) if isinstance(arguments, str) else arguments)
    return text.replace("</think>", r"<\/think>")  # templates cut a message's content there
