"""/v1/responses: its body, the items of a response's output, and its adapter."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from headway.api.chat.conversation import Conversation
from headway.api.chat.parsing.parts import CallStart, Content, Part, Reasoning
from headway.api.generation.adapter import Adapter, ServedModel, new_id, scheduling_of
from headway.api.generation.answer import AnswerReader, TokenAligner, part_text
from headway.api.generation.request import GenerationRequest, Off
from headway.api.http.errors import ErrorInfo
from headway.api.http.schema import Body, JsonObject, Many, check_plain_json, check_size, must_be
from headway.api.http.wire import Deferred, Json, event
from headway.api.openai import common
from headway.engine.processing.outputs import Logprob, RequestOutput, RequestSummary
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams, StructuredOutputs
from headway.turns import in_turns

INCLUDE_LOGPROBS = "message.output_text.logprobs"
# A response repeats them.
REPEATED_FIELDS = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("text", "tool_choice", "tools", "top_logprobs", "truncation"),
}


Stateless = Annotated[None, must_be("null: the server stores nothing, so send the whole conversation as input")]


class MessageItem(Body):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: common.ChatContent


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: common.Name
    arguments: str


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: common.TextContent


class Thought(Body):
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Many[Thought] | None = None
    summary: Many[Thought] | None = None


def _type_of(item: object) -> str | None:
    kind = (item.get("type") or "message") if isinstance(item, dict) else None
    return kind if isinstance(kind, str) else None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        _type_of,
        custom_error_type="item_type",
        custom_error_message="must be a message, function_call, function_call_output or reasoning item",
    ),
]
InputItems = Annotated[list[InputItem], Field(max_length=common.MAX_MESSAGES, fail_fast=True)]


class ResponsesTool(common.Function, common.Typed):
    pass


class NamedResponsesTool(common.FunctionName, common.Typed):
    pass


class TextSettings(Body):
    format: common.TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class ReasoningSettings(Body):
    effort: common.ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None  # a hint: reasoning is sent in full


class ResponsesRequest(GenerationRequest):
    input: Annotated[InputItems, BeforeValidator(_as_items, json_schema_input_type=str | InputItems)]
    instructions: str | None = None
    max_output_tokens: common.MaxTokens | None = None
    tools: Many[ResponsesTool] | None = None
    tool_choice: Annotated[common.ToolMode | NamedResponsesTool, common.TOOL_CHOICES] | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: JsonObject | None = None
    include: Many[str] | None = None
    top_logprobs: common.LogprobCount | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, Any] | None = None
    background: Off | None = None
    store: Off | None = None
    previous_response_id: Stateless = None
    conversation: Stateless = None
    prompt: Stateless = None
    context_management: Annotated[list[Any], Field(max_length=0), must_be("empty: it is not supported")] | None = None

    @field_validator(*REPEATED_FIELDS, mode="before")
    @classmethod
    def _can_be_repeated(cls, value: object) -> object:
        return check_plain_json(check_size(value))

    def to_conversation(self) -> Conversation:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := system + _messages_of(self.input)):
            raise InvalidRequestError("input is empty.", "input")
        choice = self.tool_choice or "auto"
        return Conversation(
            messages=messages,
            tools=[tool.to_tool() for tool in self.tools or ()],
            tool_mode="required" if isinstance(choice, NamedResponsesTool) else choice,
            named_tool=choice.name if isinstance(choice, NamedResponsesTool) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            may_drop_messages=self.truncation == "auto" and self.truncate_prompt_tokens is None,
        )

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields() | {"max_tokens": self.max_output_tokens}
        if self.top_logprobs or INCLUDE_LOGPROBS in (self.include or ()):
            fields["logprobs"] = self.top_logprobs or 0
        return fields

    def _constraints(self) -> dict[str, StructuredOutputs | None]:
        text_format = self.text and self.text.format
        return super()._constraints() | {"text.format": text_format.to_structured_outputs() if text_format else None}


def _messages_of(items: Iterable[InputItem]) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are items of their own, but one message to a chat template."""
    messages: list[dict[str, Any]] = []

    def assistant_message(without: tuple[str, ...] = ()) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in in_turns(items):
        match item:
            case ReasoningItem():
                thoughts = "\n".join(thought.text for thought in item.content or item.summary or ())
                message = assistant_message(without=("reasoning", "content", "tool_calls"))
                message["reasoning"] = message["reasoning_content"] = thoughts
            case MessageItem(role="assistant"):
                message = assistant_message(without=("content",))
                thoughts, message["content"] = common.split_thinking(item.content)
                if thoughts:
                    message["reasoning"] = message["reasoning_content"] = thoughts
            case MessageItem():
                messages.append({"role": common.role_for_template(item.role), "content": common.text_of(item.content)})
            case CallItem():
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                assistant_message().setdefault("tool_calls", []).append(call)
            case ResultItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": common.text_of(item.output)})
    return messages


