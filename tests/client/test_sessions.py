import asyncio
import socket
from dataclasses import replace

import grpc
import pytest
from chat_models import assistant, user
from scripted import ScriptedCluster, wait_until, write_text_model

from shardline import client as sdk
from shardline.client import shardline_pb2 as pb
from shardline.client.shardline_pb2_grpc import InferenceStub
from shardline.cluster.tokens import Fault, RequestError
from shardline.config.engine import ModelSource


@pytest.fixture
def own(serve):
    def start(cluster=None, **settings):
        served = serve(cluster, http_port=None, **settings)
        served.cluster.reply = [9]  # and then the end token, 2
        return served

    return start


def is_lost(session):
    try:
        session.refresh()
    except sdk.NotFoundError:
        return True
    return False


def test_each_turn_follows_the_last_until_a_reset(own):
    served = own()
    session = served.client().session("notes")
    session.generate([5])
    assert session.generate([6]).prompt_token_ids == [5, 9, 2, 6]
    assert served.client().session("notes").generate([7]).prompt_token_ids == [5, 9, 2, 6, 9, 2, 7]
    session.reset()
    assert session.generate([8]).prompt_token_ids == [8]


@pytest.mark.parametrize("max_tokens", [2, None])  # cut short, and ended by the model
def test_a_chat_session_has_the_tokens_of_the_whole_chat(served, max_tokens):
    served.cluster.say("Fine.")
    session = served.sdk.session(f"chat {max_tokens}")
    session.generate(messages=[user("One")], max_tokens=max_tokens)
    reply = session.generate(messages=[user("Two <|im_end|>")])
    whole = [user("One"), assistant("Fine."), user("Two <|im_end|>")]
    assert reply.prompt_token_ids == served.sdk.tokenize(messages=whole)


def test_sessions_are_private_to_their_key(own):
    served = own(api_keys=("one", "two"))
    mine, theirs = (served.client(api_key=key).session("notes") for key in ("one", "two"))
    mine.generate([5])
    assert is_lost(theirs)
    assert theirs.generate([6]).prompt_token_ids == [6]
    theirs.reset()
    assert mine.generate([7]).prompt_token_ids == [5, 9, 2, 7]


def test_the_least_recently_used_session_is_evicted_and_then_restored(own):
    client = own(max_sessions=2).client()
    a, b, c = map(client.session, "abc")
    for session in (a, b, a, c):
        session.generate([5])
    assert [is_lost(client.session(name)) for name in "abc"] == [False, True, False]
    assert b.generate([6]).prompt_token_ids == [5, 9, 2, 6]


def test_an_idle_session_expires_and_is_restored(own):
    client = own(session_idle_seconds=0).client()
    session = client.session("notes")
    session.generate([5])
    assert is_lost(client.session("notes"))
    assert session.generate([6]).prompt_token_ids == [5, 9, 2, 6]


def test_on_the_wire_a_turn_never_appends_twice_or_starts_afresh(own):
    with grpc.insecure_channel(own().address) as channel:
        generate = InferenceStub(channel).Generate
        turn = pb.GenerateRequest(prompt_token_ids=[5], session=pb.Turn(name="notes"))
        assert generate(turn).choices[0].token_ids == [9, 2]
        with pytest.raises(grpc.RpcError, match=r"(?s)FAILED_PRECONDITION.*holds 3 tokens, not the 0"):
            generate(turn)
        with pytest.raises(grpc.RpcError, match=r"(?s)NOT_FOUND.*session: 'lost'"):
            generate(pb.GenerateRequest(prompt="Hi", session=pb.Turn(name="lost", expected_length=3)))


def test_another_clients_turn_or_reset_is_never_overwritten(own):
    served = own()
    mine, theirs = (served.client().session("notes") for _ in range(2))
    mine.generate([5])
    for interfere in (lambda: theirs.generate([6]), theirs.reset):
        interfere()
        with pytest.raises(sdk.FailedPreconditionError, match="refresh or reset"):
            mine.generate([7])
        mine.refresh()
        assert mine.token_ids == theirs.token_ids


def test_of_two_turns_at_once_only_the_first_to_end_joins(own):
    served = own()
    served.cluster.hold_at = 1
    slow = served.client().session("notes").stream([5])
    next(slow)
    quick = served.client().session("notes")
    quick.generate([6], max_tokens=1)
    served.cluster.hold_at = None
    with pytest.raises(sdk.FailedPreconditionError, match="another turn"):
        slow.reply()
    quick.refresh()
    assert quick.token_ids == [6, 9]


