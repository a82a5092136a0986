"""/v1/messages/count_tokens: the length of the prompt that /v1/messages would make of a body."""

from fastapi import APIRouter, Request, Response

from headway.api.anthropic.request import MessagesRequest
from headway.api.generation.adapter import ServedModel
from headway.api.http.bodies import JsonRoute, standing_of, unless_hung_up
from headway.api.http.wire import JsonResponse
from headway.priority_executor import executor


def count_tokens_router(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    @router.post("/v1/messages/count_tokens")
    async def count_message_tokens(body: MessagesRequest, request: Request) -> Response:
        model.resolve(body.model)
        model.extra_fields.check(body)
        inputs = model.engine.inputs

        def count() -> int:
            chat = model.chat_processor(body.to_conversation(), body.to_constraint()).chat()
            return len(inputs.tokenize(chat, body.add_special_tokens))

        # An agent waits for the count before it goes on, so this doesn't go last as /tokenize does.
        counting = executor().run(standing_of(request), count, request.state.body_bytes)
        return JsonResponse({"input_tokens": await unless_hung_up(request, counting)})

    return router
