"""What happens before `serve` and `run-batch` run: settings are gathered and checked, and logging is set up."""

import logging
from contextlib import ExitStack
from typing import Any

import typer

from headway.cli.logs import logging_to_stderr
from headway.cli.sources import Sources
from headway.cli.vllm_compat import FixedFlag, VllmSyntaxCommand, findings_of
from headway.errors import HeadwayError, StartupError

logger = logging.getLogger(__name__)

POINTER = "For the flags of vLLM that Headway lacks, see docs/migrating.md."


class ConfiguredCommand(VllmSyntaxCommand):
    """A command that acts on `SharedFlags`, and ends a failure with one line and exit status 1."""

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


def refuse_all_at_once(ctx: Any, sources: Sources) -> None:
    """List every flag that can't be used in one error, so that nobody finds them one attempt at a time.

    A fault in the command line is a usage error, with exit status 2. Any other raises `StartupError`.
    """
    findings = findings_of(ctx)
    typed = {flag.name: flag for flag in findings.fixed_flags}  # the last of each counts, and beats the file's
    in_file = [flag for flag in sources.fixed_flags if flag.name not in typed]
    usage_errors = findings.refusals + _objections(list(typed.values()), ctx)
    objections = _objections(in_file, ctx)
    reasons = usage_errors + sources.refusals + objections + _unknown_parsers(ctx)
    pointers = [POINTER] if usage_errors or objections or sources.has_unknown_keys else []
    message = " ".join(dict.fromkeys(reasons + pointers))
    if usage_errors:
        ctx.fail(message)
    if reasons:
        raise StartupError(message)


def _objections(flags: list[FixedFlag], ctx: Any) -> list[str]:
    return [objection for flag in flags if (objection := flag.objection(ctx.params))]


def _unknown_parsers(ctx: Any) -> list[str]:
    from headway.api.chat.dialect import check_parser_names  # imported late, so that --help is quick

    if ctx.params.get("url"):  # they are that server's concern
        return []
    reasons = []
    for names in ((ctx.params["tool_call_parser"], None), (None, ctx.params["reasoning_parser"])):
        try:
            check_parser_names(*names)
        except StartupError as error:
            reasons.append(str(error))
    return reasons
