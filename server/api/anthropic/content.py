"""The content blocks of a request, and the text that a model is shown for each."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, Field, PrivateAttr, Tag

from headway.api.chat.images import MEDIA_NOTE, new_mark
from headway.api.chat.packed_reasoning import unpack_reasoning
from headway.api.generation.request import Off
from headway.api.http.schema import Body, JsonObject, Many
from headway.engine.images.sources import ImageInput
from headway.turns import in_turns

Name = Annotated[str, Field(min_length=1)]
SHARED_TAGS = {"tool_addition": "tool_change", "tool_removal": "tool_change"}


def as_blocks(content: object) -> object:
    """A string stands for one text block. Clients switch between the two, which must give the same prompt."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def type_of(block: object) -> str | None:
    kind = block.get("type") if isinstance(block, dict) else None
    return kind if isinstance(kind, str) else None


def one_of(blocks: str) -> Discriminator:
    """Tells blocks apart by their type, with a plain message for any other."""
    return Discriminator(_tag_of, custom_error_type="block_type", custom_error_message=f"must be {blocks} block")


def _tag_of(block: object) -> str | None:
    kind = type_of(block)
    if isinstance(block, dict) and kind == "document" and type_of(block.get("source")) not in ("text", "content"):
        return "media"
    if kind and (kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))):
        return "foreign"
    return SHARED_TAGS.get(kind or "", kind)


class TextBlock(Body):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[Many[TextBlock], BeforeValidator(as_blocks, json_schema_input_type=str | list[TextBlock])]


def text_of(blocks: Iterable[TextBlock]) -> str:
    return joined(block.text for block in in_turns(blocks))


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


class ImageSource(Body):
    """Its `media_type` is ignored, since the file itself tells its format."""

    type: str
    data: str | None = None
    url: str | None = None


class Image(Body):
    type: Literal["image"]
    source: ImageSource | None = None
    _mark: str = PrivateAttr(default_factory=new_mark)

    @property
    def text(self) -> str:
        return self._mark

    def to_input(self, place: str) -> ImageInput:
        if self.source and self.source.type == "base64":
            return ImageInput(self.source.data, place, is_base64=True)
        return ImageInput(self.source and self.source.url, place)


class Media(Body):
    """A document that is not text."""

    type: Literal["document"]

    @property
    def text(self) -> str:
        """What stands for one that a tool returned. Told so, an agent can find another way."""
        return MEDIA_NOTE.format(self.type)


class Citations(Body):
    enabled: Off | None = None


class DocumentSource(Body):
    type: Literal["text", "content"]
    data: str = ""
    content: TextBlocks | None = None


class Document(Body):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None

    @property
    def text(self) -> str:
        return joined([self.title or "", self.context or "", self.source.data, text_of(self.source.content or ())])


class SearchResult(Body):
    type: Literal["search_result"]
    title: str
    source: str
    content: TextBlocks
    citations: Citations | None = None

    @property
    def text(self) -> str:
        return joined([self.title, self.source, text_of(self.content)])


class Thinking(Body):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str | None = None

    @property
    def reasoning(self) -> str:
        return self.thinking or unpack_reasoning(self.signature or "")


class Foreign(Body):
    """What only the provider that wrote it can read: redacted thinking, or a hosted tool's call or result."""

    type: str


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: JsonObject


class ToolReference(Body):
    """A deferred tool that a search has found."""

    type: Literal["tool_reference"]
    tool_name: Name


class ChangedTool(Body):
    type: Literal["tool_reference"]
    name: Name


class ToolChange(Body):
    """Offers one of the request's tools from here on, or withdraws it."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Readable = (
    Annotated[TextBlock, Tag("text")]
    | Annotated[Image, Tag("image")]
    | Annotated[Media, Tag("media")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
)
ResultBlock = Annotated[
    Readable | Annotated[ToolReference, Tag("tool_reference")],
    one_of("a text, image, document, search_result or tool_reference"),
]
ResultBlocks = Annotated[Many[ResultBlock], BeforeValidator(as_blocks, json_schema_input_type=str | list[ResultBlock])]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: ResultBlocks | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


Block = Annotated[
    Readable
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[Foreign, Tag("foreign")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ToolChange, Tag("tool_change")],
    one_of("a text, image, document, search_result, thinking, tool_use, tool_result, tool_addition or tool_removal"),
]
Blocks = Annotated[Many[Block], BeforeValidator(as_blocks, json_schema_input_type=str | list[Block])]
