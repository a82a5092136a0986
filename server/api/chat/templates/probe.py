"""Finds out what a chat template does with tools, reasoning and reasoning effort.

It renders test chats, because a template is a program, and its source can't tell.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.api.chat.formats.call_format import CallFormat
from headway.api.chat.formats.json_calls import FUNCTOOLS, HERMES
from headway.api.chat.formats.registry import CALL_FORMATS, plainest_turn_of, spellings_of
from headway.api.chat.parsing.json_values import decode, encode
from headway.api.chat.parsing.parser import Parser, ParseState
from headway.api.chat.parsing.parts import CallArguments, CallStart, Tool, joined
from headway.api.chat.templates.history import with_reasoning_as_part
from headway.engine.processing.chat_template import limited

NAME = "probe_function"
DESCRIPTION = "probe_description"
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "probe_instructions"}
QUESTION = {"role": "user", "content": "Hello"}
THOUGHT = "probe_thought"
IDS = ("probe0001", "probe0002")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Each variable's values for off and for on. None leaves it unset.
SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_option": ("off", "on"),
    "thinking_budget": (0, None),
    "reasoning_budget": (0, None),
}
LEVELS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
LOWEST_LEVELS = ("none", "no_think", "minimal", "low")
NO_THINK = "/no_think"

Variables = dict[str, Any]
Prompts = Callable[[Variables], list[str]]


@dataclass(frozen=True)
class TemplateTraits:
    """What a chat template can show by itself."""

    takes_system: bool
    lists_tools: bool
    lists_tools_of_system: bool  # those in the system message's own field `tools`, as JSON text
    asks_for_functools: bool
    shows_results: bool  # even after a message without `tool_calls`
    replays_calls: bool  # and their results
    replays_parallel_calls: bool
    takes_arguments_as_text: bool  # and not as an object
    takes_reasoning_as_part: bool  # of the content, and not as a field of the message
    starts_on_new_line: bool  # an answer, though the generation prompt has no line break
    call_format: CallFormat | None  # the one in which it replays them, if we know it


def probe(template: str | None) -> TemplateTraits:
    prompt = render(template, [QUESTION], TOOLS)
    call_format, as_text = _find_format(template, prompt)
    one, two = (_exchange(ids, call_format or HERMES, as_text) for ids in (IDS[:1], IDS))
    one_call, two_calls, two_rounds = (render(template, chat, TOOLS) for chat in (one, two, one + one[1:]))
    # DeepSeek-R1's opens only the first section of calls in a conversation.
    opener = call_format.opener if call_format and not call_format.is_bare else None
    garbles_later_calls = opener and two_rounds.count(opener) == one_call.count(opener)
    result = {"role": "tool", "content": THOUGHT}
    return TemplateTraits(
        takes_system=SYSTEM["content"] in render(template, [SYSTEM, QUESTION], None),
        lists_tools=DESCRIPTION in prompt,
        lists_tools_of_system=DESCRIPTION in render(template, [SYSTEM | {"tools": DESCRIPTION}, QUESTION]),
        asks_for_functools=FUNCTOOLS.opener + "[" in prompt,
        shows_results=THOUGHT in render(template, [QUESTION, {"role": "assistant", "content": "Hi"}, result]),
        replays_calls=_shows(one_call, IDS[:1]) and not garbles_later_calls,
        replays_parallel_calls=_shows(two_calls, IDS),
        takes_arguments_as_text=as_text,
        takes_reasoning_as_part=_takes_reasoning_as_part(template),
        starts_on_new_line=one_call.startswith(prompt + "\n"),
        call_format=call_format,
    )


def _find_format(template: str | None, prompt: str) -> tuple[CallFormat | None, bool]:
    """The format in which we can read the template's calls back, and whether it needs their arguments as text."""
    samples: dict[tuple[str, bool], str] = {}  # most formats ask for the same one
    for as_text, (call_format, *_) in itertools.product((False, True), CALL_FORMATS):
        if (key := (call_format.id_in_history(IDS[0], NAME, 0), as_text)) not in samples:
            samples[key] = render(template, _exchange(IDS[:1], call_format, as_text), TOOLS)
        sample = samples[key]
        if not (call_format.is_bare or call_format.opener in sample):
            continue
        # A call without a tag is only found at the start of a turn.
        if _reads(call_format, sample) or _reads(call_format, _after_shared_start(sample, prompt)):
            arguments = encode(_arguments(IDS[0]))
            exact = (each for each in spellings_of(call_format) if each.is_spelled_in(sample, NAME, arguments))
            return next(exact, call_format), as_text
    return None, False


def _takes_reasoning_as_part(template: str | None) -> bool:
    answer = {"role": "assistant", "content": "Hi", "reasoning_content": THOUGHT}
    as_field, as_part = (render(template, [QUESTION, each]) for each in (answer, with_reasoning_as_part(answer)))
    is_dumped = f"'{THOUGHT}'" in as_part or f'"{THOUGHT}"' in as_part
    return THOUGHT not in as_field and THOUGHT in as_part and not is_dumped


