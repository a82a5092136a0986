"""Puts the FastAPI app together from its protocols, its other routers and its middleware."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from headway.api.admin.api_docs import docs_router
from headway.api.admin.live_view import LiveViewRoutes
from headway.api.admin.loras import LoraRoutes
from headway.api.admin.probes import probe_router
from headway.api.admin.queue import QueueRoutes
from headway.api.admin.usage import usage_router
from headway.api.anthropic.count_tokens import count_tokens_router
from headway.api.anthropic.errors import AnswerAsAnthropic
from headway.api.anthropic.messages import MessagesAdapter
from headway.api.generation.adapter import BaseAdapter, ServedModel
from headway.api.generation.routes import model_router
from headway.api.http import middleware
from headway.api.http.bodies import LimitBody
from headway.api.http.errors import install_error_handlers
from headway.api.http.keys import Keys
from headway.api.openai.batches import BatchRoutes
from headway.api.openai.chat_completions import ChatAdapter
from headway.api.openai.completions import CompletionAdapter
from headway.api.openai.files import FileRoutes
from headway.api.openai.model_routes import ModelRoutes
from headway.api.openai.responses import ResponsesAdapter
from headway.api.openai.responses.stored.routes import ResponseRoutes
from headway.api.pooling import POOLING_ADAPTERS
from headway.api.settings import ApiSettings
from headway.engine.client import EngineClient
from headway.store.database import Store

ADAPTERS: dict[str, type[BaseAdapter]] = {
    **{each.path: each for each in (ChatAdapter, CompletionAdapter, ResponsesAdapter, MessagesAdapter)},
    **POOLING_ADAPTERS,
}
# Naming our errors also keeps FastAPI from advertising a 422 that we never send.
ERRORS: dict[int | str, dict[str, Any]] = {"default": {"description": "An error, in the shape of the route's protocol"}}
HEADERS_FOR_PAGES = [middleware.LABEL_HEADER, "Retry-After", "X-Headway-Priority", "X-Headway-Queue-Ms"]


def create_app(
    engine: EngineClient,
    keys: Keys,
    stream_hold_s: float,
    settings: ApiSettings = ApiSettings(),
    store: Store | None = None,
) -> FastAPI:
    app = FastAPI(
        title="Headway",
        version=_version(),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        docs_url=None,  # that page loads its scripts from a CDN
        redoc_url=None,
        responses=ERRORS,
    )
    middleware.declare_keys(app)
    install_error_handlers(app)
    model = app.state.model = ServedModel(engine, settings, store)
    app.state.priority_rules = model.priority_rules
    for adapter_type in dict.fromkeys(ADAPTERS.values()):
        if adapter_type is not ResponsesAdapter:  # its route may need the store
            app.include_router(model_router(adapter_type, model, stream_hold_s))
    app.include_router(ResponseRoutes(model, stream_hold_s).router)
    app.include_router(ModelRoutes(model).router)
    app.include_router(count_tokens_router(model))
    app.include_router(FileRoutes(model).router)
    app.include_router(BatchRoutes(model).router)
    app.include_router(QueueRoutes(model).router)
    app.include_router(usage_router(model))
    app.include_router(LoraRoutes(engine, settings.allowed_lora_dir).router)
    app.include_router(LiveViewRoutes(engine).router)
    app.include_router(probe_router(engine, app.version))
    if not settings.disable_fastapi_docs:
        app.include_router(docs_router())
    _add_middleware(app, engine, keys, settings)
    return app


def _add_middleware(app: FastAPI, engine: EngineClient, keys: Keys, settings: ApiSettings) -> None:
    """Adds the middleware from the inside out, so a request meets the last one first."""
    app.add_middleware(middleware.Authenticate, keys)
    app.add_middleware(middleware.LogRequests, engine, keys, settings, model_paths=ADAPTERS)
    app.add_middleware(LimitBody)
    if settings.allowed_origins:  # outside `Authenticate`, because a browser asks for leave without a key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=HEADERS_FOR_PAGES,
        )
    app.add_middleware(middleware.IdentifyRequest)
    app.add_middleware(AnswerAsAnthropic)
    if settings.root_path:
        routes = {*app.openapi()["paths"], *middleware.OPEN_PATHS, "/openapi.json"}
        app.add_middleware(middleware.RestorePrefix, settings.root_path, routes)


def _version() -> str:
    try:
        return version("headway")
    except PackageNotFoundError:  # it runs from a checkout that isn't installed
        return "unknown"
