"""`headway serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from headway.api.settings import ApiSettings
from headway.cli.flags import EngineFlags, ModelFlags, ParserFlags
from headway.cli.groups import with_flag_groups
from headway.cli.reporting import reporting_to_stderr
from headway.cli.values import parse_origins
from headway.engine.config import EngineConfig
from headway.errors import StartupError

logger = logging.getLogger(__name__)


@with_flag_groups
def serve(
    *,
    models: ModelFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    engine: EngineFlags,
    parsers: ParserFlags,
    stream_hold_s: Annotated[float, Option(help="How long a waiting stream's headers are held back.")] = 30,
    shutdown_timeout: Annotated[
        float, Option(help="Seconds for which SIGTERM lets started requests finish.")
    ] = ApiSettings.shutdown_timeout,
    max_step_ms: Annotated[
        float, Option(help="Prompts may lengthen a step that serves a live stream up to this.")
    ] = EngineConfig.max_step_ms,
    buffer_response: Annotated[bool, Option("--buffer-response", help="Pace every stream at its targets.")] = False,
    ttft_slo_ms: Annotated[
        float, Option(help="The default first-token target with --buffer-response.")
    ] = EngineConfig.ttft_slo_ms,
    tpot_slo_ms: Annotated[
        float, Option(help="The default target for a buffered stream's gaps.")
    ] = EngineConfig.tpot_slo_ms,
    api_key: Annotated[
        list[str] | None, Option(envvar="HEADWAY_API_KEY", help="A key that clients must send. May be repeated.")
    ] = None,
    api_keys_file: Annotated[
        Path | None, Option(help="A TOML file of keys with priorities, weights and limits. SIGHUP rereads it.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN", help="Web pages that may call the API: an origin, *, or a JSON list. May be repeated."
        ),
    ] = None,
) -> None:
    """Serve a model over OpenAI's API."""
    from headway.api.keys import Keys  # imported late, so that --help is quick
    from headway.api.server import run_server

    with reporting_to_stderr():
        config = engine.to_config(
            models.named(),
            max_step_ms=max_step_ms,
            buffer_response=buffer_response,
            ttft_slo_ms=ttft_slo_ms,
            tpot_slo_ms=tpot_slo_ms,
        )
        settings = parsers.to_settings(
            allowed_origins=parse_origins(allowed_origins or []), shutdown_timeout=shutdown_timeout
        )
        if not (api_key or os.environ.get("HEADWAY_API_KEY", "unset").strip()):
            raise StartupError("HEADWAY_API_KEY is empty. Unset it to serve without that key.")
        for flag, seconds in (("--stream-hold-s", stream_hold_s), ("--shutdown-timeout", shutdown_timeout)):
            if not seconds >= 0:
                raise StartupError(f"{flag} must be a number from 0 up, not {seconds}.")
        if ttft_slo_ms != EngineConfig.ttft_slo_ms and not buffer_response:
            logger.warning("--ttft-slo-ms applies only with --buffer-response")
        run_server(config, host, port, Keys(api_key or [], api_keys_file), stream_hold_s, settings)
