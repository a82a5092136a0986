"""The routes that describe the model, and that let a client tokenize as the server does."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from headway.api.generation.adapter import ServedModel
from headway.api.http.bodies import JsonRoute, unless_hung_up, work_for
from headway.api.http.middleware import key_of
from headway.api.http.schema import Body, TokenIds, must_be
from headway.api.http.wire import Json, JsonResponse, LongListsResponse
from headway.api.openai.chat_completions import ChatFields, Messages
from headway.engine.processing.loras import Lora
from headway.engine.processing.submission import Prompt, prompt_size
from headway.errors import InvalidRequestError
from headway.priority_executor import Standing, executor
from headway.turns import in_turns

MAX_TOKENS = 2**21
LAST_PRIORITY = 2**31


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


class ModelRoutes:
    def __init__(self, model: ServedModel) -> None:
        self._engine = model.engine
        self._model = model
        self._created = int(time.time())
        self.router = APIRouter(route_class=JsonRoute)
        self.router.get("/v1/models")(self.list_models)
        self.router.get("/v1/models/{name:path}")(self.retrieve_model)
        self.router.post("/tokenize")(self.tokenize)
        self.router.post("/detokenize")(self.detokenize)
        self.router.get("/tokenizer_info")(self.tokenizer_info)

    async def list_models(self) -> Response:
        cards = [*map(self._model_card, self._model.names), *map(self._lora_card, self._engine.inputs.loras)]
        return JsonResponse({"object": "list", "data": cards, "has_more": False})

    async def retrieve_model(self, name: str) -> Response:
        lora = self._model.resolve(name)
        return JsonResponse(self._lora_card(lora) if lora else self._model_card(name or self._model.name))

    async def tokenize(self, body: TokenizeRequest, request: Request) -> Response:
        self._model.resolve(body.model)
        inputs = self._engine.inputs
        prompt = await work_for(request, lambda: self._prompt_of(body))
        if body.messages:
            prompt = await unless_hung_up(request, inputs.with_downloads(prompt))

        def describe() -> Json:
            token_ids = inputs.tokenize(prompt, body.add_special_tokens)
            pieces = list(map(inputs.tokenizer.piece, in_turns(token_ids))) if body.return_token_strs else None
            context = self._engine.info.max_model_len
            return {"count": len(token_ids), "max_model_len": context, "tokens": token_ids, "token_strs": pieces}

        return await self._answer(request, prompt_size(prompt), describe)

    async def detokenize(self, body: DetokenizeRequest, request: Request) -> Response:
        self._model.resolve(body.model)
        inputs = self._engine.inputs

        def describe() -> Json:
            inputs.check_token_ids("tokens", body.tokens)
            return {"prompt": inputs.tokenizer.decode(body.tokens)}

        return await self._answer(request, len(body.tokens), describe)

    async def tokenizer_info(self) -> Response:
        return JsonResponse(self._model.tokenizer.settings() | {"model_max_length": self._engine.info.max_model_len})

    def _model_card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "headway"}
        context, created_at = self._engine.info.max_model_len, datetime.fromtimestamp(self._created, UTC).isoformat()
        for_anthropic = {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
        max_input_tokens = context if self._engine.info.pooling else context - 1
        own = {"root": self._engine.config.model, "max_model_len": context, "max_input_tokens": max_input_tokens}
        return card | own | for_anthropic

    def _lora_card(self, lora: Lora) -> Json:
        return self._model_card(lora.name) | {"root": lora.path, "parent": self._model.name}

    def _prompt_of(self, body: TokenizeRequest) -> Prompt:
        if body.messages and body.prompt is None:
            conversation = body.conversation_of(body.messages, self._engine.inputs.why_no_images)
            return self._model.chat_processor(conversation).chat()
        if body.messages or body.prompt is None:
            raise InvalidRequestError("Send either prompt or messages.", "prompt")
        return body.prompt

    async def _answer(self, request: Request, size: int, describe: Callable[[], Json]) -> Response:
        """It comes after the work of all requests that generate."""
        standing = Standing(LAST_PRIORITY, key_of(request).tenant)
        return await unless_hung_up(request, executor().run(standing, lambda: LongListsResponse(describe()), size))
