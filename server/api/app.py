"""The routes."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import generate_latest

from headway.api import priority
from headway.api.errors import install_error_handlers
from headway.api.formats import ChatFormat, CompletionFormat, ReplyFormat
from headway.api.keys import Keys
from headway.api.middleware import Authenticate, EchoLabel, LimitBody, key_of, label_of, require_json
from headway.api.queue_routes import QueueRoutes
from headway.api.reply import Reply
from headway.api.schemas import ChatRequest, CompletionRequest, GenerationRequest
from headway.api.settings import ApiSettings
from headway.api.unsupported import ExtraFields
from headway.api.wire import JsonResponse
from headway.engine.async_engine import AsyncLLMEngine, dispatcher_of
from headway.engine.submission import Submission
from headway.errors import InvalidRequestError

# Naming our errors also keeps FastAPI from advertising a 422 that we never send.
ERRORS: dict[int | str, dict[str, Any]] = {"default": {"description": "An error, in OpenAI's shape"}}


def create_app(
    engine: AsyncLLMEngine, keys: Keys, stream_hold_s: float, settings: ApiSettings = ApiSettings()
) -> FastAPI:
    # No /docs: that page loads its scripts from a CDN.
    app = FastAPI(title="Headway", version=version("headway"), docs_url=None, redoc_url=None, responses=ERRORS)
    app.add_middleware(LimitBody)
    app.add_middleware(Authenticate, keys)
    app.add_middleware(EchoLabel)
    install_error_handlers(app)
    model_name, created = engine.config.model_name, int(time.time())
    extra_fields = ExtraFields()

    def check_model(name: str | None) -> None:
        if name and name != model_name:
            message = f"The model {name!r:.200} does not exist. This server has {model_name!r}."
            raise InvalidRequestError(message, "model", "model_not_found")

    def generate(body: GenerationRequest, request: Request, form: type[ReplyFormat]) -> Reply:
        check_model(body.model)
        extra_fields.check(body)
        config, key = engine.config, key_of(request)
        claim = priority.claimed_priority(body, request.headers.get(priority.HEADER), config.scheduling_policy)
        submission = Submission(
            body.to_prompts(),
            body.to_sampling_params(),
            key.priority_for(claim, config.scheduling_policy),
            config.targets_for(body.to_scheduling_params().over(key.scheduling), streamed=bool(body.stream)),
            key.tenant,
            name=form.new_id(),
            label=label_of(request),
            cache_salt=body.cache_salt,
        )
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        reply_form = form(model_name, submission, include_usage=include_usage)
        return Reply(dispatcher_of(engine), submission, reply_form, stream_hold_s)

    def model_card() -> dict[str, Any]:
        card = {"id": model_name, "object": "model", "created": created, "owned_by": "headway"}
        return card | {"root": engine.config.model, "max_model_len": engine.max_model_len}

    @app.post("/v1/chat/completions", dependencies=[Depends(require_json)])
    async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
        return generate(body, request, ChatFormat)

    @app.post("/v1/completions", dependencies=[Depends(require_json)])
    async def create_completion(body: CompletionRequest, request: Request) -> Response:
        return generate(body, request, CompletionFormat)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        check_model(name)
        return JsonResponse(model_card())

    @app.get("/health")
    async def health() -> Response:
        engine.check_health()
        return JsonResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.registry), media_type="text/plain; version=0.0.4")

    app.include_router(QueueRoutes(engine).router)
    return app
