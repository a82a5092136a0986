"""The bodies of requests. Types are checked here, and ranges by `SamplingParams`. `null` means the default."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from headway.engine.chat import Chat
from headway.engine.submission import Prompt
from headway.errors import InvalidRequestError
from headway.sampling.params import MAX_LOGPROBS, SamplingParams
from headway.scheduling.targets import LONGEST_MS, SchedulingParams

Priority = Annotated[int, Field(ge=-(2**31), lt=2**31, description="Lower goes first.")]
DurationMs = Annotated[float, Field(gt=0, le=LONGEST_MS)]
ServiceTier = Literal["auto", "default", "flex", "scale", "priority", "fast"]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
MaxTokens = Annotated[int, Field(ge=1, lt=2**63)]

MAX_MESSAGES = 20_000


def must_be(wanted: str) -> WrapValidator:
    """One plain message for a union, in place of one for each of its members."""

    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"must be {wanted}") from None

    return WrapValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class SchedulingFields(Body):
    priority: Priority | None = None
    ttft_slo_ms: DurationMs | None = None
    tpot_slo_ms: DurationMs | None = None
    buffer_response: bool | None = None
    max_queue_ms: DurationMs | None = None

    @model_validator(mode="after")
    def _refuse_other_keys(self) -> "SchedulingFields":
        if self.model_extra:
            key = next(iter(self.model_extra))
            raise ValueError(f"unknown key {key!a:.80}; the known keys are: {', '.join(type(self).model_fields)}")
        return self


class PriorityChange(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    priority: Priority


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: Annotated[Literal[False], must_be("false: it is not supported")] | None = None


class GenerationRequest(Body):
    """What the two generation routes share."""

    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: Priority | None = None
    scheduling_params: SchedulingFields | None = None
    service_tier: ServiceTier | None = None
    cache_salt: str | None = None
    n: int | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: Annotated[str | list[str], must_be("a string or a list of strings")] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None

    def to_prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def logprob_count(self) -> int | None:
        raise NotImplementedError

    def to_scheduling_params(self) -> SchedulingParams:
        given = self.scheduling_params.model_dump(exclude={"priority"}) if self.scheduling_params else {}
        return SchedulingParams(**given)

    def to_sampling_params(self) -> SamplingParams:
        given = {name: getattr(self, name, None) for name in SamplingParams.__dataclass_fields__}
        given["max_tokens"] = self.max_completion_tokens or self.max_tokens or self.default_max_tokens
        given["logit_bias"] = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        given["logprobs"] = self.logprob_count()
        given["stop"] = self.stop or None
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})


class CompletionRequest(GenerationRequest):
    default_max_tokens: ClassVar[int | None] = 16

    prompt: Annotated[
        str | TokenIds | list[str] | list[TokenIds], must_be("a string or a list of token ids, or a list of either")
    ]
    logprobs: int | None = None

    def to_prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_list else [prompt]

    def logprob_count(self) -> int | None:
        return self.logprobs


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str | list[TextPart], must_be("a string or a list of text parts")]
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0), must_be("empty: tools are not supported")] | None = None
    function_call: Annotated[None, must_be("null: functions are not supported")] = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    def to_prompts(self) -> list[Prompt]:
        return [Chat([message.for_template() for message in self.messages])]

    def logprob_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise InvalidRequestError(f"logit_bias has the key {key!r:.40}, which is not a token id.", "logit_bias")
    return int(key)
