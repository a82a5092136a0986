"""How a model's turn is laid out: where its reasoning, its content and its calls stand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from headway.api.chat.formats.call_format import CallFormat
from headway.api.chat.grammars.lark import ANY_TEXT, Lark
from headway.api.chat.parsing.parser import ParseState
from headway.api.chat.parsing.parts import Content, Prose, Reasoning
from headway.api.chat.parsing.reader import Reader, Sink, Waiting, discard
from headway.sampling.grammar import either, nested

# open: the output begins inside the reasoning. optional: the model may open it. closed: there will be none.
# just closed: the same, and the line break that follows the closing tag is still to come.
ReasoningState = Literal["open", "optional", "closed", "just closed"]
Message = dict[str, Any]


@dataclass(frozen=True)
class TurnFormat:
    """A turn of content and calls, without reasoning. Its subclasses add that."""

    efforts: ClassVar[tuple[str, ...]] = ()  # the only ones that its models know, if their template takes any word

    @property
    def description(self) -> str:
        return "no reasoning"

    @property
    def tags(self) -> tuple[str, ...]:
        return ()

    def is_written_by(self, template: str) -> bool:
        return any(tag in template for tag in self.tags)

    def state_after(self, prompt_ending: str, begun: str = "") -> ReasoningState:
        """`begun` is the text of a message that is to be continued."""
        return "closed"

    def answer_in(self, begun: str) -> str:
        """What the text of a message that is to be continued has of the answer."""
        return begun

    def read(self, state: ParseState, calls: CallFormat, reasoning: ReasoningState) -> Waiting[None]:
        content = new_content(state)
        yield from read_answer(state, calls, content)
        content.end()

    def copy_preamble(self, reader: Reader, reasoning: ReasoningState, sink: Sink) -> Waiting[None]:
        """Hands on all that stands ahead of the answer."""
        yield from ()

    def grammar(self, answer: str, call: str, reasoning: ReasoningState, token_ids: Mapping[str, int]) -> str:
        """Leaves the reasoning free, and then holds the model to the grammar of an answer or of a call, if not ""."""
        return either(answer, call) if answer and call else answer or call

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        """The history as the family's template can show it."""
        return list(messages)


def new_content(state: ParseState) -> Prose:
    """Without tools, no whitespace is the padding of a call, so none is held back."""
    return Prose(state.writer, Content, has_padding=bool(state.tools))


def read_answer(state: ParseState, calls: CallFormat, content: Prose, until: tuple[str, ...] = ()) -> Waiting[bool]:
    """Reads content and calls, and says whether one of the tags in `until` came before the end."""
    reader, openers = state.reader, calls.openers if state.tools else ()
    if openers:
        content.add((yield from reader.whitespace()))
        if calls.is_bare and (yield from reader.sees("{", "[")):
            yield from calls.read(state, content)
    while True:
        tag = (yield from reader.sees_even_if_cut(*openers)) if state.is_forced else ""
        if (tag := tag or (yield from state.copy_visible_until(openers + until, content.add))) not in openers:
            return bool(tag)
        yield from calls.read(state, content)


