"""/v1/messages/count_tokens: the length of the prompt that /v1/messages would make of a body."""

from functools import partial

from fastapi import APIRouter, Request, Response

from headway.api.anthropic.request import MessagesRequest
from headway.api.generation.adapter import ServedModel
from headway.api.http.bodies import JsonRoute, standing_of, unless_hung_up
from headway.api.http.wire import JsonResponse
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.submission import prompt_size
from headway.priority_executor import executor


def count_tokens_router(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    @router.post("/v1/messages/count_tokens")
    async def count_message_tokens(body: MessagesRequest, request: Request) -> Response:
        model.resolve(body.model)
        model.check_path("/v1/messages")
        model.extra_fields.check(body)
        inputs = model.engine.inputs

        def to_chat() -> Chat:
            return model.chat_processor(body.to_conversation(inputs.why_no_images), body.to_constraint()).chat()

        # An agent waits for the count before it goes on, so this doesn't go last as /tokenize does.
        async def count() -> int:
            standing, body_bytes = standing_of(request), request.state.body_bytes
            prompt = await inputs.with_downloads(await executor().run(standing, to_chat, body_bytes))
            tokenize = partial(inputs.tokenize, prompt, body.add_special_tokens)
            return len(await executor().run(standing, tokenize, max(body_bytes, prompt_size(prompt))))

        return JsonResponse({"input_tokens": await unless_hung_up(request, count())})

    return router
