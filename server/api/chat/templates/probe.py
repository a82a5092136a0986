"""Finds out what a chat template does with tools, reasoning and reasoning effort.

It renders test chats, because a template is a program, and its source can't tell.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.api.chat.parsing.calls import decode
from headway.api.chat.parsing.formats import FORMATS, FUNCTOOLS, CallFormat
from headway.api.chat.parsing.parser import Parser
from headway.api.chat.parsing.parts import CallArguments, CallStart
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
    replays_calls: bool  # and their results
    replays_parallel_calls: bool
    takes_reasoning_as_part: bool  # of the content, and not as a field of the message
    call_format: CallFormat | None  # the one in which it replays them, if we know it


def probe(template: str | None) -> TemplateTraits:
    prompt = render(template, [QUESTION], TOOLS)
    one_call = render(template, _exchange(IDS[:1]), TOOLS)
    two_calls = render(template, _exchange(IDS), TOOLS)
    turn = _after_shared_start(one_call, prompt)
    return TemplateTraits(
        takes_system=SYSTEM["content"] in render(template, [SYSTEM, QUESTION], None),
        lists_tools=DESCRIPTION in prompt,
        lists_tools_of_system=DESCRIPTION in render(template, [SYSTEM | {"tools": DESCRIPTION}, QUESTION]),
        asks_for_functools=FUNCTOOLS.opener + "[" in prompt,
        replays_calls=_shows(one_call, IDS[:1]),
        replays_parallel_calls=_shows(two_calls, IDS),
        takes_reasoning_as_part=_takes_reasoning_as_part(template),
        # A call without a tag is only found at the start of a turn.
        call_format=next((each for each in FORMATS.values() if _reads(each, one_call) or _reads(each, turn)), None),
    )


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


def _exchange(ids: Sequence[str]) -> list[dict[str, Any]]:
    calls = [
        {"id": each, "type": "function", "function": {"name": NAME, "arguments": _arguments(each)}} for each in ids
    ]
    results = [{"role": "tool", "tool_call_id": each, "name": NAME, "content": f"result_{each}"} for each in ids]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _shows(text: str, ids: Sequence[str]) -> bool:
    return all(f"argument_{each}" in text and f"result_{each}" in text for each in ids)


def _reads(call_format: CallFormat, text: str) -> bool:
    """Whether our parser gets the call back from the template's own spelling of it."""
    parser = Parser(call_format, {NAME})
    parts = parser.feed(text) + parser.finish()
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


def effort_variables(template: str) -> dict[str, Variables]:
    """For each effort, the variables that say it and that the template accepts."""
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
            variables |= _level(prompts, variables, name, effort)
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


def _level(prompts: Prompts, others: Variables, name: str, effort: str) -> Variables:
    """The nearest level that the template accepts. One that stands for "none" must also make a difference."""
    if effort == "none":
        thinking = prompts(others | {name: "high"})
        levels = [level for level in LOWEST_LEVELS if prompts(others | {name: level}) != thinking]
    else:
        levels = sorted(EFFORTS[1:], key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
    return next(({name: level} for level in levels if _accepts(prompts, others | {name: level})), {})


def _accepts(prompts: Prompts, variables: Variables) -> bool:
    return all(prompt or not usual for prompt, usual in zip(prompts(variables), prompts({}), strict=True))


def _prompts(template: str, variables: Variables) -> list[str]:
    """Renders sample chats. Some templates heed the effort only with a system message or tools, some only without."""
    chats = [([QUESTION], None), ([SYSTEM, QUESTION], None), ([QUESTION], TOOLS)]
    return [render(template, messages, tools, variables) for messages, tools in chats]
