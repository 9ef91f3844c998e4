"""Shardline, through its server and SDK, beside natively built llama.cpp on the same GGUF file.

    python benchmarks/cpu.py                               # the headline table
    python benchmarks/cpu.py 135M:Q5_0 --streams 1 4 64    # other files and batch sizes

Writes cpu.json and cpu.png to --out, and prints the table.
"""

import argparse
import asyncio
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import peer
from gguf_files import gguf_file
from matplotlib.figure import Figure
from served import peak_memory, served, smollm
from workloads import Rates, Workload, time_shardline

from shardline.client import Client
from shardline.kernels.host import lazy_bytes

WORKLOADS = {
    "short": Workload("512 tokens", 1, 512, 64, ("prompt", "decode")),
    "batch": Workload("16 streams", 16, 64, 32, ("decode",)),
    "long": Workload("4,096 tokens", 1, 4096, 32, ("prompt", "decode")),
    "chats": Workload("16 chats, shared prompt", 16, 32, 32, ("job",), shared=1500),
}
_CLEARLY_SLOWER = 0.85  # a llama.cpp setting this far behind in a short trial is not tried at full length


@dataclass(frozen=True)
class Row:
    model: str
    work: str
    shardline: float
    llama_cpp: float
    llama_cpp_setting: str
    bandwidth: float
    bandwidth_share: float | None  # of the weights alone, for one stream's decode
    stage_peak_bytes: int
    cluster_bytes: int  # Ray and the gateway too, with shared libraries counted once
    llama_cpp_peak_bytes: int

    @property
    def ratio(self) -> float:
        return self.shardline / self.llama_cpp


def memory_bandwidth(threads: int) -> float:
    """The best rate, in bytes a second, at which these threads read 1 GiB now. A shared host's drifts."""
    data = lazy_bytes(1 << 30).view(np.int32)
    data[:] = 1
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, np.array_split(data, threads)))
            times.append(time.perf_counter() - start)
    return data.nbytes / min(times)


def contenders(run: Callable[[peer.Setting, Workload], Rates], work: Workload) -> list[peer.Setting]:
    brief = replace(
        work, prompt=min(work.prompt, 1024, 512 // work.streams * 2), shared=work.shared // 3, reply=8
    )
    trials = {setting: run(setting, brief) for setting in peer.SETTINGS}
    best = {kind: max(rates[kind] for rates in trials.values()) for kind in work.timed}
    return [s for s, rates in trials.items() if any(rates[k] > _CLEARLY_SLOWER * best[k] for k in work.timed)]


def compare(name: str, works: list[Workload], rounds: int, threads: int) -> Iterator[Row]:
    size, kind = name.split(":")
    path = gguf_file(smollm(size), kind)
    with served(path, "--threads", threads) as server, ProcessPoolExecutor(1, get_context("spawn")) as pool:

        def run_peer(setting: peer.Setting, work: Workload) -> Rates:
            return pool.submit(peer.time_llama_cpp, path, setting, threads, work).result()

        with Client(server.grpc) as client:
            (stage,) = client.status()["models"][0]["replicas"][0]["stages"]
        asyncio.run(time_shardline(server.grpc, Workload("warm-up", 2, 256, 8, ("decode",))))
        for work in works:
            ours, bandwidths, settings = [], [], contenders(run_peer, work)
            theirs: dict[peer.Setting, list[Rates]] = {setting: [] for setting in settings}
            for _ in range(rounds):
                ours.append(asyncio.run(time_shardline(server.grpc, work)))
                bandwidths.append(memory_bandwidth(threads))
                for setting in settings:
                    theirs[setting].append(run_peer(setting, work))
                best = {k: max(theirs, key=lambda s: median(r[k] for r in theirs[s])) for k in work.timed}
                settings = list(set(best.values()))
            for kind, setting in best.items():
                rate = median(rates[kind] for rates in ours)
                yield Row(
                    model=name.replace(":", " "),
                    work=f"{kind.capitalize()}, {work.name}",
                    shardline=rate,
                    llama_cpp=median(rates[kind] for rates in theirs[setting]),
                    llama_cpp_setting=str(setting),
                    bandwidth=median(bandwidths),
                    bandwidth_share=rate * path.stat().st_size / median(bandwidths)
                    if (kind, work.streams) == ("decode", 1)
                    else None,
                    stage_peak_bytes=peak_memory(stage["pid"]),
                    cluster_bytes=sum(process.memory_full_info().pss for process in server.processes()),
                    llama_cpp_peak_bytes=peak_memory(pool.submit(os.getpid).result()),
                )


def plot(rows: list[Row], path: Path) -> None:
    works, models = (list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("work", "model"))
    figure = Figure(figsize=(8, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, model in enumerate(models):
        own = [row for row in rows if row.model == model]
        places = [works.index(row.work) + (index + 0.5) * 0.8 / len(models) - 0.4 for row in own]
        axes.bar_label(
            axes.barh(places, [row.ratio for row in own], 0.8 / len(models), label=model), fmt=" %.1fx"
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(works)), works)
    axes.set_xlabel("Shardline's speed over llama.cpp's")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    figure.legend(loc="outside upper center", ncols=min(len(models), 4))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["360M:Q4_0", "360M:Q8_0", "1.7B:Q4_K_M"])
    parser.add_argument("--work", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--streams", nargs="*", type=int, help="time these batch sizes instead")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    works = [
        Workload(f"{n} x {max(16, 256 // n)} tokens", n, max(16, 256 // n), 16, ("prompt", "decode"))
        for n in options.streams or ()
    ]
    rows = []
    print(f"{options.threads} threads. llama.cpp: {peer.system_info()}\n")
    print("| Model | Work | Shardline | llama.cpp | Ratio | Bandwidth | MB: stage, all, peer | Setting |")
    print("|---" * 8 + "|")
    for name in options.models:
        for row in compare(
            name, works or [WORKLOADS[key] for key in options.work], options.rounds, options.threads
        ):
            rows.append(row)
            share = (
                f"{row.bandwidth_share:.0%} of {row.bandwidth / 1e9:.0f} GB/s" if row.bandwidth_share else ""
            )
            sizes = row.stage_peak_bytes, row.cluster_bytes, row.llama_cpp_peak_bytes
            memory = ", ".join(str(size // 10**6) for size in sizes)
            cells = [row.model, row.work, f"{row.shardline:.1f}", f"{row.llama_cpp:.1f}", f"{row.ratio:.2f}x"]
            print("|", " | ".join([*cells, share, memory, row.llama_cpp_setting]), "|", flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    report = {"threads": options.threads, "llama_cpp": peer.system_info()}
    (options.out / "cpu.json").write_text(
        json.dumps(report | {"rows": [asdict(row) | {"ratio": row.ratio} for row in rows]}, indent=1)
    )
    plot(rows, options.out / "cpu.png")


if __name__ == "__main__":
    main()
