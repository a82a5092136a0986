"""gpt-oss's harmony format. A turn is a row of messages, and each has a header with its channel and any recipient.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a word to the user before a call<|end|>
    <|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>{…}<|call|>
    <|start|>assistant<|channel|>final<|message|>the answer<|return|>

The prompt has the first message's `<|start|>assistant`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.api.chat.formats.call_format import CallFormat, Frame, is_a_name
from headway.api.chat.formats.turn_format import Message, ReasoningState, TurnFormat, text_until
from headway.api.chat.grammars.lark import Lark
from headway.api.chat.parsing.json_values import copy_value, encode
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Content, Prose, Reasoning, Tool
from headway.api.chat.parsing.reader import Reader, Sink, Waiting, discard
from headway.sampling.grammar import nested

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
ENDS = (END, CALL, RETURN)
AFTER_BODY = (*ENDS, START, CHANNEL)  # the last two, if the model leaves out the end
NEXT_MESSAGE = (END, START, "assistant")
CHANNELS = ("analysis", "commentary", "final")
TO, FUNCTIONS = "to=", "functions."
HEADER_WORDS = ("assistant", *CHANNELS, "json", TO)
WORD = re.compile(r"[^\s<{]*")


@dataclass
class Header:
    channel: str = ""
    recipient: str = ""

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis" and not self.recipient.startswith(FUNCTIONS)


def read_header(reader: Reader) -> Waiting[Header]:
    """Reads up to a message's text. Its parts may come in any order, and a model may leave out any or all of them."""
    header, last_tag = Header(), ""
    while True:
        start = reader.mark()
        yield from reader.whitespace()
        accept = reader.accept_even_if_cut if last_tag else reader.accept
        if tag := (yield from accept(MESSAGE, START, CHANNEL, CONSTRAIN)):
            if tag == MESSAGE:
                return header
            last_tag = tag
        elif (yield from reader.accept(TO)):
            header.recipient = yield from reader.run(WORD)
            if not (last_tag or header.recipient.startswith(FUNCTIONS) or (yield from _sees_more_header(reader))):
                reader.rewind(start)
                return Header()
            last_tag = last_tag or START
        elif last_tag and (word := (yield from _header_word(reader))):
            if last_tag == CHANNEL:
                header.channel, last_tag = next(filter(word.startswith, CHANNELS), word), START
        else:
            if not last_tag:
                reader.rewind(start)
            return header


def _header_word(reader: Reader) -> Waiting[str]:
    """The next word, unless it is the beginning of a text whose `<|message|>` is missing."""
    start = reader.mark()
    word = yield from reader.run(WORD)
    is_cut = (yield from reader.is_at_end()) and any(each.startswith(word) for each in HEADER_WORDS)
    if is_cut or word in HEADER_WORDS or (yield from _sees_more_header(reader)):
        return word
    reader.rewind(start)
    return ""


