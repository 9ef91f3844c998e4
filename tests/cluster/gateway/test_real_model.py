"""The whole path with a real model: the SDK, the openai package, grpcurl, and the examples in the docs."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest
from chat_models import WEATHER, user
from scripted import http, wait_until

from shardline.cluster.gateway import limits

ROOT = Path(__file__).parents[3]
DOCS = (ROOT / "docs" / "api.md").read_text()
EXAMPLES = re.findall(r"^```(python|bash)\n(.*?)^```", DOCS, re.DOTALL | re.MULTILINE)
PAGE = 64


@pytest.fixture
def api(real_server):
    with openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_openai_package_gets_what_the_sdk_gets(real_server, api):
    ask = {"model": "chat", "messages": [user("What is the capital of France?")], "temperature": 0}
    reply = api.chat.completions.create(**ask, max_tokens=20).choices[0]
    chunks = api.chat.completions.create(**ask, max_tokens=20, stream=True)
    assert "Paris" in reply.message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.message.content
    assert real_server.client.generate(**ask, max_tokens=20).text == reply.message.content


def test_a_required_tool_is_called_with_valid_arguments(api):
    ask = {"model": "chat", "messages": [user("What is the weather in Oslo?")], "temperature": 0}
    reply = api.chat.completions.create(
        **ask, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
def test_grpcurl_finds_the_services_by_reflection(real_server):
    def grpcurl(target, request=None):
        data = ["-d", json.dumps(request)] if request else []
        return subprocess.check_output(
            ["grpcurl", "-plaintext", *data, real_server.address, target], text=True
        )

    assert {"shardline.v1.Inference", "shardline.v1.Admin"} < set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    ask = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    assert json.loads(grpcurl("shardline.v1.Inference/Generate", ask))["choices"][0]["text"] == " Paris"


def test_dry_ends_a_greedy_loop_that_runs_on_without_it(real_server):
    def variety(reply):
        """The share of the second half's runs of 12 tokens that are new."""
        runs = [tuple(reply.token_ids[at : at + 12]) for at in range(len(reply.token_ids) - 11)]
        return sum(run not in runs[:at] for at, run in enumerate(runs) if at >= len(runs) // 2) / (
            len(runs) / 2
        )

    ask = {
        "prompt": "I like to go to the park. I like to",
        "temperature": 0,
        "max_tokens": 120,
        "ignore_eos": True,
    }
    with ThreadPoolExecutor() as pool:
        looping, freed = pool.map(
            lambda dry: real_server.client.generate(**ask, dry_multiplier=dry), (0, 0.8)
        )
    assert variety(looping) == 0
    assert variety(freed) > 0.6
    assert freed.dry.fires > 0
    assert freed.token_ids[: freed.dry.first_position] == looping.token_ids[: freed.dry.first_position]


def test_a_hundred_constrained_replies_all_validate(real_server):
    properties = {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    reply = real_server.client.generate(
        "A person as JSON: ", json_schema=schema, n=100, temperature=1.2, seed=0
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), schema)
    assert len({choice.text for choice in reply.choices}) > 50


def test_a_sessions_tenth_turn_computes_only_what_is_new_and_at_most_a_page(real_server):
    session = real_server.client.session("ten turns")
    for turn in range(10):
        before = len(session.token_ids)
        usage = session.generate(
            messages=[user(f"What comes after {turn}?")], max_tokens=4, temperature=0
        ).usage
    assert before > 3 * PAGE
    assert before - PAGE <= usage.cached_tokens <= before


def test_prompt_logprobs_agree_with_generation_whatever_is_cached(real_server):
    client = real_server.client
    story = client.generate("Once upon a time, " * 30, max_tokens=4, temperature=0, logprobs=1)
    tokens = story.prompt_token_ids + story.token_ids
    assert client.generate(tokens, max_tokens=1).usage.cached_tokens == 2 * PAGE
    assert client.generate(tokens, max_tokens=1, cache_salt="apart").usage.cached_tokens == 0
    scores = client.generate(tokens, max_tokens=0, prompt_logprobs=1).prompt_logprobs
    assert [entry.token_id for entry in scores] == tokens[1:]
    expected = [entry.logprob for entry in story.logprobs]
    assert [entry.logprob for entry in scores[-4:]] == pytest.approx(expected, abs=0.1)
    assert all(entry.top[0].token_id == entry.token_id for entry in story.logprobs)


def test_choices_share_a_prompt_that_counts_as_computed(real_server):
    def computed():
        return real_server.client.status()["models"][0]["counters"]["1"]["computed_tokens"]

    before = computed()
    usage = real_server.client.generate(list(range(1000, 1000 + 2 * PAGE + 2)), n=6, max_tokens=1).usage
    assert usage.cached_tokens == 0
    assert 2 * PAGE < computed() - before < 3 * PAGE


def test_a_seeded_request_is_the_same_beside_unseeded_and_greedy_ones(real_server):
    def sample(options):
        return real_server.client.generate("My favourite word is", max_tokens=6, **options).token_ids

    asks = [{"seed": 4, "temperature": 1.5}, {"temperature": 0}, {"top_k": 10**6}, {"top_k": 1}, {}]
    with ThreadPoolExecutor(len(asks)) as pool:
        together = list(pool.map(sample, asks))
    assert together[0] == sample(asks[0]) != together[1]
    assert together[1] == together[3] == sample(asks[1])


def test_leaving_a_stream_frees_its_pages(real_server):
    with real_server.client.stream("Count: 1, 2,", ignore_eos=True, n=2) as stream:
        next(stream)
        assert not re.search(
            r"^shardline:pages_held\S* 0", http(f"{real_server.url}/metrics")[2], re.MULTILINE
        )
    wait_until(lambda: 'shardline:pages_held{model_name="chat"} 0.0' in http(f"{real_server.url}/metrics")[2])


def run_example(real_server, code, command, folder):
    code = code.replace("127.0.0.1:50051", real_server.address).replace(
        "http://127.0.0.1:8000", real_server.url
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "no_proxy": "*"}
    return subprocess.check_output([*command, "-c", code], cwd=folder, env=env, text=True)


def test_the_python_examples_in_the_docs_run(real_server, tmp_path):
    code = "\n".join(code for language, code in EXAMPLES if language == "python")
    assert "Paris" in run_example(real_server, code, [sys.executable], tmp_path)


@pytest.mark.parametrize(
    "code", [code for language, code in EXAMPLES if language == "bash"], ids=lambda c: c[:12]
)
def test_a_shell_example_in_the_docs_runs(real_server, tmp_path, code):
    if (program := code.split()[0]) != "python" and not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    (tmp_path / "client").symlink_to(ROOT / "client")
    output = run_example(real_server, code, ["bash", "-e"], tmp_path)
    assert "Paris" in output or (tmp_path / "shardline_pb2_grpc.py").exists()


def test_the_docs_state_the_limits_in_force():
    table = DOCS.partition("## Limits")[2].partition("\n## ")[0]
    units = {"KiB": 1 << 10, "MiB": 1 << 20}
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \|$", table, re.MULTILINE)
    stated = [int(figure.replace(",", "")) * units.get(unit, 1) for figure, unit in rows]
    assert stated == [value for name, value in vars(limits).items() if name.isupper()]
