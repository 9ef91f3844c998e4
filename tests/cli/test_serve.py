"""`shardline serve` and the commands that talk to it, with keys and TLS, as an operator's shell sees them."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import closing
from types import SimpleNamespace

import machines
import pytest
from command import Command, refusal, shardline
from tiny_models import write_model

from shardline.client import Client, UnauthenticatedError

ANY_PORTS = ("--grpc-port", 0, "--http-port", 0)
KEYS = {"SHARDLINE_API_KEY": "from-environment", "SHARDLINE_ADMIN_KEY": "admin"}
SERVING = r"Serving gRPC on (\S+) and HTTP on (\S+)"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server that starts with no model. `env` makes a command talk to it."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "keys").write_text("# the team\r\nfrom-file \r\n\r\n", encoding="utf-8-sig")
    with Command("serve", *ANY_PORTS, "--api-keys-file", folder / "keys", env=KEYS) as command:
        address = command.expect(SERVING)[1]
        yield SimpleNamespace(address=address, env=KEYS | {"SHARDLINE_ADDRESS": address})
        command.process.terminate()
        assert command.finish() == 0
        assert not [key for key in ("from-file", "from-environment") if key in command.err]


def rollout_file(folder, model, lines=""):
    path = folder / "chat.yaml"
    path.write_text(f"name: '[b]chat'\nmodel: {model}\nstrategy: {{steps: []}}\n{lines}")
    return path


def test_a_model_is_planned_applied_rolled_back_and_deleted(server, tiny, tmp_path):
    def run(*arguments):
        return shardline(*arguments, env=server.env).out

    def revision():
        return json.loads(run("status", "--json"))["models"][0]["revision"]

    file = rollout_file(tmp_path, tiny, "stages: 2\nkv: {memory: 8MiB}")
    assert len(re.findall(r"\[\d, \d\).* cpu .*8.0 MiB", run("plan", "-f", file))) == 2
    assert "No model is served" in run("status")
    assert "revision 1 is serving" in run("apply", "-f", file)

    with Client(server.address, api_key="from-file") as client:
        client.generate(list(range(1, 250)) * 2, max_tokens=8, ignore_eos=True)
    shown = run("status")
    assert "[b]chat" in shown
    assert re.search(r"M3/float16 +[\d.]+ KiB +16\.\d+", shown)
    assert re.search(r"M0/\w+/\d +[\d.]+ KiB +\d\.\d+", shown)

    assert "revision 2 is serving" in run("apply", "-f", rollout_file(tmp_path, tiny, "kv: exact"))
    assert revision() == 2
    worse = rollout_file(tmp_path, write_model(tmp_path / "other", seed=1))
    worse.write_text(worse.read_text().replace("steps: []", "gates: {max_loss_ratio: 0.1}"))
    assert re.search("rolled back.*loss", refusal("apply", "-f", worse, env=server.env))
    assert re.search(r"3 .*other .*rolled back", run("status"))
    assert "no revision 9" in refusal("rollback", "[b]chat", "--to", 9, env=server.env)
    run("rollback", "[b]chat")
    assert revision() == 1
    run("delete", "[b]chat")
    assert json.loads(run("status", "--json"))["models"] == []


@pytest.mark.parametrize("command", ["plan", "apply"])
@pytest.mark.parametrize(
    ("model", "lines", "cause"),
    [
        ("./absent", "", r"chat.yaml:2: model: .*absent"),
        (None, "stages: 4", r"chat.yaml:4: stages: 4 stages .* has 3"),
        (None, "kv:\n  memory: 900TB", r"chat.yaml:5: kv.memory: .*does not fit"),
    ],
)
def test_a_refusal_names_the_file_line_and_key(server, tiny, tmp_path, command, model, lines, cause):
    file = rollout_file(tmp_path, model or tiny, lines)
    assert re.search(cause, refusal(command, "-f", file, env=server.env))


def test_keys_are_needed(server):
    assert "SHARDLINE_API_KEY" in refusal("status", "--address", server.address)
    user = {"SHARDLINE_API_KEY": "from-file"}
    assert "admin key" in refusal("delete", "chat", "--address", server.address, env=user)
    with Client(server.address, api_key="# the team") as client, pytest.raises(UnauthenticatedError):
        client.status()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_sigterm_drains_a_stream_over_tls(tiny, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run(
        ["openssl", *request, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    tls = ("--tls-cert", certificate, "--tls-key", key, "--drain-timeout", "2m")
    with Command("serve", tiny, "--name", "chat", *ANY_PORTS, *tls) as command:
        address, url = command.expect(SERVING).groups()
        assert url.startswith("https://127.0.0.1:")
        assert "chat" in shardline("status", "--address", address, "--tls-ca", certificate).out
        assert "--tls" in refusal("status", "--address", address)
        with Client(address, tls=certificate, max_retries=0) as client:
            stream = client.stream("Once upon a time", max_tokens=2000, ignore_eos=True)
            next(stream)
            command.process.terminate()
            assert stream.reply().usage.completion_tokens == 2000
        assert command.finish() == 0


def test_a_busy_port_is_refused_and_nothing_is_left(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"{port}: Address already in use" in refusal(
            "serve", tiny, "--grpc-port", 0, "--http-port", port
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --host 0.0.0.0 --grpc-port 0 --http-port 0", "needs an API key"),
        ("serve a.yaml", "as -f a.yaml"),
        ("serve org/model -f a.yaml", "not both"),
        ("serve -f a.yaml --kv exact", "--kv needs MODEL; with -f, set it in a.yaml"),
        ("serve --api-keys-file /dev/null", "holds no key"),
        ("apply -f absent.yaml", "absent.yaml: No such file"),
        ("apply -f /dev/zero", "over the limit"),
        ("status --address http://localhost:8000", "not a gRPC address"),
    ],
)
def test_bad_options_are_refused(arguments, cause):
    assert cause in refusal(*arguments.split())


@pytest.mark.parametrize("line", ["secret  # Ada", "secret\N{ZERO WIDTH SPACE}"])
def test_a_line_that_is_more_than_a_key_is_refused_and_not_quoted(tmp_path, line):
    (tmp_path / "keys").write_text(f"# the team\nfirst\n{line}\n", encoding="utf-8")
    message = refusal("serve", *ANY_PORTS, "--api-keys-file", tmp_path / "keys")
    assert "keys:3: a key must be" in message
    assert "secret" not in message


def test_output_that_cannot_be_written_as_it_is_ends_without_a_traceback(server, tiny, tmp_path):
    with open("/dev/full", "wb") as full:
        assert "No space left" in refusal("status", "--json", env=server.env, stdout=full)
    (tmp_path / "a.yaml").write_text(f"name: café\nmodel: {tiny}", encoding="utf-8")
    plain = server.env | {"PYTHONIOENCODING": "ascii"}
    assert "caf?" in shardline("plan", "-f", tmp_path / "a.yaml", env=plain).out


def test_a_server_that_is_not_there_is_reported():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"nothing listens on {address}" in refusal("status", "--address", address)


def test_plan_is_for_this_machine_when_it_has_no_server(tmp_path):
    machines.require()  # a machine of its own, so that the default address is surely unused
    with closing(machines.Machine(tmp_path / "desk", "127.0.0.1")) as desk:
        write_model(desk.home / "tiny")
        rollout_file(desk.home, "tiny", "stages: 3")
        shown = desk.run("shardline", "plan", "-f", "chat.yaml")
    assert "for this machine alone" in shown
    assert re.findall(r"\[\d, \d\)", shown) == ["[0, 1)", "[1, 2)", "[2, 3)"]
