"""One `shardline serve` of SmolLM2-135M, shared by every test that leaves it as it found it."""

from types import SimpleNamespace

import pytest
from command import Command

from shardline.client import Client


@pytest.fixture(scope="session")
def real_server(smollm):
    """Serves the model as "chat". Has `address` (gRPC), `url` (HTTP, without /v1), `client` and `command`."""
    options = "--name chat --weights q8_0 --kv-memory 256MiB --grpc-port 0 --http-port 0"
    with Command("serve", smollm, *options.split()) as command:
        address, url = command.expect(r"Serving gRPC on (\S+) and HTTP on (\S+)/v1").groups()
        with Client(address, api_key="", timeout=240) as client:
            yield SimpleNamespace(address=address, url=url, client=client, command=command)
        command.process.terminate()
        assert command.finish() == 0
