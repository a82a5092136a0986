"""Fits a conversation to a chat template that would refuse it, or lose some of its text.

The template is tried on a sketch of the conversation: the same roles, with a mark for each text.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from headway.api.chat.formats.call_format import CallFormat
from headway.api.chat.formats.turn_format import Message
from headway.api.chat.templates.history import QUOTED_RESULT, as_text, is_quoted_result, with_calls_as_text
from headway.api.chat.templates.probe import NAME, TOOLS, render_or_raise
from headway.engine.processing.chat_template import TemplateLimitError
from headway.errors import InvalidRequestError
from headway.turns import in_turns

Repair = Callable[[Sequence[Message]], list[Message]]

MAX_REMEMBERED_SHAPES = 1024
MAX_SKETCH_MESSAGES = 400  # a chat that is more irregular is repaired without asking the template
KEPT_AT_EACH_END = 4  # messages; templates treat the first and the last few in special ways
MARK = "7391{:05}"  # digits, which survive whatever a template does to the case of a text
MARKS = re.compile(r"7391\d{5}")
RUN_TOGETHER = re.compile(f"(?:{MARKS.pattern}){{2}}")
PARAGRAPH = "\n\n"
EMPTY_TEXT = "..."  # for a template that refuses a message without text


class MessageKind(NamedTuple):
    """All that a sketch keeps of a message."""

    role: str
    has_text: bool = True
    calls: int = 0  # two stand for any more
    has_broken_arguments: bool = False
    has_reasoning: bool = False
    is_quoted_result: bool = False  # Qwen's templates don't count it as a user's message


Shape = tuple[MessageKind, ...]
State = tuple[
    MessageKind, str
]  # with the role that spoke last: Mistral's templates check that across calls and results
SYSTEM, USER, ASSISTANT = MessageKind("system"), MessageKind("user"), MessageKind("assistant")


class TemplateFitter:
    """Repairs conversations for one template, and remembers what that accepts. Several threads may call it."""

    def __init__(self, template: str, call_format: CallFormat, *, with_tools: bool) -> None:
        self._template = template
        self._call_format = call_format
        self._tools = TOOLS if with_tools else None
        self._verdicts = functools.lru_cache(MAX_REMEMBERED_SHAPES)(self._try)

    def fitted(self, messages: list[Message]) -> list[Message]:
        if messages and (last := messages[-1])["role"] == "assistant" and not (last["content"] or "tool_calls" in last):
            # If it is continued, the template sees a text in it.
            *earlier, last = self.fitted([*messages[:-1], last | {"content": " "}])
            return [*earlier, last | {"content": last["content"].removesuffix(" ")}]
        try:
            # A template that shows no plain question needs more than we know of, or ignores messages on purpose.
            if self._is_whole(messages) or not self._shows((USER,)):
                return messages
            return self._repaired(messages)
        except TemplateLimitError:
            return messages  # the real rendering will name the limit

    def _repaired(self, messages: list[Message]) -> list[Message]:
        """Repairs, gentlest first, until the template shows everything. Then undoes those that weren't needed."""
        applied, told = [], messages
        for repair in self._repairs():
            if (changed := repair(told)) != told:
                applied.append(repair)
                if self._is_whole(told := changed):
                    break
        else:
            if self._render(_sketch(_shape_of(messages))):
                raise InvalidRequestError("The chat template leaves out some of the messages' text.", "messages")
            return messages  # the template will say what it has against them
        for repair in applied[-2::-1]:
            others = [each for each in applied if each is not repair]
            if self._is_whole(changed := functools.reduce(lambda so_far, each: each(so_far), others, messages)):
                applied, told = others, changed
        return told

    def _repairs(self) -> list[Repair]:
        users, assistants = (partial(neighbours_merged, role=role) for role in ("user", "assistant"))
        system_moved = partial(system_in_user, last=self._puts_system_last)
        calls_as_text = partial(with_calls_as_text, call_format=self._call_format)
        systems: list[Repair] = [one_opening_system, later_systems_as_user]
        roles: list[Repair] = [users, assistants, text_before_calls, turns_completed]
        # Without system messages, the first user message may come from them. Else an empty one is less of a change.
        opening: list[Repair] = [user_first, system_moved]
        if not self._shows((SYSTEM, USER)):
            opening.reverse()
        fields: list[Repair] = [reasoning_everywhere, no_empty_text]
        some_as_text = [partial(each, call_format=self._call_format) for each in (strays_as_text, broken_as_text)]
        return [*systems, *roles, *opening, *fields, *some_as_text, calls_as_text, as_transcript]

    @functools.cached_property
    def _puts_system_last(self) -> bool:
        """Mistral Nemo's system message goes with the last user message, but only if that ends the conversation."""
        prompt = self._render(_sketch((SYSTEM, USER, ASSISTANT, USER)))
        return prompt.find(MARK.format(0)) > prompt.find(MARK.format(2)) >= 0

    def _is_whole(self, messages: Sequence[Message]) -> bool:
        shape = _shape_of(messages)
        return len(shape) <= MAX_SKETCH_MESSAGES and self._shows(shape)

    def _shows(self, shape: Shape) -> bool:
        if (verdict := self._verdicts(shape)) is None:
            raise TemplateLimitError("exceeded a limit on this shape before", has_long_input=False)
        return verdict

    def _try(self, shape: Shape) -> bool | None:
        """Whether the template shows all of such a conversation. None if it exceeds a limit, which is slow to find."""
        sketch = _sketch(shape)
        try:
            prompt = self._render(sketch)
        except TemplateLimitError:
            return None
        if not prompt or set(MARKS.findall(str(sketch))) - set(MARKS.findall(prompt)):
            return False
        return not self._garbles(sketch, prompt)

    def _garbles(self, sketch: list[Message], prompt: str) -> bool:
        roles = [message["role"] for message in sketch]
        first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
        if RUN_TOGETHER.search(prompt) and not self._has_no_roles:
            return True
        # Gemma 4's writes the text beside a call after the call's result, and there ends the model's turn.
        for message, result in itertools.pairwise(sketch):
            texts = message["content"], result["content"]
            if result["role"] == "tool" and "tool_calls" in message and all(texts) and _is_swapped(*texts, prompt):
                return True
        # DeepSeek's adds later system messages to the first, so each new one would change the start of the prompt.
        later = [message["content"] for message in sketch[first:] if message["role"] == "system"]
        if first and any(text and _is_swapped(sketch[first]["content"], text, prompt) for text in later):
            return True
        # Gemma's only checks that every other message is a user's, so a role that it doesn't know can slip through.
        if "system" in roles[first:] and self._refuses((USER, ASSISTANT, SYSTEM, USER)):
            return True
        if roles[first:] and roles[first] != "user" and not self._has_no_roles:
            # With tools, Llama's takes the first message for the user's, whoever wrote it.
            return self._render([*sketch[:first], sketch[first] | {"role": "user"}, *sketch[first + 1 :]]) == prompt
        return False

    @functools.cached_property
    def _has_no_roles(self) -> bool:
        """Whether the template only strings the texts together."""
        answered, repeated = (self._render(_sketch((USER, kind, USER))) for kind in (ASSISTANT, USER))
        return answered == repeated

    def _refuses(self, shape: Shape) -> bool:
        return not self._render(_sketch(shape))

    def _render(self, sketch: list[Message]) -> str:
        try:
            return render_or_raise(self._template, sketch, self._tools, {"bos_token": "<s>", "eos_token": "</s>"})
        except TemplateLimitError:
            raise
        except Exception:  # a template may fail in any way
            return ""