class OutputItem(ABC):
    """An item of a response's output, with the events that build it up in a client."""

    def __init__(self, id_prefix: str, index: int) -> None:
        self._id = new_id(id_prefix)
        self._index = index
        self._place = {"item_id": self._id, "output_index": index}
        self._pieces: list[str] = []
        self._status = "in_progress"

    def opened(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.to_json()}

    def extended(self, text: str) -> Json:
        self._pieces.append(text)
        return self._event("delta", delta=text)

    def closed(self, status: str) -> Iterator[Json]:
        self._status = status
        yield from self._closing_events()
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.to_json()}

    def to_json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._fields()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def _event(self, stage: str, **fields: object) -> Json: ...

    @abstractmethod
    def _closing_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _fields(self) -> Json: ...


class OutputCall(OutputItem):
    def __init__(self, index: int, name: str, call_id: str) -> None:
        super().__init__("fc_", index)
        self._name = name
        self._call_id = call_id

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.function_call_arguments.{stage}", **self._place, **fields}

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("done", name=self._name, arguments=self._text)

    def _fields(self) -> Json:
        return {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": self._text}


class OutputText(OutputItem):
    """An item that has one content part."""

    part_type: str

    def opened(self) -> Iterator[Json]:
        yield from super().opened()
        yield self._part_event("added")

    def _event(self, stage: str, **fields: object) -> Json:
        return {"type": f"response.{self.part_type}.{stage}", **self._place, "content_index": 0, **fields}

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("done", text=self._text)
        yield self._part_event("done")

    def _part_event(self, stage: str) -> Json:
        return {"type": f"response.content_part.{stage}", **self._place, "content_index": 0, "part": self._part()}

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _content(self) -> list[Json]:
        return [] if self._status == "in_progress" else [self._part()]


class OutputReasoning(OutputText):
    part_type = "reasoning_text"

    def __init__(self, index: int) -> None:
        super().__init__("rs_", index)

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class OutputMessage(OutputText):
    part_type = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__("msg_", index)
        self.logprobs: list[Deferred] = []

    def _event(self, stage: str, **fields: object) -> Json:
        return super()._event(stage, **fields, logprobs=self.logprobs if stage == "done" else [])

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self.logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}


class ResponsesAdapter(Adapter):
    path = "/v1/responses"
    operation = "create_response"
    body_type = ResponsesRequest
    id_prefix = "resp_"

    def __init__(self, body: ResponsesRequest, model: ServedModel, submission: Submission) -> None:
        self._chat = model.chat_processor(body.to_conversation(), body.to_constraint())
        super().__init__(body, model, self._chat.applied_to(submission))
        self._settings = _settings_of(body, submission.params)
        self._logprob_style = common.LogprobStyle(model.tokenizer, submission.params.logprobs or 0)
        self._numbers = itertools.count()
        self._answer: AnswerReader | None = None
        self._items: list[OutputItem] = []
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

    def error_event(self, failure: ErrorInfo) -> Json:
        """OpenAI's own fields, and the `error` on which its clients raise."""
        body = failure.body()
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def encode(self, content: Json) -> bytes:
        return event(content, name=content["type"])

    def _events(self, output: RequestOutput, summary: RequestSummary | None) -> Iterator[Json]:
        self._settings["service_tier"] = common.tier_of(output.priority)
        if not self._answer:
            self._answer = AnswerReader(self._chat, output)
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": self._response("in_progress")}
        self._unplaced_tokens += len(output.token_ids)
        for part in self._answer.read(self._aligner.align(output)):
            yield from self._place(part, self._answer.logprobs.take(part_text(part)).own)
        if summary:
            yield from self._conclude(summary)

    def _place(self, part: Part, tokens: list[Logprob]) -> Iterator[Json]:
        index, last = len(self._items), self._items[-1] if self._items else None
        match part:
            case CallStart(name):
                yield from self._begin(OutputCall(index, name, self._model.dialect.call_format.new_call_id()))
            case Reasoning() if not isinstance(last, OutputReasoning):
                yield from self._begin(OutputReasoning(index))
            case Content() if not isinstance(last, OutputMessage):
                yield from self._begin(OutputMessage(index))
        self._reasoning_tokens += self._unplaced_tokens if isinstance(part, Reasoning) else 0
        self._unplaced_tokens = 0
        if not isinstance(part, CallStart):
            delta = self._items[-1].extended(part.text)
            if isinstance(item := self._items[-1], OutputMessage):
                delta["logprobs"] = self._logprob_style.as_entries(tokens)
                item.logprobs += delta["logprobs"]
            yield delta

    def _begin(self, item: OutputItem) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].closed("completed")
        self._items.append(item)
        yield from item.opened()

    def _conclude(self, summary: RequestSummary) -> Iterator[Json]:
        status = "incomplete" if self._answer and self._answer.finish_reason == "length" else "completed"
        if not self._items:  # clients look for a message, even an empty one
            yield from self._begin(OutputMessage(0))
        yield from self._items[-1].closed(status)
        scheduling = {"scheduling": scheduling_of(summary)}
        response = self._response(status) | {"usage": self._usage(summary)} | scheduling
        yield {"type": f"response.{status}", "response": response} | scheduling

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
