"""Two one-thread replicas beside one, each on a local Ray. Run it where Ray can't reach anything:

unshare --map-root-user --net sh -c 'ip link set lo up && HF_HUB_OFFLINE=1 python benchmarks/replicas.py'
"""

import argparse
import asyncio
import socket
import statistics
import sys

import aiohttp
from servers import MODEL, Server, serve
from workloads import SLOTS, batch, complete, connect

FLAGS = ["--num-threads", "1", "--max-num-seqs", str(SLOTS), "--max-model-len", "4096"]
PROBES = 12


async def batch_speed(model: str, replicas: str) -> float:
    """Only one server is up at a time, since even an idle Ray takes some of a core."""
    async with serve(model, *FLAGS, "--replicas", replicas) as server, connect(server.port) as http:
        return statistics.median([max((await batch(http)).values()) for _ in range(3)])


async def first_tokens_ms(http: aiohttp.ClientSession, pause_s: float) -> list[float]:
    times_ms = []
    for _ in range(PROBES):
        times_ms.append(1000 * (await complete(http, 32, 16)).first_token_s)
        await asyncio.sleep(pause_s)
    return times_ms


async def measure_urgent(http: aiohttp.ClientSession) -> None:
    async def keep_busy() -> None:
        while True:
            await complete(http, 128, 192, priority=20)

    idle = statistics.median(await first_tokens_ms(http, 0.1))
    jobs = [asyncio.create_task(keep_busy()) for _ in range(4 * SLOTS)]
    await asyncio.sleep(6)
    loaded = await first_tokens_ms(http, 1)
    load = await (await http.get("/load")).json()
    for job in jobs:
        job.cancel()
    median, worst = statistics.median(loaded), max(loaded)
    print(f"With {load['running']} running and {load['waiting']} waiting, an urgent first token takes {median:.0f} ms")
    print(
        f"in the median and {worst:.0f} at worst. Idle, it takes {idle:.0f}: {median / idle:.2f} and {worst / idle:.2f}"
    )


async def kill_a_replica(server: Server, http: aiohttp.ClientSession) -> bool:
    async def text(seed: int) -> str:
        body = {"prompt": f"Story number {seed}:", "max_tokens": 96, "ignore_eos": True, "seed": seed}
        async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
            return (await reply.json())["choices"][0]["text"]

    expected = await asyncio.gather(*map(text, range(3 * SLOTS)))
    answers = asyncio.gather(*map(text, range(3 * SLOTS)), return_exceptions=True)
    await asyncio.sleep(1.5)
    load = await (await http.get("/load")).json()
    engine = next(
        each for each in server.process.children(recursive=True) if "headway.engine.core.main" in each.cmdline()
    )
    engine.parent().kill()
    equal = sum(ours == theirs for ours, theirs in zip(await answers, expected, strict=True))
    print(f"A replica was killed with {load['running'] + load['waiting']} requests open;", end=" ")
    print(f"{equal} of {len(expected)} got their undisturbed answer")
    return equal == len(expected)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(__doc__)
    ratios = []
    for _ in range(options.rounds):
        single, double = [await batch_speed(options.model, replicas) for replicas in ("1", "2")]
        ratios.append(double / single)
        print(f"Batch: {single:.0f} tokens/s with one replica, {double:.0f} with two: {ratios[-1]:.2f}", flush=True)
    print(f"The median ratio is {statistics.median(ratios):.2f}")
    async with serve(options.model, *FLAGS, "--replicas", "2") as server, connect(server.port) as http:
        await measure_urgent(http)
        is_whole = await kill_a_replica(server, http)
    sys.exit(not is_whole)


if __name__ == "__main__":
    asyncio.run(main())
