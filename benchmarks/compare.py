"""Measures two or more servers in turn, on loopback, and prints the medians and their ratios as a Markdown table."""

import argparse
import asyncio
import itertools
import statistics
import sys
from collections import defaultdict

from workloads import WORKLOADS, Figures, complete, connect

from headway.host import raise_open_file_limit

SETTLE_S = 2  # for aborted requests to leave, and for spinning threads to fall asleep


async def measure(port: int, workload: str) -> Figures:
    async with connect(port) as http:
        await complete(http, 32, 8)
        figures = await WORKLOADS[workload](http)
    await asyncio.sleep(SETTLE_S)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", type=int, nargs="+")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    raise_open_file_limit()

    samples: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for workload in arguments.workloads:
            for port in arguments.ports:
                for figure, value in asyncio.run(measure(port, workload)).items():
                    print(f"{port}: {figure}: {value:.2f}", file=sys.stderr)
                    samples[figure][port].append(value)

    pairs = list(itertools.combinations(arguments.ports, 2))
    columns = [*map(str, arguments.ports), *(f"{first} / {second}" for first, second in pairs)]
    print(f"| Figure | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for figure, by_port in samples.items():
        medians = {port: statistics.median(values) for port, values in by_port.items()}
        ratios = (f"{medians[first] / medians[second]:.3g}" for first, second in pairs)
        print(f"| {figure} | {' | '.join([*(f'{median:,.2f}' for median in medians.values()), *ratios])} |")


if __name__ == "__main__":
    main()
