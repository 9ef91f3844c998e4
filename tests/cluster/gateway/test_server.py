"""Listening, keys, health, metrics, logs, overload and shutting down."""

import json
import logging
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from scripted import ScriptedCluster, Served, http, wait_until, write_text_model

from shardline import client as sdk
from shardline.cluster.gateway import limits, load, service
from shardline.cluster.gateway.settings import GatewaySettings
from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError

KEYS = {"api_keys": ("key-one", "key-two"), "admin_key": "key-admin"}
HI = {"prompt": "Hi", "max_tokens": 2}


def health(served):
    with grpc.insecure_channel(served.address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == answer.SERVING, http(f"{served.url}/health")[0]


def post_without_reading(served, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(json.dumps(body))}\r\n\r\n{json.dumps(body)}".encode())
    return connection


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "needs an API key"),
        ({"host": "", "admin_key": "a"}, "needs an API key"),
        ({"api_keys": ("a",), "admin_key": "a"}, "must differ"),
        ({"api_keys": ("",)}, "not empty"),
        ({"grpc_port": 70000}, "65535"),
        ({"tls_cert": "cert.pem"}, "both"),
    ],
)
def test_unsafe_settings_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        GatewaySettings(**settings)


@pytest.mark.parametrize("setting", ["grpc_port", "http_port"])
def test_a_busy_port_is_a_setup_error(served, serve, setting):
    port = int(served.address.rpartition(":")[2])
    with pytest.raises(SetupError, match=f"127.0.0.1:{port}: Address already in use"):
        serve(**{setting: port})


def test_both_apis_need_a_valid_key_but_health_and_metrics_do_not(serve):
    served = serve(**KEYS)
    for key in ("", "key-on", "key-one1"):
        for call in (
            lambda c: c.generate(**HI),
            lambda c: c.tokenize("Hi"),
            sdk.Client.status,
            sdk.Client.models,
        ):
            with pytest.raises(sdk.UnauthenticatedError, match="does not know" if key else "needs an"):
                call(served.client(api_key=key))
        headers = {"Authorization": f"Bearer {key}"}
        assert http(f"{served.url}/v1/completions", HI, headers)[0] == 401
        assert http(f"{served.url}/v1/models", None, headers)[0] == 401
    assert served.client(api_key="key-two\n").generate(**HI).usage.completion_tokens == 2
    assert http(f"{served.url}/v1/completions", HI, {"Authorization": "bearer key-one"})[0] == 200
    assert (health(served), http(f"{served.url}/metrics")[0]) == ((True, 200), 200)


@pytest.mark.parametrize(
    ("settings", "keys", "allowed"),
    [
        ({}, {}, True),
        ({"admin_key": "key-admin"}, {}, False),
        ({"api_keys": ("key-one",)}, {"api_key": "key-one"}, False),
        (KEYS, {"api_key": "key-one"}, False),
        (KEYS, {"admin_key": "key-admin"}, True),
        (KEYS, {"api_key": "key-one", "admin_key": "key-admin"}, True),
    ],
)
def test_changes_need_the_admin_key(serve, settings, keys, allowed):
    served = serve(**settings, http_port=None)
    client = served.client(**keys)
    for change in (client.apply, client.rollback, client.delete):
        if allowed:
            assert change("chat").outcome == "done"
        else:
            with pytest.raises(sdk.PermissionDeniedError, match="SHARDLINE_ADMIN_KEY"):
                change("chat")
    assert len(served.cluster.changes) == 3 * allowed


def test_only_an_admin_is_told_why_a_plan_failed(serve):
    served = serve(**KEYS, http_port=None)
    user = served.client(api_key="key-one")
    assert user.plan("x")["content"] == "x"

    async def fail(file):
        raise SetupError("/srv/private: no such file or folder")

    served.cluster.plan = fail
    with pytest.raises(sdk.PermissionDeniedError) as refusal:
        user.plan("x")
    assert "private" not in str(refusal.value)
    with pytest.raises(sdk.InvalidArgumentError, match="/srv/private"):
        served.client(api_key="key-one", admin_key="key-admin").plan("x")


