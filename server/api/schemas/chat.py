"""The body of /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from headway.api.conversation import Conversation
from headway.api.schemas.body import Body, JsonObject, Many, must_be
from headway.api.schemas.generation import ChoicesRequest, LogprobCount
from headway.api.schemas.tools import ChatTool, ChatToolChoice, FunctionName, NamedChatTool, Tools, Typed
from headway.errors import InvalidRequestError

MAX_MESSAGES = 20_000

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default", "auto"]


class TextPart(Body):
    type: Literal["text", "input_text", "output_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: Annotated[str, Field(alias="refusal")]


class ThinkingPart(Body):
    """Reasoning that a client sends back among the content, as Mistral's and Anthropic's APIs have it."""

    type: Literal["thinking", "redacted_thinking", "reasoning", "reasoning_text"]
    thinking: str | Many[TextPart] | None = None
    reasoning: str | None = None
    text: str | None = None


ONLY_TEXT = must_be("a string or a list of text parts: images and audio are not supported")
Content = Annotated[str | Many[TextPart | RefusalPart], ONLY_TEXT]
ChatContent = Annotated[str | Many[TextPart | RefusalPart | ThinkingPart], ONLY_TEXT]


def text_of(content: str | Sequence[TextPart | RefusalPart | ThinkingPart] | None) -> str:
    return content if isinstance(content, str) else "\n".join(map(_text_of_part, content or ()))


def _text_of_part(part: TextPart | RefusalPart | ThinkingPart) -> str:
    return text_of(part.thinking or part.reasoning or part.text) if isinstance(part, ThinkingPart) else part.text


def split_thinking(content: str | Sequence[TextPart | RefusalPart | ThinkingPart] | None) -> tuple[str, str]:
    """An assistant's reasoning, and its answer."""
    if isinstance(content, str | None):
        return "", content or ""
    thinking = [part for part in content if isinstance(part, ThinkingPart)]
    return text_of(thinking), text_of([part for part in content if not isinstance(part, ThinkingPart)])


def role_for_template(role: str) -> str:
    return "system" if role == "developer" else role


class CalledFunction(FunctionName):
    arguments: str | None = None


class ToolCall(Typed):
    id: str | None = None
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id, "function": {"name": self.function.name, "arguments": self.function.arguments}}


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: ChatContent | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: Any = None  # some clients keep other things than text here
    reasoning_content: Any = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Annotated[None, must_be("null: use tool_calls")] = None

    @model_validator(mode="after")
    def _check_against_role(self) -> "ChatMessage":
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message may have tool_calls")
        return self

    def for_template(self) -> dict[str, Any]:
        thinking, content = split_thinking(self.content) if self.role == "assistant" else ("", text_of(self.content))
        # Clients that set several of these repeat one text in them.
        reasoning = max(
            (text for text in (thinking, self.reasoning, self.reasoning_content) if isinstance(text, str)), key=len
        )
        optional = {
            "name": self.name,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        texts = dict.fromkeys(filter(None, (content, self.refusal)))
        message = {"role": role_for_template(self.role), "content": "\n".join(texts)}
        return message | {key: value for key, value in optional.items() if value}


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatFields(Body):
    """All besides the messages that decides a chat's prompt."""

    tools: Tools[ChatTool] | None = None
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: ReasoningEffort | None = None

    def conversation_of(self, messages: list[ChatMessage]) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError(
                "add_generation_prompt and continue_final_message can't both be true.", "continue_final_message"
            )
        choice = self.tool_choice or "auto"
        return Conversation(
            messages=[message.for_template() for message in messages],
            tools=[tool.function.to_tool() for tool in self.tools or ()],
            tool_mode="required" if isinstance(choice, NamedChatTool) else choice,
            named_tool=choice.function.name if isinstance(choice, NamedChatTool) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning_effort,
        )


class ChatRequest(ChatFields, ChoicesRequest):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    include_reasoning: bool | None = None

    def to_conversation(self) -> Conversation:
        return self.conversation_of(self.messages)

    def _sampling_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return super()._sampling_fields() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
