"""A model's way to write tools, calls and reasoning, as detected from its chat template and its tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.api.chat.formats import json_calls, registry, sections
from headway.api.chat.formats.call_format import CallFormat
from headway.api.chat.formats.gemma import GEMMA4
from headway.api.chat.formats.harmony import HARMONY, HARMONY_CALLS
from headway.api.chat.formats.registry import NO_REASONING, REASONING_PARSERS, THINK, TOOL_CALL_PARSERS
from headway.api.chat.formats.turn_format import Message, ReasoningState, ReasoningTags, TurnFormat
from headway.api.chat.parsing.parser import CallMode, Parser, ParseState
from headway.api.chat.parsing.parts import Tool
from headway.api.chat.templates import history
from headway.api.chat.templates.fitting import TemplateFitter
from headway.api.chat.templates.probe import NO_THINK, TemplateTraits, effort_variables, obeys_no_think, probe
from headway.errors import StartupError

PHI_TOOLS_TAG = "<|tool|>"  # its template spells no call, so this is all that tells of their format
# A template that names the opener of one of these uses it, even if we can't make it replay a call.
KNOWN_BY_OPENER = (
    json_calls.HERMES,
    json_calls.MISTRAL,
    json_calls.LLAMA,
    sections.DEEPSEEK_V3,
    sections.KIMI_K2,
    GEMMA4,
)
# No client expects to see a tag with one of these, whether or not it is a special token. <tool_call> is ordinary text.
CONTROL_TOKEN_SIGNS = frozenset("[|\uff5c")


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    _check_name("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS)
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
    turn_format: TurnFormat
    template: TemplateTraits  # as far as we use them
    tag_ids: Mapping[str, int]  # the tags that are added tokens
    control_tokens: frozenset[str]  # those of them that are never content
    end_token_ids: frozenset[int]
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
        special_tokens: Collection[str] = (),
    ) -> "Dialect":
        """`default_template` is the one for chats without tools, if the model has two."""
        check_parser_names(tool_call_parser, reasoning_parser)
        source = chat_template or ""
        template = probe(source)
        turn_format = REASONING_PARSERS[reasoning_parser] if reasoning_parser else _turn_format_of(source, added_tokens)
        if _speaks_harmony(source, tool_call_parser, reasoning_parser):
            tool_call_parser = HARMONY_CALLS.name
            turn_format = registry.plainest_turn_of(HARMONY_CALLS) if reasoning_parser == "none" else HARMONY
        if isinstance(turn_format, ReasoningTags):
            turn_format = replace(turn_format, is_on_own_line=template.starts_on_new_line)
        call_format, template = _call_format_for(source, template, added_tokens, tool_call_parser)
        tag_ids = {tag: added_tokens[tag] for tag in call_format.tags + turn_format.tags if tag in added_tokens}
        default = default_template or source
        efforts = effort_variables(source, turn_format.efforts) or effort_variables(default, turn_format.efforts)
        return cls(
            call_format,
            turn_format,
            template,
            tag_ids,
            frozenset(tag for tag in tag_ids if tag in special_tokens or CONTROL_TOKEN_SIGNS.intersection(tag)),
            frozenset(added_tokens[token] for token in call_format.end_tokens if token in added_tokens),
            efforts,
            needs_no_think=not efforts.get("none") and obeys_no_think(default),
            plain_fitter=TemplateFitter(default, call_format, with_tools=False),
            tools_fitter=TemplateFitter(source, call_format, with_tools=True),
        )

    @property
    def description(self) -> str:
        is_native = self.template.lists_tools or self.template.lists_tools_of_system
        author = "the chat template" if is_native else "the server"
        return f"{self.call_format.name} tool calls, prompted by {author}; {self.turn_format.description}"

    def markers(self, tools: Sequence[Tool]) -> frozenset[int]:
        """The tokens that the parser must find in the text, even when special tokens are skipped."""
        return frozenset(self.tag_ids[tag] for tag in self._tags_in_use(tools))

    def variables_for(self, reasoning_effort: str | None) -> dict[str, Any]:
        """The template's own way to ask for an effort. It is a hint: what the template can't say is left unsaid."""
        return dict(self.efforts.get(reasoning_effort or "", {}))

    def for_template(
        self, messages: Sequence[Message], tools: Sequence[Tool], reasoning_effort: str | None = None
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The conversation and the `tools` for `apply_chat_template`."""
        traits, described = self.template, None
        chat = history.normalized(messages, arguments_as_text=traits.takes_arguments_as_text)
        chat = history.paired(chat, one_call_a_turn=traits.replays_calls and not traits.replays_parallel_calls)
        chat = self.turn_format.for_template(history.with_ids_of(self.call_format, chat))
        if not traits.replays_calls:
            chat = history.with_calls_as_text(chat, self.call_format, keep_results=traits.shows_results)
        if tools and traits.lists_tools:
            schemas = (self.call_format.for_template(tool.parameters or {}) for tool in tools)
            described = [
                history.describe(replace(tool, parameters=each)) for tool, each in zip(tools, schemas, strict=True)
            ]
        elif tools and traits.lists_tools_of_system:
            chat = history.with_tools_in_system(chat, tools)
        elif tools:
            chat = history.with_tools_as_text(
                chat, tools, self.call_format, takes_system=traits.takes_system, quotes_results=not traits.shows_results
            )
        if reasoning_effort == "none" and self.needs_no_think:
            chat = history.with_instructions(chat, NO_THINK, takes_system=True)
        chat = (self.tools_fitter if described else self.plain_fitter).fitted(chat)
        if traits.takes_reasoning_as_part:
            chat = [history.with_reasoning_as_part(message) for message in chat]
        return chat, described

    def forced_call_grammar(self, tools: Sequence[Tool], *, parallel: bool) -> str:
        """A Lark grammar for one call of any of the tools or, if `parallel`, for one or more."""
        return self.call_format.grammar(tools, self.tag_ids, parallel=parallel)

    def parser(
        self, tools: Sequence[Tool], reasoning_state: ReasoningState, *, calls: CallMode, parallel: bool = True
    ) -> Parser:
        control_tokens = tuple(tag for tag in self._tags_in_use(tools) if tag in self.control_tokens)
        return Parser(
            ParseState(tools, calls=calls, parallel=parallel, control_tokens=control_tokens),
            lambda state: self.turn_format.read(state, self.call_format, reasoning_state),
        )

    def _tags_in_use(self, tools: Sequence[Tool]) -> list[str]:
        return [tag for tag in self.tag_ids if tools or tag not in self.call_format.tags]


