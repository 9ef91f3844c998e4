"""What starting, loading and splitting cost on the CPU.

python benchmarks/stages.py [start] [load] [formats] [split]
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from gguf_files import TYPES, gguf_file
from served import SHARDLINE, peak_memory, served, smollm
from workloads import Workload, time_shardline

from shardline.client import Client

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


if __name__ == "__main__":
    sections = {section.__name__: section for section in (start, load, formats, split)}
    for name in sys.argv[1:] or sections:
        sections[name]()
