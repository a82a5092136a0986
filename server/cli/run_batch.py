"""`headway run-batch`: its flags, and the choice between a model in this process and a server at --url."""

import math
import re
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from headway.api.http.listener import max_connections
from headway.bench.settings import api_root
from headway.cli.flags import EngineFlags, ModelFlags, ParserFlags, SharedFlags, with_flag_groups
from headway.cli.sources import is_typed
from headway.cli.values import parse_mm_limits
from headway.errors import BatchError
from headway.host import raise_open_file_limit

if TYPE_CHECKING:
    from headway.batch.job import OpenServer

SERVER_TIMEOUT_S = 30


@with_flag_groups
def run_batch(
    *,
    ctx: Context,
    input_file: Annotated[
        str | None,
        Option("--input-file", "--input", "-i", metavar="FILE", help="Requests, one a line. - is standard input."),
    ] = None,
    output_file: Annotated[
        str | None,
        Option("--output-file", "--output", "-o", metavar="FILE", help="Results. Those it has are not redone."),
    ] = None,
    models: ModelFlags,
    shared: SharedFlags,
    url: Annotated[str | None, Option(help="A running server to use, instead of loading the model here.")] = None,
    # Not OPENAI_API_KEY: that would hand a real key to whichever server --url names.
    api_key: Annotated[str | None, Option(help="That server's key.", show_default="$HEADWAY_API_KEY")] = None,
    server_timeout_s: Annotated[
        float | None, Option(help="How long that server may be unreachable.", show_default=str(SERVER_TIMEOUT_S))
    ] = None,
    priority: Annotated[
        int | None, Option(min=-(2**31), max=2**31 - 1, help="For lines that have none. Lower goes first.")
    ] = None,
    max_concurrency: Annotated[
        int | None,
        Option(min=1, help="How many requests are open at once.", show_default="twice the slots; with --url 256"),
    ] = None,
    engine: EngineFlags,
    parsers: ParserFlags,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to do what is missing."""
    from headway.batch.job import run_job  # imported late, so that --help is quick
    from headway.batch.lines import Defaults

    if input_file is None or output_file is None:  # not left to typer, which knows only of the command line
        ctx.fail(f"Missing option {'--input-file (-i)' if input_file is None else '--output-file (-o)'}.")
    source, target = _local_path(input_file, "/dev/stdin"), _local_path(output_file, "/dev/stdout")
    # Only what was typed can be out of place: variables and config files are shared with servers and other runs.
    if url is None:
        if is_typed(ctx, "api_key") or is_typed(ctx, "server_timeout_s"):
            raise BatchError("--api-key and --server-timeout-s need --url.")
        open_server, defaults = _in_process(models, engine, parsers, priority), Defaults(priority)
    else:
        _refuse_with_url(ctx, engine, parsers)
        is_model_typed = is_typed(ctx, "model") or is_typed(ctx, "model_flag")
        served_name = engine.served_model_name[0] if engine.served_model_name else None
        model = models.named() if is_model_typed else served_name or models.named()
        open_server, defaults = _at_url(url, api_key, server_timeout_s), Defaults(priority, model)
        _allow_connections(max_concurrency or 1)
    run_job(source, target, defaults, open_server, max_concurrency)


def _local_path(name: str, dash: str) -> Path:
    if re.match(r"[a-z0-9]+://", name):
        raise BatchError(f"-i and -o take local files, not URLs such as {name!r}.")
    return Path(dash if name == "-" else name)


def _in_process(models: ModelFlags, engine: EngineFlags, parsers: ParserFlags, priority: int | None) -> "OpenServer":
    from headway.batch.local import load
    from headway.engine.processing.submission import check_priority
    from headway.serving import hide_torch

    config = engine.to_config(models.named())
    check_priority(priority or 0, config.scheduling_policy)
    hide_torch(config)
    return partial(load, config, parsers.to_settings())


def _at_url(url: str, api_key: str | None, timeout_s: float | None) -> "OpenServer":
    from headway.api.http.keys import SECRET
    from headway.batch.remote import connect

    if api_key and not SECRET.fullmatch(api_key):
        raise BatchError("The API key must be printable ASCII, without spaces or line breaks.")
    if timeout_s is not None and not 0 < timeout_s < math.inf:
        raise BatchError(f"--server-timeout-s must be a number above 0, not {timeout_s:g}.")
    return partial(connect, api_root(url).removesuffix("/v1"), api_key, timeout_s or SERVER_TIMEOUT_S)


def _allow_connections(count: int) -> None:
    raise_open_file_limit()
    if count > (most := max_connections()):
        raise BatchError(f"The open-file limit (ulimit -Hn) allows a --max-concurrency of at most {most}.")


def _refuse_with_url(ctx: Context, *groups: EngineFlags | ParserFlags) -> None:
    for group in groups:
        for field in fields(group):
            value = getattr(group, field.name)
            if is_typed(ctx, field.name) and value != field.default and not _asks_only_for_text(field.name, value):
                flag = "--" + field.name.replace("_", "-")
                raise BatchError(f"{flag} can't change the server at --url. Give it to `headway serve` instead.")


def _asks_only_for_text(name: str, value: Any) -> bool:
    """Any server that generates can give that."""
    if name == "limit_mm_per_prompt":
        return not any(parse_mm_limits(value).values())
    return name == "language_model_only" or (name in ("runner", "task", "convert") and value in ("generate", "none"))
