"""Stand-in machines: each has its own network with no route out, processes, /tmp and home folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

HOME = "/tmp/home"
CACHE = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
# Each machine starts with the models and compiled kernels that this one has.
SHARED_ENVIRONMENT = {"HF_HOME": HF_HOME, "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": CACHE}
_NAMESPACES = ["--net", "--pid", "--mount", "--uts"]
_BOOT = """
set -e
disk=$1; hostname "$2"; shift 2
for kept; do mkdir -p "$disk${kept#/tmp}"; mount --rbind "$kept" "$disk${kept#/tmp}"; done
mount --rbind "$disk" /tmp
mount --bind /tmp/passwd /etc/passwd
mount --bind /tmp/hosts /etc/hosts
mount -t tmpfs none /run
ip link set lo up
echo up
cat
exit
"""


def require(*programs):
    """Skip the test unless these programs are installed and namespaces can be made."""
    if missing := [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH")
    if subprocess.run(
        ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "true"], capture_output=True
    ).returncode:
        pytest.skip("needs the right to make namespaces (root)")


class Machine:
    """Everything on it ends when it is closed, or when the test process does."""

    def __init__(self, disk: Path, address: str):
        self.disk, self.home, self.address = disk, disk / "home", address
        self.home.mkdir(parents=True)
        disk.chmod(0o1777)
        users = [
            line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")
        ]
        (disk / "passwd").write_text("\n".join([f"root:*:0:0:root:{HOME}:/bin/bash", *users, ""]))
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{address} {disk.name}\n")
        needed = {sys.prefix, sys.base_prefix, HF_HOME, CACHE, str(Path(__file__).parents[2])}
        kept = sorted(path for path in needed if path.startswith("/tmp/") and os.path.isdir(path))
        command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c", _BOOT]
        self._boot = subprocess.Popen(
            [*command, "boot", disk, disk.name, *kept], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._boot.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._boot.pid).children()[0].pid

    def start(self, *command, env=(), **options):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = {"PATH": path, "HOME": HOME, **SHARED_ENVIRONMENT, **dict(env)}
        enter = ["nsenter", "--target", str(self.pid), *_NAMESPACES, "env", "--chdir", HOME]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
        return subprocess.Popen(
            [*enter, *command], env=environment, stdin=subprocess.DEVNULL, text=True, **options
        )

    def run(self, *command, env=(), check=True):
        """The command's output, or None if it failed and `check` is off."""
        process = self.start(*command, env=env)
        output, _ = process.communicate(timeout=240)
        assert not (check and process.returncode), f"{command}:\n{output}"
        return None if process.returncode else output

    def plug_into(self, switch: "Machine"):
        """Join the bridge `lan` of another machine."""
        port = f"to-{self.disk.name}"
        switch_side = ["ip", "link", "add", port, "netns", str(switch.pid), "type", "veth"]
        subprocess.run([*switch_side, "peer", "name", "lan", "netns", str(self.pid)], check=True)
        switch.run("ip", "link", "set", port, "master", "lan", "up")
        self._take_address()

    def become_switch(self):
        self.run("ip", "link", "add", "lan", "type", "bridge")
        self._take_address()

    def servers(self):
        """The `shardline serve` processes on this machine."""
        namespace = os.readlink(f"/proc/{self.pid}/ns/pid")
        found = []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if words[2:3] == ["serve"] and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                found.append(process)
        return found

    def close(self):
        self._boot.communicate(timeout=60)

    def _take_address(self):
        self.run("sh", "-c", f"ip address add {self.address}/24 dev lan && ip link set lan up")
