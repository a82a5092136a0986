"""The routes for orchestrators and scrapers: the version, health, readiness and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from headway.api.http.wire import JsonResponse
from headway.engine.client import EngineClient


def probe_router(engine: EngineClient, version: str) -> APIRouter:
    router = APIRouter()

    @router.get("/version")
    async def show_version() -> Response:
        return JsonResponse({"version": version})

    @router.get("/health")
    @router.get("/ping")  # SageMaker's name for it
    @router.post("/ping")
    async def health() -> Response:
        engine.check_health()
        return JsonResponse({"status": "ok"})

    @router.get("/ready")
    async def ready() -> Response:
        engine.check_ready()
        return JsonResponse({"status": "ready"})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.registry), media_type="text/plain; version=0.0.4")

    return router
