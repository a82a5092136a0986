"""The body of /v1/responses, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from headway.api.chat.conversation import Conversation
from headway.api.chat.images import NO_IMAGES, Attachments
from headway.api.generation.hosted_tools import leave_out_hosted_tools
from headway.api.generation.request import GenerationRequest
from headway.api.http.schema import Body, JsonObject, Many, check_plain_json, check_size, must_be
from headway.api.openai import common
from headway.api.openai.responses.history import History
from headway.api.openai.responses.items import (
    InputItem,
    InputItems,
    ItemReference,
    MessageItem,
    ReasoningSettings,
    ResultItem,
)
from headway.api.openai.responses.toolbox import Toolbox
from headway.api.openai.responses.tools import HostedTool, NamedTool, OfferedTool, ToolChoice
from headway.errors import InvalidRequestError
from headway.sampling.params import StructuredOutputs
from headway.turns import in_turns

INCLUDE_LOGPROBS = "message.output_text.logprobs"
INCLUDE_REASONING = "reasoning.encrypted_content"
# A response repeats them.
REPEATED_FIELDS = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"),
    *("prompt_cache_key", "reasoning", "text", "tool_choice", "tools", "top_logprobs", "truncation"),
}

Unsupported = Annotated[None, must_be("null: it is not supported, so send the conversation as input")]


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextSettings(Body):
    format: common.TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None  # a hint


class ResponsesRequest(GenerationRequest):
    input: Annotated[InputItems, BeforeValidator(_as_items, json_schema_input_type=str | InputItems)]
    instructions: str | None = None
    max_output_tokens: common.MaxTokens | None = None
    tools: Many[OfferedTool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: JsonObject | None = None
    include: Many[str] | None = None
    top_logprobs: common.LogprobCount | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: Any = None  # a hint: the prefix cache goes by a prompt's tokens
    client_metadata: dict[str, Any] | None = None  # for a provider's own records
    background: bool | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    context_management: Annotated[list[Any], Field(max_length=0), must_be("empty: it is not supported")] | None = None
    _earlier_items: int = 0  # at the start of `input`, from the previous response

    @field_validator(*REPEATED_FIELDS, mode="before")
    @classmethod
    def _can_be_repeated(cls, value: object) -> object:
        return check_plain_json(check_size(value))

    @property
    def field_that_needs_the_store(self) -> str | None:
        has_references = any(isinstance(item, ItemReference) for item in self.input)
        asked = [name for name in ("previous_response_id", "background", "store") if getattr(self, name)]
        return asked[0] if asked else "input" if has_references else None

    def with_input(self, earlier: list[InputItem], own: list[InputItem]) -> "ResponsesRequest":
        completed = self.model_copy(update={"input": earlier + own})
        completed._earlier_items = len(earlier)
        return completed

    def to_conversation(self, why_no_images: str | None = NO_IMAGES) -> tuple[Conversation, Toolbox]:
        choice = self.tool_choice or "auto"
        mode = choice if isinstance(choice, str) else "required"
        toolbox, attachments = Toolbox(), self._attachments(why_no_images)
        toolbox.add(self.tools or (), is_listed=True)
        history = History(self.input, toolbox)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := system + history.messages):
            raise InvalidRequestError("input is empty.", "input")
        if isinstance(choice, HostedTool) and choice.type in ("allowed_tools", "tool_search"):
            problem = f"A tool_choice of the type {choice.type} is not supported. Name one tool, or offer fewer."
            raise InvalidRequestError(problem, "tool_choice", "unsupported_parameter")
        if isinstance(choice, HostedTool):
            leave_out_hosted_tools([choice.type], is_demanded=True)
        leave_out_hosted_tools(toolbox.hosted_types, is_demanded=mode == "required" and not toolbox.functions)
        conversation = Conversation(
            messages=attachments.with_notes(messages),
            images=attachments.images,
            tools=toolbox.functions,
            unlisted_tools=frozenset(toolbox.unlisted),
            tool_mode=mode,
            named_tool=toolbox.name_for(choice) if isinstance(choice, NamedTool) else None,
            parallel_calls=self.parallel_tool_calls is not False,
            template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=history.reasoning_effort or (self.reasoning.effort if self.reasoning else None),
            may_drop_messages=self.truncation == "auto" and self.truncate_prompt_tokens is None,
        )
        return conversation, toolbox

    def _attachments(self, why_no_images: str | None) -> Attachments:
        attachments = Attachments(why_no_images)
        for index, item in enumerate(in_turns(self.input), -self._earlier_items):
            place = f"input[{index}]" if index >= 0 else f"previous_response.input[{index + self._earlier_items}]"
            if isinstance(item, MessageItem):
                for mark, image in common.images_in(item.content, f"{place}.content"):
                    attachments.add(mark, image, item.role)
            elif isinstance(item, ResultItem):
                for mark, image in common.images_in(item.output, f"{place}.output"):
                    attachments.add(mark, image, "tool", is_result=True)
        return attachments

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields() | {"max_tokens": self.max_output_tokens}
        if self.top_logprobs or INCLUDE_LOGPROBS in (self.include or ()):
            fields["logprobs"] = self.top_logprobs or 0
        return fields

    def _constraints(self) -> dict[str, StructuredOutputs | None]:
        text_format = self.text and self.text.format
        return super()._constraints() | {"text.format": text_format.to_structured_outputs() if text_format else None}
