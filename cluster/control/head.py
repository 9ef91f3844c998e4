"""The process that holds an embedded Ray head. It lives until its standard input closes.

Its parent keeps the other end of that pipe, so the cluster ends however the parent does.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
from typing import Any

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams


class _QuietNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """Leave out the dashboard process. Even when switched off, it probes cloud metadata addresses."""


def _end_with_parent(folder: str) -> None:
    sys.stdin.read()
    me = psutil.Process()
    # Stop each process before killing any, so that none starts another that the next look would miss.
    stopped: set[psutil.Process] = set()
    while fresh := set(me.children(recursive=True)) - stopped:
        for child in fresh:
            with contextlib.suppress(psutil.Error):
                child.suspend()
        stopped |= fresh
    for child in stopped:
        with contextlib.suppress(psutil.Error):
            child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(folder: str) -> None:
    threading.Thread(target=_end_with_parent, args=(folder,)).start()
    params = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=f"{folder}/r",  # Ray opens its own folder to everyone; the one above stays private
        setup_worker_path=os.path.join(os.path.dirname(__file__), "worker_entry.py"),
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]  # Ray's annotation is wrong
        object_store_memory=80 << 20,  # Ray's least; steps do not pass through it
        resources={"TPU": 0},  # looking at a TPU would ask a cloud's metadata server about it
    )
    try:
        print(_QuietNode(params, head=True, shutdown_at_exit=False, spawn_reaper=False).gcs_address)
    except Exception as error:
        print(f"error: {error!r}")
    sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1])
