"""Serving under a proxy's path prefix (`--root-path`)."""

from collections.abc import Collection
from urllib.parse import quote

from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send


class RestorePrefix:
    """Middleware that puts back the prefix if a proxy has stripped it, since ASGI wants it in every path."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Collection[str]) -> None:
        self._app = app
        self._prefix = prefix.rstrip("/")
        self._routes = routes
        self._first_segments = set(map(_first_segment, routes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._prefix
        if not self._has_prefix(scope["path"]):
            scope["path"] = self._prefix + scope["path"]
            if raw_path := scope.get("raw_path"):
                scope["raw_path"] = quote(self._prefix).encode() + raw_path
        await self._app(scope, receive, send)

    def _has_prefix(self, path: str) -> bool:
        """A prefix may look like the start of a route. Under /v1, both /v1/models and /v1/v1/models list the models."""
        if path in self._routes or not f"{path}/".startswith(f"{self._prefix}/"):
            return False
        rest = path.removeprefix(self._prefix)
        return _first_segment(rest) in self._first_segments or _first_segment(path) not in self._first_segments


def route_path(scope: Scope) -> str:
    """The path without the prefix. It is the router's own reading, so that keys guard what is really served."""
    return get_route_path(scope) or "/"


def _first_segment(path: str) -> str:
    return path.removeprefix("/").partition("/")[0]
