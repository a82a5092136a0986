"""Draws the results for `--plot`."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from headway.bench.record import BenchRecord, BenchSummary
from headway.bench.settings import RequestClass
from headway.bench.trial import REQUIRED_PERCENT, Search, Trial


def plot_trial(trial: Trial) -> Figure:
    """First-token latency over time. Each class has its own panel, as their latencies lie far apart."""
    figure = Figure(figsize=(9, 1 + 2.5 * len(trial.mix)), layout="constrained")
    figure.suptitle(f"First-token latency at {trial.rate:.4g} requests/s")
    panels = figure.subplots(len(trial.mix), sharex=True, squeeze=False)[:, 0]
    for axes, request_class in zip(panels, trial.mix, strict=True):
        _plot_class(axes, request_class, trial.records_of(request_class))
    panels[-1].set_xlabel("arrival, s")
    return figure


def plot_search(search: Search) -> Figure:
    """The share that met their targets, against the rate."""
    trials = sorted(search.trials, key=lambda trial: trial.rate)
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    legend = [("overall", _plot_shares(axes, trials, [trial.overall() for trial in trials], "black", width=3))]
    summaries = [trial.by_class() for trial in trials]
    for index, name in enumerate(summaries[0]):
        legend.append((name, _plot_shares(axes, trials, [each[name] for each in summaries], f"C{index}", width=1.2)))
    legend.append((f"{REQUIRED_PERCENT}% required", axes.axhline(REQUIRED_PERCENT, color="grey", linestyle="--")))
    if search.best:
        legend.append(
            (f"capacity, {search.best.rate:.4g}", axes.axvline(search.best.rate, color="grey", linestyle=":"))
        )
    if grown := [trial for trial in trials if "backlog" in trial.failures]:
        percents = [_percent_met(trial.overall()) for trial in grown]
        (crosses,) = axes.plot([trial.rate for trial in grown], percents, "x", color="red", markersize=14)
        legend.append(("backlog grew", crosses))
    if any(trial.stopped_early for trial in trials):
        legend.append(("stopped early", Line2D([], [], color="grey", linestyle="", marker="o", fillstyle="none")))

    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlim(trials[0].rate / 1.6, trials[-1].rate * 1.6)  # wide enough for a tick
    axes.set(title="Requests that met their targets", xlabel="requests/s", ylabel="%", ylim=(-3, 103))
    axes.grid(alpha=0.3)
    labels, handles = zip(*legend, strict=True)
    for text in figure.legend(handles, labels, loc="outside right upper").get_texts():
        text.set_parse_math(False)
    return figure


def _plot_class(axes: Axes, request_class: RequestClass, records: Sequence[BenchRecord]) -> None:
    answered = [record for record in records if record.ttft_ms is not None]
    for met, label, marker, color in ((True, "met targets", "o", "C0"), (False, "missed a target", "x", "C3")):
        points = [(record.arrival_s, record.ttft_ms) for record in answered if record.met is met]
        if points:
            axes.plot(*zip(*points, strict=True), linestyle="", marker=marker, markersize=5, color=color, label=label)
    if unanswered_s := [record.arrival_s for record in records if record.ttft_ms is None]:
        near_top = [0.96] * len(unanswered_s)
        axes.plot(unanswered_s, near_top, "^", color="black", transform=axes.get_xaxis_transform(), label="no token")
    if request_class.ttft_ms:
        axes.axhline(request_class.ttft_ms, color="grey", linestyle="--", label="first-token target")

    highest_ms = max([request_class.ttft_ms or 1, *(record.ttft_ms or 0 for record in answered)])
    axes.set(ylabel="ms", ylim=(0, 1.15 * highest_ms))
    axes.set_title(request_class.name, loc="left", parse_math=False)
    axes.grid(alpha=0.3)
    if records:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _plot_shares(
    axes: Axes, trials: Sequence[Trial], summaries: Sequence[BenchSummary], color: str, width: float
) -> Line2D:
    percents = [_percent_met(summary) for summary in summaries]
    (line,) = axes.plot([trial.rate for trial in trials], percents, color=color, linewidth=width)
    for trial, percent in zip(trials, percents, strict=True):
        fill = "white" if trial.stopped_early else color
        axes.plot(trial.rate, percent, "o", color=color, markerfacecolor=fill, markersize=4 + 1.5 * width)
    return line


def _percent_met(summary: BenchSummary) -> float:
    return math.nan if summary.met_share is None else 100 * summary.met_share
