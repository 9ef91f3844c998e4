import asyncio
import signal
import threading
import time
from dataclasses import dataclass

import psutil
import pytest
import zmq
from data_plane import add, collect, connected, generate, process, routing, serving, tokens_of, until
from strict_stage import StrictStage, expected_reply, prompt_of, request_for, strict_stages

from shardline.cluster.links import sockets
from shardline.cluster.links.pipeline import LinkError, StageAddress
from shardline.cluster.links.wire import Attach, encode

REQUEST = request_for(prompt_of(300), 40)


def test_a_peer_without_the_key_can_neither_use_a_stage_nor_disturb_it():
    with serving(strict_stages(2)) as stages, routing(stages) as router, routing() as stranger:
        with pytest.raises(LinkError):
            add(stranger, stages, key=sockets.new_key())
        with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
            plain.linger = 0
            plain.connect(stages[0].address)
            plain.send(encode(Attach(b"mine", None)))
            assert not plain.poll(300)
        assert tokens_of(*generate(router, REQUEST)) == expected_reply(REQUEST)
        assert router.failures.empty() and stranger.failures.empty()


@pytest.mark.parametrize(
    ("role", "fault"),
    [("last stage", signal.SIGKILL), ("last stage", signal.SIGSTOP), ("blocking last stage", None)],
)
def test_a_dead_frozen_or_blocked_stage_is_named_and_streams_go_on_with_its_replacement(role, fault):
    request = request_for(prompt_of(100), 600)

    async def main():
        async with connected(router.address) as client:
            stream = client.generate(1, request)
            first = await anext(stream)
            if fault:
                victim.send_signal(fault)
            assert (await asyncio.to_thread(router.failures.get, timeout=15))[:2] == ("a", 1)
            add(router, [head, spare])
            victim.send_signal(signal.SIGCONT)
            return [first, *await collect(stream)]

    with (
        serving(strict_stages(2)) as (head, spare),
        process(role) as (victim, address),
        routing([head, StageAddress(address, spare.info)]) as router,
    ):
        assert tokens_of(asyncio.run(main())) == expected_reply(request)
        assert router.failures.empty()


def test_a_step_longer_than_the_heartbeat_limit_is_not_a_death(monkeypatch):
    monkeypatch.setattr(sockets, "HEARTBEAT_MS", 100)
    monkeypatch.setattr(sockets, "SILENCE_MS", 1000)

    class Slow(StrictStage):
        def submit(self, step, hidden):
            time.sleep(2 if step.index == 0 else 0)
            return super().submit(step, hidden)

    with serving([Slow()]) as stages, routing(stages) as router:
        assert tokens_of(*generate(router, REQUEST)) == expected_reply(REQUEST)
        assert router.failures.empty()


def test_a_long_computation_is_not_taken_for_a_blocked_step():
    info = StrictStage().info
    with process("labouring stage") as (_, address), routing([StageAddress(address, info)]) as router:
        assert tokens_of(*generate(router, REQUEST)) == expected_reply(REQUEST)


def test_a_step_that_raises_is_reported_with_its_stage():
    pipeline = strict_stages(3)
    pipeline[1].poison = 7

    async def main():
        async with connected(router.address) as client:
            client.generate(1, request_for([7]))
            await until(lambda: not router.failures.empty())

    with serving(pipeline) as stages, routing(stages) as router:
        asyncio.run(main())
        assert router.failures.get() == ("a", 1, "a step failed: FloatingPointError: poisoned")
        assert not router.stats().replicas


def test_a_step_that_never_ends_is_reported_with_its_stage(monkeypatch):
    monkeypatch.setattr("shardline.cluster.links.pipeline.STUCK_SECONDS", 0.5)
    release, pipeline = threading.Event(), strict_stages(3)
    submit = pipeline[1].submit
    pipeline[1].submit = lambda step, hidden: release.wait(30) and submit(step, hidden)
    with serving(pipeline) as stages, routing(stages) as router:
        with pytest.raises(AssertionError, match="'a', 1, 'a step has not ended"):
            generate(router, REQUEST)
        release.set()


def test_a_stage_that_is_not_there_fails_the_link_by_number():
    with serving(strict_stages(2)) as gone:
        pass
    with serving(strict_stages(2)) as stages, routing() as router:
        with pytest.raises(LinkError) as caught:
            add(router, [stages[0], gone[1]])
        assert caught.value.stage == 1 and router.failures.empty()


def test_the_next_step_is_launched_while_the_device_is_busy():
    second_launched = threading.Event()

    @dataclass
    class OnDevice:
        output: object

        def ready(self):
            return second_launched.is_set()

        def result(self):
            assert self.ready(), "the loop waited with a step unlaunched"
            return self.output

    class Device(StrictStage):
        def submit(self, step, hidden):
            if step.index == 1:
                second_launched.set()
            return OnDevice(super().submit(step, hidden).result())

    with serving([Device()]) as stages, routing(stages) as router:
        assert tokens_of(*generate(router, REQUEST)) == expected_reply(REQUEST)


def test_an_idle_router_and_stage_sleep():
    async def main():
        async with connected(address) as client:
            await collect(client.generate(1, REQUEST))
            await asyncio.sleep(0.3)
            before = sum(psutil.Process(idle.pid).cpu_times()[:2])
            await asyncio.sleep(1)
            return sum(psutil.Process(idle.pid).cpu_times()[:2]) - before

    with process("router") as (idle, address):
        assert asyncio.run(main()) < 0.05
