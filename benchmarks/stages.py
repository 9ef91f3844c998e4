"""What starting, loading, splitting and ageing cost on the CPU.

python benchmarks/stages.py [start] [load] [formats] [split] [ageing]
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pydoc_data.topics import topics
from statistics import median

from gguf_files import TYPES, gguf_file
from served import SHARDLINE, peak_memory, served, smollm
from workloads import Workload, time_shardline

from shardline.client import Client
from shardline.config.engine import ModelSource
from shardline.config.kv import KvSettings
from shardline.kernels.backend import Done
from shardline.workers.evaluate import stream_logits
from shardline.workers.stage import Stage, StageSpec
from shardline.workers.step import StageOutput, Step
from shardline.workers.tokenizer import load_tokenizer

ROUNDS = 3


def decode_rate(address: str, streams: int) -> float:
    work = Workload("decode", streams, 64, 48, ("decode",))
    return asyncio.run(time_shardline(address, work))["decode"]


def stages(address: str) -> list[dict]:
    with Client(address) as client:
        return client.status()["models"][0]["replicas"][0]["stages"]


def first_token_seconds(**environment: str) -> float:
    command = [SHARDLINE, "run", smollm("135M"), "Why is the sky blue?", "--max-tokens", "4"]
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as run:
        assert run.stdout and run.stdout.read(1), "shardline run printed nothing"
        seconds = time.perf_counter() - began
        run.stdout.read()
    return seconds


def start() -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (first_token_seconds(NUMBA_CACHE_DIR=cache) for _ in range(1 + ROUNDS))
    print(f"`shardline run`, first token: {cold:.1f} s with nothing compiled, then {median(warm):.1f} s")


def load() -> None:
    path, times = gguf_file(smollm("1.7B"), "Q4_K_M"), []
    for _ in range(1 + ROUNDS):
        with served() as server, Client(server.grpc) as client:
            began = time.perf_counter()
            client.apply(f"{{name: model, model: '{path}', strategy: {{gates: {{max_loss_ratio: null}}}}}}")
            client.generate("Hello", max_tokens=1)
            times.append(time.perf_counter() - began)
            peak = peak_memory(stages(server.grpc)[0]["pid"])
    size = path.stat().st_size
    print(f"1.7B Q4_K_M on an empty cluster: first token {median(times[1:]):.1f} s after `apply`")
    print(f"Its stage peaks at {peak / 1e6:.0f} MB, {peak / size:.2f} times the file, process included")


def formats() -> None:
    rates = {}
    for kind in TYPES:
        path = gguf_file(smollm("360M"), kind)
        with served(path) as server:
            rates[kind] = median(decode_rate(server.grpc, 1) for _ in range(ROUNDS)) * path.stat().st_size
    for kind, rate in rates.items():
        print(f"360M {kind} decodes at {rate / 1e9:.1f} GB/s, {rate / rates['Q4_0']:.0%} of Q4_0")


def split() -> None:
    model = smollm("360M"), "--weights", "q4_0"
    with served(*model, "--threads", 2) as one, served(*model, "--stages", 2, "--threads", 1) as two:
        for server in one, two:
            found = stages(server.grpc)
            weights, peak = (sum(s["weight_bytes"] for s in found), sum(peak_memory(s["pid"]) for s in found))
            print(f"{len(found)} stage(s): {weights / 1e6:.0f} MB of weights, {peak / 1e6:.0f} MB at peak")
        runs = [[decode_rate(server.grpc, 16) for server in (one, two)] for _ in range(2 * ROUNDS)]
        whole, halves = map(median, zip(*runs, strict=True))
        print(
            f"16 streams: {halves:.0f} tokens/s on two one-thread stages, {halves / whole:.0%} of {whole:.0f}"
        )
        time.sleep(1)
        idle = [process for process in two.processes() if process.pid in {s["pid"] for s in stages(two.grpc)}]
        print("Idle stages use", *(f"{process.cpu_percent(3):.1f}%" for process in idle), "of a core")


def ageing() -> None:
    path, work = gguf_file(smollm("360M"), "Q4_0"), Workload("long", 1, 4096, 64, ("decode",))
    with served(path, "--kv", "exact") as exact, served(path) as balanced:
        runs = [
            [asyncio.run(time_shardline(s.grpc, work))["decode"] for s in (exact, balanced)]
            for _ in range(ROUNDS)
        ]
    print(
        "Decode at 4,096 tokens: exact {:.0f}, balanced {:.0f}".format(*map(median, zip(*runs, strict=True)))
    )

    # A short prompt is the worst case: each page ages, and attention is still cheap.
    source, seconds = ModelSource(str(path)), {True: 0.0, False: 0.0}
    spec = StageSpec(source, (0, 32), "cpu", os.cpu_count() or 1, "stored", KvSettings(memory=1 << 28), 1024)
    with closing(Stage.load(spec)) as stage:

        def submit(step: Step) -> Done[StageOutput]:
            output = Stage.submit(stage, step).result()
            seconds[step.batch is None] += output.report.seconds
            return Done(output)

        stage.submit = submit
        list(stream_logits(stage, load_tokenizer(source).encode(topics["execmodel"])[:1024], first=1023))
    print(f"Re-encoding takes {seconds[True] / sum(seconds.values()):.1%} of a 1,024-token prompt's time")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (start, load, formats, split, ageing)}
    for name in sys.argv[1:] or sections:
        sections[name]()
