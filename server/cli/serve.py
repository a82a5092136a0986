"""`headway serve`: its own flags, and how they become the settings of the server and the engine."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from headway.api.http.listener import check_host, tls_context
from headway.api.settings import ApiSettings, UvicornLogLevel
from headway.cli.flags import EngineFlags, ModelFlags, ParserFlags, SharedFlags, with_flag_groups
from headway.cli.values import parse_count, parse_endpoints, parse_origins, parse_root_path
from headway.engine.config import EngineConfig
from headway.errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TlsFlags:
    """The flags for HTTPS, named as in uvicorn and so in vLLM."""

    ssl_certfile: Annotated[Path | None, Option(help="Serve HTTPS with this PEM certificate chain.")] = None
    ssl_keyfile: Annotated[Path | None, Option(help="Its private key.", show_default="in --ssl-certfile")] = None
    ssl_keyfile_password: Annotated[str | None, Option(help="For an encrypted key.")] = None
    ssl_ca_certs: Annotated[Path | None, Option(help="The authorities that sign clients' certificates.")] = None
    ssl_cert_reqs: Annotated[
        int, Option(min=0, max=2, help="A client's certificate is 0: not asked for, 1: optional, 2: required.")
    ] = 0
    ssl_ciphers: Annotated[str | None, Option(help="An OpenSSL cipher list, for TLS 1.2.")] = None


@dataclass(frozen=True)
class HttpFlags:
    """The HTTP server's flags. Each fills the `ApiSettings` field of the same name."""

    allowed_origins: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN", help="Web pages that may call the API: an origin, *, or a JSON list. May be repeated."
        ),
    ] = None
    root_path: Annotated[
        str | None, Option(metavar="PATH", help="The prefix under which a proxy serves the API, such as /llm.")
    ] = None
    disable_fastapi_docs: Annotated[bool, Option(help="Don't serve /docs and /openapi.json.")] = False
    uvicorn_log_level: Annotated[
        UvicornLogLevel | None,
        Option(help="For the HTTP server's messages. From warning up, requests get no line either."),
    ] = None
    disable_uvicorn_access_log: Annotated[bool, Option(help="Log no line for each request.")] = False
    disable_access_log_for_endpoints: Annotated[
        list[str] | None, Option(metavar="PATHS", help="Log no line for these, such as /version,/v1/models.")
    ] = None

    def to_fields(self) -> dict[str, Any]:
        return asdict(self) | {
            "allowed_origins": parse_origins(self.allowed_origins or []),
            "root_path": parse_root_path(self.root_path or ""),
            "disable_access_log_for_endpoints": parse_endpoints(self.disable_access_log_for_endpoints or []),
        }


@dataclass(frozen=True)
class StoreFlags:
    """The flags for the database of files, batches and usage. Each fills the `ApiSettings` field of the same name."""

    data_dir: Annotated[
        Path | None, Option(file_okay=False, help="The folder for the SQLite store.", show_default="your state folder")
    ] = None
    database_url: Annotated[
        str | None,
        Option(metavar="URL", help="postgresql://... for a store that servers share, or none.", show_default="SQLite"),
    ] = None
    max_store_bytes: Annotated[str, Option(metavar="COUNT", help="The most that the store may hold.")] = "20G"
    enable_response_store: Annotated[bool, Option(help="Store what /v1/responses answers.")] = False
    response_ttl_hours: Annotated[int, Option(min=1, max=87_600, help="How long a stored response is kept.")] = 720

    def to_fields(self) -> dict[str, Any]:
        from headway.store.location import database_url_of  # imported late, so that --help is quick

        url = database_url_of(self.data_dir, self.database_url)  # so that a fault shows before the model is loaded
        if self.enable_response_store and not url:
            raise StartupError("--enable-response-store needs a store, but --database-url is none.")
        if (max_bytes := parse_count("max_store_bytes", self.max_store_bytes)) < 1:
            raise StartupError(f"--max-store-bytes must be at least 1, not {max_bytes}.")
        return asdict(self) | {"max_store_bytes": max_bytes}


