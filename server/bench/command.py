"""The options of `headway bench`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from headway.bench.settings import (
    DEFAULT_MIX,
    Api,
    BenchError,
    Endpoint,
    Outputs,
    RequestClass,
    RequestFormat,
    Traffic,
    api_root,
    parse_mix,
)
from headway.bench.trial import Search
from headway.host import raise_open_file_limit

SEARCH_MIN_REQUESTS = 50


def _search_option(help: str, **settings: Any) -> Any:
    return Option(help=help, rich_help_panel="With --find-capacity", **settings)


def bench(
    url: Annotated[str, Argument(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, Option(help="The model to ask for.", show_default="the server's first")] = None,
    # Not OPENAI_API_KEY: that would hand a real key to whichever server is being measured.
    api_key: Annotated[str | None, Option(envvar="HEADWAY_API_KEY", help="Sent as a bearer token.")] = None,
    rate: Annotated[float, Option(help="Requests a second, of all classes. A search starts here.")] = 1,
    duration_s: Annotated[float, Option(help="How long requests arrive in a trial.")] = 60,
    min_requests: Annotated[
        int | None,
        Option(min=1, help="Lengthens a trial that has fewer.", show_default=f"1; in a search {SEARCH_MIN_REQUESTS}"),
    ] = None,
    seed: Annotated[int, Option(help="Seeds the arrival times. Prompts are always new.")] = 0,
    class_specs: Annotated[
        list[str] | None,
        Option(
            "--class",
            metavar="NAME:KEY=N,...",
            help="A class of requests; repeat it for more. Keys: in, out, share, priority, ttft_ms, tpot_ms, total_ms.",
            show_default="80% interactive, 20% bulk",
        ),
    ] = None,
    api: Annotated[Api, Option(help="completions sends token ids, and chat sends text.")] = "completions",
    buffer_response: Annotated[
        bool, Option("--buffer-response", help="Ask for streams paced at ttft_ms and tpot_ms.")
    ] = False,
    no_priorities: Annotated[bool, Option("--no-priorities", help="Send targets but no priorities.")] = False,
    no_scheduling_fields: Annotated[
        bool, Option("--no-scheduling-fields", help="Send neither. Targets are still judged.")
    ] = False,
    no_logit_bias: Annotated[bool, Option("--no-logit-bias", help="Let the model choose its tokens.")] = False,
    timeout_s: Annotated[float, Option(help="When a request fails, unless its total_ms is longer.")] = 300,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Save the results as JSON.")] = None,
    plot_path: Annotated[Path | None, Option("--plot", metavar="FILE", help="Save a .png, .svg or .pdf.")] = None,
    find_capacity: Annotated[
        bool, Option("--find-capacity", help="Find the highest rate with a steady backlog and 90% of targets met.")
    ] = False,
    precision: Annotated[float, _search_option("Stop once a rate this share above the best has failed.")] = 0.1,
    max_trials: Annotated[int, _search_option("Stop after this many trials.", min=1)] = 12,
    min_rate: Annotated[float, _search_option("Don't halve the rate below this.")] = 0.05,
    settle_s: Annotated[float, _search_option("The pause between trials.")] = 2,
) -> None:
    """Measure latency and goodput of any OpenAI-compatible server under Poisson traffic."""
    import uvloop  # takes a quarter less CPU time for each token than asyncio's loop

    from headway.bench import benchmark  # imported late, so that --help is quick

    try:
        _check_positive(rate=rate, duration_s=duration_s, timeout_s=timeout_s, precision=precision, min_rate=min_rate)
        if not 0 <= settle_s < math.inf:
            raise BenchError(f"--settle-s must be a number from 0, not {settle_s:g}.")
        mix = parse_mix(class_specs or DEFAULT_MIX)
        traffic = Traffic(mix, duration_s, min_requests or (SEARCH_MIN_REQUESTS if find_capacity else 1), seed)
        traffic.count(rate)  # refuses too many before any is sent
        request_format = RequestFormat(
            api=api,
            priorities=not (no_priorities or no_scheduling_fields),
            scheduling_fields=not no_scheduling_fields,
            buffer_response=buffer_response,
            logit_bias=api == "completions" and not no_logit_bias,
        )
        _check_buffering(request_format, mix)
        endpoint = Endpoint(api_root(url), model, api_key, request_format, timeout_s)
        outputs = Outputs(json_path, plot_path)

        raise_open_file_limit()
        if find_capacity:
            search = Search(rate, min_rate, precision, max_trials)
            uvloop.run(benchmark.find_capacity(endpoint, traffic, search, settle_s, outputs))
        else:
            uvloop.run(benchmark.measure_rate(endpoint, traffic, rate, outputs))
    except BenchError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def _check_positive(**options: float) -> None:
    for name, value in options.items():
        if not 0 < value < math.inf:
            raise BenchError(f"--{name.replace('_', '-')} must be a number above 0, not {value:g}.")


def _check_buffering(request_format: RequestFormat, mix: list[RequestClass]) -> None:
    if request_format.buffer_response and not request_format.scheduling_fields:
        raise BenchError("--buffer-response needs a field that --no-scheduling-fields leaves out.")
    if request_format.buffer_response and not any(request_class.has_pace for request_class in mix):
        raise BenchError("--buffer-response needs a class with ttft_ms or tpot_ms.")
