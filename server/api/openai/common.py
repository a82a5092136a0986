"""The pieces that OpenAI's protocols share: content parts, function tools, response formats and logprobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from headway.api.chat.images import new_mark
from headway.api.chat.parsing.parts import Tool
from headway.api.generation.request import ANY_OBJECT
from headway.api.http.schema import Body, JsonObject, Many, must_be
from headway.api.http.wire import Deferred, Json
from headway.engine.images.sources import ImageInput
from headway.engine.processing.outputs import Logprob
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.params import MAX_LOGPROBS, StructuredOutputs
from headway.turns import in_turns

LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity

MaxTokens = Annotated[int, Field(ge=1, lt=2**63)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
FormatType = Literal["text", "json_object", "json_schema"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default", "auto"]
FunctionType = Annotated[Literal["function"], must_be("'function': other kinds of tool are not supported")]
Name = Annotated[str, Field(min_length=1)]
ToolMode = Literal["none", "auto", "required"]
TOOL_CHOICES = must_be("'none', 'auto', 'required', or an object that names a function")
Scored = tuple[int, float]  # a token's id and its logprob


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


class ImageUrl(Body):
    url: str | None = None  # without it, the refusal names this image
    detail: str | None = None  # a hint: the model's processor chooses the resolution


class ImagePart(Body):
    """Chat completions have the URL in an object, and responses bare. Clients mix the two up."""

    type: Literal["image_url", "input_image"]
    image_url: ImageUrl | str | None = None
    file_id: str | None = None
    detail: str | None = None
    _mark: str = PrivateAttr(default_factory=new_mark)

    @property
    def text(self) -> str:
        return self._mark


ContentPart = TextPart | RefusalPart | ThinkingPart | ImagePart
ChatContent = Annotated[
    str | Many[ContentPart],
    must_be("a string, or a list of text parts and image_url or input_image parts. Audio, video and files aren't read"),
]


def images_in(content: str | Sequence[object] | None, place: str) -> Iterator[tuple[str, ImageInput]]:
    """Each with its mark. `place` is that of the content."""
    for number, part in enumerate(in_turns(content) if isinstance(content, list) else ()):
        if isinstance(part, ImagePart):
            url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
            yield part.text, ImageInput(url, f"{place}[{number}]")


def text_of(content: str | Sequence[ContentPart] | None) -> str:
    return content if isinstance(content, str) else "\n".join(map(_text_of_part, content or ()))


def _text_of_part(part: ContentPart) -> str:
    return text_of(part.thinking or part.reasoning or part.text) if isinstance(part, ThinkingPart) else part.text


def split_thinking(content: str | Sequence[ContentPart] | None) -> tuple[str, str]:
    """An assistant's reasoning, and its answer."""
    if isinstance(content, str | None):
        return "", content or ""
    thinking = [part for part in content if isinstance(part, ThinkingPart)]
    return text_of(thinking), text_of([part for part in content if not isinstance(part, ThinkingPart)])


def role_for_template(role: str) -> str:
    return "system" if role == "developer" else role


class FunctionName(Body):
    name: Name


class Function(FunctionName):
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class Typed(Body):
    """The `type` of a tool or a call. It is a base of its own, so that a wrong type is the first fault to be found."""

    type: FunctionType = "function"


class SchemaFields(Body):
    strict: bool | None = None
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None


class NamedSchema(SchemaFields):
    name: str | None = None
    description: str | None = None


class ResponseFormat(SchemaFields):
    """OpenAI has the schema under `json_schema`, and llama.cpp beside `type`."""

    type: FormatType
    json_schema: NamedSchema | None = None

    @property
    def is_any_object(self) -> bool:
        return self.type == "json_object" and not (self.schema_ or (self.json_schema and self.json_schema.schema_))

    def to_structured_outputs(self) -> StructuredOutputs | None:
        named = self.json_schema or NamedSchema()
        if self.schema_ and named.schema_ is not None and self.schema_ != named.schema_:
            raise InvalidRequestError(
                "Send only one of response_format.schema and response_format.json_schema.schema.", "response_format"
            )
        schema = self.schema_ if named.schema_ is None else named.schema_
        return _of_type(self.type, schema, named.strict or self.strict, "response_format.json_schema.schema")


class TextFormat(NamedSchema):
    type: FormatType

    def to_structured_outputs(self) -> StructuredOutputs | None:
        return _of_type(self.type, self.schema_, self.strict, "text.format.schema")


def _of_type(
    kind: FormatType, schema: dict[str, Any] | None, strict: bool | None, param: str
) -> StructuredOutputs | None:
    if kind == "text":
        return None
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{param} is required for the type json_schema.", param)
    return StructuredOutputs(json=schema if kind == "json_schema" else schema or ANY_OBJECT, strict=bool(strict))


def tier_of(priority: int) -> str:
    """The `service_tier` in a reply: OpenAI's word for the priority that applied."""
    return "priority" if priority < 0 else "flex" if priority > 0 else "default"


@dataclass(frozen=True)
class LogprobStyle:
    """Writes logprobs in the three shapes that clients know."""

    tokenizer: Tokenizer
    alternatives: int
    as_token_ids: bool = False

    def spelling(self, token_id: int) -> str:
        if self.as_token_ids:
            return f"token_id:{token_id}"
        token_bytes = self.tokenizer.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:  # part of a character: U+FFFD would make different tokens look alike
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def as_entries(self, tokens: Sequence[Logprob]) -> list[Deferred]:
        """Logprobs in the shape of chat completions and responses."""
        return [partial(self._entry_with_alternatives, token) for token in in_turns(tokens)]

    def as_columns(self, tokens: Sequence[Logprob], text_start: int = 0) -> Json:
        """Logprobs in the shape of completions."""
        return {
            "tokens": [self.spelling(token.token_id) for token in in_turns(tokens)],
            "token_logprobs": [_finite(token.logprob) for token in in_turns(tokens)],
            "top_logprobs": [partial(self._by_spelling, token) for token in in_turns(tokens)],
            "text_offset": [text_start + token.text_offset for token in tokens],
        }

    def as_ranks(self, tokens: Sequence[Logprob]) -> list[Deferred | None]:
        """Logprobs in the shape of vLLM's `prompt_logprobs`."""
        return [None, *(partial(self._by_id, token) for token in in_turns(tokens))]

    def _top(self, token: Logprob) -> Sequence[Scored]:
        return token.top_logprobs[: self.alternatives]

    def _entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = self.tokenizer.token_bytes(token_id)
        return {"token": self.spelling(token_id), "logprob": _finite(logprob), "bytes": list(token_bytes)}

    def _entry_with_alternatives(self, token: Logprob) -> Json:
        alternatives = [self._entry(*scored) for scored in self._top(token)]
        return self._entry(token.token_id, token.logprob) | {"top_logprobs": alternatives}

    def _by_id(self, token: Logprob) -> Json:
        ranked = [(token.rank, (token.token_id, token.logprob)), *enumerate(self._top(token), 1)]
        return {
            str(token_id): {"logprob": _finite(logprob), "rank": rank, "decoded_token": self.spelling(token_id)}
            for rank, (token_id, logprob) in ranked
        }

    def _by_spelling(self, token: Logprob) -> dict[str, float]:
        """Where two tokens are spelled alike, the likelier one stands for both."""
        logprobs: dict[str, float] = {}
        for token_id, logprob in (*self._top(token), (token.token_id, token.logprob)):
            logprobs.setdefault(self.spelling(token_id), _finite(logprob))
        return logprobs


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