@with_flag_groups
def serve(
    *,
    models: ModelFlags,
    shared: SharedFlags,
    check_config: Annotated[bool, Option(help="Check the settings and exit, without loading a model.")] = False,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    engine: EngineFlags,
    parsers: ParserFlags,
    stream_hold_s: Annotated[float, Option(help="How long a waiting stream's headers are held back.")] = 30,
    shutdown_timeout: Annotated[
        float, Option(help="Seconds for which SIGTERM lets started requests finish.")
    ] = ApiSettings.shutdown_timeout,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines, on Ray Serve.")] = None,
    ray_address: Annotated[
        str | None, Option(help="The Ray cluster for --replicas.", show_default="a local Ray of its own")
    ] = None,
    max_step_ms: Annotated[
        float, Option(help="Prompts may lengthen a step that serves a live stream up to this.")
    ] = EngineConfig.max_step_ms,
    buffer_response: Annotated[bool, Option(help="Pace every stream at its targets.")] = False,
    ttft_slo_ms: Annotated[
        float, Option(help="The default first-token target with --buffer-response.")
    ] = EngineConfig.ttft_slo_ms,
    tpot_slo_ms: Annotated[
        float, Option(help="The default target for a buffered stream's gaps.")
    ] = EngineConfig.tpot_slo_ms,
    api_key: Annotated[
        list[str] | None, Option(help="A key that clients must send. May be repeated.", show_default="$HEADWAY_API_KEY")
    ] = None,
    api_keys_file: Annotated[
        Path | None, Option(help="A TOML file of keys with priorities, weights and limits. SIGHUP rereads it.")
    ] = None,
    allowed_lora_dir: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="Admin keys may load LoRA adapters from this folder while serving."),
    ] = None,
    store: StoreFlags,
    http: HttpFlags,
    tls: TlsFlags,
) -> None:
    """Serve a model over OpenAI's API."""
    from headway.api.http.keys import Keys  # imported late, so that --help is quick
    from headway.serving import run_server

    config = engine.to_config(
        models.named(),
        max_step_ms=max_step_ms,
        buffer_response=buffer_response,
        ttft_slo_ms=ttft_slo_ms,
        tpot_slo_ms=tpot_slo_ms,
    )
    settings = parsers.to_settings(
        shutdown_timeout=shutdown_timeout,
        replicas=replicas,
        ray_address=ray_address,
        allowed_lora_dir=allowed_lora_dir,
        **store.to_fields(),
        **http.to_fields(),
    )
    if ray_address and not replicas:
        raise StartupError("--ray-address needs --replicas.")
    if allowed_lora_dir and not config.enable_lora:
        raise StartupError("--allowed-lora-dir needs --enable-lora.")
    for flag, seconds in (("--stream-hold-s", stream_hold_s), ("--shutdown-timeout", shutdown_timeout)):
        if not seconds >= 0:
            raise StartupError(f"{flag} must be a number from 0 up, not {seconds}.")
    if ttft_slo_ms != EngineConfig.ttft_slo_ms and not buffer_response:
        logger.warning("--ttft-slo-ms applies only with --buffer-response")
    keys, context = Keys(api_key or [], api_keys_file), tls_context(**asdict(tls))
    if check_config:
        _check(config, host, settings)
    else:
        run_server(config, host, port, keys, stream_hold_s, settings, context)


def _check(config: EngineConfig, host: str, settings: ApiSettings) -> None:
    from headway.cli.preflight import check_settings
    from headway.cluster.deployment import require_ray

    check_host(host)
    if settings.replicas:
        require_ray()
    unchecked = "The model's weights weren't read" if check_settings(config) else "The model wasn't fetched"
    echo(f"The settings are valid. {unchecked}, and the port, the device and its memory weren't tried.")
