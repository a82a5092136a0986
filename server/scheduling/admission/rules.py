"""The operator's rules, which give a priority to requests whose clients can't send one."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from headway.errors import StartupError

MAX_RULES = 256
MAX_RULE_CHARACTERS = 1024
RULE = re.compile(
    r"(model:(?P<model>\S(.*\S)?)|header:(?P<header>[\w!#$%&'+.^`|~-]+):[ ]*(?P<pattern>\S(.*\S)?))"
    r"=(?P<priority>[+-]?[0-9]{1,10})",
    re.ASCII,
)

RawHeaders = Sequence[tuple[bytes, bytes]]
"""Names in small letters, each with a value. A name may come several times."""


class ModelRule(NamedTuple):
    name: str
    priority: int

    def matches(self, model: str | None, headers: RawHeaders) -> bool:
        return model == self.name


class HeaderRule(NamedTuple):
    name: bytes
    pattern: str
    priority: int

    def matches(self, model: str | None, headers: RawHeaders) -> bool:
        values = (value.decode(errors="replace") for name, value in headers if name == self.name)
        return any(fnmatchcase(value, self.pattern) for value in values)


class PriorityRules:
    """The rules of --priority-rule, in their order. A bad one raises `StartupError`."""

    def __init__(self, texts: Sequence[str] = ()) -> None:
        if len(texts) > MAX_RULES:
            raise StartupError(f"--priority-rule may be given at most {MAX_RULES} times, not {len(texts)}.")
        self._rules = [_parse(text, number) for number, text in enumerate(texts, start=1)]
        _refuse_repeats(self._rules)

    @property
    def model_names(self) -> list[str]:
        return [rule.name for rule in self._rules if isinstance(rule, ModelRule)]

    def priority_for(self, model: str | None, headers: RawHeaders) -> int | None:
        """That of the first rule that matches, if any does."""
        return next((rule.priority for rule in self._rules if rule.matches(model, headers)), None)


def _parse(text: str, number: int) -> ModelRule | HeaderRule:
    """An error counts the rules, and quotes none: a header's pattern may be a secret."""
    if len(text) > MAX_RULE_CHARACTERS or not text.isprintable():
        raise StartupError(f"--priority-rule number {number} must be at most {MAX_RULE_CHARACTERS} printable characters.")
    if not (match := RULE.fullmatch(text)):
        raise StartupError(
            f"--priority-rule number {number} must be model:NAME=PRIORITY or header:NAME:PATTERN=PRIORITY, with an "
            "integer for the priority, like model:background=10."
        )
    if not -(2**31) <= (priority := int(match["priority"])) < 2**31:
        raise StartupError(f"--priority-rule number {number} must have a priority that fits 32 bits.")
    if match["model"]:
        return ModelRule(match["model"], priority)
    return HeaderRule(match["header"].lower().encode(), match["pattern"], priority)


def _refuse_repeats(rules: Iterable[ModelRule | HeaderRule]) -> None:
    numbers: dict[object, int] = {}
    for number, rule in enumerate(rules, start=1):
        if (first := numbers.setdefault(rule._replace(priority=0), number)) != number:
            raise StartupError(f"--priority-rule number {number} would never apply: number {first} matches the same.")
