"""The kinds of item in a request's `input`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from headway.api.chat.conversation import MAX_MESSAGES
from headway.api.chat.images import MEDIA_NOTE
from headway.api.chat.packed_reasoning import unpack_reasoning
from headway.api.http.schema import Body, Many, check_plain_json, check_size, must_be
from headway.api.openai import common
from headway.api.openai.responses.tools import OfferedTool, by_type

Tools = Annotated[Many[OfferedTool], BeforeValidator(check_size)]


class Item(Body):
    # It is never part of the prompt, so one of another type does no harm.
    id: Annotated[str | None, BeforeValidator(lambda given: given if isinstance(given, str) else None)] = None


class MessageItem(Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: common.ChatContent


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: common.Name
    namespace: str | None = None
    arguments: str


class CustomCallItem(Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: common.Name
    namespace: str | None = None
    input: str


class MediaPart(Body):
    """A file or a sound that a tool returned. A refusal would end the conversation for good, so the model is told."""

    type: Literal["input_file", "input_audio"]

    @property
    def text(self) -> str:
        return MEDIA_NOTE.format(self.type.removeprefix("input_"))


class ResultItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None  # a client may report something that no call asked for
    output: Annotated[
        str | Many[common.TextPart | common.RefusalPart | common.ImagePart | MediaPart],
        must_be("a string or a list of content parts"),
    ]

    @property
    def text(self) -> str:
        return self.output if isinstance(self.output, str) else "\n".join(part.text for part in self.output)


class SearchCallItem(Item):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Annotated[Any, AfterValidator(check_size), AfterValidator(check_plain_json)] = None


class SearchResultItem(Item):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: Tools


class ToolsItem(Item):
    type: Literal["additional_tools"]
    tools: Tools


class Thought(Body):
    text: str


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Many[Thought] | None = None
    summary: Many[Thought] | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """The fullest form that we can read."""
        if not self.content and (unpacked := unpack_reasoning(self.encrypted_content or "")):
            return unpacked
        return "\n".join(thought.text for thought in self.content or self.summary or ())


class PayloadPart(Body):
    """What an agent wrote to another. OpenAI's models encrypt that, while ours write it as it is."""

    type: Literal["encrypted_content"]
    text: Annotated[str, Field(alias="encrypted_content")]


class AgentMessageItem(Item):
    type: Literal["agent_message"]
    content: Annotated[Many[common.TextPart | PayloadPart], must_be("a list of text parts")]


class ReasoningSettings(Body):
    effort: common.ReasoningEffort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None  # a hint: reasoning is sent in full


class SettingsItem(Item):
    type: Literal["configuration_update"]
    reasoning: ReasoningSettings | None = None


class HostedCallItem(Item):
    """A search that another provider ran earlier in the conversation. Only that provider has its results."""

    type: Literal["web_search_call", "file_search_call"]


class ItemReference(Body):
    type: Literal["item_reference"] | None = None
    id: str


KINDS: dict[str | None, type[Body]] = {
    None: MessageItem,
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": ResultItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": ResultItem,
    "tool_search_call": SearchCallItem,
    "tool_search_output": SearchResultItem,
    "additional_tools": ToolsItem,
    "agent_message": AgentMessageItem,
    "configuration_update": SettingsItem,
    "web_search_call": HostedCallItem,
    "file_search_call": HostedCallItem,
    "item_reference": ItemReference,
}


def _typed(given: object) -> object:
    """A reference may leave out its type."""
    is_bare = isinstance(given, dict) and "id" in given and given.keys() <= {"id", "type"} and not given.get("type")
    return given | {"type": "item_reference"} if isinstance(given, dict) and is_bare else given


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | ResultItem
    | SearchCallItem
    | SearchResultItem
    | ToolsItem
    | AgentMessageItem
    | SettingsItem
    | HostedCallItem
    | ItemReference,
    by_type(KINDS, f"a message, or an item of one of these types: {', '.join(filter(None, KINDS))}"),
    BeforeValidator(_typed),
]
InputItems = Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]
