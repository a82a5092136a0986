"""Reads command lines that were written for vLLM: its spellings, and its flags for what Headway does in only one way.

Such a fixed flag is accepted if it asks for that way. docs/migrating.md lists them all. The tables here have their long
names, without the dashes in front.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand, TyperOption

from headway.cli.values import JSON_FLAGS, json_object_of, parse_json_object
from headway.engine.config import DEFAULT_MODEL
from headway.errors import StartupError
from headway.sampling.params import MAX_LOGPROBS

ALWAYS_ON = (
    *("async-scheduling", "disable-cascade-attn", "disable-custom-all-reduce", "disable-hybrid-kv-cache-manager"),
    *("disable-log-stats", "disable-mm-preprocessor-cache", "enable-chunked-prefill", "enable-prompt-tokens-details"),
    *("enable-reasoning", "enable-request-id-headers", "enable-tokenizer-info-endpoint"),
    *("exclude-tools-when-tool-choice-none", "skip-mm-profiling", "use-v2-block-manager"),
    "calculate-kv-scales",
)
ALWAYS_OFF = (
    *("allow-credentials", "disable-frontend-multiprocessing", "disable-sliding-window"),
    *("enable-expert-parallel", "enable-force-include-usage", "enable-log-outputs"),
    *("enable-prompt-embeds", "enable-server-load-tracking", "enable-sleep-mode", "enable-ssl-refresh"),
    *("return-tokens-as-token-ids", "skip-tokenizer-init", "trust-request-chat-template", "use-tqdm-on-load"),
)
# Config files spell out these defaults of vLLM's. They leave the choice to it, and so ask for nothing.
HARMLESS_WHEN_OFF = (
    *("disable-cascade-attn", "disable-custom-all-reduce", "disable-hybrid-kv-cache-manager", "disable-log-stats"),
    *("disable-mm-preprocessor-cache", "skip-mm-profiling", "calculate-kv-scales"),
)
FIXED_VALUES = {
    "allowed-headers": ('["*"]', "*"),
    "allowed-methods": ('["*"]', "*"),
    "api-server-count": ("1",),
    "chat-template-content-format": ("auto", "string"),
    "config-format": ("auto", "hf"),
    "cpu-offload-gb": ("0",),
    "data-parallel-size": ("1",),
    "data-parallel-size-local": ("1",),
    "decode-context-parallel-size": ("1",),
    "distributed-executor-backend": ("mp", "uni"),
    "guided-decoding-backend": ("auto", "guidance"),
    "log-level": ("INFO",),
    "lora-dtype": ("auto",),
    "logprobs-mode": ("raw_logprobs",),
    "long-prefill-token-threshold": ("0",),
    "mamba-cache-dtype": ("auto", "float32"),
    "mamba-cache-mode": ("align",),
    "mamba-ssm-cache-dtype": ("auto", "float32"),
    "max-logprobs": (str(MAX_LOGPROBS),),
    "mm-processor-cache-gb": ("0",),
    "model-impl": ("auto",),
    "nnodes": ("1",),
    "node-rank": ("0",),
    "num-scheduler-steps": ("1",),
    "performance-mode": ("balanced",),
    "pipeline-parallel-size": ("1",),
    "prefill-context-parallel-size": ("1",),
    "response-role": ("assistant",),
    "stream-interval": ("1",),
    "structured-outputs-config": ('{"backend": "auto"}', '{"backend": "guidance"}'),
    "tokenizer-mode": ("auto", "hf"),
}
# vLLM's other spellings, for these flags and for ours.
ALIASES = {
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-ep": "--enable-expert-parallel",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-sc": "--speculative-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--no-disable-log-requests": "--enable-log-requests",
    "--override-pooler-config": "--pooler-config",
}
# Switches of ours that take true or false, as the fixed ones do. Each has its opposite.
SWITCHES_WITH_VALUES = {
    "--language-model-only": "--no-language-model-only",
    "--no-language-model-only": "--language-model-only",
}
ADVICE = {
    "allowed-local-media-path": "Send a local file as a data: URL.",
    "collect-detailed-traces": "--otlp-traces-endpoint alone gives a span for each phase of a request.",
    "data-parallel-size": "For several engines, use --replicas.",
    "default-chat-template-kwargs": "Send chat_template_kwargs in each request instead.",
    "hf-config-path": "A GGUF's own config is used.",
    "hf-token": "Set HF_TOKEN instead.",
    "num-speculative-tokens": "Use --spec-tokens.",
    "speculative-model": "Use --spec-model.",
}
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

Params = Mapping[str, Any]  # the command's own settings

FLAG = re.compile(r"-(?![\d.]|$)")  # not a negative number, nor a lone dash


@dataclass(frozen=True)
class _Condition:
    wanted: str
    holds: Callable[[str, Params], bool]


def _is_the_tokenizers_revision(text: str, params: Params) -> bool:
    model = str(params["model"] or params["model_flag"] or DEFAULT_MODEL).rstrip("/")
    is_the_models = (params["tokenizer"] or model).rstrip("/") == model
    return text == ((is_the_models and params["revision"]) or "main")


CONDITIONS = {
    "code-revision": _Condition("the model's revision", lambda text, params: text == (params["revision"] or "main")),
    "max-cpu-loras": _Condition("a whole number", lambda text, _: text.isdigit()),  # the host keeps them all
    "max-log-len": _Condition("a whole number", lambda text, _: text.isdigit()),  # the log holds no prompts
    "tokenizer-revision": _Condition("the model's revision (main for another's)", _is_the_tokenizers_revision),
}


def is_fixed_switch(name: str) -> bool:
    return name.removeprefix("no-") in (*ALWAYS_ON, *ALWAYS_OFF)


def is_fixed(name: str) -> bool:
    return is_fixed_switch(name) or name in FIXED_VALUES or name in CONDITIONS


@dataclass(frozen=True)
class FixedFlag:
    """A flag of vLLM's for something that Headway does in one way, as a command line or a config file gives it."""

    name: str
    value: str
    spelling: str
    place: str | None = None  # in a config file

    def objection(self, params: Params) -> str | None:
        """Why it can't be accepted, if so. It never quotes the value, which may be a secret in the wrong place."""
        if not (reason := self._switch_objection() if is_fixed_switch(self.name) else self._value_objection(params)):
            return None
        sentences = [f"{self.place}:" if self.place else None, reason, ADVICE.get(self.name)]
        return " ".join(filter(None, sentences))

    def _switch_objection(self) -> str | None:
        if (given := BOOLEANS.get(self.value.lower())) is None:
            return f"{self.spelling!r} must be true or false."
        name = self.name.removeprefix("no-")
        is_on = given == (name == self.name)
        if is_on == (name in ALWAYS_ON) or name in HARMLESS_WHEN_OFF:
            return None
        return f"Headway lacks {self.spelling!r}." if is_on else f"Headway can't turn that off: {self.spelling!r}."

    def _value_objection(self, params: Params) -> str | None:
        if condition := CONDITIONS.get(self.name):
            wanted, holds = condition.wanted, condition.holds(self.value, params)
        else:
            accepted = FIXED_VALUES[self.name]
            wanted, holds = " or ".join(accepted), _meaning(self.value) in map(_meaning, accepted)
        return None if holds else f"Headway takes only {wanted} for {self.spelling!r}."