def test_prefixes_are_scoped_by_key_and_salt(serve):
    served = serve(**KEYS)
    for key, salt in [
        ("key-one", None),
        ("key-one", "a"),
        ("key-one", "b"),
        ("key-two", None),
        ("key-two", "a"),
    ]:
        served.client(api_key=key).generate(**HI, cache_salt=salt)
        http(f"{served.url}/v1/completions", HI | {"cache_salt": salt}, {"Authorization": f"Bearer {key}"})
    scopes = [stream.request.scope for stream in served.cluster.streams]
    assert scopes[::2] == scopes[1::2]
    assert len(set(scopes)) == 5


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Host": "[::1]:8000", "Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Host": "localhost"}, 200),
    ],
)
def test_without_a_key_a_web_page_cannot_drive_the_server(served, headers, status):
    assert http(f"{served.url}/v1/completions", HI, headers)[0] == status
    assert len(served.cluster.streams) == (status == 200)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls_serves_both_ports(serve, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    arguments = [*command.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    served = serve(tls_cert=cert, tls_key=key)
    assert served.client(tls=cert).generate(**HI).usage.completion_tokens == 2
    url, context = served.url.replace("http", "https"), ssl.create_default_context(cafile=cert)
    assert http(f"{url}/v1/completions", HI, context=context)[0] == 200
    for tls in (False, True):  # in the clear, and trusting only the usual authorities
        with pytest.raises(sdk.UnavailableError):
            served.client(tls=tls).models()
    for wrong, message in ((cert, "not a matching pair"), (tmp_path / "missing", "No such file")):
        with pytest.raises(SetupError, match=message):
            serve(tls_cert=cert, tls_key=wrong)


def test_health_is_good_only_while_a_model_can_answer(tmp_path):
    cluster = ScriptedCluster(write_text_model(tmp_path))
    with Served(None) as served:
        assert health(served) == (False, 503)
        with pytest.raises(sdk.UnavailableError, match="starting"):
            served.client().generate(**HI)
        served.start(served.gateway.attach(cluster)).result()
        assert health(served) == (True, 200)
        cluster.ready = False
        assert health(served) == (False, 503)
        cluster.ready, cluster.served = (
            True,
            [replace(cluster.served[0], source=ModelSource(f"{tmp_path}/gone"))],
        )
        wait_until(lambda: health(served) == (False, 503))
        with pytest.raises(sdk.UnavailableError, match="tokenizer"):
            served.client().generate(**HI)


def test_metrics_count_what_happened(serve):
    served = serve()
    name = 'a "b"\n\\'
    served.cluster.served, served.cluster.cached_tokens = [replace(served.cluster.served[0], name=name)], 2
    served.client().generate([5, 6, 7], max_tokens=4, n=2)
    http(f"{served.url}/v1/completions", HI | {"model": "made-up"})
    text = http(f"{served.url}/metrics")[2]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {
        s.name.removeprefix("shardline:"): s.value for s in samples if s.labels.get("model_name") == name
    }
    expected = {
        "prompt_tokens_total": 3,
        "prefix_cache_hits_total": 2,
        "generation_tokens_total": 8,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_bucket": 6,
        "num_requests_running": 2,
        "num_requests_waiting": 3,
        "num_preemptions_total": 5,
        "num_recoveries_total": 6,
        "kv_cache_usage_perc": 0.25,
        "kv_cache_mode_bytes": 25,
    }
    assert {name: values[name] for name in expected} == expected
    assert 'request_failure_total{model_name="",reason="not_found"} 1.0' in text
    assert "made-up" not in text


def test_logs_have_request_ids_and_neither_prompts_nor_keys(serve, caplog):
    served = serve(**KEYS)
    with caplog.at_level(logging.INFO):
        reply = served.client(api_key="key-one").generate("secret", max_tokens=2)
        body = {"messages": [{"role": "secret", "content": "secret"}]}
        headers = http(f"{served.url}/v1/chat/completions?secret", body, {"Authorization": "Bearer key-one"})[
            1
        ]
        wait_until(lambda: f"{reply.request_id} ok" in caplog.text)
    assert f"{headers['x-request-id']} invalid_argument" in caplog.text
    assert "secret" not in caplog.text
    assert "key-one" not in caplog.text


def test_an_internal_error_is_logged_and_its_text_kept_from_the_client(served, caplog):
    served.cluster.hold_at, served.cluster.error = 0, KeyError("private detail")
    with pytest.raises(sdk.ShardlineError, match=r"^internal error"):
        served.sdk.generate(**HI)
    status, _, text = http(f"{served.url}/v1/completions", HI)
    assert (status, "private detail" in text, "private detail" in caplog.text) == (500, False, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("hold_at", [0, 1])
def test_a_client_that_hangs_up_cancels_its_request(served, caplog, stream, hold_at):
    served.cluster.hold_at = hold_at
    with post_without_reading(served, HI | {"stream": stream}):
        wait_until(lambda: served.cluster.streams and len(served.cluster.streams[0].tokens) == hold_at)
    wait_until(lambda: served.cluster.streams[0].closed)
    assert (len(served.cluster.streams[0].tokens), caplog.text) == (hold_at, "")


def test_a_stalled_reader_holds_back_only_its_own_stream(serve, tmp_path):
    served = serve(ScriptedCluster(write_text_model(tmp_path), max_context=10**7))
    served.cluster.batch = 50
    with post_without_reading(served, {"prompt": "Hi", "stream": True, "max_tokens": 10**7, "logprobs": 20}):
        wait_until(lambda: served.cluster.streams)
        client, seen = served.client(), []

        def stalled():
            client.generate("Hi", max_tokens=200)
            seen.append(len(served.cluster.streams[0].tokens))
            return seen[-5:] == seen[-1:] * 5

        wait_until(stalled)
        assert 0 < seen[-1] < 100_000
        served.close()  # and it cannot keep the server from stopping


def test_a_full_gateway_refuses_with_a_hint_and_recovers(served, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_CHOICES", 3)
    served.cluster.hold_at = 1
    with served.sdk.stream("Hi", n=2) as running:
        next(running)
        with pytest.raises(sdk.ResourceExhaustedError) as refusal:
            served.sdk.generate("Hi", n=2)
        assert refusal.value.retry_after == 1
    wait_until(lambda: all(stream.closed for stream in served.cluster.streams))
    assert len(served.sdk.generate("Hi", n=3, max_tokens=1).choices) == 3


def test_a_burst_that_outruns_the_event_loop_is_refused_and_not_cancelled(served, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_CHOICES", 0)
    sent = threading.Event()

    async def stall():
        sent.wait(60)

    with grpc.insecure_channel(served.address) as channel:
        grpc.channel_ready_future(channel).result()
        served.start(stall())
        generate = channel.unary_unary("/shardline.v1.Inference/Generate")
        calls = [generate.future(b"") for _ in range(1600)]
        sent.set()
        assert {call.code() for call in calls} == {grpc.StatusCode.RESOURCE_EXHAUSTED}


def test_draining_refuses_new_requests_and_finishes_running_ones(serve):
    served = serve()
    served.cluster.hold_at = 1
    running = served.client().stream("Hi", max_tokens=5)
    next(running)
    drained = served.start(served.gateway.drain())
    wait_until(lambda: health(served) == (False, 503))
    assert http(f"{served.url}/v1/completions", HI)[0] == 503
    assert not drained.done()
    served.cluster.hold_at = None
    assert running.reply().usage.completion_tokens == 5
    drained.result(30)


def test_an_http_stream_that_outlasts_the_drain_ends_in_an_error(serve, caplog):
    served = serve(drain_seconds=0.05)
    served.cluster.hold_at = 1
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(http, f"{served.url}/v1/completions", HI | {"stream": True})
        wait_until(lambda: served.cluster.streams and served.cluster.streams[0].tokens)
        served.start(served.gateway.drain()).result()
        served.close()
    assert "shutting down" in answer.result()[2].split("\n\n")[-2]
    assert caplog.text == ""


def test_the_gateway_imports_heavy_libraries_only_when_it_needs_them():
    script = "import sys, shardline.cluster.gateway.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert {"llguidance", "starlette", "uvicorn", "pydantic", "ray", "jinja2"}.isdisjoint(loaded)


def test_a_request_whose_revision_retires_while_it_is_prepared_goes_to_the_next(serve, monkeypatch):
    served, prepare = serve(), service.prepare
    successor = replace(served.cluster.served[0], number=2)

    def retire_meanwhile(*arguments):
        served.cluster.served = [successor]
        return prepare(*arguments)

    monkeypatch.setattr(service, "prepare", retire_meanwhile)
    assert served.client().generate(**HI).revision == 2


def test_headers_that_never_end_are_refused(served):
    with socket.create_connection(
        ("127.0.0.1", int(served.url.rpartition(":")[2])), timeout=30
    ) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(limits.HEADER_BYTES + 1, b"x"))
        assert b" 400 " in connection.recv(100)


def test_a_crowded_gateway_sends_fewer_larger_chunks(served, monkeypatch):
    for name, value in {"_CROWD": 1, "_CHUNKS_PER_SECOND": 1, "_LONGEST_PAUSE": 0.5}.items():
        monkeypatch.setattr(load, name, value)
    stream = served.sdk.stream("Hi", n=2, max_tokens=100)
    assert len(list(stream)) < 12
    assert [len(choice.token_ids) for choice in stream.reply().choices] == [100, 100]
