"""The body that every protocol's own extends: sampling, priority and structured output, and unknown fields."""

import logging
import re
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator

from headway.api.chat.conversation import OutputConstraint
from headway.api.http.bodies import PRIORITY_HEADER, PRIORITY_IN_A_HEADER
from headway.api.http.schema import Body, ClosedBody, DurationMs, Many, Priority, TokenIds, in_slices, must_be
from headway.engine.config import SchedulingPolicy
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams, StructuredOutputs
from headway.scheduling.targets import SchedulingParams
from headway.sizes import json_size
from headway.turns import in_turns

logger = logging.getLogger(__name__)

TIER_PRIORITIES = {"priority": -10, "fast": -10, "ultrafast": -10, "flex": 10, "default": 0, "scale": 0}
ANY_OBJECT = {"type": "object"}
MAX_FORM_CHARACTERS = 2**20  # above the limit on its grammar, which is known only after slow work
# They pass to `SamplingParams` under the same names.
PLAIN_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop_token_ids", "ignore_eos", "min_tokens", "include_stop_str_in_output", "skip_special_tokens"),
    "truncate_prompt_tokens",
)

ServiceTier = Literal["auto", "on_demand", "default", "flex", "scale", "priority", "fast", "ultrafast"]
Schema = Annotated[dict[str, Any] | str, must_be("a JSON schema, as an object or as text")]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]
Off = Annotated[Literal[False], must_be("false: it is not supported")]


class SchedulingFields(ClosedBody):
    priority: Priority | None = None
    ttft_slo_ms: DurationMs | None = None
    tpot_slo_ms: DurationMs | None = None
    buffer_response: bool | None = None
    max_queue_ms: DurationMs | None = None


class StructuredFields(ClosedBody):
    json_: Annotated[Schema | None, Field(alias="json")] = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_fallback: bool | None = None  # there is nothing to fall back on
    disable_additional_properties: Off | None = None
    structural_tag: Annotated[None, must_be("null: it is not supported")] = None

    def to_structured_outputs(self) -> StructuredOutputs | None:
        schema = ANY_OBJECT if self.json_object and self.json_ is None else self.json_
        whitespace = "" if self.disable_any_whitespace and schema is not None else self.whitespace_pattern
        if all(value is None for value in (schema, self.regex, self.choice, self.grammar, whitespace)):
            return None
        return StructuredOutputs(
            json=schema, regex=self.regex, choice=self.choice, grammar=self.grammar, whitespace_pattern=whitespace
        )


class ScheduledRequest(Body):
    """The fields of every request that the scheduler sees."""

    model: str | None = None
    priority: Priority | None = None
    scheduling_params: SchedulingFields | None = None
    service_tier: ServiceTier | None = None
    cache_salt: str | None = None

    def to_scheduling_params(self) -> SchedulingParams:
        given = self.scheduling_params.model_dump(exclude={"priority"}) if self.scheduling_params else {}
        return SchedulingParams(**given)

    def neutral_values(self) -> dict[str, tuple[object, ...]]:
        """Fields outside its schema that would change the answer, each with the values that ask for nothing."""
        return {}


