"""Measures Headway and a peer in turn, on loopback, and prints the medians and their ratios as a Markdown table."""

import argparse
import asyncio
import resource
import statistics
import sys
from collections import defaultdict

import aiohttp
from workloads import WORKLOADS, Figures, complete

SETTLE_S = 2  # for aborted requests to leave, and for spinning threads to fall asleep


async def measure(port: int, workload: str) -> Figures:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout) as http:
        await complete(http, 32, 8)
        figures = await WORKLOADS[workload](http)
    await asyncio.sleep(SETTLE_S)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("headway_port", type=int)
    parser.add_argument("peer_port", type=int)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for workload in arguments.workloads:
            for server, port in (("Headway", arguments.headway_port), ("peer", arguments.peer_port)):
                for figure, value in asyncio.run(measure(port, workload)).items():
                    print(f"{server}: {figure}: {value:.1f}", file=sys.stderr)
                    samples[figure][server].append(value)

    print("| Figure | Headway | Peer | Ratio |\n|---|---|---|---|")
    for figure, by_server in samples.items():
        ours, theirs = (statistics.median(values) for values in by_server.values())
        print(f"| {figure} | {ours:,.2f} | {theirs:,.2f} | {ours / theirs:.3g} |")


if __name__ == "__main__":
    main()
