"""`shardline serve`: answer gRPC and HTTP until told to stop, then drain."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardline.cli.options import MODEL_HELP, EngineOptions, RayAddress, option, with_group
from shardline.cli.rollout_file import RolloutSource
from shardline.cli.terminal import Terminated, note, read_text
from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from shardline.cli.hosting import Host
    from shardline.config.rollout import Rollout

_MAX_KEYS_FILE = 1 << 20


@with_group("engine", EngineOptions)
def serve(
    engine: EngineOptions,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    file: Annotated[Path | None, option("FILE", "Serve a rollout file's models.", "--file", "-f")] = None,
    name: Annotated[str | None, option("NAME", "What clients call MODEL. [default: MODEL]", "--name")] = None,
    host: Annotated[str, option("ADDRESS", "Any but loopback needs an API key.")] = "127.0.0.1",
    grpc_port: Annotated[int, option("PORT", "0 takes a free port.")] = 50051,
    http_port: Annotated[int, option("PORT", "0 takes a free port.")] = 8000,
    ray_address: RayAddress = None,
    state_dir: Annotated[Path | None, option("DIR", "Keeps models and history across restarts.")] = None,
    api_keys_file: Annotated[Path | None, option("FILE", "API keys, one a line.")] = None,
    tls_cert: Annotated[Path | None, option("FILE", "A PEM certificate chain, for both ports.")] = None,
    tls_key: Annotated[Path | None, option("FILE", "Its private key.")] = None,
    drain_timeout: Annotated[str, option("TIME", "How long requests may run after SIGTERM.")] = "30s",
) -> None:
    """Serve a model, a rollout file's models, or nothing until `shardline apply`.

    SHARDLINE_API_KEY sets the key that clients must send, and SHARDLINE_ADMIN_KEY the one for changes.
    """
    from shardline.cli.hosting import hosted
    from shardline.cluster.gateway.settings import GatewaySettings
    from shardline.config.quantities import parse_duration

    if model is not None and file:
        raise SetupError("give MODEL or -f, not both")
    if model is not None and model.lower().endswith((".yaml", ".yml")):
        raise SetupError(f"{model} is not a model; give a rollout file as -f {model}")
    if model is None and (unused := engine.given() + ["--name"] * (name is not None)):
        raise SetupError(f"{unused[0]} needs MODEL" + (f"; with -f, set it in {file}" if file else ""))
    source = RolloutSource(file) if file else None
    rollouts = source.rollouts if source else () if model is None else (engine.rollout(model, name),)
    try:
        drain_seconds = parse_duration(drain_timeout)
    except ValueError as error:
        raise SetupError(f"--drain-timeout: {error}") from None
    settings = GatewaySettings(
        host=host,
        grpc_port=grpc_port,
        http_port=http_port,
        api_keys=_api_keys(api_keys_file),
        admin_key=os.environ.get("SHARDLINE_ADMIN_KEY", "").strip() or None,
        tls_cert=tls_cert,
        tls_key=tls_key,
        drain_seconds=drain_seconds,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("shardline").setLevel(logging.INFO)

    # Ctrl-C and SIGTERM are how a server ends, so they are no failure. A second one cuts the drain short.
    until_signal = contextlib.suppress(KeyboardInterrupt, Terminated)
    with until_signal, hosted(settings, ray_address, state_dir) as server:
        with until_signal:
            _start(server, rollouts, source)
            http = f"http{'s' if tls_cert else ''}://{server.gateway.http_address}/v1"
            note(f"Serving gRPC on {server.gateway.grpc_address} and HTTP on {http}")
            while True:
                time.sleep(0.2)  # short, as a signal that lands on another thread does not end a sleep
        note(f"Draining for up to {drain_seconds:g} s; interrupt again to stop now")
        server.drain()


def _start(server: "Host", rollouts: Sequence["Rollout"], source: RolloutSource | None) -> None:
    from shardline.config.loader import locate_in_options

    change = server.start(rollouts, note)
    if change.outcome == "done":
        if change.message:
            note(change.message)
    elif source and server.has_models():
        # Ending would take down what works, and a supervisor would start the same file again.
        note(f"error: {source.located(change.message)}\nThe models that are deployed stay served.")
    else:
        raise SetupError((source.located if source else locate_in_options)(change.message))


def _api_keys(file: Path | None) -> tuple[str, ...]:
    keys = []
    if file:
        if len(text := read_text(file, _MAX_KEYS_FILE)) == _MAX_KEYS_FILE:
            raise SetupError(f"{file}: is over the limit of 1 MiB; is it the right file?")
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if re.fullmatch("(?!#)[!-~]+", line):
                keys.append(line)
            elif line and not line.startswith("#"):  # not quoted, since it may hold a key
                raise SetupError(
                    f"{file}:{number}: a key must be printable ASCII with no spaces; "
                    "write one on each line, and comments on lines that start with #"
                )
        if not keys:
            raise SetupError(f"{file}: holds no key; write one on each line")
    if key := os.environ.get("SHARDLINE_API_KEY", "").strip():
        keys.append(key)
    return tuple(keys)
