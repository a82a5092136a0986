"""/v1/chat/completions: its body and its adapter."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from headway.api.chat.conversation import MAX_MESSAGES, Conversation
from headway.api.chat.images import NO_IMAGES, Attachments
from headway.api.chat.parsing.parts import CallArguments, CallStart, Content, Part, Reasoning
from headway.api.generation.adapter import ServedModel
from headway.api.generation.answer import AnswerReader, PlacedLogprobs, part_text
from headway.api.http.schema import Body, JsonObject, Many, check_size, must_be
from headway.api.http.wire import Json
from headway.api.openai import common
from headway.api.openai.choices import ChoicesAdapter, ChoicesRequest
from headway.engine.processing.outputs import Logprob, RequestOutput
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError
from headway.turns import in_turns


class ChatTool(common.Typed):
    function: common.Function


class NamedChatTool(common.Typed):
    function: common.FunctionName


class CalledFunction(common.FunctionName):
    arguments: str | None = None


class ToolCall(common.Typed):
    id: str | None = None
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id, "function": {"name": self.function.name, "arguments": self.function.arguments}}


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: common.ChatContent | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: Any = None  # some clients keep other things than text here
    reasoning_content: Any = None
    thinking: Any = None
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
        is_answer = self.role == "assistant"
        thinking, content = common.split_thinking(self.content) if is_answer else ("", common.text_of(self.content))
        # Clients that set several of these repeat one text in them.
        given = (thinking, self.reasoning, self.reasoning_content, self.thinking)
        reasoning = max((text for text in given if isinstance(text, str)), key=len)
        optional = {
            "name": self.name,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        texts = dict.fromkeys(filter(None, (content, self.refusal)))
        message = {"role": common.role_for_template(self.role), "content": "\n".join(texts)}
        return message | {key: value for key, value in optional.items() if value}


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatFields(Body):
    """The fields besides the messages that decide a chat's prompt. /tokenize takes them too."""

    tools: Annotated[Many[ChatTool], BeforeValidator(check_size)] | None = None
    tool_choice: Annotated[common.ToolMode | NamedChatTool, common.TOOL_CHOICES] | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: common.ReasoningEffort | None = None

    def conversation_of(self, messages: list[ChatMessage], why_no_images: str | None = NO_IMAGES) -> Conversation:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequestError(
                "add_generation_prompt and continue_final_message can't both be true.", "continue_final_message"
            )
        choice, attachments = self.tool_choice or "auto", Attachments(why_no_images)
        for index, message in enumerate(in_turns(messages)):
            for mark, image in common.images_in(message.content, f"messages[{index}].content"):
                attachments.add(mark, image, message.role)
        return Conversation(
            messages=[message.for_template() for message in in_turns(messages)],
            images=attachments.images,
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
    top_logprobs: common.LogprobCount | None = None
    include_reasoning: bool | None = None

    def _sampling_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return super()._sampling_fields() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class ChatAdapter(ChoicesAdapter):
    path = "/v1/chat/completions"
    operation = "create_chat_completion"
    body_type = ChatRequest
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"
    no_text: ClassVar[Json] = {"delta": {"content": ""}}

    def __init__(self, body: ChatRequest, model: ServedModel, submission: Submission) -> None:
        conversation = body.conversation_of(body.messages, model.engine.inputs.why_no_images)
        self._chat = model.chat_processor(conversation, body.to_constraint())
        super().__init__(body, model, self._chat.applied_to(submission))
        self._shows_reasoning = body.include_reasoning is not False
        self._logprob_style = self._style(body.top_logprobs) if body.logprobs else None
        self._answers: dict[int, AnswerReader] = {}
        self._calls: Counter[int] = Counter()  # for each choice

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _whole_fields(self, output: RequestOutput) -> Json:
        fields = self._new_fields(output)
        delta = fields.pop("delta", {})
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return fields | {"message": {"role": "assistant", "content": None if delta else ""} | delta}

    def _new_fields(self, output: RequestOutput) -> Json:
        if output.index not in self._answers:
            self._answers[output.index] = AnswerReader(self._chat, output)
        answer = self._answers[output.index]
        parts = answer.read(output)
        fields: Json = {"finish_reason": answer.finish_reason} if output.finish_reason else {}
        if delta := self._delta(parts, output.index):
            fields["delta"] = delta
        tokens = self._tokens(output, answer, parts)
        if self._logprob_style and (tokens or not self._body.stream):
            fields["logprobs"] = {"content": self._logprob_style.as_entries(tokens)}
        return fields

    def _tokens(self, output: RequestOutput, answer: AnswerReader, parts: list[Part]) -> Sequence[Logprob]:
        """The tokens whose logprobs go out with the parts."""
        placed = PlacedLogprobs([], [])
        if parts or output.finish_reason:
            placed = answer.logprobs.take("" if output.finish_reason else part_text(parts[-1]))
        return output.logprobs if self._lists_every_token else placed.markup + placed.own

    def _delta(self, parts: list[Part], index: int) -> Json:
        delta: Json = {}
        for part in parts:
            match part:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._shows_reasoning:
                    delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
                case CallStart(name):
                    call = {"index": self._calls[index], "id": self._model.dialect.call_format.new_call_id()}
                    function = {"type": "function", "function": {"name": name, "arguments": ""}}
                    delta.setdefault("tool_calls", []).append(call | function)
                    self._calls[index] += 1
                case CallArguments(text):
                    continued = {"index": self._calls[index] - 1, "function": {"arguments": ""}}
                    delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
        return delta
