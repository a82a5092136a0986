"""vLLM's flags for things that Headway does in only one way. Each is accepted if it asks for that way.

Names are long ones, without the dashes in front. docs/migrating.md lists them all.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headway.engine.config import DEFAULT_MODEL
from headway.sampling.params import MAX_LOGPROBS

ALWAYS_ON = (
    *("async-scheduling", "disable-cascade-attn", "disable-custom-all-reduce", "disable-hybrid-kv-cache-manager"),
    *("disable-log-stats", "disable-mm-preprocessor-cache", "enable-chunked-prefill", "enable-prompt-tokens-details"),
    *("enable-reasoning", "enable-request-id-headers", "enable-tokenizer-info-endpoint"),
    *("exclude-tools-when-tool-choice-none", "language-model-only", "skip-mm-profiling", "use-v2-block-manager"),
)
ALWAYS_OFF = (
    *("allow-credentials", "calculate-kv-scales", "disable-frontend-multiprocessing", "disable-sliding-window"),
    *("enable-expert-parallel", "enable-force-include-usage", "enable-log-outputs", "enable-lora"),
    *("enable-prompt-embeds", "enable-server-load-tracking", "enable-sleep-mode", "enable-ssl-refresh"),
    *("return-tokens-as-token-ids", "skip-tokenizer-init", "trust-request-chat-template", "use-tqdm-on-load"),
)
# Config files spell out these defaults of vLLM's. They leave the choice to it, and so ask for nothing.
HARMLESS_WHEN_OFF = (
    *("disable-cascade-attn", "disable-custom-all-reduce", "disable-hybrid-kv-cache-manager", "disable-log-stats"),
    *("disable-mm-preprocessor-cache", "language-model-only", "skip-mm-profiling"),
)
FIXED_VALUES = {
    "allowed-headers": ('["*"]', "*"),
    "allowed-methods": ('["*"]', "*"),
    "api-server-count": ("1",),
    "chat-template-content-format": ("auto", "string"),
    "config-format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu-offload-gb": ("0",),
    "data-parallel-size": ("1",),
    "data-parallel-size-local": ("1",),
    "decode-context-parallel-size": ("1",),
    "distributed-executor-backend": ("mp", "uni"),
    "guided-decoding-backend": ("auto", "guidance"),
    "kv-cache-dtype": ("auto",),
    "log-level": ("INFO",),
    "logprobs-mode": ("raw_logprobs",),
    "long-prefill-token-threshold": ("0",),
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
    "runner": ("auto", "generate"),
    "stream-interval": ("1",),
    "structured-outputs-config": ('{"backend": "auto"}', '{"backend": "guidance"}'),
    "task": ("auto", "generate"),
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
}
ADVICE = {
    "data-parallel-size": "For several engines, use --replicas.",
    "default-chat-template-kwargs": "Send chat_template_kwargs in each request instead.",
    "hf-token": "Set HF_TOKEN instead.",
    "speculative-config": "For n-gram drafts, use --speculative-ngram.",
}
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

Params = Mapping[str, Any]  # the command's own settings


@dataclass(frozen=True)
class _Condition:
    wanted: str
    holds: Callable[[str, Params], bool]


def _is_the_model(text: str, params: Params) -> bool:
    return text.rstrip("/") == str(params["model"] or params["model_flag"] or DEFAULT_MODEL).rstrip("/")


def _allows_no_media(text: str, _: Params) -> bool:
    limits = _meaning(text)
    if isinstance(limits, dict):
        return all(count == 0 for count in limits.values())
    return bool(re.fullmatch(r"\w+=0(,\w+=0)*", text))


SAME_REVISION = _Condition("the model's revision", lambda text, params: text == (params["revision"] or "main"))
CONDITIONS = {
    "code-revision": SAME_REVISION,
    "limit-mm-per-prompt": _Condition("limits of 0", _allows_no_media),
    "max-log-len": _Condition("a whole number", lambda text, _: text.isdigit()),  # the log holds no prompts
    "tokenizer": _Condition("the model's own name", _is_the_model),
    "tokenizer-revision": SAME_REVISION,
}


def is_fixed_switch(name: str) -> bool:
    return name.removeprefix("no-") in (*ALWAYS_ON, *ALWAYS_OFF)


def is_fixed(name: str) -> bool:
    return is_fixed_switch(name) or name in FIXED_VALUES or name in CONDITIONS


@dataclass(frozen=True)
class FixedFlag:
    """One of these flags, as a command line or a config file gives it."""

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
