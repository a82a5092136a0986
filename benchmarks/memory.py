"""A server's resident memory, summed over its processes, once its prefix cache has been offered 24,576 tokens."""

import argparse
import asyncio

import psutil
from workloads import batch, complete, connect


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("pid", type=int)
    arguments = parser.parse_args()
    async with connect(arguments.port) as http:
        await batch(http)
        for _ in range(72):
            await complete(http, 256, 1)
    server = psutil.Process(arguments.pid)
    megabytes = [process.memory_info().rss / 1e6 for process in (server, *server.children(recursive=True))]
    print(f"{' + '.join(f'{each:,.0f}' for each in megabytes)} = {sum(megabytes):,.0f} MB")


if __name__ == "__main__":
    asyncio.run(main())
