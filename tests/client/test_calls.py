"""The SDK's calls, errors, deadlines and cancelling, blocking and async."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from scripted import wait_until

from shardline import client as sdk
from shardline.client import shardline_pb2
from shardline.cluster.tokens import Fault, RequestError

ROOT = Path(__file__).parents[2]


def test_a_reply_is_the_sum_of_its_chunks(served):
    served.cluster.batch = 3
    stream = served.sdk.stream([500, 600], max_tokens=7, n=2, logprobs=2, prompt_logprobs=0)
    chunks, reply = list(stream), stream.reply()
    for choice in reply.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert choice.text == "".join(chunk.text for chunk in own)
        assert choice.token_ids == [token for chunk in own for token in chunk.token_ids]
        assert choice.token_ids == [entry.token_id for entry in choice.logprobs]
    assert reply.usage == chunks[-1].usage == sdk.Usage(2, 0, 14)
    assert [(entry.token_id, entry.logprob) for entry in reply.prompt_logprobs] == [(600, -0.6)]
    assert (reply.text, reply.model, reply.revision) == (reply.choices[0].text, "chat", 1)


def test_leaving_a_stream_cancels_it(served):
    served.cluster.hold_at = 1
    for _ in served.sdk.stream("Hi"):
        break
    with served.sdk.stream("Hi", n=2) as stream:
        next(stream)
    wait_until(lambda: [stream.closed for stream in served.cluster.streams] == [True] * 3)
    with pytest.raises(sdk.ShardlineError, match="not been read to its end"):
        stream.reply()


def test_a_deadline_ends_a_queued_request(served):
    served.sdk.generate("Hi", max_tokens=1, timeout=50)
    assert 0 < served.cluster.streams[0].request.timeout < 51
    served.cluster.hold_at = 0
    with pytest.raises(sdk.DeadlineExceededError):
        served.sdk.generate("Hi", timeout=0.2)


@pytest.mark.parametrize("fault", Fault)
def test_each_status_has_its_own_error(served, fault):
    served.cluster.hold_at, served.cluster.error = 1, RequestError(fault, "because", 2.5)
    with pytest.raises(sdk.ShardlineError, match="because") as failure:
        served.sdk.generate("Hi")
    assert (failure.value.code, failure.value.retry_after) == (fault.name, 2.5)


@pytest.mark.parametrize(("retry_after", "tries"), [(0.01, 3), (None, 1), (3600, 1)])
def test_overload_is_retried_only_on_a_hint_that_fits_the_deadline(served, retry_after, tries):
    served.cluster.hold_at, served.cluster.error = (
        0,
        RequestError(Fault.RESOURCE_EXHAUSTED, "full", retry_after),
    )
    with pytest.raises(sdk.ResourceExhaustedError):
        served.client(max_retries=2).generate("Hi")
    assert len(served.cluster.streams) == tries


def test_a_misspelt_keyword_is_a_type_error(served):
    with pytest.raises(TypeError, match="temprature"):
        served.sdk.generate("Hi", temprature=0)


def test_admin_calls_carry_their_arguments_and_progress(served):
    client, lines = served.sdk, []
    assert client.plan("name: é", name="a.yaml") == {"name": "a.yaml", "content": "name: é"}
    assert client.apply(b"x", name="a.yaml", progress=lines.append) == sdk.Change("finished", "done")
    client.rollback("chat")
    client.rollback("chat", to=3)
    client.delete("chat")
    assert lines == ["working"]
    assert served.cluster.changes == [
        ("apply", "a.yaml", b"x"),
        ("rollback", "chat", None),
        ("rollback", "chat", 3),
        ("delete", "chat"),
    ]


def test_the_async_client_does_what_the_blocking_one_does(served):
    ask = {"max_tokens": 5, "seed": 1}
    expected = served.sdk.generate("Hi", **ask)

    async def use(client):
        replies = await asyncio.gather(*(client.generate("Hi", **ask) for _ in range(8)))
        assert {reply.text for reply in replies} == {expected.text}
        assert await client.detokenize(await client.tokenize("Hi é")) == "Hi é"
        assert (await client.models(), await client.status()) == (served.sdk.models(), served.sdk.status())
        assert await client.plan("x") == served.sdk.plan("x")
        for change in (client.apply, client.rollback, client.delete):
            assert (await change("chat")).outcome == "done"
        session = client.session("async")
        await session.generate("Hi", **ask)
        assert session.token_ids == expected.prompt_token_ids + expected.token_ids
        await session.reset()
        assert session.token_ids == []
        with pytest.raises(sdk.InvalidArgumentError, match="top_p"):
            await client.generate("Hi", top_p=2)

        served.cluster.hold_at = 1
        async for _ in client.stream("Hi"):
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.generate("Hi"), 0.2)
        await asyncio.to_thread(wait_until, lambda: all(stream.closed for stream in served.cluster.streams))

    client = sdk.AsyncClient(served.address)  # made outside the loop that uses it

    async def main():
        async with client:
            await use(client)

    asyncio.run(main())


def test_the_generated_code_matches_the_proto(tmp_path):
    command = ["-m", "grpc_tools.protoc", "-I.typing", f"--descriptor_set_out={tmp_path / 'set'}"]
    subprocess.run([sys.executable, *command, "shardline/client/shardline.proto"], cwd=ROOT, check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for field in [*message.field, *(field for nested in message.nested_type for field in nested.field)]:
            field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(shardline_pb2.DESCRIPTOR.serialized_pb)


def test_a_reported_seed_can_be_sent_back(served):
    seed = served.sdk.generate("Hi", seed=-1, max_tokens=1).seed
    assert served.sdk.generate("Hi", seed=seed, max_tokens=1).seed == seed


@pytest.mark.parametrize("timeout", [1e12, float("inf")])
def test_a_very_long_timeout_has_not_passed(served, timeout):
    assert served.sdk.generate("Hi", max_tokens=1, timeout=timeout).token_ids
    assert served.client(timeout=timeout).models()


def test_a_reply_message_from_openai_serves_as_history(served):
    plain = {"role": "assistant", "content": "Hello"}
    dumped = plain | {"annotations": [], "refusal": None, "audio": None, "tool_calls": None}
    assert served.sdk.tokenize(messages=[dumped]) == served.sdk.tokenize(messages=[plain])


def test_common_slips_are_told_what_to_give(served):
    with pytest.raises(sdk.InvalidArgumentError, match="HOST:PORT, not a URL"):
        sdk.Client(served.url)
    for messages in ("Hi", ["Hi"], {"role": "user", "content": "Hi"}):
        with pytest.raises(sdk.InvalidArgumentError, match=r"^messages: .*give a list of mappings"):
            served.sdk.generate(messages=messages)
