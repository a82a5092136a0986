"""The ways in which model families spell a tool call."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

# Mistral's newer models write `[TOOL_CALLS]name[ARGS]{…}`, some with `[CALL_ID]id` after the name.
ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"


@dataclass(frozen=True)
class CallFormat:
    name: str
    opener: str
    closer: str = ""
    inner_tags: tuple[str, ...] = ()
    arguments_key: str = "arguments"
    separator: str = ""  # between two calls
    is_bare: bool = False  # an answer may start with a call and leave out the opener
    is_list: bool = False  # all calls share one opener and one JSON list
    is_name_first: bool = False  # the name stands before the JSON, not in it
    has_short_ids: bool = False  # nine letters and digits

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(tag for tag in (self.opener, self.closer, *self.inner_tags) if tag)

    def around_calls(self) -> tuple[list[str], list[str]]:
        """What stands before the first call and after the last. Each tag is an item, as it may be a token."""
        return ([self.opener, "["], ["]", self.closer]) if self.is_list else ([], [])

    def around_arguments(self, name: str) -> tuple[list[str], list[str]]:
        """What stands before and after the arguments of one call."""
        if self.is_name_first:
            return [self.opener, name, ARGS], []
        # Escaped, so that no tokenizer takes part of an odd name for a tag.
        quoted = json.dumps(name, ensure_ascii=False).replace("<", r"\u003c").replace("[", r"\u005b")
        head = f'{{"name": {quoted}, "{self.arguments_key}": '
        if self.closer and not self.is_list:
            return [self.opener, "\n" + head], ["}\n", self.closer]
        return [head], ["}"]

    def spell(self, calls: Sequence[tuple[str, str]]) -> str:
        """The text of calls, each given as its name and its arguments."""
        spelled = []
        for name, arguments in calls:
            before, after = self.around_arguments(name)
            spelled.append("".join([*before, arguments, *after]))
        before, after = self.around_calls()
        return "".join([*before, self.separator.join(spelled), *after])


HERMES = CallFormat("hermes", "<tool_call>", "</tool_call>", separator="\n")
# For models that weren't trained on it. They go on to a new line whatever they mean to write there, so a grammar that
# took the new line for the start of another call would never let them end.
HERMES_BACK_TO_BACK = replace(HERMES, separator="")
LLAMA = CallFormat("llama3_json", "<|python_tag|>", arguments_key="parameters", separator="; ", is_bare=True)
MISTRAL = CallFormat(
    "mistral", "[TOOL_CALLS]", inner_tags=(ARGS, CALL_ID), separator=", ", is_list=True, has_short_ids=True
)
MISTRAL_NAME_FIRST = replace(MISTRAL, separator="", is_list=False, is_name_first=True)
PHI = CallFormat("phi4_mini_json", "<|tool_call|>", "<|/tool_call|>", separator=", ", is_bare=True, is_list=True)
# What vLLM's template for Phi-4-mini asks for, under the same parser's name.
FUNCTOOLS = replace(PHI, opener="functools", closer="")

# Those that need no tag come last.
FORMATS = {call_format.name: call_format for call_format in (HERMES, MISTRAL, LLAMA, PHI)}
