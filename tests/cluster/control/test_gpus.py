import json
import os
import subprocess
import sys

import pytest
from steady_load import Server, settled
from tiny_models import write_model

from shardline.client import Client
from shardline.cluster.control.embedded import EmbeddedRay
from shardline.cluster.control.machines import inspect_machine

# Ray counts the cards that it is told of, so claims can be checked where there is none.
CLAIMS = """
import asyncio, json, os, ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from shardline.cluster.control import nodes

@ray.remote(num_cpus=0, num_gpus=0.01)
def card():
    return os.environ["CUDA_VISIBLE_DEVICES"]

async def main():
    cards = [slot for slot in await nodes.survey([], {}) if slot.device == "cuda"]
    seen = []
    for slot in (*cards, *cards):
        inside = PlacementGroupSchedulingStrategy(await nodes.claim(slot), 0)
        seen.append(await card.options(scheduling_strategy=inside).remote())
    nodes.release_all_but(cards[:1])
    while ray.available_resources().get("GPU", 0) != 1:
        await asyncio.sleep(0.05)
    again = [slot for slot in await nodes.survey(cards[:1], {}) if slot.device == "cuda"]
    print(json.dumps([seen, [slot.key for slot in again] == [slot.key for slot in cards]]))

ray.init(os.environ["ADDRESS"], namespace="test", log_to_driver=False)
asyncio.run(main())
"""


def test_a_claim_is_one_whole_card_that_its_stages_share(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    ray = EmbeddedRay()
    try:
        environment = os.environ | ray.environment | {"ADDRESS": ray.address()}
        del environment["RAY_OVERRIDE_RESOURCES"]
        command = [sys.executable, "-P", "-c", CLAIMS]
        output = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    finally:
        ray.stop()
    assert output.returncode == 0, output.stderr
    (first, second, *again), same_slots = json.loads(output.stdout.splitlines()[-1])
    assert ({first, second}, again, same_slots) == ({"0", "1"}, [first, second], True)


def test_two_stages_sharing_a_card_answer_as_the_cpu_does(tmp_path):
    machine = inspect_machine()
    if not (machine.gpu_memory and machine.has_cupy):
        pytest.skip("needs an NVIDIA GPU and CuPy")
    model, card = write_model(tmp_path), os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with Server(env={"CUDA_VISIBLE_DEVICES": card}) as server, Client(server.address) as client:
        for device in ("cpu", "cuda"):
            rollout = {"name": device, "model": str(model), "device": device, "stages": 2, "kv": "exact"}
            change = client.apply(json.dumps(rollout))
            assert change.outcome == "done", change.message
        assert [stage["device"] for stage in settled(client, "cuda")["replicas"][0]["stages"]] == ["cuda"] * 2
        reply = client.generate(
            "Once upon a time", model="cuda", max_tokens=32, temperature=0, ignore_eos=True
        )
        whole = reply.prompt_token_ids + reply.token_ids
        scored = client.generate(whole, model="cpu", max_tokens=0, prompt_logprobs=1).prompt_logprobs[-32:]
    assert all(entry.top[0].logprob - entry.logprob < 0.2 for entry in scored)