def _after_shared_start(text: str, other: str) -> str:
    differences = (index for index, (ours, theirs) in enumerate(zip(text, other, strict=False)) if ours != theirs)
    return text[next(differences, len(other)) :]


def _arguments(call_id: str) -> dict[str, str]:
    return {"key": f"argument_{call_id}"}


def _exchange(ids: Sequence[str], call_format: CallFormat, as_text: bool) -> list[dict[str, Any]]:
    """A question, a call for each id, and their results."""
    calls, results = [], []
    for index, each in enumerate(ids):
        call_id, arguments = call_format.id_in_history(each, NAME, index), _arguments(each)
        function = {"name": NAME, "arguments": encode(arguments) if as_text else arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "name": NAME, "content": f"result_{each}"})
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _shows(text: str, ids: Sequence[str]) -> bool:
    return all(f"argument_{each}" in text and f"result_{each}" in text for each in ids)


def _reads(call_format: CallFormat, text: str) -> bool:
    """Whether our parser gets the call back from the template's own spelling of it."""
    turn_format = plainest_turn_of(call_format)
    parser = Parser(ParseState([Tool(NAME)]), lambda state: turn_format.read(state, call_format, "optional"))
    parts = joined(parser.feed(text) + parser.finish())
    arguments = [decode(part.text) for part in parts if isinstance(part, CallArguments)]
    return CallStart(NAME) in parts and _arguments(IDS[0]) in arguments


def render(
    template: str | None, messages: Sequence[Any], tools: list[Any] | None = None, variables: Mapping[str, Any] = {}
) -> str:
    """The prompt, or "" if the template refuses."""
    try:
        return render_or_raise(template or "", messages, tools, variables)
    except Exception:  # a template may fail in any way
        return ""


def render_or_raise(
    template: str, messages: Sequence[Any], tools: list[Any] | None, variables: Mapping[str, Any]
) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # imported late: it takes seconds

    variables = {"bos_token": "", "eos_token": "", **variables}
    rendered = render_jinja_template(
        [list(messages)], tools, chat_template=limited(template), add_generation_prompt=True, **variables
    )
    return rendered[0][0]


def effort_variables(template: str, known: Collection[str] = ()) -> dict[str, Variables]:
    """For each effort, the variables that say it and that the template accepts. `known` may name the only levels."""
    remembered = functools.cache(lambda items: _prompts(template, dict(items)))

    def prompts(variables: Variables) -> list[str]:
        return remembered(frozenset(variables.items()))

    switches = [name for name in SWITCHES if name in template]
    levels = [name for name in LEVELS if name in template]
    if not (switches or levels) or not any(prompts({})):
        return {}
    off, on = (_switched(prompts, switches, is_on=is_on) for is_on in (False, True))
    found = {effort: dict(off if effort == "none" else on) for effort in EFFORTS}
    for effort, variables in found.items():
        for name in levels:
            variables |= _level(prompts, variables, name, effort, known)
    return found


def obeys_no_think(template: str) -> bool:
    """Whether the template starts the assistant's turn differently when the system message says /no_think."""
    if NO_THINK not in template:
        return False
    usual, told = (render(template, [system, QUESTION]) for system in (SYSTEM, SYSTEM | {"content": NO_THINK}))
    return bool(told) and usual.rpartition(QUESTION["content"])[2] != told.rpartition(QUESTION["content"])[2]


def _switched(prompts: Prompts, names: Sequence[str], *, is_on: bool) -> Variables:
    """A second name for the same switch is left out, so that a request's own variables can still overrule the first."""
    chosen: Variables = {}
    for name in names:
        off, on = ({} if value is None else {name: value} for value in SWITCHES[name])
        wanted, opposite = (on, off) if is_on else (off, on)
        has_effect = prompts(chosen | wanted) != prompts(chosen or opposite)
        if has_effect and _accepts(prompts, chosen | wanted):
            chosen |= wanted
    return chosen


def _level(prompts: Prompts, others: Variables, name: str, effort: str, known: Collection[str]) -> Variables:
    """The nearest level that the template accepts. One that stands for "none" must also make a difference."""
    if effort == "none":
        thinking = prompts(others | {name: "high"})
        levels = [level for level in LOWEST_LEVELS if prompts(others | {name: level}) != thinking]
    else:
        levels = sorted(EFFORTS[1:], key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
    levels = [level for level in levels if level in known or not known]
    return next(({name: level} for level in levels if _accepts(prompts, others | {name: level})), {})


def _accepts(prompts: Prompts, variables: Variables) -> bool:
    return all(prompt or not usual for prompt, usual in zip(prompts(variables), prompts({}), strict=True))


def _prompts(template: str, variables: Variables) -> list[str]:
    """Renders sample chats. Some templates heed the effort only with a system message or tools, some only without."""
    chats = [([QUESTION], None), ([SYSTEM, QUESTION], None), ([QUESTION], TOOLS)]
    return [render(template, messages, tools, variables) for messages, tools in chats]
