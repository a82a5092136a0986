"""The one error that lists every flag that can't be used, so that nobody finds them one attempt at a time."""

from typing import Any

from headway.cli.sources import Sources
from headway.cli.vllm_flags import FixedFlag
from headway.cli.vllm_syntax import findings_of
from headway.errors import StartupError

POINTER = "For the flags of vLLM that Headway lacks, see docs/migrating.md."


def refuse_all_at_once(ctx: Any, sources: Sources) -> None:
    """A fault in the command line is a usage error, with exit status 2. Any other raises `StartupError`."""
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
