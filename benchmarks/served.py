"""A real `shardline serve` for the length of a `with` block."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

SHARDLINE = str(Path(sys.executable).with_name("shardline"))


@dataclass(frozen=True)
class Server:
    grpc: str
    http: str
    process: psutil.Process

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def smollm(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def peak_memory(pid: int) -> int:
    """The most resident memory that a process has had, in bytes."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@contextmanager
def served(*arguments: object) -> Iterator[Server]:
    command = [SHARDLINE, "serve", *map(str, arguments), "--grpc-port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if found := re.search(r"Serving gRPC on (\S+) and HTTP on (\S+)", line):
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield Server(found[1], found[2], psutil.Process(process.pid))
                    return
            raise SystemExit("".join(said))
        finally:
            process.terminate()
            process.wait()
