"""What a machine has to offer. Ray's own probes are used because they respect container limits."""

import importlib.util
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
from ray._private import utils
from ray._private.thirdparty import pynvml

from shardline.cluster.control.placement import Node, Slot


@dataclass(frozen=True)
class Machine:
    hostname: str
    cores: int
    memory: int  # free, or in use by the stages named to `inspect_machine`
    gpu_memory: tuple[int, ...]  # free bytes of each visible GPU
    has_cupy: bool

    def slots(self, node_id: str, address: str, cpus: int, gpus: int, gpu_keys: Sequence[str]) -> list[Slot]:
        """The node's processors, if it offers any, and a slot for each of its unclaimed GPUs."""
        node = Node(node_id, address, self.hostname, min(self.cores, cpus or self.cores), gpus, self.has_cupy)
        # Ray picks which card a claim gets, so count on the least of the emptiest.
        card = min(sorted(self.gpu_memory, reverse=True)[: len(gpu_keys)], default=0)
        processors = [Slot(f"{node_id}/cpu", node, "cpu", self.memory)] if cpus else []
        return processors + [Slot(key, node, "cuda", card) for key in gpu_keys]


def inspect_machine(stage_pids: Sequence[int] = ()) -> Machine:
    memory = min(utils.estimate_available_memory(), psutil.virtual_memory().available)
    for process in filter(lambda process: process.pid in stage_pids, psutil.process_iter(["memory_info"])):
        if used := process.info["memory_info"]:
            memory += used.rss
    cores = min(int(utils.get_num_cpus(override_docker_cpu_warning=True)), _allowed_cores())
    has_cupy = importlib.util.find_spec("cupy") is not None
    return Machine(socket.gethostname(), max(1, cores), memory, _gpu_memory(), has_cupy)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _gpu_memory() -> tuple[int, ...]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            names = [name for name in visible.split(",") if name]
            cards = [
                card
                for i, card in enumerate(cards)
                if str(i) in names or pynvml.nvmlDeviceGetUUID(card).startswith(tuple(names))
            ]
        return tuple(_free_bytes(card) for card in cards)
    finally:
        pynvml.nvmlShutdown()


def _free_bytes(card: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(card).free)
    except pynvml.NVMLError:  # a card that shares main memory reports none of its own
        return psutil.virtual_memory().available
