"""The pause that streams see when a stage is killed, with a spare replica and without.

python benchmarks/failover.py [--json]
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import time
from itertools import pairwise
from typing import Any

from served import served, smollm

from shardline.client import AsyncClient

STREAMS = 4
CONTEXT = 300
REPLY = 120


async def pause(client: AsyncClient, seed: int) -> float:
    """The longest gap in any stream, with a stage killed once all are decoding."""
    while (model := (await client.status())["models"][0])["phase"] != "ready":
        await asyncio.sleep(0.2)
    times: list[list[float]] = [[] for _ in range(STREAMS)]

    async def read(index: int) -> None:
        prompt = random.Random(seed * STREAMS + index).choices(range(3, 259), k=CONTEXT)
        async for _ in client.stream(prompt, max_tokens=REPLY, temperature=0, ignore_eos=True):
            times[index].append(time.monotonic())

    readers = asyncio.gather(*map(read, range(STREAMS)))
    while not all(times) and not readers.done():
        await asyncio.sleep(0.005)
    model = (await client.status())["models"][0]
    busiest = max(model["replicas"], key=lambda replica: replica["running"])
    os.kill(busiest["stages"][-1]["pid"], signal.SIGKILL)
    killed = time.monotonic()
    await readers
    if (await client.status())["models"][0]["recoveries"] == model["recoveries"]:
        raise SystemExit("the streams ended before the stage was killed; use a larger model")
    return max(after - before for each in times for before, after in pairwise(each) if after > killed)


async def measure(address: str, runs: int) -> dict[str, Any]:
    async with AsyncClient(address) as client:
        pauses = [await pause(client, seed) for seed in range(runs)]
    return {"median_seconds": statistics.median(pauses), "worst_seconds": max(pauses)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=smollm("135M"))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {}
    for name, replicas in (("with_spare", 2), ("without_spare", 1)):
        with served(options.model, "--weights", "q8_0", "--stages", 2, "--replicas", replicas) as server:
            results[name] = asyncio.run(measure(server.grpc, options.runs))
    if options.json:
        print(json.dumps(results))
        return
    for name, result in results.items():
        print(f"{name:14} median {result['median_seconds']:.2f} s, worst {result['worst_seconds']:.2f} s")


if __name__ == "__main__":
    main()
