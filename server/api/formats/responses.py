"""The replies of /v1/responses."""

import itertools
from collections.abc import Iterator

from headway.api.conversation import Turn
from headway.api.errors import Failure
from headway.api.formats.alignment import TokenAligner
from headway.api.formats.answer import Answer, text_of
from headway.api.formats.base import ReplyFormat, scheduling_of
from headway.api.formats.items import CallItem, Item, MessageItem, ReasoningItem
from headway.api.formats.logprobs import LogprobStyle
from headway.api.model import ServedModel
from headway.api.parsing.parts import CallStart, Content, Part, Reasoning
from headway.api.priority import tier_of
from headway.api.schemas.responses import REPEATED_FIELDS, ResponsesRequest
from headway.api.wire import Json, event
from headway.engine.processing.outputs import Logprob, RequestOutput, RequestSummary
from headway.sampling.params import SamplingParams


class ResponsesFormat(ReplyFormat):
    def __init__(self, body: ResponsesRequest, params: SamplingParams, model: ServedModel, turn: Turn) -> None:
        super().__init__("resp_")
        self._model = model
        self._turn = turn
        self._settings = _settings_of(body, params)
        self._logprob_style = LogprobStyle(model.tokenizer, params.logprobs or 0)
        self._numbers = itertools.count()
        self._answer: Answer | None = None
        self._items: list[Item] = []
        self._aligner = TokenAligner()
        self._unplaced_tokens = 0  # whose text the parser still holds
        self._reasoning_tokens = 0

    def add(self, output: RequestOutput) -> None:
        self.events(output, None)

    def whole(self, summary: RequestSummary) -> Json:
        *_, last = self._conclude(summary)
        response: Json = last["response"]
        return response

    def events(self, output: RequestOutput, summary: RequestSummary | None) -> list[Json]:
        return [each | {"sequence_number": next(self._numbers)} for each in self._events(output, summary)]

    def error_event(self, failure: Failure) -> Json:
        """OpenAI's own fields, and the `error` on which its clients raise."""
        body = failure.body()
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def encode(self, content: Json) -> bytes:
        return event(content, name=content["type"])

    def _events(self, output: RequestOutput, summary: RequestSummary | None) -> Iterator[Json]:
        self._settings["service_tier"] = tier_of(output.priority)
        if not self._answer:
            self._answer = Answer(self._turn, output)
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": self._response("in_progress")}
        self._unplaced_tokens += len(output.token_ids)
        for part in self._answer.read(self._aligner.align(output)):
            yield from self._place(part, self._answer.logprobs.take(text_of(part)).own)
        if summary:
            yield from self._conclude(summary)

    def _place(self, part: Part, tokens: list[Logprob]) -> Iterator[Json]:
        index, last = len(self._items), self._items[-1] if self._items else None
        match part:
            case CallStart(name):
                yield from self._begin(CallItem(index, name, self._model.dialect.new_call_id()))
            case Reasoning() if not isinstance(last, ReasoningItem):
                yield from self._begin(ReasoningItem(index))
            case Content() if not isinstance(last, MessageItem):
                yield from self._begin(MessageItem(index))
        self._reasoning_tokens += self._unplaced_tokens if isinstance(part, Reasoning) else 0
        self._unplaced_tokens = 0
        if not isinstance(part, CallStart):
            delta = self._items[-1].extended(part.text)
            if isinstance(item := self._items[-1], MessageItem):
                delta["logprobs"] = self._logprob_style.as_entries(tokens)
                item.logprobs += delta["logprobs"]
            yield delta

    def _begin(self, item: Item) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].closed("completed")
        self._items.append(item)
        yield from item.opened()

    def _conclude(self, summary: RequestSummary) -> Iterator[Json]:
        status = "incomplete" if self._answer and self._answer.finish_reason == "length" else "completed"
        if not self._items:  # clients look for a message, even an empty one
            yield from self._begin(MessageItem(0))
        yield from self._items[-1].closed(status)
        scheduling = {"scheduling": scheduling_of(summary)}
        response = self._response(status) | {"usage": self._usage(summary)} | scheduling
        yield {"type": f"response.{status}", "response": response} | scheduling

    def _response(self, status: str) -> Json:
        return self._settings | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self._model.name,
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
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": summary.prompt_tokens + summary.completion_tokens,
        }


def _settings_of(body: ResponsesRequest, params: SamplingParams) -> Json:
    """A response repeats what it was asked with."""
    defaults: Json = dict.fromkeys(REPEATED_FIELDS) | {
        "metadata": {},
        "parallel_tool_calls": True,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "truncation": "disabled",
    }
    given = body.model_dump(include=REPEATED_FIELDS, by_alias=True, exclude_none=True)
    stateless = {"store": False, "previous_response_id": None, "background": False}
    return defaults | given | stateless | {"temperature": params.temperature, "top_p": params.top_p}
