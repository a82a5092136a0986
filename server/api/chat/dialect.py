"""A model's way to write tools, calls and reasoning, as detected from its chat template and its tokens."""

import secrets
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.api.chat.parsing import formats
from headway.api.chat.parsing.formats import CallFormat
from headway.api.chat.parsing.parser import CallMode, Parser, ReasoningState, ReasoningTags
from headway.api.chat.parsing.parts import Tool
from headway.api.chat.templates import history
from headway.api.chat.templates.fitting import TemplateFitter
from headway.api.chat.templates.history import Message
from headway.api.chat.templates.probe import NO_THINK, TemplateTraits, effort_variables, obeys_no_think, probe
from headway.errors import StartupError

THINK = ReasoningTags("<think>", "</think>")
REASONING_PARSERS = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "none": None,
}
PHI_TOOLS_TAG = "<|tool|>"  # its template spells no call, so this is all that tells of their format
# Tags of these shapes are special tokens, which no client expects to see. Those like <tool_call> are ordinary text.
CONTROL_TOKEN_STARTS = ("[", "<|")


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    _check_name("--tool-call-parser", tool_call_parser, formats.FORMATS)
    _check_name("--reasoning-parser", reasoning_parser, REASONING_PARSERS)


def _check_name(flag: str, name: str | None, known: Collection[str]) -> None:
    if name and name not in known:
        raise StartupError(
            f"{flag} {name!r} is unknown. Use one of {', '.join(sorted(known))}, "
            "or leave the flag out to go by the chat template."
        )


