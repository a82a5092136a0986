"""Compares the steady capacity of servers that take turns, and plots the share of targets met against the rate.

    python benchmarks/capacity.py capacity.json --loads 0.6 0.8 0.9 1 --plot capacity.png \\
        --server "Headway=http://127.0.0.1:8000" --server "Buffered=http://127.0.0.1:8000 --buffer-response"

Every trial is saved as it ends, and a later run measures only what the file lacks. Without --server, it only reports.
"""

import argparse
import asyncio
import json
import math
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

import uvloop
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headway.bench.backlog import MAX_GROWTH
from headway.bench.benchmark import run_trial, warm_up
from headway.bench.client import Client, connect
from headway.bench.record import BenchRecord
from headway.bench.report import Document, describe_trial
from headway.bench.settings import DEFAULT_MIX, BenchError, Endpoint, RequestFormat, Traffic, api_root, parse_mix
from headway.bench.trial import REQUIRED_PERCENT, TrialRunner
from headway.host import raise_open_file_limit

SWITCHES = ("--buffer-response", "--no-priorities", "--no-scheduling-fields", "--no-logit-bias")
TIMEOUT_S = 900
BURST_RATE = 1000
SETTLE_S = 0.2  # for a server to notice hang-ups
# A trial that is worse than either of these leaves no hope for a higher rate.
CLEAR_MET_SHARE = 0.7
CLEAR_GROWTH = 2 * MAX_GROWTH


@dataclass
class Results:
    """The JSON file. It has an entry for each mix, with its `classes`, `servers`, `bursts` and `trials`."""

    path: Path
    mixes: dict[str, Document]

    @classmethod
    def load(cls, path: Path) -> "Results":
        return cls(path, json.loads(path.read_text())["mixes"] if path.exists() else {})

    def save(self) -> None:
        draft = self.path.with_name(f"{self.path.name}.part")  # so that a Ctrl-C can't leave half a file
        draft.write_text(json.dumps({"mixes": self.mixes}) + "\n")
        draft.replace(self.path)


def select(rows: list[Document], **wanted: object) -> list[Document]:
    return [row for row in rows if wanted.items() <= row.items()]


def parse_server(spec: str) -> tuple[str, Endpoint]:
    name, _, rest = spec.partition("=")
    url, *switches = rest.split() or [""]
    if not (name and url and set(switches) <= set(SWITCHES)):
        raise BenchError(f"--server {spec!r} must be NAME=URL, and then any of {', '.join(SWITCHES)}.")
    buffer_response, no_priorities, no_fields, no_logit_bias = (switch in switches for switch in SWITCHES)
    request_format = RequestFormat(
        priorities=not (no_priorities or no_fields),
        scheduling_fields=not no_fields,
        buffer_response=buffer_response,
        logit_bias=not no_logit_bias,
    )
    return name, Endpoint(api_root(url), None, None, request_format, TIMEOUT_S)


async def raw_throughput(client: Client, traffic: Traffic) -> float:
    """The requests a second that a server completes when it gets them all at once, without priorities or targets."""
    plain = replace(client.endpoint.request_format, scheduling_fields=False)
    client = replace(client, endpoint=replace(client.endpoint, request_format=plain))
    trial = await TrialRunner(client.send, traffic, BURST_RATE).run(lambda progress: None)
    for record in trial.records:
        if record.status != "completed":
            raise BenchError(f"{client.endpoint.url} didn't complete a request of the burst: {record.reason}")
    return len(trial.records) / (trial.records[-1].arrival_s + trial.drain_s)


async def wait_until_idle(client: Client, traffic: Traffic) -> None:
    """Sends a tiny request of the worst priority, which waits behind anything that the server still has."""
    await asyncio.sleep(SETTLE_S)
    last = max(traffic.mix, key=lambda each: each.priority)
    probe = replace(last, tokens_in=1, tokens_out=1, ttft_ms=None, tpot_ms=None)
    await client.send(BenchRecord(probe, time.perf_counter()), time.perf_counter)


def failed_clearly(trial: Document) -> bool:
    growth = trial["backlog_growth"]
    has_run_away = "backlog" in trial["failures"] and (growth is None or growth > CLEAR_GROWTH)
    return has_run_away or (trial["overall"]["met_share"] or 0) < CLEAR_MET_SHARE


