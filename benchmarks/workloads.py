"""The work that the CPU benchmarks time, and how it is timed through Shardline's SDK."""

import asyncio
import random
import time
from dataclasses import dataclass

from shardline.client import AsyncClient

Prompts = list[list[int]]
Rates = dict[str, float]  # tokens a second, by what was timed


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt: int  # each stream's own tokens
    reply: int
    timed: tuple[str, ...]  # of "prompt", "decode" and "job" (reply tokens over the whole job's time)
    shared: int = 0  # tokens that come before every stream's own

    def prompts(self) -> Prompts:
        """Never seen before, so that nothing is cached."""

        def fresh(count: int) -> list[int]:
            return random.choices(range(1000, 30000), k=count)

        shared = fresh(self.shared)
        return [shared + fresh(self.prompt) for _ in range(self.streams)]


async def time_shardline(address: str, work: Workload) -> Rates:
    """Prompts are timed to the last stream's first token, and decoding from then, while all still run."""
    prompts, begun, decoded = work.prompts(), [], 0
    goal, finished = work.streams * work.reply, asyncio.get_running_loop().create_future()

    async def read(client: AsyncClient, prompt: list[int]) -> None:
        nonlocal decoded
        first, limit = True, work.reply if "job" in work.timed else 2 * work.reply + 512
        async for chunk in client.stream(prompt, max_tokens=limit, temperature=0, ignore_eos=True):
            decoded += len(chunk.token_ids) * (len(begun) == work.streams)
            if first and chunk.token_ids:
                first = False
                begun.append(time.perf_counter())
            if decoded >= goal and "job" not in work.timed:
                if not finished.done():
                    finished.set_result((decoded, time.perf_counter()))
                return

    async with AsyncClient(address) as client:
        while any(model["running"] for model in (await client.status())["models"]):
            await asyncio.sleep(0.05)
        start = time.perf_counter()
        await asyncio.gather(*(read(client, prompt) for prompt in prompts))
        if "job" in work.timed:
            return {"job": goal / (time.perf_counter() - start)}
    count, end = finished.result()
    return {"prompt": sum(map(len, prompts)) / (begun[-1] - start), "decode": count / (end - begun[-1])}
