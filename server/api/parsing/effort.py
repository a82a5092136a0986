"""Finds the variables by which a chat template is told how hard to think."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from headway.api.parsing.probe import QUESTION, SYSTEM, TOOLS, render

Variables = dict[str, Any]
Prompts = Callable[[Variables], list[str]]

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
    """Some templates look at the effort only with a system message or with tools, and some only without."""
    chats = [([QUESTION], None), ([SYSTEM, QUESTION], None), ([QUESTION], TOOLS)]
    return [render(template, messages, tools, variables) for messages, tools in chats]
