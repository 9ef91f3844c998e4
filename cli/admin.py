"""The subcommands that talk to a running server: plan, status, apply, rollback and delete."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardline.cli import views
from shardline.cli.options import Json, ServerOptions, option, with_group
from shardline.cli.rollout_file import RolloutSource
from shardline.cli.terminal import harmless, note, read_bytes
from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from shardline.client import Change, Client

File = Annotated[Path, option("FILE", "A rollout file, or - for standard input.", "--file", "-f")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The model's name, as `status` shows it.")]
_DEFAULT_ADDRESS = "127.0.0.1:50051"
_STATUS_TIMEOUT = 15


class _UnreachableError(SetupError):
    pass


@with_group("server", ServerOptions)
def plan(server: ServerOptions, file: File, as_json: Json = False) -> None:
    """Check a rollout file and show its split, memory and token capacity. Changes nothing.

    With no --address and no server on this machine, it plans for this machine.
    """
    source = RolloutSource(file)
    try:
        try:
            with _connect(server) as client:
                found = client.plan(source.content, name=str(file.absolute()))
        except _UnreachableError:
            if server.address:
                raise
            from shardline.cluster.control.planning import plan_here

            note(f"No server at {_DEFAULT_ADDRESS}, so this plan is for this machine alone.")
            found = plan_here(source.rollouts)
    except SetupError as error:
        raise SetupError(source.located(str(error))) from None
    _show(found, views.show_plan, as_json)


@with_group("server", ServerOptions)
def status(server: ServerOptions, as_json: Json = False) -> None:
    """Show each model's revisions, replicas, stages and KV pools."""
    with _connect(server, _STATUS_TIMEOUT) as client:
        _show(client.status(), views.show_status, as_json)


@with_group("server", ServerOptions)
def apply(server: ServerOptions, file: File) -> None:
    """Roll out a file's models and wait. Exits 0 once promoted, 1 if refused or rolled back."""
    source = RolloutSource(file)
    name = str(file.absolute())
    _change(server, lambda client: client.apply(source.content, name=name, progress=note), source.located)


@with_group("server", ServerOptions)
def rollback(
    server: ServerOptions,
    name: Name,
    to: Annotated[int | None, option("REVISION", "[default: the one that served before]", min=1)] = None,
) -> None:
    """Return a model to an earlier revision at once, without gates."""
    _change(server, lambda client: client.rollback(name, to=to, progress=note))


@with_group("server", ServerOptions)
def delete(server: ServerOptions, name: Name) -> None:
    """Stop serving a model, once its running requests have finished."""
    _change(server, lambda client: client.delete(name, progress=note))


def _show(result: dict[str, Any], view: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        view(result)


def _change(
    server: ServerOptions, ask: Callable[["Client"], "Change"], located: Callable[[str], str] = str
) -> None:
    try:
        with _connect(server) as client:
            change = ask(client)
    except KeyboardInterrupt:
        note("Stopped waiting. The change goes on in the server; `shardline status` shows it.")
        raise
    if change.outcome != "done":
        raise SetupError(located(change.message))
    print(harmless(change.message))


@contextmanager
def _connect(server: ServerOptions, timeout: float | None = None) -> Iterator["Client"]:
    from shardline.client import Client, ShardlineError, UnavailableError

    address = server.address or _DEFAULT_ADDRESS
    if not all(re.fullmatch(r"[^/\s]+:\d+", part.strip()) for part in address.split(",")):
        raise SetupError(
            f"--address: {address!r} is not a gRPC address; write one such as {_DEFAULT_ADDRESS}"
        )
    trusted = read_bytes(server.tls_ca, 1 << 22) if server.tls_ca else None
    if trusted is not None and b"-----BEGIN CERTIFICATE-----" not in trusted:
        raise SetupError(f"{server.tls_ca}: holds no PEM certificate")
    try:
        with Client(address, tls=trusted or server.tls, timeout=timeout, max_retries=0) as client:
            yield client
    except UnavailableError as error:
        if "failed to connect" not in str(error):
            raise SetupError(str(error)) from None
        cause = str(error).rpartition("last error: ")[2]
        if "Connection refused" in cause:
            raise _UnreachableError(
                f"nothing listens on {address}; start `shardline serve`, or give its gRPC port as --address"
            ) from None
        raise SetupError(
            f"cannot connect to {address}; is it the gRPC port, and do --tls and --tls-ca match it? ({cause})"
        ) from None
    except ShardlineError as error:
        raise SetupError(str(error)) from None
