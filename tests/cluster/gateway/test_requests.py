"""What a request's keywords become, and how bad ones are refused."""

import json
import math
import re

import pytest
from chat_models import WEATHER, user
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import ScriptedCluster, http, write_text_model

from shardline.client import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from shardline.cluster.gateway import limits
from shardline.cluster.gateway.openai_requests import _CHAT, _COMPLETION
from shardline.cluster.tokens import Dry, SamplingParams

BAD = [
    ("temperature", math.nan),
    ("temperature", -1),
    ("temperature", "hot"),
    ("top_p", 1.5),
    ("min_p", math.inf),
    ("top_k", 0.01),
    ("top_k", -2),
    ("seed", 2**70),
    ("max_tokens", -1),
    ("n", 0),
    ("n", limits.CHOICES + 1),
    ("logprobs", 21),
    ("prompt_logprobs", -1),
    ("logit_bias", {"999999": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"5": math.nan}),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("frequency_penalty", -math.inf),
    ("stop", ["x"] * (limits.STOPS + 1)),
    ("stop", "x" * (limits.STOP_CHARACTERS + 1)),
    ("stop", [3]),
    ("stop", "\ud800"),
    ("stop_token_ids", [10**6]),
    ("ignore_eos", "yes"),
    ("cache_salt", "s" * 257),
    ("dry_multiplier", -1),
    ("dry_base", 0.5),
    ("dry_window", 0),
    ("dry_allowed_length", 0),
    ("dry_sequence_breakers", [1.5]),
    ("json_schema", "{"),
    ("json_schema", []),
    ("json_schema", {"type": "banana"}),
    ("json_schema", {"$ref": "#/missing"}),
    ("json_schema", {"const": "\ud800"}),
    ("json_schema", {"description": "x" * limits.SCHEMA_BYTES}),
    ("json_schema", '{"items":' * 5000 + "{}" + "}" * 5000),
    ("prompt", ""),
    ("prompt", []),
    ("prompt", "a\udfff"),
    ("prompt", [5, 10**6]),
    ("prompt", [-1]),
    ("prompt", [1.5]),
    ("prompt", 7),
    ("messages", [{"role": "wizard", "content": "x"}]),
    ("messages", [user("\ud800")]),
    ("messages", [user(3)]),
    ("messages", [user([{"type": "image_url", "image_url": {"url": "x"}}])]),
    ("messages", ["Hi"]),
    ("tools", [WEATHER, WEATHER]),
    ("tools", [{"function": {"name": 'a"b'}}]),
    ("tool_choice", "required"),
    ("tool_choice", {"function": {"name": "missing"}}),
    ("chat_template_kwargs", [1]),
]


@pytest.mark.parametrize(("field", "value"), BAD, ids=[f"{field}-{value!a:.20}" for field, value in BAD])
def test_a_bad_value_is_refused_by_name_before_anything_runs(served, field, value):
    chat = field in ("messages", "tools", "tool_choice", "chat_template_kwargs")
    body = ({"messages": [user("Hi")]} if chat else {"prompt": "Hi"}) | {field: value}
    with pytest.raises(InvalidArgumentError, match=f"^{field}"):
        served.sdk.generate(**body)
    status, _, text = http(f"{served.url}/v1/{'chat/' * chat}completions", body | {"stream": True})
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(field)
    assert served.cluster.streams == []


def test_no_json_body_is_an_internal_error(served):
    names = ["role", "content", "type", "text", "function", "name", "tool_calls", "schema", "json_schema"]
    leaves = (
        st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*names, "user", "\ud800"])
    )
    values = st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(names), inner, max_size=3)
        ),
        max_leaves=6,
    )
    served.cluster.say("ok")

    @settings(max_examples=200)
    @given(st.sampled_from(sorted((_CHAT | _COMPLETION) - {"timeout", "n"})), values)
    def check(name, value):
        path, body = ("chat/", {"messages": [user("Hi")]}) if name in _CHAT else ("", {"prompt": "Hi"})
        assert http(f"{served.url}/v1/{path}completions", body | {"max_tokens": 2, name: value})[0] in (
            200,
            400,
            404,
        )

    check()


def test_a_prompt_longer_than_the_context_is_refused_with_both_counts(served):
    with pytest.raises(InvalidArgumentError, match=r"3000 tokens.*2048"):
        served.sdk.generate([7] * 3000)
    status, _, text = http(f"{served.url}/v1/completions", {"prompt": [7] * 2048, "stream": True})
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    with pytest.raises(InvalidArgumentError, match=r"^messages: at least \d+ tokens.*2048"):
        served.sdk.generate(messages=[user("word " * 10**6)])
    assert served.sdk.generate([7] * 2048, max_tokens=0).finish_reason == "length"
    for max_tokens in (None, 500):
        assert served.sdk.generate([7] * 2040, max_tokens=max_tokens).usage.completion_tokens == 8


