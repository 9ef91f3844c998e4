"""A real Ray cluster of three machines, each in its own namespaces with no route out."""

import json
import secrets
from contextlib import ExitStack

import machines
import pytest
import steady_load
from command import wait_for
from tiny_models import write_model

ADDRESSES = {"head": "10.77.0.1", "first": "10.77.0.2", "second": "10.77.0.3"}
ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_worker_niceness": "0",
}
ASK = (
    "from shardline.client import Client; Client(max_retries=0).generate('Hi', model='pinned', max_tokens=1)"
)


class Cluster:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        self.head = self.boot("head", "head")

    def boot(self, name, disk):
        machine = machines.Machine(self._folder / disk, ADDRESSES[name])
        self._stack.callback(lambda: machine.killed or machine.close())
        machine.killed = False
        # Without this file Ray asks cloud metadata addresses where it is running.
        (machine.home / "ray_bootstrap_config.yaml").write_text("{}")
        write_model(machine.disk / "model")
        if name == "head":
            machine.become_switch()
            role = ["--head", "--include-dashboard=false"]
        else:
            machine.plug_into(self.head)
            role = [f"--address={ADDRESSES['head']}:6379"]
        options = [f"--node-ip-address={machine.address}", "--num-cpus=1", "--object-store-memory=80000000"]
        machine.run("ray", "start", *role, *options, env=ENVIRONMENT)
        return machine

    def output(self, *command):
        """What a command on the head prints, whether or not it fails."""
        return self.head.start(*command).communicate(timeout=240)[0]

    def apply(self, name, model, node):
        text = json.dumps({"name": name, "model": model, "placement": [{"node": node}]})
        (self.head.disk / "rollout.yaml").write_text(text)
        return self.output("shardline", "apply", "-f", "/tmp/rollout.yaml")


@pytest.mark.timeout(900)
def test_streams_survive_a_killed_node_and_one_that_is_cut_off(tmp_path):
    machines.require()
    with ExitStack() as stack:
        cluster = Cluster(stack, tmp_path)
        head, first, _ = cluster.head, cluster.boot("first", "first"), cluster.boot("second", "second")
        log = head.disk / "serve.log"
        engine = ["--name", "chat", "--stages", "3", "--kv", "exact", "--ray-address", "auto"]
        head.start("shardline", "serve", "/tmp/model", *engine, env=ENVIRONMENT, stdout=log.open("w"))
        wait_for(lambda: "Serving gRPC" in log.read_text(), log.read_text)

        write_model(head.disk / "only-here")
        assert f"on node {ADDRESSES['second']}" in cluster.apply("lacking", "/tmp/only-here", "second")
        assert "revision 1 is serving" in cluster.apply("pinned", "/tmp/model", "first")

        load = head.start("python", steady_load.__file__, "127.0.0.1:50051", "chat", "/tmp")
        report = head.disk / "status.json"

        def await_serving_on(*names):
            def serving():
                assert load.poll() is None, load.communicate()[0]
                status = json.loads(report.read_text()) if report.exists() else {"models": []}
                replicas = [r for m in status["models"] if m["name"] == "chat" for r in m["replicas"]]
                used = {stage["node"] for r in replicas if r["ready"] for stage in r["stages"]}
                return used == {ADDRESSES[name] for name in names} and status["chunks"]

            before = wait_for(serving, log.read_text)
            wait_for(lambda: all(map(int.__gt__, serving() or [0], before)), log.read_text)

        await_serving_on("head", "first", "second")
        first.close()
        first.killed = True
        await_serving_on("head", "second")
        head.run("ip", "link", "set", "to-second", "down")
        await_serving_on("head")
        (head.disk / "stop").touch()
        output, _ = load.communicate(timeout=240)
        assert load.returncode == 0, output

        refusal = cluster.output("python", "-c", ASK)
        assert "UnavailableError" in refusal
        assert "first is not among the nodes" in refusal
        (tmp_path / "again").mkdir()
        cluster.boot("first", "again/first")
        wait_for(lambda: cluster.output("python", "-c", ASK) == "", log.read_text)
