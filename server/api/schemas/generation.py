"""What the generation routes share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, WrapValidator

from headway.api.schemas.body import Body, Many, TokenIds, in_slices, must_be
from headway.api.schemas.scheduling import Priority, SchedulingFields, ServiceTier
from headway.api.schemas.structure import (
    ANY_OBJECT,
    Choices,
    Off,
    ResponseFormat,
    Schema,
    Structure,
    StructuredFields,
    the_only,
)
from headway.errors import InvalidRequestError
from headway.sampling.params import MAX_LOGPROBS, SamplingParams, StructuredOutputs
from headway.scheduling.targets import SchedulingParams

MaxTokens = Annotated[int, Field(ge=1, lt=2**63)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# They pass to `SamplingParams` under the same names.
PLAIN_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("stop_token_ids", "ignore_eos", "min_tokens", "include_stop_str_in_output", "skip_special_tokens"),
    "truncate_prompt_tokens",
)


class GenerationRequest(Body):
    """The fields of all three routes."""

    model: str | None = None
    stream: bool | None = None
    priority: Priority | None = None
    scheduling_params: SchedulingFields | None = None
    service_tier: ServiceTier | None = None
    cache_salt: str | None = None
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

    def to_scheduling_params(self) -> SchedulingParams:
        given = self.scheduling_params.model_dump(exclude={"priority"}) if self.scheduling_params else {}
        return SchedulingParams(**given)

    def to_sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """`defaults` are the model's. The structure is not among the parameters, since tools may have a say in it."""
        given = {name: value for name, value in self._sampling_fields().items() if value is not None}
        if "max_tokens" not in given and (limit := self._default_max_tokens(defaults.get("max_tokens"))):
            given["max_tokens"] = max(limit, min(self.min_tokens or 0, 2**62))
        return SamplingParams(**{**defaults, **given})

    @property
    def names_max_tokens(self) -> bool:
        return any(getattr(self, name, None) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"))

    def to_structure(self) -> Structure | None:
        return the_only(self._structures())

    def _default_max_tokens(self, the_models: int | None) -> int | None:
        return the_models

    def _sampling_fields(self) -> dict[str, Any]:
        logit_bias = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        plain = {name: getattr(self, name) for name in PLAIN_FIELDS}
        return plain | {"logit_bias": logit_bias, "stop": self.stop or None}

    def _structures(self) -> dict[str, StructuredOutputs | None]:
        fields = self.structured_outputs
        structures = {"structured_outputs": fields.to_structured_outputs() if fields else None}
        if self.json_schema or (self.json_schema is not None and not self.grammar):
            structures["json_schema"] = StructuredOutputs(json=self.json_schema or ANY_OBJECT, strict=False)
        if self.grammar:
            structures["grammar"] = StructuredOutputs(grammar=self.grammar)
        return structures


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesRequest(GenerationRequest):
    """The fields of the two routes that answer with `choices`."""

    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    prompt_logprobs: LogprobCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def _sampling_fields(self) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs can't be streamed. Use echo with logprobs.", "prompt_logprobs")
        max_tokens = self.max_completion_tokens or self.max_tokens
        own = {"n": self.n, "max_tokens": max_tokens, "prompt_logprobs": self.prompt_logprobs}
        return super()._sampling_fields() | own

    def _structures(self) -> dict[str, StructuredOutputs | None]:
        structures = super()._structures()
        if self.response_format and not (self.response_format.is_any_object and (self.json_schema or self.grammar)):
            structures["response_format"] = self.response_format.to_structured_outputs()
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                whitespace = self.guided_whitespace_pattern if kind == "json" else None
                structures[f"guided_{kind}"] = StructuredOutputs(**{kind: value}, whitespace_pattern=whitespace)
        if self.guided_whitespace_pattern is not None and self.guided_json is None:
            raise InvalidRequestError("guided_whitespace_pattern needs guided_json.", "guided_whitespace_pattern")
        return structures


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise InvalidRequestError(f"logit_bias has the key {key!r:.40}, which is not a token id.", "logit_bias")
    return int(key)