def _meaning(text: str) -> object:
    """Makes 0.0 the same as 0, and the spaces in JSON of no account."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.lower()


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
    """A command that takes `--max_model_len`, `--api-key a b` and `--flag.key value`, and reads on past a bad flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        by_name = {name: option for option in options for name in option.opts + option.secondary_opts}
        return super().parse_args(ctx, _Respeller(ctx, by_name).respell(args))


@dataclass
class _TypedFlag:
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

    def _split(self, args: list[str]) -> tuple[list[str], list[_TypedFlag], list[str]]:
        """The words before the first flag, the flags, and everything from `--` on."""
        leading: list[str] = []
        flags: list[_TypedFlag] = []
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
            flag = _TypedFlag(ALIASES.get(spelling, spelling), spelling, value if equals else None)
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
        if name in SWITCHES_WITH_VALUES or is_fixed_switch(name.removeprefix("--")):
            return next_word.lower() in ("true", "false")  # as older releases of vLLM allow
        if option := self._options.get(name):
            return not option.is_flag
        return not FLAG.match(next_word)

    def _words_for(self, flag: _TypedFlag) -> list[str]:
        if not (option := self._options.get(flag.name)):
            name = flag.name.removeprefix("--")
            value = "true" if flag.value is None and is_fixed_switch(name) else flag.value or ""
            self._findings.fixed_flags.append(FixedFlag(name, value, flag.spelling))
            return []
        if flag.value is None:
            return [flag.name]
        if flag.name in SWITCHES_WITH_VALUES and flag.value.lower() in BOOLEANS:
            return [flag.name if BOOLEANS[flag.value.lower()] else SWITCHES_WITH_VALUES[flag.name]]
        if option.is_flag:
            return [f"{flag.name}={flag.value}"]
        try:
            option.process_value(self._ctx, [flag.value] if option.multiple else flag.value)
        except BadParameter as error:
            self._refuse(f"Invalid value for {flag.spelling!r}: {reason_of(error)}.")
            return []
        return [flag.name, flag.value]

    def _trailing_words(self, flag: _TypedFlag, models: list[str]) -> list[str]:
        """A bare word after a flag's value is the model, unless that is named already. Then it is one more value."""
        option, words = self._options.get(flag.name), []
        may_repeat = bool(option and option.multiple)
        for word in flag.trailing:
            repeats_model = word in models and flag.name != "--served-model-name"  # which often lists the model's own
            if not models or repeats_model or flag.value is None or flag.name == "--model":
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
