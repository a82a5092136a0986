"""/docs, a page that shows /openapi.json and lets its reader try each route. FastAPI's own needs a CDN."""

from fastapi import APIRouter, Response

from headway.api.admin.pages import Page


def docs_router() -> APIRouter:
    router, page = APIRouter(), Page("docs/index.html")

    @router.get("/docs", include_in_schema=False)
    async def show_docs() -> Response:
        return page.response()

    return router
