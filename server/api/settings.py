"""The settings of the HTTP API, as opposed to the engine's."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    """Each field is the `headway serve` flag of the same name (docs/serving.md)."""

    enable_auto_tool_choice: bool = True
    tool_call_parser: str | None = None  # None picks one from the chat template
    reasoning_parser: str | None = None
    allowed_origins: tuple[str, ...] = ()
    shutdown_timeout: float = 25
    replicas: int | None = None
    ray_address: str | None = None
