"""The app: its middleware, its routers, and the routes that only describe the server."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import generate_latest

from headway.api.admin.live_view import LiveViewRoutes
from headway.api.admin.queue import QueueRoutes
from headway.api.generation.model import ServedModel
from headway.api.generation_routes import GenerationRoutes
from headway.api.http.errors import install_error_handlers
from headway.api.http.keys import Keys
from headway.api.http.middleware import (
    LABEL_HEADER,
    OPEN_PATHS,
    Authenticate,
    IdentifyRequest,
    LimitBody,
    LogRequests,
    RestorePrefix,
    declare_keys,
)
from headway.api.http.wire import JsonResponse
from headway.api.openai.model_routes import TokenizerRoutes
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient

# Naming our errors also keeps FastAPI from advertising a 422 that we never send.
ERRORS: dict[int | str, dict[str, Any]] = {"default": {"description": "An error, in OpenAI's shape"}}
HEADERS_FOR_PAGES = [LABEL_HEADER, "Retry-After", "X-Headway-Priority", "X-Headway-Queue-Ms"]


def create_app(
    engine: EngineClient, keys: Keys, stream_hold_s: float, settings: ApiSettings = ApiSettings()
) -> FastAPI:
    app = FastAPI(
        title="Headway",
        version=version("headway"),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        docs_url=None,  # that page loads its scripts from a CDN
        redoc_url=None,
        responses=ERRORS,
    )
    declare_keys(app)
    install_error_handlers(app)
    model = app.state.model = ServedModel(engine, settings)
    created = int(time.time())
    app.include_router(GenerationRoutes(engine, model, stream_hold_s).router)
    app.include_router(TokenizerRoutes(engine, model).router)
    app.include_router(QueueRoutes(engine).router)
    app.include_router(LiveViewRoutes(engine).router)

    def model_card() -> dict[str, Any]:
        card = {"id": model.name, "object": "model", "created": created, "owned_by": "headway"}
        return card | {"root": engine.config.model, "max_model_len": engine.info.max_model_len}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JsonResponse({"object": "list", "data": [model_card()]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return JsonResponse(model_card())

    @app.get("/version")
    async def show_version() -> Response:
        return JsonResponse({"version": app.version})

    @app.get("/health")
    @app.get("/ping")  # SageMaker's name for it
    @app.post("/ping")
    async def health() -> Response:
        engine.check_health()
        return JsonResponse({"status": "ok"})

    @app.get("/ready")
    async def ready() -> Response:
        engine.check_ready()
        return JsonResponse({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.registry), media_type="text/plain; version=0.0.4")

    _add_middleware(app, engine, keys, settings)
    return app


def _add_middleware(app: FastAPI, engine: EngineClient, keys: Keys, settings: ApiSettings) -> None:
    """From the inside out: a request meets the last one first."""
    app.add_middleware(Authenticate, keys)
    app.add_middleware(LogRequests, engine, keys, settings)
    app.add_middleware(LimitBody)
    if settings.allowed_origins:  # outside `Authenticate`, because a browser asks for leave without a key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=HEADERS_FOR_PAGES,
        )
    app.add_middleware(IdentifyRequest)
    if settings.root_path:
        routes = {*app.openapi()["paths"], *OPEN_PATHS, "/openapi.json"}
        app.add_middleware(RestorePrefix, settings.root_path, routes)