class Tournament:
    """Measures one mix. In each round, the servers take turns at a burst and then at each rate, with the same seed."""

    def __init__(self, results: Results, options: argparse.Namespace) -> None:
        self.results, self.options = results, options
        self.endpoints = dict(map(parse_server, options.server))
        if len(self.endpoints) < len(options.server):
            raise BenchError("Two servers have the same name.")
        self.mix = parse_mix(options.classes or DEFAULT_MIX)
        self.clients: dict[str, Client] = {}
        self.min_duration_s = 0.0

        classes = [asdict(each) for each in self.mix]
        self.saved = results.mixes.setdefault(
            options.mix, {"classes": classes, "servers": {}, "bursts": [], "trials": []}
        )
        if self.saved["classes"] != classes:
            raise BenchError(f"{results.path} has other classes for the mix {options.mix!r}. Choose another --mix.")
        for name, endpoint in self.endpoints.items():
            request_format = asdict(endpoint.request_format)
            if self.saved["servers"].setdefault(name, request_format) != request_format:
                raise BenchError(f"{results.path} has other options for the server {name!r}. Choose another name.")

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            for name, endpoint in self.endpoints.items():
                self.clients[name] = await stack.enter_async_context(connect(endpoint))
            self.results.save()
            for client in self.clients.values():
                self.min_duration_s = max(self.min_duration_s, await warm_up(client, Traffic(self.mix, 0, 1, 0)))
            for round_index in range(self.options.rounds):
                await self._measure_bursts(round_index)
                for rate, load in self._rates(round_index):
                    for name in list(self.clients)[:: -1 if round_index % 2 else 1]:
                        await self._measure_rate(name, round_index, rate, load)

    def _rates(self, round_index: int) -> list[tuple[float, float | None]]:
        """Each with its load, if it has one. That counts from the round's first burst, since machines drift."""
        if self.options.rates:
            return [(rate, None) for rate in sorted(self.options.rates)]
        unit = select(self.saved["bursts"], round=round_index)[0]["raw_per_s"]
        return [(float(f"{load * unit:.3g}"), load) for load in sorted(self.options.loads)]

    async def _measure_bursts(self, round_index: int) -> None:
        by_url: dict[str, float] = {}  # a burst has no scheduling fields, so entries with one URL share it
        for name, client in self.clients.items():
            url = client.endpoint.url
            if earlier := select(self.saved["bursts"], server=name, round=round_index):
                by_url[url] = earlier[0]["raw_per_s"]
                continue
            if url not in by_url:
                traffic = Traffic(self.mix, 0, self.options.burst_requests, round_index)
                by_url[url] = await raw_throughput(client, traffic)
            print(f"{name}, round {round_index + 1}: raw throughput {by_url[url]:.3g} req/s", flush=True)
            self.saved["bursts"].append({"server": name, "round": round_index, "raw_per_s": by_url[url]})
            self.results.save()

    async def _measure_rate(self, name: str, round_index: int, rate: float, load: float | None) -> None:
        earlier = select(self.saved["trials"], server=name, round=round_index)
        if any(each["rate_per_s"] == rate or (each["rate_per_s"] < rate and failed_clearly(each)) for each in earlier):
            return
        duration_s = max(self.options.duration_s, self.min_duration_s)
        traffic = Traffic(self.mix, duration_s, self.options.min_requests, round_index)
        print(f"{name}, round {round_index + 1}: ", end="", flush=True)
        # Missed targets don't stop it: the share at such a stop is that of the worst stretch, not of the rate.
        trial = await run_trial(self.clients[name], traffic, rate, stop_on=["backlog"])
        self.saved["trials"].append({"server": name, "round": round_index, "load": load, **describe_trial(trial)})
        self.results.save()
        if trial.stopped_early:
            await wait_until_idle(self.clients[name], traffic)


def print_table(results: Results) -> None:
    print("\n| Mix | Server | Raw throughput, req/s | Steady capacity, req/s | Of raw | Capacity in each round |")
    print("|---|---|---|---|---|---|")
    for mix_name, mix in results.mixes.items():
        for name in mix["servers"]:
            trials = select(mix["trials"], server=name)
            rounds = [select(trials, round=index) for index in sorted({trial["round"] for trial in trials})]
            if not rounds:
                continue
            raws = {burst["round"]: burst["raw_per_s"] for burst in select(mix["bursts"], server=name)}
            raw, capacity = median(raws.values()), median(map(capacity_of, rounds))
            share = median(capacity_of(own) / raws[own[0]["round"]] for own in rounds)
            each = ", ".join(map(describe_capacity, rounds))
            print(f"| {mix_name} | {name} | {raw:.3g} | {capacity:.3g} | {share:.0%} | {each} |")


