"""An embedded Ray: on loopback only, with a token of its own, and gone when its owner is."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from shardline.config.errors import SetupError

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # without it Ray binds every interface
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "RAY_prestart_worker_first_driver": "0",  # else joining waits for a worker per core to start
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill stages for what other programs use
}
# Ray puts Unix sockets some 70 characters below its folder, and their paths may have 103.
_LONGEST_TEMP_ROOT = 14


class EmbeddedRay:
    """Starts at once, in the background. A process that joins sets `environment` before importing Ray."""

    def __init__(self) -> None:
        self.environment = _ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_REDIS_ADDRESS"}
        root = tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(prefix="sl-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
        self._head = subprocess.Popen(
            [sys.executable, "-P", "-m", "shardline.cluster.control.head", self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches only the owner
            env=inherited | self.environment,
            text=True,
        )

    def address(self) -> str:
        """Wait for Ray to be up. Call it once."""
        assert self._head.stdout
        line = self._head.stdout.readline().strip()
        if not line.startswith("127.0.0.1:"):
            raise SetupError(f"Ray did not start: {line.removeprefix('error: ') or 'its process ended'}")
        return line

    def stop(self) -> None:
        assert self._head.stdin
        if self._head.poll() is not None:  # it was killed, so it cannot clear up
            with suppress(ProcessLookupError):
                os.killpg(self._head.pid, signal.SIGKILL)
            shutil.rmtree(self._folder, ignore_errors=True)
        self._head.stdin.close()
        self._head.wait()
