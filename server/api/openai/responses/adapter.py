"""The adapter of /v1/responses."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

from headway.api.chat.parsing.parts import CallStart, Content, Part, Reasoning
from headway.api.generation.adapter import Adapter, ServedModel, scheduling_of
from headway.api.generation.answer import AnswerReader, TokenAligner, part_text
from headway.api.http.errors import ErrorInfo
from headway.api.http.wire import Json, event
from headway.api.openai import common
from headway.api.openai.responses.output import (
    CALLS,
    RESPONSE_PREFIX,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    Place,
)
from headway.api.openai.responses.request import INCLUDE_REASONING, REPEATED_FIELDS, ResponsesRequest
from headway.engine.processing.outputs import Logprob, RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams

# A failed response has only a few codes, by which a client decides whether to try again.
FAILURE_CODES = {
    "invalid_request_error": "invalid_prompt",
    "rate_limit_error": "rate_limit_exceeded",
    "server_error": "server_error",
}


class ResponsesAdapter(Adapter):
    path = "/v1/responses"
    operation = "create_response"
    body_type = ResponsesRequest
    id_prefix = RESPONSE_PREFIX
    opening_events: ClassVar[tuple[str, ...]] = ("created", "in_progress")  # they come with the first token

    def __init__(self, body: ResponsesRequest, model: ServedModel, submission: Submission) -> None:
        self._check_storage(body)
        conversation, self._toolbox = body.to_conversation(model.engine.inputs.why_no_images)
        self._chat = model.chat_processor(conversation, body.to_constraint())
        super().__init__(body, model, self._chat.applied_to(submission))
        self._settings = _settings_of(body, submission.params)
        self._logprob_style = common.LogprobStyle(model.tokenizer, submission.params.logprobs or 0)
        self._packs_reasoning = INCLUDE_REASONING in (body.include or ())
        self._numbers = itertools.count()
        self._answer: AnswerReader | None = None
        self._items: list[OutputItem] = []
        self._aligner = TokenAligner()

    @property
    def status(self) -> str:
        """Once all outputs are in."""
        return "incomplete" if self._answer and self._answer.finish_reason == "length" else "completed"

    def add(self, output: RequestOutput) -> None:
        self.events(output, None)

    def whole(self, summary: RequestSummary) -> Json:
        return self._response(self.status) | {"usage": self._usage(summary), "scheduling": scheduling_of(summary)}

    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        return [each | {"sequence_number": next(self._numbers)} for each in self._events(output, summary)]

    def error_event(self, failure: ErrorInfo) -> Json:
        """OpenAI's own fields, and the `error` on which its clients raise."""
        body = failure.body()
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def encode(self, content: Json) -> bytes:
        encoded = event(content, name=content["type"])
        if content["type"] != "error":
            return encoded
        # Codex passes over most errors, and waits for the event that ends the response.
        return encoded + self._numbered_event({"type": "response.failed", "response": self._failed(content)})

    def _check_storage(self, body: ResponsesRequest) -> None:
        if param := body.field_that_needs_the_store:
            subject = "An item_reference in input" if param == "input" else param
            raise InvalidRequestError(
                f"{subject} needs the response store, which a server has only with --enable-response-store, and a "
                "batch never. Leave it out, and send the whole conversation as input.",
                param,
                "unsupported_parameter",
            )

    def _events(self, output: RequestOutput, summary: RequestSummary | None) -> Iterator[Json]:
        self._settings["service_tier"] = common.tier_of(output.priority)
        if not self._answer:
            self._answer = AnswerReader(self._chat, output)
            for stage in self.opening_events:
                yield {"type": f"response.{stage}", "response": self._response("in_progress")}
        for part in self._answer.read(self._aligner.align(output)):
            yield from self._place(part, self._answer.logprobs.take(part_text(part)).own)
        if output.finish_reason:
            yield from self._close()
        if summary:
            yield from self._events_at_the_end(summary)

    def _place(self, part: Part, tokens: list[Logprob]) -> Iterator[Json]:
        place, last = Place(self.id, len(self._items)), self._items[-1] if self._items else None
        match part:
            case CallStart(name):
                callee, call_id = self._toolbox.callee(name), self._model.dialect.call_format.new_call_id()
                yield from self._begin(CALLS[callee.kind](place, callee, call_id))
            case Reasoning() if not isinstance(last, OutputReasoning):
                yield from self._begin(OutputReasoning(place, is_packed=self._packs_reasoning))
            case Content() if not isinstance(last, OutputMessage):
                yield from self._begin(OutputMessage(place))
        for delta in () if isinstance(part, CallStart) else self._items[-1].extended(part.text):
            if isinstance(item := self._items[-1], OutputMessage):
                delta["logprobs"] = self._logprob_style.as_entries(tokens)
                item.logprobs += delta["logprobs"]
            yield delta

    def _begin(self, item: OutputItem) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].closed("completed")
        self._items.append(item)
        yield from item.opened()

    def _close(self) -> Iterator[Json]:
        if not self._items:  # clients look for a message, even an empty one
            yield from self._begin(OutputMessage(Place(self.id, 0)))
        yield from self._items[-1].closed(self.status)

    def _events_at_the_end(self, summary: RequestSummary) -> Iterator[Json]:
        yield self._last_event(summary)

    def _last_event(self, summary: RequestSummary) -> Json:
        response = self.whole(summary)
        return {"type": f"response.{self.status}", "response": response, "scheduling": response["scheduling"]}

    def _numbered_event(self, content: Json) -> bytes:
        return self.encode(content | {"sequence_number": next(self._numbers)})

    def _failed(self, error_body: Json) -> Json:
        error = error_body["error"]
        code = error["code"] if error["code"] == "context_length_exceeded" else FAILURE_CODES[error["type"]]
        return self._response("failed") | {"error": {"code": code, "message": error["message"]}}

    def _response(self, status: str) -> Json:
        return self._settings | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.to_json() for item in self._items],
            "usage": None,
        }

    def _usage(self, summary: RequestSummary) -> Json:
        return {
            "input_tokens": summary.prompt_tokens,
            # Clients insist on the second, which is there for billing. Writes to our cache aren't counted.
            "input_tokens_details": {"cached_tokens": summary.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": summary.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens if self._answer else 0},
            "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        }


def _settings_of(body: ResponsesRequest, params: SamplingParams) -> Json:
    """A response repeats what it was asked with."""
    defaults: Json = dict.fromkeys(REPEATED_FIELDS) | {
        "background": False,
        "metadata": {},
        "parallel_tool_calls": True,
        "store": False,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "truncation": "disabled",
    }
    given = body.model_dump(include=REPEATED_FIELDS, by_alias=True, exclude_none=True)
    return defaults | given | {"temperature": params.temperature, "top_p": params.top_p}