def capacity_of(trials: list[Document]) -> float:
    return max((trial["rate_per_s"] for trial in trials if trial["passed"]), default=0)


def describe_capacity(trials: list[Document]) -> str:
    capacity, rates = capacity_of(trials), [trial["rate_per_s"] for trial in trials]
    if not capacity:
        return f"< {min(rates):.3g}"
    return f"{'≥ ' if capacity == max(rates) else ''}{capacity:.3g}"


def plot(results: Results) -> Figure:
    mixes = {name: mix for name, mix in results.mixes.items() if mix["trials"]}
    names = dict.fromkeys(name for mix in mixes.values() for name in mix["servers"])
    # Each is drawn thinner than the one before, so that servers with the same results stay visible.
    styles = {
        name: {"color": f"C{index}", "marker": "o", "markersize": 12 * 0.72**index, "linewidth": 4 * 0.65**index}
        for index, name in enumerate(names)
    }
    figure = Figure(figsize=(3 + 4 * len(mixes), 4.2), dpi=130, layout="constrained")
    panels = figure.subplots(ncols=len(mixes), sharey=True, squeeze=False)[0]
    for axes, (mix_name, mix) in zip(panels, mixes.items(), strict=True):
        axes.axhline(REQUIRED_PERCENT, color="grey", linestyle="--", linewidth=1)
        for name, style in styles.items():
            points = median_points(select(mix["trials"], server=name))
            axes.plot([each[0] for each in points], [each[1] for each in points], **style)
            for rate, percent, grew in points:
                axes.plot(rate, percent, **style, markerfacecolor="white" if grew else None, zorder=3)
        axes.set(title=mix_name, xlabel="requests/s", ylim=(-3, 103))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("requests that met their targets, %")
    legend = [
        *(Line2D([], [], **style, label=name) for name, style in styles.items()),
        Line2D([], [], color="grey", linestyle="", marker="o", fillstyle="none", label="hollow: the backlog grew"),
        Line2D([], [], color="grey", linestyle="--", linewidth=1, label=f"{REQUIRED_PERCENT}% required"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def median_points(trials: list[Document]) -> list[tuple[float, float, bool]]:
    """For each load or rate: the median rate and percentage of targets met, and whether the backlog mostly grew."""
    groups = defaultdict(list)
    for trial in trials:
        groups[("load", trial["load"]) if trial["load"] else ("rate", trial["rate_per_s"])].append(trial)
    return sorted(
        (
            median(trial["rate_per_s"] for trial in rounds),
            median(100 * (trial["overall"]["met_share"] or 0) for trial in rounds),
            2 * sum("backlog" in trial["failures"] for trial in rounds) >= len(rounds),
        )
        for rounds in groups.values()
    )


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the results, as JSON")
    parser.add_argument("--server", action="append", help=f"NAME=URL, and then any of {', '.join(SWITCHES)}")
    parser.add_argument("--mix", default="Default mix", help="its name in the file, and its panel's title")
    parser.add_argument("--class", dest="classes", action="append", help="as for headway bench")
    rates = parser.add_mutually_exclusive_group()
    rates.add_argument("--rates", type=positive, nargs="+", help="requests a second")
    rates.add_argument(
        "--loads", type=positive, nargs="+", default=[0.4, 0.6, 0.8, 0.9, 1, 1.1], help="times a round's raw throughput"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--duration-s", type=positive, default=60)
    parser.add_argument("--min-requests", type=positive, default=50)
    parser.add_argument("--burst-requests", type=positive, default=100, help="for the raw throughput")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    results = Results.load(options.file)
    if options.server:
        raise_open_file_limit()
        uvloop.run(Tournament(results, options).run())
    if not any(mix["trials"] for mix in results.mixes.values()):
        raise BenchError(f"{options.file} holds no trials. Name a server with --server.")
    print_table(results)
    if options.plot:
        plot(results).savefig(options.plot)


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"Error: {error}")
