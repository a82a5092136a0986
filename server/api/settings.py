"""The settings of the HTTP API, as opposed to the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

UvicornLogLevel = Literal["critical", "error", "warning", "info", "debug", "trace"]


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    """The API's settings. Each field is the `headway serve` flag of the same name (docs/serving.md)."""

    enable_auto_tool_choice: bool = True
    tool_call_parser: str | None = None  # None picks one from the chat template
    reasoning_parser: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_lora_dir: Path | None = None
    data_dir: Path | None = None
    database_url: str | None = field(default=None, repr=False)
    max_store_bytes: int = 20 << 30
    enable_response_store: bool = False
    response_ttl_hours: int = 720
    shutdown_timeout: float = 25
    replicas: int | None = None
    ray_address: str | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    root_path: str = ""
    disable_fastapi_docs: bool = False
    enable_log_requests: bool | None = None  # None leaves it to uvicorn's flags
    uvicorn_log_level: UvicornLogLevel | None = None
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: tuple[str, ...] = ()

    @property
    def logs_requests(self) -> bool:
        """Our one line for a request does the work of both vLLM's request log and uvicorn's access log."""
        if self.enable_log_requests is not None:
            return self.enable_log_requests
        return not self.disable_uvicorn_access_log and self.uvicorn_log_level not in ("critical", "error", "warning")