@dataclass(frozen=True)
class Dialect:
    """Writes chats for one model's template, and makes the parsers and grammars for its answers."""

    call_format: CallFormat
    template: TemplateTraits  # as far as we use them
    reasoning: ReasoningTags | None
    tag_ids: Mapping[str, int]  # the tags that are added tokens
    efforts: Mapping[str, Mapping[str, Any]]  # the template's variables for each reasoning effort
    needs_no_think: bool  # only the system message can turn its thinking off
    plain_fitter: TemplateFitter
    tools_fitter: TemplateFitter  # for a template that is given the tools

    @classmethod
    def detect(
        cls,
        chat_template: str | None,
        added_tokens: Mapping[str, int],
        tool_call_parser: str | None,
        reasoning_parser: str | None,
        default_template: str | None = None,
    ) -> "Dialect":
        """`default_template` is the one for chats without tools, if the model has two."""
        check_parser_names(tool_call_parser, reasoning_parser)
        source = chat_template or ""
        template = probe(source)
        call_format = formats.FORMATS[tool_call_parser] if tool_call_parser else _format_of(source, template)
        if call_format is None:
            # Left to itself, the template would teach the model a format that we can't read.
            call_format, template = formats.HERMES, replace(template, lists_tools=False, replays_calls=False)
        if call_format is formats.HERMES and not template.lists_tools:
            call_format = formats.HERMES_BACK_TO_BACK
        if call_format is formats.MISTRAL and formats.ARGS in (source if template.replays_calls else added_tokens):
            call_format = formats.MISTRAL_NAME_FIRST
        if call_format is formats.PHI and template.asks_for_functools:
            call_format, template = formats.FUNCTOOLS, replace(template, replays_calls=False)
        if call_format is not formats.PHI or template.lists_tools:
            template = replace(template, lists_tools_of_system=False)
        reasoning = REASONING_PARSERS[reasoning_parser] if reasoning_parser else _reasoning_of(source)
        tags = call_format.tags + ((reasoning.start, reasoning.end) if reasoning else ())
        tag_ids = {tag: added_tokens[tag] for tag in tags if tag in added_tokens}
        default = default_template or source
        efforts = effort_variables(source) or effort_variables(default)
        return cls(
            call_format,
            template,
            reasoning,
            tag_ids,
            efforts,
            needs_no_think=not efforts.get("none") and obeys_no_think(default),
            plain_fitter=TemplateFitter(default, call_format, with_tools=False),
            tools_fitter=TemplateFitter(source, call_format, with_tools=True),
        )

    @property
    def description(self) -> str:
        is_native = self.template.lists_tools or self.template.lists_tools_of_system
        author = "the chat template" if is_native else "the server"
        reasoning = f"reasoning between {self.reasoning.start} and {self.reasoning.end}" if self.reasoning else None
        return f"{self.call_format.name} tool calls, prompted by {author}; {reasoning or 'no reasoning'}"

    def markers(self, tools: Sequence[Tool]) -> frozenset[int]:
        """The tokens that the parser must find in the text, even when special tokens are skipped."""
        return frozenset(self.tag_ids[tag] for tag in self._tags_in_use(tools))

    def variables_for(self, reasoning_effort: str | None) -> dict[str, Any]:
        """The template's own way to ask for an effort. It is a hint: what the template can't say is left unsaid."""
        return dict(self.efforts.get(reasoning_effort or "", {}))

    def new_call_id(self) -> str:
        prefix, length = ("", history.SHORT_ID_LENGTH) if self.call_format.has_short_ids else ("call_", 24)
        return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Tool], reasoning_effort: str | None = None
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The conversation and the `tools` for `apply_chat_template`."""
        traits, described = self.template, None
        chat = history.normalized(messages, short_ids=self.call_format.has_short_ids)
        chat = history.paired(chat, one_call_a_turn=traits.replays_calls and not traits.replays_parallel_calls)
        if not traits.replays_calls:
            chat = history.with_calls_as_text(chat, self.call_format, keep_results=traits.lists_tools_of_system)
        if tools and traits.lists_tools:
            described = [history.describe(tool) for tool in tools]
        elif tools and traits.lists_tools_of_system:
            chat = history.with_tools_in_system(chat, tools)
        elif tools:
            chat = history.with_tools_as_text(chat, tools, self.call_format, takes_system=traits.takes_system)
        if reasoning_effort == "none" and self.needs_no_think:
            chat = history.with_instructions(chat, NO_THINK, takes_system=True)
        chat = (self.tools_fitter if described else self.plain_fitter).fitted(chat)
        if traits.takes_reasoning_as_part:
            chat = [history.with_reasoning_as_part(message) for message in chat]
        return chat, described

    def forced_call_grammar(self, tools: Sequence[Tool], *, parallel: bool) -> str:
        """A Lark grammar for one call of any of the tools or, if `parallel`, for one or more."""
        return formats.forced_call_grammar(self.call_format, self.tag_ids, tools, parallel=parallel)

    def parser(
        self, tools: Sequence[Tool], reasoning_state: ReasoningState, *, calls: CallMode, parallel: bool = True
    ) -> Parser:
        return Parser(
            self.call_format,
            {tool.name for tool in tools},
            calls=calls,
            parallel=parallel,
            reasoning=self.reasoning,
            reasoning_state=reasoning_state,
            control_tokens=tuple(tag for tag in self._tags_in_use(tools) if tag.startswith(CONTROL_TOKEN_STARTS)),
        )

    def _tags_in_use(self, tools: Sequence[Tool]) -> list[str]:
        return [tag for tag in self.tag_ids if tools or tag not in self.call_format.tags]


def _format_of(source: str, template: TemplateTraits) -> CallFormat | None:
    is_phi = template.asks_for_functools or (template.lists_tools_of_system and PHI_TOOLS_TAG in source)
    if is_phi and not template.call_format:
        return formats.PHI
    if template.call_format or template.replays_calls:
        return template.call_format
    # It spells no call itself, but its instructions may name a tag.
    return next(
        (
            call_format
            for call_format in (formats.HERMES, formats.MISTRAL, formats.LLAMA)
            if call_format.opener in source
        ),
        None,
    )


def _reasoning_of(source: str) -> ReasoningTags | None:
    known = filter(None, REASONING_PARSERS.values())
    return next((tags for tags in known if tags.start in source or tags.end in source), None)
