"""Kill and freeze a cluster's processes under 32 streams, and check that no client can tell but by a pause.

python tests/support/chaos.py [--faults 50] [--model MODEL] [--seed 0]
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import time

import psutil
from command import wait_for
from steady_load import Load, Server, model_status, pids, settled

from shardline.client import Client
from shardline.cluster.control.embedded import EmbeddedRay

FAULTS = (
    "kill a stage",
    "kill the router",
    "kill a gateway",
    "freeze a stage",
    "kill a stage of each replica",
    "kill the controller and a stage",
    "freeze the router",
)


class Victim:
    """Two replicas of two stages behind two gateways, on a Ray that outlives them all."""

    def __init__(self, stack, model, seed):
        ray = EmbeddedRay()
        stack.callback(ray.stop)
        engine = ["--name", "chaos", "--stages", 2, "--replicas", 2, "--kv", "exact", "--weights", "q8_0"]
        arguments = [model, *engine, "--ray-address", ray.address()]
        self._serve = lambda port=0: stack.enter_context(Server(*arguments, port=port, env=ray.environment))
        self._gateways = [self._serve(), self._serve()]
        self._turns = itertools.cycle((0, 1))  # clients stay with a gateway until it fails
        self._random = random.Random(seed)
        self.client = stack.enter_context(Client([gateway.address for gateway in self._gateways]))

    def suffer(self, fault):
        """Cause the fault, and wait until the cluster is whole again."""
        model = settled(self.client, "chaos")
        stages = [self._random.choice(replica["stages"])["pid"] for replica in model["replicas"]]
        if fault == "kill a gateway":
            gateway = self._gateways[turn := next(self._turns)]
            gateway.process.kill()
            gateway.process.wait()
            self._gateways[turn] = self._serve(gateway.address.rpartition(":")[2])
            return
        targets = [model["router_pid"]] if "router" in fault else [self._random.choice(stages)]
        if "each replica" in fault:
            targets = stages
        if "controller" in fault:
            targets.insert(0, self.client.status()["controller_pid"])
        for pid in targets:
            os.kill(pid, signal.SIGSTOP if "freeze" in fault else signal.SIGKILL)
        settled(self.client, "chaos", lambda now: not {now["router_pid"], *pids(now)} & set(targets))
        wait_for(lambda: not any(map(psutil.pid_exists, targets)), lambda: f"{targets} are still there")


def run(model, faults, tokens, pause=0.0, seed=0, say=print):
    with contextlib.ExitStack() as stack:
        victim = Victim(stack, model, seed)
        load = Load(victim.client, "chaos", streams=32, tokens=tokens, pause=pause)
        expected = load.undisturbed()
        with load:
            for number, fault in enumerate(itertools.islice(itertools.cycle(FAULTS), faults), 1):
                load.await_progress()
                started = time.monotonic()
                victim.suffer(fault)
                say(f"{number:3}  {fault}: whole again after {time.monotonic() - started:.1f} s")
            load.await_progress()
        departed = load.check(expected)
        settled(victim.client, "chaos", lambda now: not any(r["pages_held"] for r in now["replicas"]))
        assert model_status(victim.client, "chaos")["revision"] == 1
        say(f"{faults} faults, {len(load.replies)} replies, none failed; {departed} took another near tie")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run(options.model, options.faults, tokens=96, seed=options.seed)
