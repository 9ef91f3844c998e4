"""A server at many times its capacity, with random cancels. Exits 1 if a request that it admitted fails.

python benchmarks/overload.py [--seconds 300] [--factor 10]
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
from served import Server, served, smollm

from shardline.client import AsyncClient, ResourceExhaustedError, ShardlineError

PROMPT, REPLY = 64, 32
CANCELLED_SHARE = 0.2
SAMPLES = 10


class Traffic:
    def __init__(self, client: AsyncClient) -> None:
        self.client, self.random = client, random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.refusals: list[float] = []

    async def request(self, cancel_after: float | None = None) -> None:
        prompt, started = self.random.choices(range(3, 259), k=PROMPT), time.monotonic()
        try:
            async with asyncio.timeout(cancel_after):
                reply = await self.client.generate(prompt, max_tokens=REPLY, ignore_eos=True)
            self.outcomes["finished" if len(reply.token_ids) == REPLY else "failed"] += 1
        except TimeoutError:
            self.outcomes["cancelled"] += 1
        except ResourceExhaustedError:
            self.outcomes["refused"] += 1
            self.refusals.append(time.monotonic() - started)
        except ShardlineError as error:
            self.outcomes["failed"] += 1
            self.errors[f"{type(error).__name__}: {error}"] += 1

    async def capacity(self, requests: int) -> float:
        """Requests a second, with the batch kept full."""
        await self.request()
        started = time.monotonic()
        await asyncio.gather(*(self.request() for _ in range(requests)))
        self.outcomes.clear()
        return requests / (time.monotonic() - started)

    async def flood(self, rate: float, seconds: float) -> None:
        due = started = time.monotonic()
        async with asyncio.TaskGroup() as group:
            while (due := due + self.random.expovariate(rate)) < started + seconds:
                await asyncio.sleep(due - time.monotonic())
                cancels = self.random.random() < CANCELLED_SHARE
                group.create_task(self.request(self.random.uniform(0, 10) if cancels else None))


def resident_mib(server: Server) -> int:
    total = 0
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total >> 20


async def measure(server: Server, seconds: float, factor: float) -> dict[str, Any]:
    async with AsyncClient(server.grpc, max_retries=0) as client:
        traffic = Traffic(client)
        capacity = await traffic.capacity(64)
        flood, memory = asyncio.create_task(traffic.flood(capacity * factor, seconds)), []
        for _ in range(SAMPLES):
            await asyncio.sleep(seconds / SAMPLES)
            memory.append(resident_mib(server))
        await flood
        await asyncio.sleep(1)
        replicas = (await client.status())["models"][0]["replicas"]
    quantiles = np.percentile(traffic.refusals, [50, 99]) * 1000 if traffic.refusals else None
    return {
        "capacity_per_second": round(capacity, 2),
        **{key: traffic.outcomes[key] for key in ("finished", "cancelled", "refused", "failed")},
        "errors": dict(traffic.errors.most_common(3)),
        "refusal_ms_p50_p99": None if quantiles is None else quantiles.round(1).tolist(),
        "resident_mib": memory,
        "pages_held_after": sum(replica["pages_held"] for replica in replicas),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=smollm("135M"))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--factor", type=float, default=10)
    options = parser.parse_args()
    # A pool's memory is touched as it fills, so it must be small enough to fill early in the run.
    with served(options.model, "--weights", "q8_0", "--kv-memory", "256MiB") as server:
        result = asyncio.run(measure(server, options.seconds, options.factor))
    print(json.dumps(result))
    raise SystemExit(bool(result["failed"] or result["pages_held_after"]))


if __name__ == "__main__":
    main()
