"""A conversation, whichever protocol brought it, and how it becomes a prompt, a grammar and a parser."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from headway.api.chat.dialect import Dialect
from headway.api.chat.formats.turn_format import ReasoningPreamble, ReasoningState
from headway.api.chat.images import with_image_parts
from headway.api.chat.parsing.parser import CallMode, Parser
from headway.api.chat.parsing.parts import Tool
from headway.api.chat.templates.history import with_instructions
from headway.api.chat.templates.tool_order import in_fixed_order, schema_in_fixed_order
from headway.engine.images.sources import ImageInput
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.submission import Abridgements, Submission
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.grammar import Grammar, to_lark
from headway.sampling.params import StructuredOutputs
from headway.text import well_formed

PROMPT_ENDING_TOKENS = 32  # enough for a tag that is spelled in single characters, and the whitespace after it
MAX_MESSAGES = 20_000  # each tool result counts as one
ANSWER_FORMAT = "When you need no more function calls, answer with JSON that follows this schema:\n{schema}"
CALL_MODES: dict[str, CallMode] = {"none": "none", "auto": "auto", "required": "forced"}
# Arguments are JSON inside strings, which the limits on a body don't see.
MAX_ARGUMENT_CHARACTERS, MAX_ARGUMENT_MARKS = 2**22, 2**19


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """The messages and tools of a chat, in the one shape into which every protocol translates its body."""

    messages: list[dict[str, Any]]  # in the shape of chat completions, with text for content
    tools: list[Tool]
    tool_mode: Literal["none", "auto", "required"]
    named_tool: str | None
    parallel_calls: bool
    images: Mapping[str, ImageInput] = field(default_factory=dict)  # by the marks that stand for them in that text
    unlisted_tools: frozenset[str] = frozenset()  # the model may call them, but only the messages describe them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    may_drop_messages: bool = False  # the oldest, if the context is too short for all

    def __post_init__(self) -> None:
        if self.tool_mode == "required" and not self.tools:
            raise InvalidRequestError("tool_choice asks for a tool call, but there are no tools.", "tool_choice")
        if self.named_tool and all(tool.name != self.named_tool for tool in self.tools):
            raise InvalidRequestError(
                f"tool_choice names {self.named_tool!r:.80}, which is not among the tools.", "tool_choice"
            )
        _check_size_of_arguments(self.messages)

    @property
    def goes_in_circles(self) -> bool:
        """Whether the assistant has made the same call twice since the user last spoke."""
        since = itertools.takewhile(lambda message: message["role"] != "user", reversed(self.messages))
        functions = [call["function"] for message in since for call in message.get("tool_calls", ())]
        return len({(function["name"], function["arguments"]) for function in functions}) < len(functions)


def _check_size_of_arguments(messages: list[dict[str, Any]]) -> None:
    texts = [call["function"]["arguments"] or "" for message in messages for call in message.get("tool_calls", ())]
    marks = (text.count(mark) for text in texts for mark in ",[{")
    if sum(map(len, texts)) > MAX_ARGUMENT_CHARACTERS or sum(marks) > MAX_ARGUMENT_MARKS:
        raise InvalidRequestError(
            f"The arguments of all tool calls together may have at most {MAX_ARGUMENT_CHARACTERS} characters, of "
            f"which at most {MAX_ARGUMENT_MARKS} are commas and opening brackets."
        )


class OutputConstraint(NamedTuple):
    """The structured output that a request asks for."""

    param: str  # the field that asked for it
    form: StructuredOutputs


class ChatProcessor:
    """Gives a conversation its prompt, the grammar of its answer and a parser for that, in the model's dialect."""

    def __init__(
        self, conversation: Conversation, dialect: Dialect, tokenizer: Tokenizer, constraint: OutputConstraint | None
    ) -> None:
        self._conversation = conversation
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._constraint = constraint
        # A model that is shown tools calls them, whatever the request says.
        self._tools = [] if conversation.tool_mode == "none" else conversation.tools
        self.calling_choices: set[int] = set()  # whose answers have ended in tool calls

    def applied_to(self, submission: Submission) -> Submission:
        markers, end_token_ids = self._dialect.markers(self._tools), self._dialect.end_token_ids
        submission = replace(submission, prompts=[self.chat()], markers=markers, end_token_ids=end_token_ids)
        if self._tools and not self._conversation.named_tool:  # that is how clients ask for a structured answer
            submission = replace(submission, calling_choices=self.calling_choices)
        if self._dialect.turn_format.tags:
            submission = replace(submission, preamble_after=self._preamble_after)
        if self._conversation.may_drop_messages:
            submission = replace(submission, abridgements=self._abridgements())
        if self._conversation.tool_mode == "required":
            return replace(submission, grammar_after=self._grammar_after, grammar_param="tools")
        if self._constraint:
            return replace(submission, grammar_after=self._grammar_after, grammar_param=self._constraint.param)
        return submission

    def chat(self) -> Chat:
        conversation = self._conversation
        listed = in_fixed_order([tool for tool in self._tools if tool.name not in conversation.unlisted_tools])
        messages, tools = self._dialect.for_template(self._messages(), listed, conversation.reasoning_effort)
        return Chat(
            with_image_parts(messages, conversation.images),
            tools=tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            template_kwargs={
                **self._dialect.variables_for(conversation.reasoning_effort),
                **conversation.template_kwargs,
            },
        )

    def parser_after(self, prompt: Sequence[int]) -> Parser:
        calls, parallel = CALL_MODES[self._conversation.tool_mode], self._conversation.parallel_calls
        return self._dialect.parser(self._tools, self._reasoning_state(prompt), calls=calls, parallel=parallel)

    def _abridgements(self) -> Abridgements:
        messages = self._conversation.messages
        groups = order_of_dropping(messages)

        def chat_after(steps: int) -> Chat:
            dropped = set(itertools.chain.from_iterable(groups[:steps]))
            kept = [message for index, message in enumerate(messages) if index not in dropped]
            shorter = replace(self._conversation, messages=kept)
            return ChatProcessor(shorter, self._dialect, self._tokenizer, self._constraint).chat()

        return Abridgements(len(groups), chat_after)

    def _preamble_after(self, prompt: Sequence[int]) -> ReasoningPreamble:
        return ReasoningPreamble(self._dialect.turn_format, self._reasoning_state(prompt))

    def _messages(self) -> list[dict[str, Any]]:
        """A model that may either call or answer in JSON must know the second. Denied its prose, it would call."""
        messages, schema = self._conversation.messages, self._constraint and self._constraint.form.json
        if not (schema and self._tools and self._conversation.tool_mode == "auto"):
            return messages
        note = ANSWER_FORMAT.format(
            schema=schema if isinstance(schema, str) else json.dumps(schema_in_fixed_order(schema), ensure_ascii=False)
        )
        return with_instructions(messages, note, takes_system=self._dialect.template.takes_system)

    def _grammar_after(self, prompt: Sequence[int]) -> Grammar:
        conversation, state = self._conversation, self._reasoning_state(prompt)
        answer = to_lark(self._constraint.form) if self._constraint and conversation.tool_mode != "required" else ""
        call = self._call_grammar() if not answer or (self._tools and not conversation.goes_in_circles) else ""
        lark = self._dialect.turn_format.grammar(answer, call, state, self._tokenizer.control_tokens)
        return Grammar(lark, self._begun_answer() if state == "closed" else "")

    def _begun_answer(self) -> str:
        """What the final message has of the answer. A call that is forced comes after it, and is whole."""
        if not self._conversation.continue_final_message or self._conversation.tool_mode == "required":
            return ""
        return self._dialect.turn_format.answer_in(well_formed(self._conversation.messages[-1]["content"] or ""))

    def _call_grammar(self) -> str:
        name = self._conversation.named_tool
        tools = [tool for tool in self._tools if name in (None, tool.name)]
        return self._dialect.forced_call_grammar(tools, parallel=self._conversation.parallel_calls and not name)

    def _reasoning_state(self, prompt: Sequence[int]) -> ReasoningState:
        if not (turn_format := self._dialect.turn_format).tags:
            return "closed"
        begun = self._conversation.messages[-1]["content"] if self._conversation.continue_final_message else ""
        return turn_format.state_after(self._tokenizer.decode(prompt[-PROMPT_ENDING_TOKENS:]), begun)


def order_of_dropping(messages: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """Groups of indices that go together, oldest first.

    Earlier turns go whole, so that a chat still opens with its user. Then go the calls since the user last spoke, each
    with its results. Instructions, the user's last message and whatever ends the conversation stay.
    """
    roles = [message["role"] for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    groups: list[list[int]] = []
    for index, role in enumerate(roles):
        if role == "system":
            continue
        if not groups or role == "user" or (role == "assistant" and index > last_user):
            groups.append([])
        groups[-1].append(index)
    return [group for group in groups[:-1] if group[0] != last_user]