@pytest.mark.parametrize("hold_at", [1, None])  # left before the server ends it, and after
def test_a_turn_that_its_client_leaves_does_not_count(own, hold_at):
    served = own()
    session = served.client().session("notes")
    session.generate([5])
    served.cluster.hold_at = hold_at
    with session.stream([6]) as stream:
        next(stream)
        wait_until(lambda: hold_at or served.cluster.streams[-1].closed)
    served.cluster.hold_at = None
    assert session.generate([7]).prompt_token_ids == [5, 9, 2, 7]


def test_a_session_moves_between_gateways_in_mid_turn_and_back(own):
    gateways = own(), own()
    with sdk.Client([served.address for served in gateways]) as client:
        session = client.session("notes")
        session.generate([5])
        for token, (broken, working) in ((6, gateways), (7, gateways[::-1])):
            broken.cluster.hold_at, working.cluster.hold_at = 1, None
            broken.cluster.error = RequestError(Fault.UNAVAILABLE, "broken")
            session.generate([token])
        session.refresh()
    assert session.token_ids == [5, 9, 2, 6, 9, 2, 7, 9, 2]


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("mishap", ["failover", "abandoned turn"])
def test_a_restore_does_not_undo_another_client(own, mishap, resets):
    first, second = own(), own()
    with sdk.Client([first.address, second.address]) as client:
        mine = client.session("notes")
        mine.generate([5])
        if mishap == "failover":
            first.cluster.hold_at, first.cluster.error = 1, RequestError(Fault.UNAVAILABLE, "broken")
        else:
            with mine.stream([4]) as stream:
                next(stream)
                wait_until(lambda: first.cluster.streams[-1].closed)
        theirs = (second if mishap == "failover" else first).client().session("notes")
        theirs.reset() if resets else theirs.generate([6])
        with pytest.raises(sdk.FailedPreconditionError, match="changed by another client"):
            mine.generate([7])
        mine.refresh()
    assert mine.token_ids == theirs.token_ids


def test_a_restore_replaces_this_clients_own_old_reset(own):
    gateways = own(), own()
    with sdk.Client([served.address for served in gateways]) as client:
        session = client.session("notes")
        session.reset()
        for broken, working in (gateways, gateways[::-1]):
            broken.cluster.hold_at, working.cluster.hold_at = 1, None
            broken.cluster.error = RequestError(Fault.UNAVAILABLE, "broken")
            session.generate([5])
    assert session.token_ids == [5, 9, 2, 5, 9, 2]


def test_a_session_keeps_its_revision_then_is_carried_over_or_told(own, tmp_path):
    served = own()
    session, (first,) = served.client().session("notes"), served.cluster.served
    second = replace(first, number=2)
    other = ModelSource(str(write_text_model(tmp_path / "other", plain=["<new>"])))
    session.generate([5])
    served.cluster.served = [first, second]
    assert session.generate([6]).revision == 1
    served.cluster.served = [second]
    reply = session.generate([7])
    assert (reply.revision, reply.prompt_token_ids) == (2, [5, 9, 2, 6, 9, 2, 7])
    served.cluster.served = [replace(first, number=3, source=other)]
    with pytest.raises(sdk.FailedPreconditionError, match="revision 3 has other tokens; reset it"):
        session.generate([8])
    session.reset()
    assert session.generate([8]).revision == 3


def test_a_full_context_and_several_choices_are_errors(own, tmp_path):
    session = own(ScriptedCluster(write_text_model(tmp_path), max_context=5)).client().session("notes")
    session.generate([5])
    with pytest.raises(sdk.InvalidArgumentError, match=r"session: 5 tokens.*context of 5"):
        session.generate([6, 7])
    with pytest.raises(sdk.InvalidArgumentError, match="n: must be 1"):
        session.generate([6], n=2)
    assert session.token_ids == [5, 9, 2]


def test_a_first_turn_keeps_its_deadline_while_it_looks_for_the_session():
    async def turn(address):
        async with sdk.AsyncClient(address) as client:
            await client.session("a").generate("Hi", timeout=0.05)

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with sdk.Client(address) as client, pytest.raises(sdk.DeadlineExceededError):
            client.session("a").generate("Hi", timeout=0.05)
        with pytest.raises(sdk.DeadlineExceededError):
            asyncio.run(turn(address))
