"""The body of /v1/responses."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from headway.api.conversation import Conversation
from headway.api.schemas.body import Body, JsonObject, Many, check_plain_json, check_size, must_be
from headway.api.schemas.chat import (
    MAX_MESSAGES,
    ChatContent,
    Content,
    ReasoningEffort,
    role_for_template,
    split_thinking,
    text_of,
)
from headway.api.schemas.generation import GenerationRequest, LogprobCount, MaxTokens
from headway.api.schemas.structure import Off, TextFormat
from headway.api.schemas.tools import Name, NamedResponsesTool, ResponsesTool, ResponsesToolChoice
from headway.errors import InvalidRequestError
from headway.sampling.params import StructuredOutputs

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
    content: ChatContent


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: Name
    arguments: str


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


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


Item = Annotated[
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
Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class TextSettings(Body):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class ReasoningSettings(Body):
    effort: ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None  # a hint: reasoning is sent in full


class ResponsesRequest(GenerationRequest):
    input: Annotated[Items, BeforeValidator(_as_items, json_schema_input_type=str | Items)]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: Many[ResponsesTool] | None = None
    tool_choice: ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: JsonObject | None = None
    include: Many[str] | None = None
    top_logprobs: LogprobCount | None = None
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

    def _structures(self) -> dict[str, StructuredOutputs | None]:
        text_format = self.text and self.text.format
        return super()._structures() | {"text.format": text_format.to_structured_outputs() if text_format else None}


def _messages_of(items: Iterable[Item]) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are items of their own, but one message to a chat template."""
    messages: list[dict[str, Any]] = []

    def assistant_message(without: tuple[str, ...] = ()) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                thoughts = "\n".join(thought.text for thought in item.content or item.summary or ())
                message = assistant_message(without=("reasoning", "content", "tool_calls"))
                message["reasoning"] = message["reasoning_content"] = thoughts
            case MessageItem(role="assistant"):
                message = assistant_message(without=("content",))
                thoughts, message["content"] = split_thinking(item.content)
                if thoughts:
                    message["reasoning"] = message["reasoning_content"] = thoughts
            case MessageItem():
                messages.append({"role": role_for_template(item.role), "content": text_of(item.content)})
            case CallItem():
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                assistant_message().setdefault("tool_calls", []).append(call)
            case ResultItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
    return messages
