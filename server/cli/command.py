"""What `serve` and `run-batch` do around their own work."""

import logging
from contextlib import ExitStack
from typing import Any

import typer

from headway.cli.refusals import refuse_all_at_once
from headway.cli.reporting import logging_to_stderr
from headway.cli.sources import Sources
from headway.cli.vllm_syntax import VllmSyntaxCommand
from headway.errors import HeadwayError

logger = logging.getLogger(__name__)


class ConfiguredCommand(VllmSyntaxCommand):
    """Acts on `SharedFlags`, and ends a failure with one line and exit status 1."""

    def invoke(self, ctx: Any) -> None:
        sources = Sources(ctx)
        with ExitStack() as stack:
            try:
                try:
                    sources.fill()
                finally:  # the log's format is one of the settings, and a fault in them goes to the log
                    stack.enter_context(logging_to_stderr(ctx.params["log_format"]))
                refuse_all_at_once(ctx, sources)
                sources.warn_of_unknown_variables()
                super().invoke(ctx)
            except HeadwayError as error:
                reason = sources.explain(str(error))
                if ctx.params["log_format"] == "json":
                    logger.error("%s", reason)
                else:
                    typer.echo(f"Error: {reason}", err=True)
                raise typer.Exit(1) from None
