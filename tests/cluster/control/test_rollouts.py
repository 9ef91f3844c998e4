"""Rollouts on a real embedded Ray, under load."""

import json
import os
import shutil
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from command import refusal, wait_for
from steady_load import Load, Server, model_status, pids, settled
from tiny_models import CONFIG, random_tensors, write_model

from shardline.client import Client, NotFoundError


def rollout(name, model, steps=(), gates=(), **keys):
    steps = [{"traffic": traffic, "hold": hold} for traffic, hold in steps]
    strategy = {"steps": steps, "gates": {"max_latency_ratio": None, **dict(gates)}}
    return json.dumps({"name": name, "model": str(model), "strategy": strategy, **keys})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [write_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("--state-dir", tmp_path_factory.mktemp("state")) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def done(change):
    assert change.outcome == "done", change.message
    return change.message


def load(client, name):
    return Load(client, name, streams=3, tokens=8, pause=0.03)


def served_by(load):
    assert not load.errors
    return {revision for *_, revision in load.replies}


def stall(client, name, revision):
    """Hold a revision's stages still for a moment, so that it is the slower one on a busy machine too."""
    replicas = [each for each in model_status(client, name)["replicas"] if each["revision"] == revision]
    time.sleep(0.02)
    for stage in (stage for replica in replicas if replica["ready"] for stage in replica["stages"]):
        with suppress(ProcessLookupError):
            os.kill(stage["pid"], signal.SIGSTOP)
            time.sleep(0.2)
            os.kill(stage["pid"], signal.SIGCONT)


def test_traffic_moves_by_the_stated_share_and_back_without_a_failed_request(client, models):
    done(client.apply(rollout("chat", models[0])))
    ask = lambda: client.generate("Hello", model="chat", max_tokens=1).revision  # noqa: E731
    shares = []

    def sample(line):
        if "sending 25%" in line:
            wait_for(lambda: ask() == 2, lambda: "no request reached the canary")
            shares.append(sum(ask() == 2 for _ in range(80)) / 80)

    canary = rollout("chat", models[1], [(25, 0)], {"min_requests": 22})
    with ThreadPoolExecutor() as pool:
        applied = pool.submit(client.apply, canary, progress=sample)
        wait_for(lambda: shares, lambda: "the canary was never sampled")
        with load(client, "chat") as steady:
            assert "the gates saw" in done(applied.result())
            assert ask() == 2
            done(client.rollback("chat"))
            assert ask() == 1
            steady.await_progress()
    assert shares[0] == pytest.approx(0.25, abs=0.03)
    assert served_by(steady) == {1, 2}
    before = pids(settled(client, "chat"))
    done(client.apply(rollout("chat", models[0])))
    assert pids(settled(client, "chat", lambda model: model["revision"] == 1)) == before
    done(client.delete("chat"))
    wait_for(lambda: not any(map(psutil.pid_exists, before)), lambda: "a stage outlived its model")
    with pytest.raises(NotFoundError):
        ask()


def test_the_gates_do_not_take_the_probe_for_traffic(client, models):
    done(client.apply(rollout("idle", models[0])))
    assert "the gates saw 0 of" in done(client.apply(rollout("idle", models[1], [(50, 0.6)])))
    done(client.delete("idle"))


def test_an_apply_during_an_apply_takes_over_and_then_scales_in_place(client, models):
    done(client.apply(rollout("twice", models[0])))
    with load(client, "twice") as steady, ThreadPoolExecutor() as pool:
        first = pool.submit(client.apply, rollout("twice", models[1], [(50, "1h")]))
        wait_for(lambda: 2 in served_by(steady), lambda: "no request reached the canary")
        done(client.apply(rollout("twice", models[2], [(50, 0.2)])))
        assert first.result().outcome == "rolled_back"
        before = pids(settled(client, "twice"))
        assert client.plan(rollout("twice", models[2], replicas=2))["models"][0]["action"] == "scale"
        done(client.apply(rollout("twice", models[2], replicas=2)))
        model = settled(client, "twice")
        assert (model["revision"], len(model["replicas"]), pids(model)[:1]) == (3, 2, before)
    assert served_by(steady) == {1, 2, 3}


def test_bad_revisions_are_rolled_back_and_say_why(client, models, tmp_path):
    tensors = random_tensors(CONFIG)
    tensors["lm_head.weight"] *= 8
    corrupted = write_model(tmp_path / "corrupted", tensors=tensors)
    vanishing = write_model(tmp_path / "vanishing", seed=7)
    slow = write_model(tmp_path / "slow", hidden_size=1024, intermediate_size=8192, num_hidden_layers=4)
    done(client.apply(rollout("gated", models[0])))

    def remove(line):
        if "loading revision" in line:
            shutil.rmtree(vanishing)

    with load(client, "gated") as steady:
        by_loss = client.apply(rollout("gated", corrupted, [(50, 1)]))
        by_loading = client.apply(rollout("gated", vanishing, [(50, 1)]), progress=remove)
        assert served_by(steady) == {1}
        gates = {"max_latency_ratio": 1.5, "max_loss_ratio": None, "min_requests": 20, "probe_text": "x" * 16}
        with ThreadPoolExecutor() as pool:
            applying = pool.submit(client.apply, rollout("gated", slow, [(50, 1)], gates))
            while not applying.done():
                stall(client, "gated", revision=4)
        by_latency = applying.result()
        missing = client.apply(rollout("gated", tmp_path / "missing"))
    assert [change.outcome for change in (by_loss, by_loading, by_latency)] == ["rolled_back"] * 3
    assert "max_loss_ratio" in by_loss.message
    assert "no such file" in by_loading.message
    assert "max_latency_ratio" in by_latency.message
    assert (missing.outcome, missing.message[:6]) == ("refused", "model:")
    assert served_by(steady) == {1, 4}
    model = settled(client, "gated")
    assert model["revision"] == 1
    assert [bool(entry["rejected"]) for entry in model["history"]] == [False, True, True, True]


def test_a_rollback_never_serves_other_weights_than_it_names(client, models, tmp_path):
    done(client.apply(rollout("pinned", write_model(tmp_path, seed=8))))
    done(client.apply(rollout("pinned", write_model(tmp_path, seed=9))))
    change = client.rollback("pinned")
    assert change.outcome == "refused"
    assert "weights differ from those deployed" in change.message
    assert client.generate("Hello", model="pinned", max_tokens=1).revision == 2


def test_killing_the_controller_in_each_phase_loses_nothing(client, models):
    done(client.apply(rollout("crash", models[0])))
    long_probe = {"probe_text": "A long text keeps the scoring phases open. " * 1500}

    def kill_when(check):
        wait_for(lambda: check(model_status(client, "crash")), lambda: client.status())
        os.kill(client.status()["controller_pid"], signal.SIGKILL)

    with load(client, "crash") as steady, ThreadPoolExecutor() as pool:
        applied = pool.submit(client.apply, rollout("crash", models[1], [(50, 2)], long_probe, stages=2))
        phases = ["measuring", "loading", "checking", "shifting"]
        for index in range(len(phases)):
            kill_when(lambda model, left=phases[index:]: (model["rollout"] or {}).get("phase") in left)
        kill_when(lambda model: model["revision"] == 2)
        done(applied.result())
        model = settled(client, "crash")
        steady.await_progress()
    assert served_by(steady) == {1, 2}
    assert [entry["revision"] for entry in model["history"]] == [1, 2]
    assert [replica["revision"] for replica in model["replicas"]] == [2]


def test_without_room_a_default_pool_shrinks_and_a_set_one_needs_a_recreate(client, models, tmp_path):
    def pool():
        return settled(client, "elastic")["replicas"][0]["stages"][0]["kv_bytes_total"]

    # Pools are touched only as used, so these take the machine's memory on paper alone.
    roomy = write_model(tmp_path, max_position_embeddings=1 << 18, num_key_value_heads=2, num_hidden_layers=8)
    done(client.apply(rollout("elastic", roomy, device="cpu", kv="exact")))
    quarter = pool()
    greedy = {"device": "cpu", "kv": {"tier": "exact", "memory": int(quarter * 3.3)}}
    with load(client, "elastic") as steady:
        done(client.apply(rollout("greedy", models[0], **greedy)))
        assert pool() < quarter
        steady.await_progress()
    done(client.delete("elastic"))
    replacement = json.loads(rollout("greedy", models[1], **greedy))
    assert client.apply(json.dumps(replacement)).message.startswith("strategy.recreate:")
    replacement["strategy"]["recreate"] = True
    done(client.apply(json.dumps(replacement)))
    assert client.generate("Hello", model="greedy", max_tokens=1).revision == 2
    done(client.delete("greedy"))


def test_a_queue_adds_a_replica(client, models):
    small = {"tier": "exact", "memory": "400KiB"}
    done(client.apply(rollout("busy", models[0], replicas={"min": 1, "max": 2}, kv=small)))
    with Load(client, "busy", streams=24, tokens=150) as steady:
        settled(client, "busy", lambda model: len(model["replicas"]) == 2)
    assert served_by(steady) == {1}


def test_no_stage_is_left_that_status_does_not_show(client, server):
    def stages():
        everything = psutil.Process(server.process.pid).children(recursive=True)
        return {process.pid for process in everything if "StageActor" in " ".join(process.cmdline())}

    shown = lambda: {pid for model in client.status()["models"] for pid in pids(model)}  # noqa: E731
    wait_for(lambda: stages() == shown(), lambda: (stages(), shown()), 30)


def test_health_is_truthful_and_a_restart_keeps_a_rollback(models, tmp_path):
    file, state = tmp_path / "rollout.yaml", tmp_path / "state"
    file.write_text(rollout("kept", models[0]))

    def health(server):
        try:
            return urllib.request.urlopen(f"{server.url}/health").status
        except urllib.error.HTTPError as error:
            return error.code

    with Server("-f", file, "--state-dir", state) as server, Client(server.address) as client:
        done(client.apply(rollout("kept", models[1])))
        done(client.apply(rollout("kept", models[2])))
        done(client.rollback("kept"))
        assert "in use by another cluster" in refusal(
            "serve", "--state-dir", state, "--grpc-port=0", "--http-port=0"
        )
        assert health(server) == 200
        os.kill(pids(settled(client, "kept"))[0], signal.SIGSTOP)
        assert model_status(client, "kept")["revision"] == 2  # answered without the frozen stage
        wait_for(lambda: health(server) == 503, lambda: server.err)
        wait_for(lambda: health(server) == 200, lambda: server.err)
        everything = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        running = lambda: [p for p in everything if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]  # noqa: E731
        wait_for(lambda: not running(), running, 20)

    with Server("-f", file, "--state-dir", state) as server, Client(server.address) as client:
        assert client.generate("Hello", max_tokens=1).revision == 2
        assert len(model_status(client, "kept")["history"]) == 3