def _is_swapped(first: str, second: str, prompt: str) -> bool:
    return prompt.find(first) > prompt.find(second)


def _shape_of(messages: Sequence[Message]) -> Shape:
    """The kinds of its messages, with repetition cut out, so that a long chat is as quick to try as a short one.

    Each pair of neighbours that occurs is kept at least once: system, user, assistant, and then user and assistant
    fifty times over, shrinks to a few turns. The first `needed` entries of the path hold those pairs, and stay.
    """
    all_reason = all("reasoning_content" in message for message in messages if message["role"] == "assistant")
    path: list[State] = []
    successions: set[tuple[State, State]] = set()
    speaker, needed = "", KEPT_AT_EACH_END
    for index, message in enumerate(in_turns(messages)):
        kind = _kind_of(message, has_reasoning=all_reason and message["role"] == "assistant")
        speaker = kind.role if kind.role in ("user", "assistant") and not kind.calls else speaker
        state = kind, speaker
        if path and (path[-1], state) not in successions:
            successions.add((path[-1], state))
            needed = max(needed, len(path))
        elif state in path[needed:] and index < len(messages) - KEPT_AT_EACH_END:
            del path[path.index(state, needed) :]
        path.append(state)
    return tuple(kind for kind, _ in path)


def _kind_of(message: Message, *, has_reasoning: bool) -> MessageKind:
    arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    return MessageKind(
        message["role"],
        has_text=bool(message["content"]),
        calls=min(len(arguments), 2),
        has_broken_arguments=str in map(type, arguments),
        has_reasoning=has_reasoning,
        is_quoted_result=is_quoted_result(message),
    )


