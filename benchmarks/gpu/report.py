"""The closing report: each figure with its aim and its verdict, as Markdown tables."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpu.results import Results, spell

Source = tuple[str, str]  # a part, and the name of one of its figures
MAX_ERROR_CHARACTERS = 200
EXCEPTION_LINE = re.compile(r"^[\w.]+Error: .*", re.MULTILINE)


class Row(NamedTuple):
    """An aim is for the ratio to the baseline, if the row has one, and otherwise for the figure. Some have no aim."""

    title: str
    figure: Source
    baseline: Source | None = None
    at_least: float | None = None
    at_most: float | None = None
    vllm: str = ""  # as published for an H100


RATE = "tokens_per_s"
IDLE, BANDWIDTH = ("urgent", "idle_ttft_ms"), ("limits", "memory_gb_per_s")
ROWS = [
    Row("One stream, tokens/s", ("one-stream", RATE), at_least=170, vllm="155"),
    Row("32 x 4,096 in and 32 out, all tokens/s", ("prefill", RATE), at_least=33_000, vllm="30,947"),
    Row("The same without previews", ("defaults", RATE), at_least=33_000),
    Row("128 x 32 in and 2,048 out, output tokens/s", ("decode", RATE), at_least=7000, vllm="6,612"),
    Row("The same, sampled / greedy", ("sampled", RATE), ("decode", RATE), at_least=0.95),
    Row("One stream at 32,768 / bandwidth, GB/s", ("long-context", "gb_per_s"), BANDWIDTH, at_least=0.8),
    Row("Urgent first token, median / idle, ms", ("urgent", "median_ttft_ms"), IDLE, at_most=2),
    Row("Urgent first token, worst / idle, ms", ("urgent", "worst_ttft_ms"), IDLE, at_most=3),
    Row(
        "Bulk with / without urgent requests, tokens/s",
        ("urgent", "bulk_tokens_per_s"),
        ("urgent", "bulk_alone_tokens_per_s"),
        at_least=0.9,
    ),
    Row("FP8: one stream, tokens/s", ("fp8-one-stream", RATE), at_least=240, vllm="215 to 227"),
    Row("FP8: 32 x 4,096 in and 32 out, all tokens/s", ("fp8-prefill", RATE), at_least=46_000, vllm="45,313"),
    Row("W4A16: one stream, tokens/s", ("w4a16-one-stream", RATE), at_least=300),
    Row("Deterministic: same answers / all", ("same-bits", "same_answers"), ("same-bits", "answers"), at_least=1),
    Row("Deterministic: preemptions that took their KV", ("same-bits", "evictions"), at_least=1),
    Row("Deterministic / not, 32 x 4,096 in", ("deterministic-prefill", RATE), ("prefill", RATE), at_least=0.8),
    Row("Deterministic / not, 128 x 2,048 out", ("deterministic-decode", RATE), ("decode", RATE), at_least=0.8),
    Row("Mixture: one stream / bandwidth, GB/s", ("mixture", "one_stream_gb_per_s"), BANDWIDTH, at_least=0.75),
    Row("Mixture: 8 x 4,096 in, tokens/s", ("mixture", "prefill_tokens_per_s")),
    Row("Mixture: 64 x 32 in and 64 out, output tokens/s", ("mixture", "batch_tokens_per_s")),
    Row("Hybrid: one stream / bandwidth, GB/s", ("hybrid", "one_stream_gb_per_s"), BANDWIDTH),
    Row("Hybrid: 8 x 4,096 in, tokens/s", ("hybrid", "prefill_tokens_per_s")),
    Row("Hybrid: 64 x 32 in and 64 out, output tokens/s", ("hybrid", "batch_tokens_per_s")),
    Row("In process: one stream / bandwidth, GB/s", ("priority", "decode_gb_per_s"), BANDWIDTH, at_least=0.75),
    Row(
        "In process: long prefill / matrix rate, TFLOP/s",
        ("priority", "prefill_tflop_per_s"),
        ("limits", "matrix_tflop_per_s"),
        at_least=0.65,
    ),
    Row(
        "In process: batch / transformers, requests/s",
        ("priority", "batch_requests_per_s"),
        ("transformers", "requests_per_s"),
        at_least=1.5,
    ),
    Row(
        "In process: random priorities / fcfs, requests/s",
        ("priority", "requests_per_s"),
        ("fcfs", "requests_per_s"),
        at_least=0.98,
    ),
]
USAGE = {
    "Client CPU": "client_cpu_percent",
    "Frontend CPU": "frontend_cpu_percent",
    "Engine CPU": "engine_cpu_percent",
    "GPU busy": "gpu_busy_percent",
}
ABOUT_ATTENTION = (
    "A peer's column is its time / Headway's, so above 1 Headway is faster. flash and cuDNN can't read a paged cache:\n"
    "they get contiguous keys and values, an easier task. For a later chunk, cuDNN needs a mask tensor, a harder one."
)


def report(results: Results) -> str:
    """The main table comes last, where a log's tail shows it."""
    sections = _attention(results), _parts(results), _problems(results), _rows(results)
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))