def _speaks_harmony(source: str, tool_call_parser: str | None, reasoning_parser: str | None) -> bool:
    """Its calls and its reasoning are one format, so either flag chooses both."""
    flags = {"--tool-call-parser": tool_call_parser, "--reasoning-parser": reasoning_parser}
    own = {"--tool-call-parser": HARMONY_CALLS.name, "--reasoning-parser": "openai_gptoss"}
    if not (flags.items() & own.items() or HARMONY.is_written_by(source)):
        return False
    for flag, name in flags.items():
        if name not in (None, "none", own[flag]):
            raise StartupError(
                f"{flag} {name!r} can't read the harmony format. Use {own[flag]}, or leave the flag out."
            )
    return True


def _call_format_for(
    source: str, template: TemplateTraits, added_tokens: Mapping[str, int], parser: str | None
) -> tuple[CallFormat, TemplateTraits]:
    """The format of calls, and the template's traits as far as they suit it."""
    call_format = _named_format(parser, template) if parser else _format_of(source, template, added_tokens)
    if call_format is None:
        # Left to itself, the template would teach the model a format that we can't read.
        call_format, source = json_calls.HERMES, ""
        template = replace(template, lists_tools=False, replays_calls=False)
    if call_format is json_calls.HERMES and not template.lists_tools:
        call_format = json_calls.HERMES_BACK_TO_BACK
    if call_format is json_calls.MISTRAL and json_calls.ARGS in (source if template.replays_calls else added_tokens):
        call_format = json_calls.MISTRAL_NAME_FIRST
    if call_format is json_calls.PHI and template.asks_for_functools:
        call_format, template = json_calls.FUNCTOOLS, replace(template, replays_calls=False)
    if call_format is not json_calls.PHI or template.lists_tools:
        template = replace(template, lists_tools_of_system=False)
    # Many templates print any role. One that knows the calls' tags, as DeepSeek's does, also knows that of results.
    knows_results = template.shows_results and not template.lists_tools and call_format.opener in source
    return call_format, replace(template, shows_results=knows_results or template.lists_tools_of_system)


def _named_format(parser: str, template: TemplateTraits) -> CallFormat:
    """The template still tells the spelling, if that parser reads several."""
    named, found = TOOL_CALL_PARSERS[parser], template.call_format
    return found if found and found in registry.spellings_of(named) else named


def _format_of(source: str, template: TemplateTraits, added_tokens: Mapping[str, int]) -> CallFormat | None:
    is_phi = template.asks_for_functools or (template.lists_tools_of_system and PHI_TOOLS_TAG in source)
    if is_phi and not template.call_format:
        return json_calls.PHI
    found = template.call_format
    if not (found or template.replays_calls):
        found = next((call_format for call_format in KNOWN_BY_OPENER if call_format.opener in source), None)
    # DeepSeek-R1's distillations have its template, but are Qwens and Llamas that have never seen its calls.
    is_foreign = isinstance(found, sections.DeepSeekCalls) and not template.lists_tools
    own_tokens = [call_format for call_format in KNOWN_BY_OPENER if call_format.opener in added_tokens]
    return None if is_foreign and own_tokens and sections.DEEPSEEK_V3 not in own_tokens else found


def _turn_format_of(source: str, added_tokens: Mapping[str, int]) -> TurnFormat:
    # DeepSeek has one template for models that reason and models that don't. Only the former have the tokens.
    if sections.DEEPSEEK_V3.opener in source and THINK.start in added_tokens:
        return THINK
    return next((each for each in REASONING_PARSERS.values() if each.is_written_by(source)), NO_REASONING)
