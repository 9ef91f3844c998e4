import asyncio
import signal
from dataclasses import replace

import pytest
from data_plane import KEY, add, collect, connected, process, routing, serving, tokens_of, until
from strict_stage import expected_reply, mask_of, prompt_of, request_for, strict_stages

from shardline.cluster.links.sockets import new_key
from shardline.cluster.routing import client as client_module
from shardline.cluster.tokens import Fault, RequestError


@pytest.fixture
def stages():
    with serving(strict_stages()) as stages:
        yield stages


@pytest.fixture
def router(stages):
    with routing(stages) as router:
        yield router


def totals(router):
    return router.stats().revisions[1]


def run(address, scenario, **options):
    async def main():
        async with connected(address, **options) as client:
            await asyncio.wait_for(scenario(client), 60)

    asyncio.run(main())


async def fault_of(stream):
    with pytest.raises(RequestError) as caught:
        await collect(stream)
    return caught.value.fault


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_resume_on_a_new_router_with_nothing_lost_or_repeated(router, fault):
    request = request_for(prompt_of(100), 900, logprobs=1, prompt_logprobs=0)

    async def scenario(client):
        guided, plain = client.generate(1, request_for([1], 2, guided=True)), client.generate(1, request)
        guided.allow(mask_of([5]))
        events = [await anext(plain)]
        assert (await anext(guided)).tokens == (5,)
        victim.send_signal(fault)
        guided.allow(mask_of([6]))
        await until(lambda: not client.connected, 15)
        client.connect(router.address, KEY)
        events += await collect(plain)
        assert tokens_of(events) == expected_reply(request)
        assert all(len(event.logprobs) == len(event.tokens) for event in events)
        assert [len(event.prompt_logprobs) for event in events] == [99] + [0] * (len(events) - 1)
        assert tokens_of(await collect(guided)) == [6]

    with process("router") as (victim, address):
        run(address, scenario)


def test_a_new_router_holds_streams_until_it_takes_over_the_old_ones_stages(stages, router):
    request = request_for(prompt_of(100), 900)

    async def scenario(client):
        stream = client.generate(1, request)
        client.generate(1, request_for([1], guided=True))
        first = await anext(stream)
        client.connect(successor.address, KEY)
        await until(lambda: successor.stats().revisions and totals(successor).waiting == 2)
        assert await fault_of(client.generate(1, request)) is Fault.RESOURCE_EXHAUSTED
        add(successor, stages)
        assert tokens_of([first, *await collect(stream)]) == expected_reply(request)

    with routing(max_waiting=1) as successor:
        run(router.address, scenario)


def test_a_client_with_the_wrong_key_is_never_served(router):
    async def scenario(client):
        assert await fault_of(client.generate(1, request_for([1]))) is Fault.UNAVAILABLE
        assert not client.connected and not totals(router).computed_tokens

    run(router.address, scenario, key=new_key(), patience=0.5)


def test_a_stalled_reader_stops_its_request_and_loses_nothing(router, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_UNREAD_TOKENS", 50)
    request = request_for(prompt_of(200), 1200)

    async def scenario(client):
        stream = client.generate(1, request)
        await until(lambda: totals(router).generated_tokens and not totals(router).running)
        assert router.stats().replicas["a"].pages_held == 0
        first = await anext(stream)
        assert len(first.tokens) == 50 and not first.finish
        monkeypatch.undo()
        events = [first, *await collect(stream)]
        assert tokens_of(events) == expected_reply(request)
        assert {event.cached_tokens for event in events} == {0}

    run(router.address, scenario)


def test_a_deadline_passes_while_queued_and_the_request_leaves(router):
    async def scenario(client):
        stream = client.generate(2, request_for([1], timeout=0.2))
        assert await fault_of(stream) is Fault.DEADLINE_EXCEEDED
        await until(lambda: 2 not in router.stats().revisions)

    run(router.address, scenario)


def test_a_vanished_gateways_requests_are_dropped(router):
    async def scenario(client):
        client.generate(1, request_for(prompt_of(200), guided=True))
        await until(lambda: router.stats().replicas["a"].pages_held)
        client._hang_up()  # as its process ending would: no cancel is sent
        await until(lambda: not router.stats().replicas["a"].pages_held)

    run(router.address, scenario)


def test_a_value_that_cannot_be_sent_fails_only_its_request(router):
    async def scenario(client):
        good = client.generate(1, request := request_for([1]))
        assert await fault_of(client.generate(1, replace(request, prompt=(2**70,)))) is Fault.INVALID_ARGUMENT
        assert tokens_of(await collect(good)) == expected_reply(request)

    run(router.address, scenario)


def test_a_drain_ends_when_the_last_request_does(router):
    async def scenario(client):
        stream = client.generate(1, request_for([1], guided=True))
        await until(lambda: totals(router).running)
        drained = router.drain("a")
        assert router.stats().replicas["a"].draining and not drained.done()
        stream.close()
        await asyncio.wrap_future(drained)
        router.remove_replica("a")
        router.refuse(1, "it was replaced", Fault.NOT_FOUND)
        assert await fault_of(client.generate(1, request_for([1]))) is Fault.NOT_FOUND

    run(router.address, scenario)
