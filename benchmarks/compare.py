"""Measures servers in turn, on loopback. Prints a Markdown table of the medians, and of the first's ratios."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from workloads import THROUGHPUTS, WORKLOADS, Figures, complete, connect

from headway.host import raise_open_file_limit

SETTLE_S = 2  # for aborted requests to leave, and for spinning threads to fall asleep

Measure = Callable[[str], Figures]  # takes a workload's name


def measure_server(port: int, workload: str) -> Figures:
    async def run() -> Figures:
        async with connect(port) as http:
            await complete(http, 32, 8)
            return await WORKLOADS[workload](http)

    return asyncio.run(run())


@contextmanager
def openvino(python: str, folder: str) -> Iterator[Measure]:
    """It runs without a network, because OpenVINO's packages send telemetry."""
    command = ["unshare", "--map-root-user", "--net", python, Path(__file__).with_name("openvino_peer.py"), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def measure(workload: str) -> Figures:
            if workload not in THROUGHPUTS:
                return {}
            print(workload, file=peer.stdin, flush=True)
            return {THROUGHPUTS[workload]: float(peer.stdout.readline())}

        if not peer.stdout.readline():
            sys.exit(f"OpenVINO couldn't load {folder}.")
        yield measure


def print_table(samples: dict[str, dict[str, list[float]]], names: list[str]) -> None:
    first, *others = names
    columns = [*names, *(f"{first} / {other}" for other in others)]
    print(f"| Figure | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for figure, by_name in samples.items():
        medians = {name: statistics.median(values) for name, values in by_name.items()}
        cells = [f"{medians[name]:,.2f}" if name in medians else "" for name in names]
        cells += [f"{medians[first] / medians[name]:.3g}" if name in medians else "" for name in others]
        print(f"| {figure} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", type=int, nargs="+")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="also measure this exported model")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "prefill", "batch"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    raise_open_file_limit()

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        contenders: dict[str, Measure] = {str(port): partial(measure_server, port) for port in arguments.ports}
        if arguments.openvino:
            contenders["OpenVINO"] = stack.enter_context(openvino(*arguments.openvino))
        for _ in range(arguments.rounds):
            for workload in arguments.workloads:
                for name, measure in contenders.items():
                    for figure, value in measure(workload).items():
                        print(f"{name}: {figure}: {value:.2f}", file=sys.stderr)
                        samples[figure][name].append(value)
                    time.sleep(0.2 if workload in THROUGHPUTS else SETTLE_S)
    print_table(samples, list(contenders))


if __name__ == "__main__":
    main()