def _rows(results: Results) -> Iterator[str]:
    if not (rows := [row for row in ROWS if row.figure[0] in results.parts]):
        return
    if results.is_rehearsal:
        yield "A rehearsal in miniature: the figures mean nothing.\n"
    elif device := results.figure("limits", "device"):
        yield f"{device}. The aims are for an H100.\n"
    header = "Row", "Figure", "Baseline", "Ratio", "Aim", "Verdict", "vLLM", "Flags"
    yield from _table(header, (_cells(results, row) for row in rows))


def _cells(results: Results, row: Row) -> list[str]:
    figure, baseline = results.figure(*row.figure), row.baseline and results.figure(*row.baseline)
    ratio = figure / baseline if figure is not None and baseline else None
    aim = f">= {spell(row.at_least)}" if row.at_least else f"<= {spell(row.at_most)}" if row.at_most else "-"
    verdict = _verdict(results, row, ratio if row.baseline else figure)
    numbers = spell(figure), spell(baseline), "-" if ratio is None else f"{ratio:.3f}"
    return [row.title, *numbers, aim, verdict, row.vllm, _flags(results, row)]


def _verdict(results: Results, row: Row, value: float | None) -> str:
    if (status := results.parts[row.figure[0]].status) != "ok":
        return status
    if value is None:
        return "no baseline"
    if results.is_rehearsal:
        return "rehearsed"
    if not (row.at_least or row.at_most):
        return "measured"
    return "met" if (value >= row.at_least if row.at_most is None else value <= row.at_most) else "MISSED"


def _flags(results: Results, row: Row) -> str:
    """The baseline's too, if it is an engine's and had other previews."""
    own = results.parts[row.figure[0]]
    if not own.figures:
        return ""
    label, baseline = own.flags or "none", row.baseline and results.parts.get(row.baseline[0])
    if baseline and baseline.figures and row.baseline[0] not in ("limits", "transformers"):
        has_previews = ["--gpu-preview" in part.flags for part in (own, baseline)]
        label += f" (baseline: {baseline.flags or 'none'})" if has_previews[0] != has_previews[1] else ""
    return label


def _parts(results: Results) -> Iterator[str]:
    def cells(name: str) -> list[str]:
        shares = (results.figure(name, figure) for figure in USAGE.values())
        part = results.parts[name]
        return [name, part.status, f"{part.seconds:.0f}", *("-" if each is None else f"{each:.0f}%" for each in shares)]

    yield from _table(("Part", "Status", "Seconds", *USAGE), map(cells, results.parts))
    yield "\nCPU shares are of one core. The engine spins while it waits for the GPU, so judge it by the last column."
    if summary := results.figure("checks", "summary"):
        yield f"Tests: {summary}"
    if attention := results.figure("transformers", "attention"):
        yield f"transformers' attention: {attention}"


def _problems(results: Results) -> Iterator[str]:
    """Each in one line. The whole of it is further up, and in the JSON file."""
    errors = [(f"{each.part} with {each.flags}", each.error) for each in results.preview_failures]
    for name, error in errors + [(name, part.error) for name, part in results.parts.items() if part.error]:
        cause = (EXCEPTION_LINE.findall(error) or error.splitlines())[-1]
        yield f"- {name}: {cause:.{MAX_ERROR_CHARACTERS}}"


def _attention(results: Results) -> Iterator[str]:
    if not ((part := results.parts.get("attention")) and part.figures):
        return
    cases, kernels = (list(dict.fromkeys(key.split("/")[side] for key in part.figures)) for side in (0, 1))

    def cells(case: str) -> list[str]:
        ours, *peers = (part.figures.get(f"{case}/{kernel}") for kernel in kernels)
        are_times = (isinstance(ours, float) and isinstance(peer, float) for peer in peers)
        ratios = (f"{peer / ours:.2f}" if ok else spell(peer) for peer, ok in zip(peers, are_times, strict=True))
        return [case, spell(ours), *ratios]

    yield f"Attention of one layer, with {part.flags or 'no previews'}.\n"
    yield from _table(("Sequences x queries on keys", "Headway, us", *kernels[1:]), map(cells, cases))
    yield f"\n{ABOUT_ATTENTION}"


def _table(header: tuple[str, ...], rows: Iterable[list[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(cells)} |"
