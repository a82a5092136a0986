"""Ways to tell a conversation in another shape. Each keeps all of its text, and leaves the caller's messages alone."""

import itertools
from collections.abc import Sequence

from headway.api.chat.templates.messages import Message, is_quoted_result

PARAGRAPH = "\n\n"
EMPTY_TEXT = "..."  # for a template that refuses a message without text


def one_opening_system(messages: Sequence[Message]) -> list[Message]:
    count = _opening_systems(messages)
    return [_merged(messages[:count]), *messages[count:]] if count > 1 else list(messages)


def later_systems_as_user(messages: Sequence[Message]) -> list[Message]:
    """They keep their place, so that what came before them is still a cached prefix."""
    count = _opening_systems(messages)
    told = list(messages[:count])
    for is_input, group in itertools.groupby(messages[count:], lambda each: each["role"] in ("system", "user")):
        run = list(group)
        has_system = is_input and any(each["role"] == "system" for each in run)
        told += [_merged(run) | {"role": "user"}] if has_system else run
    return told


def system_in_user(messages: Sequence[Message], *, last: bool) -> list[Message]:
    """The opening system messages become the start of the first user message, or of the last."""
    if not (count := _opening_systems(messages)):
        return list(messages)
    systems, rest = messages[:count], list(messages[count:])
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users or not (last or users[0] == 0):
        return [_merged(systems) | {"role": "user"}, *rest]
    index = users[-1] if last else 0
    rest[index] = _merged([*systems, rest[index]]) | {"role": "user"}
    return rest


def user_first(messages: Sequence[Message]) -> list[Message]:
    count = _opening_systems(messages)
    is_missing = count == len(messages) or messages[count]["role"] != "user" or is_quoted_result(messages[count])
    return [*messages[:count], *([_empty("user")] if is_missing else []), *messages[count:]]


def neighbours_merged(messages: Sequence[Message], *, role: str) -> list[Message]:
    """Nothing joins a message from behind its calls, since its text would then stand before them."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and runs[-1][-1]["role"] == message["role"] == role and "tool_calls" not in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def text_before_calls(messages: Sequence[Message]) -> list[Message]:
    told: list[Message] = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            told += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            told.append(message)
    return told


def turns_completed(messages: Sequence[Message]) -> list[Message]:
    """Adds empty messages until users and answers alternate, whatever calls and results stand between them."""
    told: list[Message] = []
    speaker = None
    for message in messages:
        role = message["role"]
        if role == speaker:
            told.append(_empty("assistant" if role == "user" else "user"))
            speaker = told[-1]["role"]
        if role in ("user", "assistant") and "tool_calls" not in message:
            speaker = role
        told.append(message)
    return told


def no_empty_text(messages: Sequence[Message]) -> list[Message]:
    return [each if each["content"] or "tool_calls" in each else each | {"content": EMPTY_TEXT} for each in messages]


def reasoning_everywhere(messages: Sequence[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]


def as_transcript(messages: Sequence[Message]) -> list[Message]:
    """One user message that quotes all, up to a final one of the assistant's. Calls must be text by now."""
    end = len(messages) - (messages[-1]["role"] == "assistant")
    if end < 2:
        return list(messages)
    transcript = PARAGRAPH.join(f"{each['role']}: {each['content']}" for each in messages[:end] if each["content"])
    return [{"role": "user", "content": transcript}, *messages[end:]]


def _opening_systems(messages: Sequence[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _empty(role: str) -> Message:
    return {"role": role, "content": ""}


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in messages for key, value in message.items()}
    if len({message["name"] for message in messages if "name" in message}) > 1:
        del merged["name"]
        messages = [
            each | {"content": f"{each['name']}: {each['content']}"} if "name" in each else each for each in messages
        ]
    for key in merged.keys() & {"content", "reasoning", "reasoning_content"}:
        merged[key] = PARAGRAPH.join(message[key] for message in messages if message.get(key))
    return merged
