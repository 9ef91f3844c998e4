"""Whether the host keeps up with a fast device: the real SDK, gateway, router and links, a process each,
over a stage that takes a fixed 10 ms a step.

python benchmarks/control_plane.py [--json]
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from shardline.client import AsyncClient
from shardline.cluster.gateway.server import Gateway
from shardline.cluster.gateway.settings import GatewaySettings
from shardline.cluster.links.pipeline import StageAddress
from shardline.cluster.links.sockets import new_key
from shardline.cluster.links.stage_server import StageServer
from shardline.cluster.routing.client import RouterClient
from shardline.cluster.routing.router import Router
from shardline.cluster.tokens import Revision, TokenRequest, TokenStream
from shardline.config.engine import ModelSource
from shardline.kernels.backend import Done
from shardline.kernels.batch import Floats, Samples
from shardline.workers.footprint import step_limits
from shardline.workers.step import StageInfo, StageOutput, StageReport, Step

HOST = "127.0.0.1"
STEP_SECONDS = 0.01
SPIN_SECONDS = 0.0003  # a sleep can overrun by about this much
WORDS = (1000, 40000)  # token ids that are whole text
REVISION = Revision("bench", 1, ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct"), 49152, 1 << 17, "exact")
INFO = StageInfo((0, 1), "cuda", step_limits("cuda", REVISION.max_context), 1, 1 << 20, 1 << 20, False, 0)


class FixedStage:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def submit(self, step: Step, hidden: Floats | None) -> Done[StageOutput]:
        if step.batch is None:
            return Done(StageOutput(StageReport(0.0, ())))
        end, rows = time.perf_counter() + STEP_SECONDS, len(step.batch.outputs)
        tokens = self._random.integers(*WORDS, rows, np.int32)
        nothing = np.zeros((rows, 0), np.float32)
        samples = Samples(tokens, np.zeros(rows, np.float32), nothing.astype(np.int32), nothing)
        time.sleep(max(end - time.perf_counter() - SPIN_SECONDS, 0))
        while time.perf_counter() < end:
            pass
        return Done(StageOutput(StageReport(STEP_SECONDS, ()), samples=samples))


class OneModel:
    """As much of a cluster as a gateway needs to generate."""

    def __init__(self, router: RouterClient) -> None:
        self._router = router

    def revisions(self) -> list[Revision]:
        return [REVISION]

    def choose(self, model: str | None, revision: int | None = None) -> Revision:
        return REVISION

    def generate(self, revision: Revision, request: TokenRequest) -> TokenStream:
        return self._router.generate(revision.number, request)

    def can_answer(self) -> bool:
        return self._router.connected


async def stage(_: str, key: bytes, parent: Connection) -> None:
    with closing(StageServer(FixedStage(), HOST, key)) as server:
        await announce(server.address, parent)


async def router(stage: str, key: bytes, parent: Connection) -> None:
    with closing(Router(HOST, key)) as router:
        stages = [StageAddress(stage, INFO)]
        router.add_replica("0", REVISION, stages, key, window=128, policy="completion-first").result()
        await announce(router.address, parent)


async def gateway(router: str, key: bytes, parent: Connection) -> None:
    with closing(RouterClient()) as client:
        client.connect(router, key)
        async with Gateway(GatewaySettings(HOST, grpc_port=0, http_port=None)) as gateway:
            await gateway.attach(OneModel(client))
            await announce(gateway.grpc_address, parent)


async def announce(address: str, parent: Connection) -> None:
    """Then serve until the parent goes."""
    parent.send(address)
    await asyncio.to_thread(parent.poll, None)


def run(role: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
    asyncio.run(role(*arguments))


async def stream(client: AsyncClient, seed: int, prompt: int, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """When each chunk came, and how many tokens it had."""
    ids = np.random.default_rng(seed).integers(*WORDS, prompt).tolist()
    times, counts = [], []
    async for chunk in client.stream(ids, max_tokens=tokens, ignore_eos=True):
        times.append(time.perf_counter())
        counts.append(len(chunk.token_ids))
    assert sum(counts) == tokens
    return np.array(times), np.array(counts)


async def measure(address: str, streams: int, prompt: int, tokens: int) -> dict[str, float]:
    async with AsyncClient(address, api_key="") as client:
        await stream(client, 0, prompt, 8)
        times, counts = await stream(client, 1, prompt, min(tokens, 300))
        step = (times[-1] - times[0]) / counts[1:].sum()
        started = time.perf_counter()
        replies = await asyncio.gather(*(stream(client, 2 + i, prompt, tokens) for i in range(streams)))
        seconds = time.perf_counter() - started
    gaps = np.concatenate([np.diff(times) for times, _ in replies])
    return {
        "streams": streams,
        "tokens_per_second": round(streams * tokens / seconds),
        "step_overhead_ms": round((step - STEP_SECONDS) * 1e3, 3),
        "gap_p99_ms": round(float(np.quantile(gaps, 0.99)) * 1e3, 1),
        "tokens_per_chunk": round(streams * tokens / (len(gaps) + streams), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=64, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=1000, help="tokens in each reply")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    context, key, address, pipes = multiprocessing.get_context("spawn"), new_key(), "", []
    for role in (stage, router, gateway):
        pipe, childs_end = context.Pipe()
        context.Process(target=run, args=(role, address, key, childs_end), daemon=True).start()
        childs_end.close()
        address = pipe.recv()
        pipes.append(pipe)
    figures = asyncio.run(measure(address, options.streams, options.prompt, options.tokens))
    print(json.dumps(figures) if options.json else "\n".join(f"{k:18} {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