def test_an_unknown_model_is_not_found(served):
    with pytest.raises(NotFoundError, match=r"^model: 'other'"):
        served.sdk.generate("Hi", model="other")
    with pytest.raises(NotFoundError, match=r"^model"):
        served.sdk.generate("Hi", model="😀" * 100_000)
    status, _, text = http(f"{served.url}/v1/completions", {"prompt": "Hi", "model": "other"})
    assert (status, json.loads(text)["error"]["param"]) == (404, "model")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"n": 1' + b"0" * 5000 + b"}"], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(served, body):
    status, _, text = http(f"{served.url}/v1/completions", body)
    assert (status, json.loads(text)["error"]["param"]) == (400, "body")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_with_a_byte_order_mark_is_read(served, encoding):
    assert http(f"{served.url}/v1/completions", '{"prompt": "é"}\r\n'.encode(encoding))[0] == 200


def test_an_oversized_body_is_refused(served):
    status, _, text = http(
        f"{served.url}/v1/completions", b"{}", {"Content-Length": str(limits.BODY_BYTES + 1)}
    )
    assert status == 413
    assert str(limits.BODY_BYTES) in text
    with pytest.raises(ResourceExhaustedError, match=str(limits.BODY_BYTES)):
        served.client().generate("x" * (limits.BODY_BYTES + 1))


def test_every_keyword_reaches_the_cluster_from_both_apis(served):
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 11}
    sampling |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": -0.3}
    dry = {"multiplier": 0.8, "base": 2.0, "allowed_length": 2, "window": 64, "include_prompt": True}
    body = sampling | {f"dry_{name}": value for name, value in dry.items()}
    body |= {"logit_bias": {"9": -100}, "dry_sequence_breakers": ["\n", 77], "max_tokens": 1, "n": 2}
    served.sdk.generate("Hi", **body)
    http(f"{served.url}/v1/completions", body | {"prompt": "Hi"})
    spellings = served.cluster.tokenizer.token_bytes
    breakers = tuple(index for index, spelling in enumerate(spellings) if b"\n" in spelling or index == 77)
    expected = SamplingParams(**sampling, logit_bias=((9, -100),), dry=Dry(**dry, breakers=breakers))
    requests = [stream.request for stream in served.cluster.streams]
    assert [(request.choice, request.sampling) for request in requests] == [(0, expected), (1, expected)] * 2


@pytest.mark.parametrize("top_k", [10**9, -1])
def test_a_top_k_beyond_the_vocabulary_keeps_every_token(served, top_k):
    served.sdk.generate("Hi", top_k=top_k, max_tokens=1)
    assert served.cluster.streams[0].request.sampling.top_k == 0


def test_unset_keywords_come_from_the_generation_config_else_from_openai(serve, tmp_path):
    folder = write_text_model(tmp_path, do_sample=True, temperature=0.6, top_k=20, repetition_penalty=1.05)
    served = serve(ScriptedCluster(folder), http_port=None)
    reply = served.client().generate("Hi", max_tokens=1)
    served.client().generate("Hi", max_tokens=1, temperature=0, top_k=0, seed=1)
    assert [stream.request.sampling for stream in served.cluster.streams] == [
        SamplingParams(reply.seed, temperature=0.6, top_k=20, repetition_penalty=1.05),
        SamplingParams(1, temperature=0, repetition_penalty=1.05),
    ]


def test_the_seed_given_to_an_unseeded_request_repeats_it(served):
    first, second = (served.sdk.generate("Hi", max_tokens=8) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert served.sdk.generate("Hi", max_tokens=8, seed=first.seed).token_ids == first.token_ids
    assert re.fullmatch("[0-9a-f]{32}", first.request_id)


def test_dry_statistics_describe_the_reply(served):
    served.cluster.reply = [50, 51, 50, 51, 50, 52]
    body = {"dry_multiplier": 1.0, "dry_base": 2.0, "dry_allowed_length": 2, "max_tokens": 6}
    expected = {"fires": 2, "max_match": 3, "max_penalty": 2, "sum_penalty": 3}
    expected |= {"first_position": 4, "last_position": 5}
    dry = served.sdk.generate("Hi", **body).dry
    assert {name: getattr(dry, name) for name in expected} == expected
    assert (
        json.loads(http(f"{served.url}/v1/completions", body | {"prompt": "Hi"})[2])["choices"][0]["dry"]
        == expected
    )
    assert served.sdk.generate("Hi").dry is None


def test_an_unknown_endpoint_lists_the_real_ones(served):
    status, _, text = http(f"{served.url}/chat/completions", {})
    assert status == 404
    assert re.match("'/chat/completions' .* /v1/chat/completions", json.loads(text)["error"]["message"])
