"""The base body and the base adapter of completions and chat completions, which both answer with `choices`."""

from abc import abstractmethod
from collections import defaultdict
from typing import Any, ClassVar

from headway.api.generation.adapter import Adapter, ServedModel, scheduling_of
from headway.api.generation.answer import TokenAligner
from headway.api.generation.request import Choices, GenerationRequest, Schema
from headway.api.http.schema import Body
from headway.api.http.wire import Json
from headway.api.openai.common import LogprobCount, LogprobStyle, MaxTokens, ResponseFormat, tier_of
from headway.engine.processing.outputs import RequestOutput, RequestSummary, join_choices
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError
from headway.sampling.params import StructuredOutputs

OUTPUTS_IN_A_JOIN = 1024  # keeping an object for each token would slow the garbage collector, which stops every stream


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

    def _constraints(self) -> dict[str, StructuredOutputs | None]:
        constraints = super()._constraints()
        if self.response_format and not (self.response_format.is_any_object and (self.json_schema or self.grammar)):
            constraints["response_format"] = self.response_format.to_structured_outputs()
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                whitespace = self.guided_whitespace_pattern if kind == "json" else None
                constraints[f"guided_{kind}"] = StructuredOutputs(**{kind: value}, whitespace_pattern=whitespace)
        if self.guided_whitespace_pattern is not None and self.guided_json is None:
            raise InvalidRequestError("guided_whitespace_pattern needs guided_json.", "guided_whitespace_pattern")
        return constraints


class ChoicesAdapter(Adapter):
    """Writes the envelope around the choices. A subclass writes the fields inside each."""

    whole_object: ClassVar[str]
    event_object: ClassVar[str]
    no_text: ClassVar[Json]  # the fields of a streamed choice that adds no text

    def __init__(self, body: ChoicesRequest, model: ServedModel, submission: Submission) -> None:
        super().__init__(body, model, submission)
        self._body = body
        self._options = body.stream_options or StreamOptions()
        self._identity = {"id": self.id, "created": self.created, "model": self.model_name}
        self._n, self._choices = submission.params.n, submission.choices
        # Whoever asks for token ids pairs them with the logprobs, and not with the text.
        self._lists_every_token = bool(body.return_token_ids or body.return_tokens_as_token_ids)
        self._aligners: defaultdict[int, TokenAligner] = defaultdict(TokenAligner)
        self._joined: list[RequestOutput] = []
        self._recent: list[RequestOutput] = []
        self._is_open = False
        self._prompt_tokens = self._completion_tokens = 0  # so far

    def add(self, output: RequestOutput) -> None:
        self._recent.append(output)
        if len(self._recent) == OUTPUTS_IN_A_JOIN:
            self._joined += join_choices(self._recent)
            self._recent.clear()

    def whole(self, summary: RequestSummary) -> Json:
        joined = join_choices(self._joined + self._recent)
        self._identity["service_tier"] = tier_of(summary.priority)
        choices = [self._choice(output, self._whole_fields(output)) for output in joined]
        reply = {**self._identity, "object": self.whole_object, "choices": choices, **self._about_prompt(joined[0])}
        return reply | {"usage": _usage(summary), "scheduling": scheduling_of(summary)}

    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        if not self._lists_every_token:
            output = self._aligners[output.index].align(output)
        self._identity["service_tier"] = tier_of(output.priority)
        self._prompt_tokens += len(output.prompt_token_ids) if output.index % self._n == 0 else 0
        events = [] if self._is_open else self._opening_events(output)
        self._completion_tokens += len(output.token_ids)
        fields = self._new_fields(output)
        if fields or output.finish_reason or self._body.return_token_ids:
            events.append(self._event([self._choice(output, self.no_text | fields)]))
        if summary:
            if self._options.include_usage:
                events.append(self._event([]) | {"usage": _usage(summary)})
            events[-1]["scheduling"] = scheduling_of(summary)
        return events

    def _opening_events(self, first: RequestOutput) -> list[Json]:
        """Clients append a choice to their list when they first see it, so they must meet them in order."""
        self._is_open = True
        if not (opening := self._opening()):
            return []
        choices = (
            {"index": index, **opening, "logprobs": None, "finish_reason": None} for index in range(self._choices)
        )
        events = [self._event([choice]) for choice in choices]
        events[0] |= self._about_prompt(first)
        return events

    def _event(self, choices: list[Json]) -> Json:
        event: Json = {**self._identity, "object": self.event_object, "choices": choices}
        if self._options.continuous_usage_stats:
            event["usage"] = _counts(self._prompt_tokens, self._completion_tokens)
        elif self._options.include_usage:
            event["usage"] = None
        return event

    def _choice(self, output: RequestOutput, fields: Json) -> Json:
        choice: Json = {"index": output.index, "logprobs": None, "finish_reason": output.finish_reason}
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice | fields

    def _prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if output.prompt_token_ids and self._body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._style(self._body.prompt_logprobs).as_ranks(output.prompt_logprobs)
        return fields

    def _style(self, alternatives: int | None) -> LogprobStyle:
        return LogprobStyle(self._model.tokenizer, alternatives or 0, bool(self._body.return_tokens_as_token_ids))

    def _about_prompt(self, first: RequestOutput) -> Json:
        """The fields that stand beside the choices."""
        return self._prompt_fields(first)

    @abstractmethod
    def _opening(self) -> Json:
        """The fields with which each streamed choice begins. If there are none, no event opens it."""

    @abstractmethod
    def _whole_fields(self, output: RequestOutput) -> Json: ...

    @abstractmethod
    def _new_fields(self, output: RequestOutput) -> Json:
        """Empty if the output adds nothing to them."""


def _counts(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def _usage(summary: RequestSummary) -> Json:
    details = {"prompt_tokens_details": {"cached_tokens": summary.cached_tokens}}
    return _counts(summary.prompt_tokens, summary.completion_tokens) | details
