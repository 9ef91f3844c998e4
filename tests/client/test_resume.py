"""A stream whose gateway dies goes on through another, with nothing lost, repeated or changed."""

import asyncio
from dataclasses import replace

import pytest
from chat_models import HERMES, WEATHER, user
from scripted import ScriptedCluster, write_text_model

from shardline import client as sdk
from shardline.cluster.tokens import Fault, RequestError

CALL = '<think>é?</think> So: <tool_call>{"name": "weather", "arguments": {"city": "São"}}</tool_call>'
CASES = {  # name: (the model's reply, or None for seeded noise; the request)
    "choices": (None, {"prompt": "Hi", "n": 3, "max_tokens": 12, "logprobs": 1, "prompt_logprobs": 1}),
    "stop strings": ("a€ EN😀 ENDX ENDING z", {"prompt": "Hi", "stop": ["ENDING"]}),
    "dry": ("xyxyxyxyxy", {"prompt": "xy", "dry_multiplier": 1, "dry_allowed_length": 2}),
    "grammar": (
        None,
        {"prompt": "Hi", "n": 2, "json_schema": {"type": "string", "minLength": 6, "maxLength": 9}},
    ),
    "tool call": (CALL, {"messages": [user("Hi")], "tools": [WEATHER]}),
}


@pytest.fixture
def pair(serve, tmp_path):
    folder = write_text_model(tmp_path, HERMES)
    return [serve(ScriptedCluster(folder), http_port=None) for _ in range(2)]


def connect(pair):
    return pair[0].enter_context(sdk.Client([served.address for served in pair], timeout=60))


def comparable(reply):
    """Without the ids that differ from one request to the next."""
    choices = [
        replace(c, tool_calls=[replace(call, id=bool(call.id)) for call in c.tool_calls])
        for c in reply.choices
    ]
    return choices, reply.prompt_logprobs, reply.usage


@pytest.mark.parametrize("case", CASES)
def test_a_stream_broken_anywhere_equals_an_unbroken_one(pair, case):
    text, request = CASES[case]
    first, second = (served.cluster for served in pair)
    if text:
        first.say(text)
        second.say(text)
    first.error, first.cached_tokens = RequestError(Fault.UNAVAILABLE, "broken"), 1
    direct = pair[0].client()
    longest = min(len(choice.token_ids) for choice in direct.generate(**request, seed=0).choices)
    for first.hold_at in range(1, longest, 1 + longest // 16):
        with sdk.Client([served.address for served in pair]) as client:
            resumed = client.generate(**request, seed=0 if case == "grammar" else None)
        assert max(len(stream.request.generated) for stream in second.streams) == first.hold_at
        first.hold_at = None
        assert comparable(resumed) == comparable(direct.generate(**request, seed=resumed.seed))


def test_finished_choices_are_not_run_again(pair):
    for served in pair:
        served.cluster.reply = lambda request: [100] * (1 + 8 * request.choice)
    pair[0].cluster.hold_at, pair[0].cluster.error = 5, RequestError(Fault.UNAVAILABLE, "broken")
    reply = connect(pair).generate("Hi", n=2)
    assert ([choice.text for choice in reply.choices], reply.usage.completion_tokens) == (["a", "a" * 9], 12)
    assert [stream.request.choice for stream in pair[1].cluster.streams] == [1]


def test_both_clients_survive_the_death_of_a_gateway(pair):
    first, second = pair
    first.cluster.hold_at = 4
    addresses, ask = f"{first.address}, {second.address}", {"max_tokens": 9, "seed": 5}

    async def main(client):
        async with sdk.AsyncClient(addresses) as other:
            streams = client.stream("Hi", **ask), other.stream("Hi", **ask)
            heads = next(streams[0]).token_ids, (await anext(streams[1])).token_ids
            first.close()
            tails = list(streams[0]), [chunk async for chunk in streams[1]]
        return [
            head + [t for chunk in tail for t in chunk.token_ids]
            for head, tail in zip(heads, tails, strict=True)
        ]

    with sdk.Client(addresses) as client:
        assert asyncio.run(main(client)) == [second.client().generate("Hi", **ask).token_ids] * 2
        assert client.models()[0].name == "chat"


def test_a_stream_waits_for_its_only_gateway_to_come_back(serve):
    first = serve(http_port=None)
    first.cluster.hold_at = 2
    with sdk.Client(first.address) as client:
        stream = client.stream("Hi", max_tokens=6)
        next(stream)
        first.close()
        serve(grpc_port=int(first.address.rpartition(":")[2]), http_port=None)
        assert len(stream.reply().token_ids) == 6


def test_a_resumed_stream_never_changes_revision(pair):
    first, second = (served.cluster for served in pair)
    first.hold_at, first.error = 2, RequestError(Fault.UNAVAILABLE, "broken")
    (old,) = second.served
    second.served = [old, replace(old, number=2)]
    connect(pair).generate("Hi", max_tokens=4)
    assert second.streams[0].revision == old
    for second.served in (
        [replace(old, number=2)],
        [replace(old, source=replace(old.source, pin=None, model=f"{old.source.model}/"))],
    ):
        with pytest.raises(sdk.FailedPreconditionError, match="revision 1 of 'chat' is no longer served"):
            connect(pair).generate("Hi", max_tokens=4)


def test_with_no_gateway_left_the_error_names_the_address(serve):
    gone = serve(http_port=None)
    gone.close()
    with (
        sdk.Client(gone.address, max_retries=1) as client,
        pytest.raises(sdk.UnavailableError, match=gone.address),
    ):
        client.generate("Hi")
