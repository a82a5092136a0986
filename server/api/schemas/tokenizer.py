"""The bodies of /tokenize and /detokenize."""

from typing import Annotated

from pydantic import Field

from headway.api.schemas.body import Body, TokenIds, must_be
from headway.api.schemas.chat import ChatFields, Messages

MAX_TOKENS = 2**21


class TokenizeRequest(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    chat_template: Annotated[None, must_be("null: a request can't bring its own template")] = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[TokenIds, Field(max_length=MAX_TOKENS)]
