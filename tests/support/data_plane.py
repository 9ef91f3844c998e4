"""Stages, a router and its client over real sockets, without Ray. Run as a script, it is one such process."""

import asyncio
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from queue import Queue

from strict_stage import REVISION, StrictStage

from shardline.cluster.links.pipeline import StageAddress
from shardline.cluster.links.stage_server import StageServer
from shardline.cluster.routing.client import RouterClient
from shardline.cluster.routing.router import Router

HOST = "127.0.0.1"
KEY = bytes(range(32))


@contextmanager
def serving(stages):
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(StageServer(stage, HOST, KEY))) for stage in stages]
        yield [
            StageAddress(server.address, stage.info) for server, stage in zip(servers, stages, strict=True)
        ]


@contextmanager
def routing(addresses=(), revision=REVISION, **options):
    """A router with these stages as replica "a". What it reports goes on its `failures` queue."""
    failures = Queue()
    with closing(Router(HOST, KEY, lambda *failure: failures.put(failure), **options)) as router:
        router.failures = failures
        if addresses:
            add(router, addresses, revision=revision)
        yield router


def add(router, addresses, name="a", revision=REVISION, key=KEY):
    router.add_replica(name, revision, addresses, key, window=128, policy="completion-first").result(30)


@asynccontextmanager
async def connected(address, key=KEY, **options):
    with closing(RouterClient(**options)) as client:
        client.connect(address, key)
        yield client


async def collect(stream):
    with closing(stream):
        return [event async for event in stream]


def tokens_of(events):
    return [token for event in events for token in event.tokens]


def generate(router, *requests):
    """Each request's events, all run at once."""

    async def main():
        async with connected(router.address) as client:
            replies = asyncio.gather(*(collect(client.generate(1, request)) for request in requests))
            await until(lambda: replies.done() or not router.failures.empty(), 200)
            assert router.failures.empty(), router.failures.get()
            return await replies

    return asyncio.run(main())


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


class Blocking(StrictStage):
    """Its tenth step waits for something that never comes."""

    def submit(self, step, hidden):
        if step.index == 10:
            Queue().get()
        return super().submit(step, hidden)


class Labouring(StrictStage):
    """Its first step computes for longer than a blocked one may wait."""

    def submit(self, step, hidden):
        end = time.monotonic() + 5.5 * (step.index == 0)
        while time.monotonic() < end:
            pass
        return super().submit(step, hidden)


ROLES = {
    "last stage": lambda: StrictStage(first=False),
    "blocking last stage": lambda: Blocking(first=False),
    "labouring stage": Labouring,
    "router": StrictStage,  # with this stage behind it
}


@contextmanager
def process(role):
    """One of the ROLES, in a process that can be killed or frozen."""
    with subprocess.Popen(
        [sys.executable, __file__, role], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as p:
        try:
            yield p, p.stdout.readline().decode().strip()
        finally:
            p.kill()


if __name__ == "__main__":
    with ExitStack() as stack:
        target = stack.enter_context(serving([ROLES[sys.argv[1]]()]))[0]
        if sys.argv[1] == "router":
            target = stack.enter_context(routing([target]))
        print(target.address, flush=True)
        sys.stdin.read()