@dataclass(frozen=True)
class ReasoningTags(TurnFormat):
    """A turn in which the model thinks aloud between two tags before it answers."""

    start: str
    end: str
    label: str = ""  # a line that follows the first tag
    may_recur: bool = False  # the first tag opens reasoning wherever it stands, and whatever the prompt said
    is_on_own_line: bool = False  # the model itself writes a line break before the first tag and after the second

    @property
    def description(self) -> str:
        return f"reasoning between {self.start}{self.label} and {self.end}"

    @property
    def tags(self) -> tuple[str, ...]:
        return self.start, self.end

    def state_after(self, prompt_ending: str, begun: str = "") -> ReasoningState:
        """A template may end the prompt with either tag."""
        if begun:
            return "open" if begun.rfind(self.start) > begun.rfind(self.end) else "closed"
        if (ending := prompt_ending.rstrip()).endswith(self.end):
            return "just closed" if self.is_on_own_line and ending == prompt_ending else "closed"
        return "open" if ending.endswith(self.start + self.label) else "optional"

    def answer_in(self, begun: str) -> str:
        return begun.rpartition(self.end)[2].lstrip("\n") if self.end in begun else begun

    def read(self, state: ParseState, calls: CallFormat, reasoning: ReasoningState) -> Waiting[None]:
        content = new_content(state)
        if (yield from self._sees_reasoning(state.reader, reasoning)):
            yield from self._read_reasoning(state, calls)
        while (yield from read_answer(state, calls, content, until=(self.start,) if self.may_recur else ())):
            yield from self._read_reasoning(state, calls)
        content.end()

    def copy_preamble(self, reader: Reader, reasoning: ReasoningState, sink: Sink) -> Waiting[None]:
        is_reasoning = yield from self._sees_reasoning(reader, reasoning)
        sink(reader.recall())
        if is_reasoning:
            yield from reader.copy_until((self.end,), sink)
            sink((yield from reader.accept(self.end)))
            sink((yield from reader.whitespace()))

    def grammar(self, answer: str, call: str, reasoning: ReasoningState, token_ids: Mapping[str, int]) -> str:
        rest = super().grammar(answer, call, reasoning, token_ids)
        if reasoning == "closed":
            return rest
        lark = Lark(token_ids)
        ahead = r"/\n/?" if self.is_on_own_line else ""
        if reasoning != "just closed":
            thought = rf"{text_until(lark, self.end, token_ids)} /\n{{0,2}}/"
            start = lark.literal([self.start, self.label and self.label + "\n"])
            ahead = thought if reasoning == "open" else f"{ahead} ({start} {thought})?"
        return lark.grammar(f"{ahead} {lark.rule(nested(rest))}")

    def _sees_reasoning(self, reader: Reader, reasoning: ReasoningState) -> Waiting[bool]:
        """Consumes only the padding ahead of whatever comes."""
        if reasoning == "just closed":
            yield from reader.accept("\n")
        if reasoning in ("closed", "just closed"):
            return self.may_recur and bool((yield from reader.sees(self.start)))
        start = reader.mark()
        yield from reader.whitespace()
        # A model may repeat the tag that the template wrote, or close reasoning that it never opened.
        if reasoning == "open" or (yield from reader.sees(self.start, self.end)):
            return True
        reader.rewind(start)
        return False

    def _read_reasoning(self, state: ParseState, calls: CallFormat) -> Waiting[None]:
        reader, text = state.reader, Prose(state.writer, Reasoning)
        if (yield from reader.accept(self.start)) and self.label:
            is_empty = yield from reader.sees(self.label + self.end)
            yield from reader.accept_even_if_cut(self.label if is_empty else self.label + "\n")
        yield from reader.whitespace()
        if state.tools and calls.may_end_reasoning:
            tag = yield from state.copy_visible_until((self.end, calls.opener), text.add)
            if tag == calls.opener and (yield from self._is_the_rest_calls(state, calls)):
                return
        if (yield from state.copy_visible_until((self.end,), text.add)):
            yield from reader.accept(self.end)
            yield from reader.whitespace()
        else:
            text.end()

    def _is_the_rest_calls(self, state: ParseState, calls: CallFormat) -> Waiting[bool]:
        """A call in the reasoning is a draft, unless the reasoning never closes and the answer ends in a call."""
        if not state.looks_to_the_end:
            return False
        reader, start = state.reader, state.reader.mark()
        is_closed = yield from reader.copy_until((self.end,), discard)
        state.looks_to_the_end -= not is_closed
        ends_in_call = reader.recall(start).rstrip().endswith(calls.closer)
        reader.rewind(start)
        return ends_in_call and not is_closed


def text_until(lark: Lark, tag: str, token_ids: Mapping[str, int]) -> str:
    """The rule for any text, and then the tag."""
    name = lark.new_name()
    lark.define(name if tag in token_ids else f"{name}[lazy]", f"{ANY_TEXT} {lark.literal([tag])}")
    return name


class ReasoningPreamble:
    """Tells the stop strings' scanner where the answer begins: after the reasoning, its tags and their padding."""

    def __init__(self, turn_format: TurnFormat, reasoning: ReasoningState) -> None:
        self._reader = Reader()
        self._preamble: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read(turn_format, reasoning)

    def split(self, text: str, *, is_last: bool) -> tuple[str, str]:
        self._reader.add(text)
        if is_last:
            self._reader.close()
        next(self._steps, None)
        parts = "".join(self._preamble), "".join(self._answer)
        self._preamble.clear()
        self._answer.clear()
        return parts

    def _read(self, turn_format: TurnFormat, reasoning: ReasoningState) -> Waiting[None]:
        yield from turn_format.copy_preamble(self._reader, reasoning, self._preamble.append)
        yield from self._reader.copy_until((), self._answer.append)
