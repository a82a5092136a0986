"""The body of /v1/messages, which /v1/messages/count_tokens takes too."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from headway.api.anthropic.content import TextBlocks
from headway.api.anthropic.tools import MessagesToolChoice, Tools, client_tools, deferred_names
from headway.api.anthropic.turns import Turn, TurnConfig, attachments_of, messages_of, system_messages
from headway.api.chat.conversation import MAX_MESSAGES, Conversation
from headway.api.chat.images import NO_IMAGES
from headway.api.generation.request import GenerationRequest
from headway.api.http.schema import Body, JsonObject, Many, must_be
from headway.errors import InvalidRequestError
from headway.sampling.params import StructuredOutputs

LOW_BUDGET_TOKENS, MEDIUM_BUDGET_TOKENS = 2048, 16384

Stateless = Annotated[None, must_be("null: the server keeps no conversation, so send all of it as messages")]


class ThinkingSettings(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None

    @property
    def effort(self) -> str:
        """Templates know efforts, and no budgets."""
        budget = MEDIUM_BUDGET_TOKENS if self.budget_tokens is None else self.budget_tokens
        return "low" if budget <= LOW_BUDGET_TOKENS else "medium" if budget <= MEDIUM_BUDGET_TOKENS else "high"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class MessagesRequest(GenerationRequest):
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: TextBlocks | None = None
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    stop_sequences: Many[str] | None = None
    tools: Tools | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older spelling of output_config.format
    chat_template_kwargs: JsonObject | None = None
    cache_control: dict[str, Any] | None = None  # a hint: every prefix is cached
    context_management: dict[str, Any] | None = None  # a hint: nothing is cleared
    thread: Stateless = None
    compaction: Annotated[None, must_be("null: it is not supported")] = None

    @field_validator("service_tier", mode="before")
    @classmethod
    def _read_tier(cls, tier: object) -> object:
        """Neither of Anthropic's tiers claims a priority."""
        return "auto" if tier == "standard_only" else tier

    @property
    def thinking_display(self) -> Literal["none", "signature", "text"]:
        """What the reply has of the model's reasoning. Some models reason whether or not they are asked to."""
        if not self.thinking or self.thinking.type == "disabled":
            return "none"
        return "text" if self.thinking.display in (None, "summarized") else "signature"

    def to_conversation(self, why_no_images: str | None = NO_IMAGES) -> Conversation:
        attachments = attachments_of(self.messages, why_no_images)
        choice = self.tool_choice or MessagesToolChoice(type="auto")
        tools = [tool.to_tool() for tool in client_tools(self.tools or (), choice)]
        messages = system_messages(self.system or ()) + messages_of(self.messages, {tool.name: tool for tool in tools})
        is_prefilled = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if is_prefilled and not messages[-1]["content"]:
            messages, is_prefilled = messages[:-1], False
        if not 0 < len(messages) <= MAX_MESSAGES:
            problem = f"messages must hold from 1 to {MAX_MESSAGES} turns and tool results, not {len(messages)}."
            raise InvalidRequestError(problem, "messages")
        return Conversation(
            messages=attachments.with_notes(messages),
            images=attachments.images,
            tools=tools,
            unlisted_tools=deferred_names(self.tools or (), choice),
            tool_mode=choice.mode,
            named_tool=choice.name,
            parallel_calls=not choice.disable_parallel_tool_use,
            continue_final_message=is_prefilled,
            template_kwargs=self.chat_template_kwargs or {},
            reasoning_effort=self._reasoning_effort(),
        )

    def _reasoning_effort(self) -> str:
        if not self.thinking or self.thinking.type == "disabled":
            return "none"
        configs = *(turn.output_config for turn in reversed(self.messages) if turn.role == "system"), self.output_config
        return next((config.effort for config in configs if config and config.effort), self.thinking.effort)

    def _sampling_fields(self) -> dict[str, Any]:
        if self.stop and self.stop_sequences:
            raise InvalidRequestError("Send only one of stop_sequences and stop.", "stop")
        # 0 asks only for the prompt to be cached. The engine always samples a token, which the adapter drops.
        max_tokens = None if self.max_tokens is None else max(self.max_tokens, 1)
        return super()._sampling_fields() | {"max_tokens": max_tokens, "stop": self.stop_sequences or self.stop or None}

    def _constraints(self) -> dict[str, StructuredOutputs | None]:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        own = {param: StructuredOutputs(json=each.schema_) for param, each in formats.items() if each}
        return super()._constraints() | own