class GenerationRequest(ScheduledRequest):
    """The fields of all protocols that generate. Their types are checked here, and their ranges by `SamplingParams`."""

    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], WrapValidator(in_slices)] | None = None
    stop: Annotated[str | Many[str], must_be("a string or a list of strings")] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredFields | None = None
    # As llama.cpp's server spells them.
    json_schema: Schema | None = None
    grammar: str | None = None
    grammar_lazy: Off | None = None

    def neutral_values(self) -> dict[str, tuple[object, ...]]:
        sides = {"truncation_side": ("left",)} if self.truncate_prompt_tokens else {}
        return NEUTRAL_VALUES | {"best_of": (1, getattr(self, "n", 1))} | sides

    def to_sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """`defaults` are the model's. The constraint is not in the result, since tools may have a say in it."""
        given = {name: value for name, value in self._sampling_fields().items() if value is not None}
        if "max_tokens" not in given and (limit := self._default_max_tokens(defaults.get("max_tokens"))):
            given["max_tokens"] = max(limit, min(self.min_tokens or 0, 2**62))
        return SamplingParams(**{**defaults, **given})

    @property
    def names_max_tokens(self) -> bool:
        return any(getattr(self, name, None) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"))

    def to_constraint(self) -> OutputConstraint | None:
        return _only_constraint(self._constraints())

    def _default_max_tokens(self, the_models: int | None) -> int | None:
        return the_models

    def _sampling_fields(self) -> dict[str, Any]:
        logit_bias = {_token_id(key): bias for key, bias in in_turns((self.logit_bias or {}).items())}
        plain = {name: getattr(self, name) for name in PLAIN_FIELDS}
        return plain | {"logit_bias": logit_bias, "stop": self.stop or None}

    def _constraints(self) -> dict[str, StructuredOutputs | None]:
        fields = self.structured_outputs
        constraints = {"structured_outputs": fields.to_structured_outputs() if fields else None}
        if self.json_schema or (self.json_schema is not None and not self.grammar):
            constraints["json_schema"] = StructuredOutputs(json=self.json_schema or ANY_OBJECT, strict=False)
        if self.grammar:
            constraints["grammar"] = StructuredOutputs(grammar=self.grammar)
        return constraints


def _only_constraint(forms: dict[str, StructuredOutputs | None]) -> OutputConstraint | None:
    """A client that is meant for several servers may send one form in several spellings."""
    given = [OutputConstraint(param, form) for param, form in forms.items() if form]
    for param, form in given:
        if replace(form, strict=True) != replace(given[0].form, strict=True):
            raise InvalidRequestError(f"Send only one of {given[0].param} and {param}.", param)
        parts = [part for name, part in vars(form).items() if part and name != "strict"]
        if json_size(parts, up_to=MAX_FORM_CHARACTERS) > MAX_FORM_CHARACTERS:
            raise InvalidRequestError(f"{param} may have at most {MAX_FORM_CHARACTERS} characters as JSON.", param)
    return max(given, key=lambda each: each.form.strict, default=None)


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise InvalidRequestError(f"logit_bias has the key {key!r:.40}, which is not a token id.", "logit_bias")
    return int(key)


def claimed_priority(body: ScheduledRequest, header: str | None, policy: SchedulingPolicy) -> int | None:
    """The header wins, so that a gateway can set it. Then come the body's number and its service tier."""
    nested = body.scheduling_params.priority if body.scheduling_params else None
    if None not in (body.priority, nested) and body.priority != nested:
        raise InvalidRequestError(
            f"priority is {body.priority}, but scheduling_params.priority is {nested}. Send only one.", "priority"
        )
    if header is not None:
        if not PRIORITY_IN_A_HEADER.fullmatch(header) or not -(2**31) <= int(header) < 2**31:
            message = f"The {PRIORITY_HEADER} header must be a 32-bit integer, not {header!r:.40}."
            raise InvalidRequestError(message, PRIORITY_HEADER)
        return int(header)
    for explicit in (body.priority, nested):
        if explicit is not None:
            return explicit
    return TIER_PRIORITIES.get(body.service_tier or "") if policy == "priority" else None


# Fields of OpenAI's and vLLM's APIs that some or all routes can't honour, each with the values, besides null, that ask
# for nothing. A route's own schema comes first.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_tokens": (),
    "modalities": (["text"],),
    "moderation": (False,),
    "n": (1,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True, False),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "web_search_options": (),
}
# Hints, and notes for a provider's own records.
WITHOUT_EFFECT = {
    *("max_tool_calls", "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "safety_identifier", "stream_options", "user"),
    *("prediction", "reasoning_effort", "store", "verbosity"),
}
MAX_NAMES_LOGGED = 100
FIELD_NAME = re.compile(r"[^ \-\x80-\U0010ffff]{1,40}")  # any other may be a prompt or a key in the wrong place


class ExtraFields:
    """Checks top-level fields outside the schema. One that would change the answer is refused, never dropped."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def check(self, body: ScheduledRequest) -> None:
        neutral_values = body.neutral_values()
        for name, value in (body.model_extra or {}).items():
            if value is None or name in WITHOUT_EFFECT:
                continue
            if name not in neutral_values:
                self._log_once(ascii(name) if FIELD_NAME.fullmatch(name) else "(a text that is no name)")
            elif value not in neutral_values[name]:
                raise InvalidRequestError(
                    f"{name} = {reprlib.repr(value):.80} is not supported on this route.",
                    name,
                    "unsupported_parameter",
                )

    def _log_once(self, quoted_name: str) -> None:
        if quoted_name not in self._logged and len(self._logged) < MAX_NAMES_LOGGED:
            self._logged.add(quoted_name)
            logger.warning("Ignoring the unknown request field %s", quoted_name)