def _sees_more_header(reader: Reader) -> Waiting[bool]:
    yield from reader.accept(" ")
    return bool((yield from reader.sees(MESSAGE, CHANNEL, CONSTRAIN, TO)))


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(CallFormat):
    """A message to a recipient. `<|call|>` ends the answer, so there is one call in a turn."""

    def around_arguments(self, name: str) -> list[Frame]:
        to = f" {TO}{FUNCTIONS}{name}"
        routes = [CHANNEL, "commentary" + to], [to, CHANNEL, "commentary"]
        types = [" ", CONSTRAIN, "json"], [CONSTRAIN, "json"], [" json"], [""]
        return [Frame([*route, *content_type, MESSAGE], []) for route in routes for content_type in types]

    def spell(self, calls: Sequence[tuple[str, str]]) -> str:
        """As text in a message, each call has to end that message and begin another."""
        return "".join("".join(NEXT_MESSAGE) + CallFormat.spell(self, [call]) for call in calls)

    def can_spell(self, name: str) -> bool:
        return bool(name and WORD.fullmatch(name))

    def start_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return super().start_rule(lark, tools, parallel=False)

    def for_template(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The template joins the default of an `enum` or a `oneOf` to a string, and fails if it is none itself."""
        if not isinstance(properties := parameters.get("properties"), dict):
            return parameters
        return parameters | {"properties": {key: _with_default_as_text(each) for key, each in properties.items()}}

    def read(self, state: ParseState, content: Prose) -> Waiting[None]:
        """Reads a whole message that has a recipient."""
        reader, write = state.reader, state.writer.add_arguments
        name = (yield from read_header(reader)).recipient.removeprefix(FUNCTIONS)
        yield from reader.whitespace()
        if (yield from reader.is_at_end()):
            if (yield from state.give_up_call(has_begun=True)):
                content.add(name)
            return
        state.writer.start_call(name)
        if (yield from reader.sees(*AFTER_BODY)):
            write("{}")
        elif (yield from reader.sees("{")):
            yield from state.end_call(is_whole=(yield from copy_value(reader, AFTER_BODY, write)))
            yield from reader.whitespace()
        yield from state.copy_visible_until(AFTER_BODY, write)  # whatever is no JSON goes out as it was written


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    needs_text = is_choice and not isinstance(schema.get("default", ""), str)
    return schema | {"default": encode(schema["default"])} if needs_text else schema


HARMONY_CALLS = HarmonyCalls(name="openai", opener=TO + FUNCTIONS, end_tokens=(CALL, RETURN))


@dataclass(frozen=True)
class Harmony(TurnFormat):
    splits_reasoning: bool = True  # if not, it is content

    efforts = ("low", "medium", "high")

    @property
    def description(self) -> str:
        return "reasoning in the analysis channel" if self.splits_reasoning else super().description

    @property
    def tags(self) -> tuple[str, ...]:
        return START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS

    def is_written_by(self, template: str) -> bool:
        return all(text in template for text in (START, CHANNEL, MESSAGE, "final"))

    def state_after(self, prompt_ending: str, begun: str = "") -> ReasoningState:
        """Unless it is "optional", the output begins inside a message."""
        if begun or prompt_ending.endswith("final" + MESSAGE):
            return "closed"
        return "open" if prompt_ending.endswith("analysis" + MESSAGE) else "optional"

    def read(self, state: ParseState, calls: CallFormat, reasoning: ReasoningState) -> Waiting[None]:
        reader = state.reader
        content, thoughts = _Messages(state, Content), _Messages(state, Reasoning)
        header = None if reasoning == "optional" else Header("analysis" if reasoning == "open" else "final")
        while not (yield from reader.is_at_end()):
            reader.forget()
            header = header or (yield from read_header(reader))
            text = thoughts if header.is_reasoning and self.splits_reasoning else content
            text.begin()
            if (yield from _is_call(header, state)):
                reader.rewind()
                yield from calls.read(state, text)
            else:
                is_cut_header = state.is_forced and not header.is_reasoning  # the grammar allows no other text
                yield from state.copy_visible_until(AFTER_BODY, discard if is_cut_header else text.add)
            if (yield from reader.accept(*ENDS)):
                yield from reader.whitespace()
            header = None
        state.is_inside_call |= state.is_forced and not state.writer.has_call

    def copy_preamble(self, reader: Reader, reasoning: ReasoningState, sink: Sink) -> Waiting[None]:
        is_reasoning = reasoning == "open"
        while reasoning != "closed":
            if is_reasoning:
                yield from reader.copy_until(AFTER_BODY, sink)
                sink((yield from reader.accept(*ENDS)))
            reader.forget()
            is_reasoning = (yield from read_header(reader)).is_reasoning
            sink(reader.recall())
            if not is_reasoning:
                return

    def grammar(self, answer: str, call: str, reasoning: ReasoningState, token_ids: Mapping[str, int]) -> str:
        if reasoning == "closed" and not call:
            return answer
        lark = Lark(token_ids)
        answers, calls = ([lark.rule(nested(each))] if each else [] for each in (answer, call))
        if reasoning == "closed":
            return lark.grammar(lark.rule(*answers, f"{lark.literal(NEXT_MESSAGE)} {calls[0]}"))
        thought = f"{text_until(lark, END, token_ids)} {lark.literal(NEXT_MESSAGE[1:])}"
        if reasoning == "optional":
            thought = f"({lark.literal([CHANNEL, 'analysis', MESSAGE])} {thought})?"
        headers = [lark.literal([CHANNEL, "final", *rest, MESSAGE]) for rest in ([], [" ", CONSTRAIN, "json"])]
        finals = [f"{header} {each}" for header in headers for each in answers]
        return lark.grammar(f"{thought} {lark.rule(*finals, *calls)}")

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        """Its template reads `thinking`, and takes the content beside a call for reasoning too.

        So it refuses a call that has both, and drops that content once an answer follows. Such content becomes the
        commentary that the model wrote, or else an answer of its own.
        """
        answers = (
            index for index, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each
        )
        last_answer = max(answers, default=-1)
        told: list[Message] = []
        for index, message in enumerate(messages):
            thinking, content = message.get("reasoning_content", ""), message["content"]
            if content and "tool_calls" in message and index < last_answer:
                told.append({"role": "assistant", "content": content})
                content = ""
            elif content and "tool_calls" in message and thinking:
                thinking, content = "".join([thinking, *NEXT_MESSAGE, CHANNEL, "commentary", MESSAGE, content]), ""
            told.append(message | {"content": content} | ({"thinking": thinking} if thinking else {}))
        return told


def _is_call(header: Header, state: ParseState) -> Waiting[bool]:
    """The model also knows tools outside `functions`. What it sends them counts as a call if it is JSON."""
    name = header.recipient.removeprefix(FUNCTIONS)
    if not state.tools or header.recipient in ("assistant", "user", "all") or not is_a_name(name, state):
        return False
    return name != header.recipient or name in state.tools or bool((yield from state.reader.sees("{")))


class _Messages(Prose):
    """The texts of several messages as one, with a line break between them."""

    def __init__(self, state: ParseState, kind: type[Content | Reasoning]) -> None:
        super().__init__(state.writer, kind, has_padding=False)
        self._is_new_message = False

    def begin(self) -> None:
        self._is_new_message = self._has_text

    def add(self, text: str) -> None:
        if text:
            super().add("\n" + text if self._is_new_message else text)
            self._is_new_message = False


HARMONY = Harmony()
