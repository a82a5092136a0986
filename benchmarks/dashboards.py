"""Overloads a server while Prometheus scrapes it, then runs every query of the dashboard and the alerts.

It fails if a dashboard query has no data, an alert can't be evaluated, or promtool finds a fault.
It needs `prometheus` and `promtool`, and listens only on loopback.
"""

import argparse
import asyncio
import contextlib
import json
import math
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from string import Template
from typing import Any

import aiohttp
import yaml
from workloads import complete, connect

DOCKER = Path(__file__).resolve().parent.parent / "docker"
COLONS = "metric names should not contain ':'"  # but vLLM's do, and dashboards read them by those names

# For SmolLM2-135M, 12 MB hold about 500 tokens. So slots, memory and the queue all run out.
SERVER_FLAGS = ["--max-num-seqs", "4", "--kv-cache-memory-bytes", "12m", "--max-num-queued-reqs", "8"]
CLIENTS: list[tuple[int, int, dict[str, Any]]] = [  # tokens in, tokens out, fields
    *[(96, 48, {"priority": 1})] * 6,
    *[(32, 8, {"priority": 20, "scheduling_params": {"max_queue_ms": 500}})] * 2,
    (64, 8, {"priority": 0, "scheduling_params": {"ttft_slo_ms": 1}}),
    (160, 8, {"priority": -10, "scheduling_params": {"ttft_slo_ms": 10_000}}),
]


@contextlib.contextmanager
def running(*command: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def prometheus_command(folder: Path, port: int, server_port: int) -> list[str]:
    """With the Compose file's configuration, but for the server's address and a shorter interval."""
    config = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server_port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
        "--log.level=warn",
    ]


async def wait_until_ready(process: subprocess.Popen[bytes], http: aiohttp.ClientSession, path: str) -> None:
    while process.poll() is None:
        with contextlib.suppress(aiohttp.ClientError):
            async with http.get(path, raise_for_status=True):
                return
        await asyncio.sleep(0.2)
    sys.exit(f"{process.args!r} ended before it was ready.")


async def overload(http: aiohttp.ClientSession, seconds: float) -> None:
    async def client(tokens_in: int, tokens_out: int, fields: dict[str, Any]) -> None:
        while time.monotonic() < end:
            try:
                await complete(http, tokens_in, tokens_out, **fields)
            except aiohttp.ClientResponseError as error:
                if error.status != 429:
                    raise
            await asyncio.sleep(3 if fields["priority"] <= 0 else 0.5)

    end = time.monotonic() + seconds
    await asyncio.gather(*(client(*each) for each in CLIENTS))


async def ask(prometheus: aiohttp.ClientSession, path: str, **parameters: str | float) -> Any:
    async with prometheus.get(f"/api/v1/{path}", params=parameters) as reply:
        answer = await reply.json()
    if answer["status"] != "success":
        sys.exit(f"Prometheus refused {parameters}: {answer['error']}")
    return answer["data"]


async def dashboard_faults(prometheus: aiohttp.ClientSession, start: float) -> list[str]:
    """Asks as Grafana does: a number for now, and a graph for the whole run."""
    (model,) = await ask(prometheus, "label/model_name/values", **{"match[]": "headway:ready"})
    variables = {"model": model, "__rate_interval": "20s", "__range": "15m"}
    faults = []
    for panel in json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", []):
            query, now = Template(target["expr"]).substitute(variables), time.time()
            since = now if target.get("instant") else start
            data = await ask(prometheus, "query_range", query=query, start=since, end=now, step=1)
            values = [float(value) for series in data["result"] for _, value in series["values"]]
            name = f"{panel['title']}: {target['legendFormat']}"
            if numbers := list(filter(math.isfinite, values)):
                print(f"{name:<72}{len(data['result'])} series, from {min(numbers):.3g} to {max(numbers):.3g}")
            else:
                faults.append(f"No data for {name}: {query}")
    return faults


async def alert_faults(prometheus: aiohttp.ClientSession) -> list[str]:
    rules = [rule for group in (await ask(prometheus, "rules"))["groups"] for rule in group["rules"]]
    for rule in rules:
        print(f"{rule['name']:<72}{rule['state']}")
    return [f"{rule['name']} wasn't evaluated: {rule.get('lastError')}" for rule in rules if rule["health"] != "ok"]


def lint_faults(metrics: str) -> list[str]:
    lint = subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, capture_output=True)
    remarks = (lint.stdout + lint.stderr).splitlines()
    print(f"promtool check metrics: status {lint.returncode}")
    for remark, count in Counter(line.partition(" ")[2] for line in remarks).items():
        print(f"  {count} times: {remark}")
    return [line for line in remarks if not line.endswith(COLONS)]


def rule_test_faults() -> list[str]:
    tests = subprocess.run(["promtool", "test", "rules", DOCKER / "prometheus/alerts.test.yml"])
    return ["The alerts' tests failed."] if tests.returncode else []


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="how long to send requests")
    seconds = parser.parse_args().seconds
    serve = [sys.executable, "-m", "headway", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", *SERVER_FLAGS]
    server_port, port = free_port(), free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        running(*serve, "--host", "127.0.0.1", "--port", str(server_port)) as server,
        running(*prometheus_command(Path(folder), port, server_port)) as scraper,
    ):
        async with connect(server_port) as http, connect(port) as prometheus:
            await wait_until_ready(server, http, "/ready")
            await wait_until_ready(scraper, prometheus, "/-/ready")
            start = time.time()
            await overload(http, seconds)
            faults = await dashboard_faults(prometheus, start) + await alert_faults(prometheus)
            async with http.get("/metrics", raise_for_status=True) as reply:
                metrics = await reply.text()
    sys.exit("\n".join(faults + lint_faults(metrics) + rule_test_faults()) or None)


if __name__ == "__main__":
    asyncio.run(main())
