"""The `ray up` files: on premises for real, over SSH; the cloud ones only against Ray's schema."""

import json
import shutil
import site
from contextlib import ExitStack, closing
from pathlib import Path

import machines
import pytest
import yaml
from command import wait_for
from machines import HOME, Machine

ROOT = Path(__file__).parents[2]
SSHD = shutil.which("sshd") or "/usr/sbin/sshd"
ASK = """
import json, sys
from shardline.client import Client
with Client(sys.argv[1], max_retries=0, timeout=60) as client:
    reply = client.generate("The capital of France is", max_tokens=3, temperature=0)
    print(json.dumps([reply.text, client.status()]))
"""


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_the_file_passes_rays_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config  # neither calls a provider

    config = prepare_config(yaml.safe_load((ROOT / f"config/cluster/{name}.yaml").read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"
    from_checkout = [source for source in config["file_mounts"].values() if source.startswith("config/")]
    assert [(ROOT / source).is_file() for source in from_checkout] == [True, True]


def prepare_node(node, public_key):
    """Give it an sshd, and an environment with the dependencies, as it can reach no package index."""
    (node.home / ".ssh").mkdir()
    (node.home / ".ssh/authorized_keys").write_text(public_key)
    variables = machines.SHARED_ENVIRONMENT | {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    (node.home / ".bashrc").write_text(
        "".join(f"export {key}='{value}'\n" for key, value in variables.items())
    )
    node.run("python", "-m", "venv", "--without-pip", f"{HOME}/.shardline/venv")
    venv = node.home / ".shardline/venv"
    (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    (venv / "bin/ray").write_text(
        f"#!{HOME}/.shardline/venv/bin/python\nfrom ray.scripts.scripts import main\nmain()"
    )
    (venv / "bin/ray").chmod(0o755)
    node.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "host-key")
    node.run("mkdir", "/run/sshd")
    node.run(SSHD, "-f", "/dev/null", "-h", f"{HOME}/host-key", "-o", "StrictModes=no", "-E", "/tmp/sshd.log")


@pytest.fixture
def lan(tmp_path):
    """An operator's machine with a checkout, and the two machines that the on-premises file names."""
    machines.require(SSHD, "ssh", "ssh-keygen", "rsync", "uptime")
    config = yaml.safe_load((ROOT / "config/cluster/on-premises.yaml").read_text())
    addresses = {"desk": "192.0.2.1", "head": config["provider"]["head_ip"]}
    (addresses["worker"],) = config["provider"]["worker_ips"]
    with ExitStack() as stack:
        desk, *nodes = (stack.enter_context(closing(Machine(tmp_path / n, a))) for n, a in addresses.items())
        desk.become_switch()
        (desk.home / ".ssh").mkdir()
        desk.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ".ssh/shardline")
        for node in nodes:
            node.plug_into(desk)
            prepare_node(node, (desk.home / ".ssh/shardline.pub").read_text())

        for folder in ("cli", "client", "cluster", "config", "kernels", "workers"):
            shutil.copytree(ROOT / folder, desk.home / folder, ignore=shutil.ignore_patterns("__pycache__"))
        for file in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / file, desk.home)
        config["auth"]["ssh_user"] = "root"
        (desk.home / "cluster.yaml").write_text(yaml.dump(config))
        yield desk, *nodes


@pytest.mark.timeout(600)
def test_ray_up_serves_a_model_split_over_two_machines_and_restarts_it(lan, smollm):
    desk, head, worker = lan
    desk.run("config/cluster/prepare.sh", env={"PIP_NO_BUILD_ISOLATION": "0"})  # 0 is how pip spells "off"
    desk.run("ray", "up", "--yes", "--disable-usage-stats", "cluster.yaml")
    address = f"{head.address}:50051"

    def ask():
        script = 'source .shardline/cluster.env && python -P -c "$0" "$1"'
        output = desk.run("bash", "-c", script, ASK, address, check=False)
        return output and json.loads(output)

    def logs():
        paths = [head.home / ".shardline/serve.log", *head.disk.glob("ray/session_2*/logs/monitor.*")]
        return "\n".join(path.read_text()[-3000:] for path in paths)

    wait_for(lambda: "Serving gRPC" in logs(), logs, 240)
    text, status = ask()
    assert "Paris" in text
    stages = status["models"][0]["replicas"][0]["stages"]
    assert {stage["node"] for stage in stages} == {head.address, worker.address}
    assert desk.run("shardline", "status", "--address", address, check=False) is None  # no key

    pids = [stage["pid"] for stage in stages]
    (server,) = head.servers()
    server.kill()
    text, status = wait_for(ask, logs)
    assert "Paris" in text
    assert [stage["pid"] for stage in status["models"][0]["replicas"][0]["stages"]] == pids  # never reloaded
