"""vLLM's two routes that load and unload LoRA adapters while the server runs."""

import os
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException

from headway.api.http.bodies import JsonRoute
from headway.api.http.middleware import key_of
from headway.api.http.schema import Body
from headway.engine.client import EngineClient
from headway.errors import InvalidRequestError

MAX_PATH_CHARACTERS = 4096


class LoadLoraRequest(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None


class UnloadLoraRequest(Body):
    lora_name: str


class LoraRoutes:
    def __init__(self, engine: EngineClient, allowed_folder: Path | None) -> None:
        self._engine = engine
        self._allowed_folder = allowed_folder
        self.router = APIRouter(route_class=JsonRoute)
        self.router.post("/v1/load_lora_adapter")(self.load_lora_adapter)
        self.router.post("/v1/unload_lora_adapter")(self.unload_lora_adapter)

    async def load_lora_adapter(self, body: LoadLoraRequest, request: Request) -> Response:
        folder = _inside(self._folder_for(request), body.lora_path)
        await self._engine.load_lora(body.lora_name, folder, load_inplace=bool(body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, body: UnloadLoraRequest, request: Request) -> Response:
        self._folder_for(request)
        self._engine.unload_lora(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def _folder_for(self, request: Request) -> Path:
        """Refuses a request that may not change the adapters."""
        if not key_of(request).admin:
            raise HTTPException(403, "Only an admin key may load or unload adapters")
        if not self._allowed_folder:
            raise HTTPException(403, "Adapters can be loaded and unloaded only with --allowed-lora-dir")
        return self._allowed_folder


def _inside(allowed: Path, path: str) -> Path:
    """The folder that the path leads to, through any links. One refusal for all faults tells nothing of other files."""
    if path.isprintable() and len(path) <= MAX_PATH_CHARACTERS:
        folder = Path(os.path.realpath(allowed / path))
        if folder.is_relative_to(os.path.realpath(allowed)) and os.path.isdir(folder):
            return folder
    raise InvalidRequestError(f"lora_path {path!r:.200} is not a folder within --allowed-lora-dir.", "lora_path")
