"""Reads command lines that were written for vLLM."""

import json
import re
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand, TyperOption

from headway.cli.values import JSON_FLAGS, json_object_of, parse_json_object
from headway.cli.vllm_flags import ADVICE, ALIASES, FixedFlag, is_fixed, is_fixed_switch
from headway.errors import StartupError

FLAG = re.compile(r"-(?![\d.]|$)")  # not a negative number, nor a lone dash


@dataclass
class Findings:
    """What a command line holds besides the words that typer gets. It is judged together with the config file."""

    refusals: list[str] = field(default_factory=list)
    fixed_flags: list[FixedFlag] = field(default_factory=list)
    model_follows: str | None = None  # the flag whose second value was taken for the model


def findings_of(ctx: Any) -> Findings:
    findings: Findings = ctx.meta.setdefault(__name__, Findings())
    return findings


class VllmSyntaxCommand(TyperCommand):
    """Takes `--max_model_len`, `--api-key a b` and `--flag.key value`, and reads on past what it must refuse."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        by_name = {name: option for option in options for name in option.opts + option.secondary_opts}
        return super().parse_args(ctx, _Respeller(ctx, by_name).respell(args))


@dataclass
class _Flag:
    name: str  # as we spell it
    spelling: str
    value: str | None = None
    trailing: list[str] = field(default_factory=list)  # the bare words after it and its value


class _Respeller:
    """Turns vLLM's command line into typer's. What has no place there goes into the context's `Findings`."""

    def __init__(self, ctx: Any, options: dict[str, TyperOption]) -> None:
        self._ctx = ctx
        self._options = options
        self._findings = findings_of(ctx)

    def respell(self, args: list[str]) -> list[str]:
        leading, flags, rest = self._split(args)
        models = leading + [flag.value for flag in flags if flag.name == "--model" and flag.value is not None]
        words = list(leading)
        for flag in flags:
            if flag.name in self._options or is_fixed(flag.name.removeprefix("--")):
                words += self._words_for(flag) + self._trailing_words(flag, models)
            else:
                self._refuse(_no_such_flag(flag.name, list(self._options)))
        return words + rest

    def _split(self, args: list[str]) -> tuple[list[str], list[_Flag], list[str]]:
        """The words before the first flag, the flags, and everything from `--` on."""
        leading: list[str] = []
        flags: list[_Flag] = []
        dotted: defaultdict[str, dict[str, str]] = defaultdict(dict)
        rest = deque(args)
        while rest and rest[0] != "--":
            word = rest.popleft()
            if not FLAG.match(word):
                (flags[-1].trailing if flags else leading).append(word)
                continue
            typed, equals, value = word.partition("=")
            stem, _, key = typed.partition(".")
            spelling = stem.replace("_", "-")
            flag = _Flag(ALIASES.get(spelling, spelling), spelling, value if equals else None)
            if key and flag.name in self._options and flag.name.removeprefix("--") not in JSON_FLAGS:
                flag.name += f".{key}"  # and so is unknown
            if not equals and rest and self._takes(flag.name, rest[0]):
                flag.value = rest.popleft()
            if key and flag.value is not None:  # the last of these flags has all their keys, and is the one that counts
                dotted[flag.name][key] = flag.value
                flag.value = json_object_of(dotted[flag.name])
            elif flag.name.removeprefix("--") in JSON_FLAGS and flag.value:
                with suppress(StartupError):  # it is reported with the other values
                    whole = parse_json_object(flag.name, flag.value)
                    dotted[flag.name] |= {name: json.dumps(each) for name, each in whole.items()}
                    flag.value = json_object_of(dotted[flag.name])
            flags.append(flag)
        return leading, flags, list(rest)

    def _takes(self, name: str, next_word: str) -> bool:
        if option := self._options.get(name):
            return not option.is_flag
        if is_fixed_switch(name.removeprefix("--")):
            return next_word.lower() in ("true", "false")  # as older releases of vLLM allow
        return not FLAG.match(next_word)

    def _words_for(self, flag: _Flag) -> list[str]:
        if not (option := self._options.get(flag.name)):
            name = flag.name.removeprefix("--")
            value = "true" if flag.value is None and is_fixed_switch(name) else flag.value or ""
            self._findings.fixed_flags.append(FixedFlag(name, value, flag.spelling))
            return []
        if flag.value is None:
            return [flag.name]
        if option.is_flag:
            return [f"{flag.name}={flag.value}"]
        try:
            option.process_value(self._ctx, [flag.value] if option.multiple else flag.value)
        except BadParameter as error:
            self._refuse(f"Invalid value for {flag.spelling!r}: {reason_of(error)}.")
            return []
        return [flag.name, flag.value]

    def _trailing_words(self, flag: _Flag, models: list[str]) -> list[str]:
        """A bare word after a flag's value is the model, unless that is named already. Then it is one more value."""
        option, words = self._options.get(flag.name), []
        may_repeat = bool(option and option.multiple)
        for word in flag.trailing:
            if not models or word in models or flag.value is None or flag.name == "--model":
                words.append(word)
                if may_repeat and not models:
                    self._findings.model_follows = flag.name
            elif may_repeat:
                words += [flag.name, word]
            else:
                self._refuse(f"{flag.spelling} takes one value, and the model is already named.")
        return words

    def _refuse(self, reason: str) -> None:
        self._findings.refusals.append(reason)


def reason_of(error: BadParameter) -> str:
    """typer's complaint about a value, fit for the end of a sentence."""
    return " ".join(error.message.split()).removeprefix("Value error, ").rstrip(".")


def _no_such_flag(name: str, known: list[str]) -> str:
    # vLLM takes abbreviations. The high cutoff keeps its own flags from passing for our mistyped ones.
    guesses = [flag for flag in known if flag.startswith(name)] or get_close_matches(name, known, n=2, cutoff=0.8)
    suggestion = f"Did you mean {' or '.join(guesses[:3])}?" if guesses else ""
    return f"No such option: {name!r}. {ADVICE.get(name.removeprefix('--'), suggestion)}".rstrip()