def _sketch(shape: Shape) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, kind in enumerate(shape):
        message: Message = {"role": kind.role, "content": MARK.format(index) if kind.has_text else ""}
        if kind.is_quoted_result:
            message["content"] = QUOTED_RESULT.format(message["content"])
        if kind.has_reasoning:
            message["reasoning_content"] = "Hm."  # no mark: most templates leave out earlier reasoning on purpose
        if kind.calls:
            numbers = [len(shape) + 2 * index + each for each in range(kind.calls)]
            message["tool_calls"] = [_call(number, is_broken=kind.has_broken_arguments) for number in numbers]
            unanswered = [call["id"] for call in message["tool_calls"]]
        if kind.role == "tool":
            message |= {"name": NAME, "tool_call_id": unanswered.pop(0) if unanswered else "unmatched"}
        messages.append(message)
    return messages


def _call(number: int, *, is_broken: bool) -> Message:
    arguments = MARK.format(number) if is_broken else {"key": MARK.format(number)}
    return {"id": f"call{number:05}", "type": "function", "function": {"name": NAME, "arguments": arguments}}


# The repairs. Each keeps all of the conversation's text, and leaves the caller's messages alone.
def one_opening_system(messages: Sequence[Message]) -> list[Message]:
    count = _opening_systems(messages)
    return [_merged(messages[:count]), *messages[count:]] if count > 1 else list(messages)


def later_systems_as_user(messages: Sequence[Message]) -> list[Message]:
    """Turns later system messages into the user's, in place, so that what precedes them stays a cached prefix.

    One that stands alone after a tool's result joins that. At a user's turn, templates drop all earlier reasoning.
    """
    count = _opening_systems(messages)
    told = list(messages[:count])
    for _, group in itertools.groupby(messages[count:], lambda each: each["role"] in ("system", "user")):
        run = list(group)
        roles = {each["role"] for each in run}
        if roles == {"system"} and told[-1]["role"] == "tool":
            told[-1] = told[-1] | {"content": _merged([told[-1], *run])["content"]}
        else:
            told += [_merged(run) | {"role": "user"}] if "system" in roles else run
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


def strays_as_text(messages: Sequence[Message], call_format: CallFormat) -> list[Message]:
    """Results that follow no call, as when a client has dropped old messages, become the user's."""
    told, follows_call = [], False
    for message in messages:
        follows_call = follows_call if message["role"] == "tool" else "tool_calls" in message
        told.append(as_text(message, call_format) if message["role"] == "tool" and not follows_call else message)
    return told


def broken_as_text(messages: Sequence[Message], call_format: CallFormat) -> list[Message]:
    """Calls whose arguments are no object move into the content. Their results and all other calls stay."""
    is_broken = (_kind_of(message, has_reasoning=False).has_broken_arguments for message in messages)
    return [as_text(each, call_format) if broken else each for each, broken in zip(messages, is_broken, strict=True)]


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
