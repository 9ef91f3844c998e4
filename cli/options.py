"""The options that several subcommands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardline.cli.terminal import read_bytes

if TYPE_CHECKING:
    from shardline.config.rollout import Rollout


def option(metavar: str, description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, **settings)


MODEL_HELP = "A Hugging Face id, a folder or a file."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RayAddress = Annotated[
    str | None, option("ADDRESS", "Join this Ray cluster (HOST:PORT or auto) instead of starting one.")
]


@dataclass(frozen=True)
class EngineOptions:
    """As typed. The rollout's own types convert and check them, so options and files agree."""

    stages: Annotated[str | None, option("N", "Split the layers over N stages. [default: the fewest]")] = None
    replicas: Annotated[str | None, option("N", "Copies of the model. [default: 1]")] = None
    device: Annotated[str | None, option("auto|cpu|cuda", "[default: CUDA where there is a GPU]")] = None
    threads: Annotated[str | None, option("N", "CPU threads for each stage. [default: all cores]")] = None
    weights: Annotated[str | None, option("stored|q8_0|q4_0", "Quantize at load. [default: stored]")] = None
    kv: Annotated[str | None, option("TIER", "exact, strict, balanced (default) or aggressive.")] = None
    kv_memory: Annotated[str | None, option("SIZE", "The KV pool of each stage, such as 512MiB.")] = None
    kv_policy: Annotated[Path | None, option("FILE", "YAML with a rollout's `kv` section.")] = None
    max_context: Annotated[str | None, option("N", "[default: the model's, lowered to what fits]")] = None
    tokenizer: Annotated[str | None, option("SOURCE", "Replaces the model's tokenizer and template.")] = None
    scheduling: Annotated[str | None, option("POLICY", "completion-first or fair.")] = None

    def given(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value is not None]

    def rollout(self, model: str, name: str | None = None) -> "Rollout":
        from shardline.config.documents import MAX_BYTES
        from shardline.config.loader import load_kv, rollout_from_options

        keys = {key: value for key, value in vars(self).items() if not key.startswith("kv")}
        kv: dict[str, Any] = {}
        if self.kv_policy:
            kv = load_kv(str(self.kv_policy), read_bytes(self.kv_policy, MAX_BYTES + 1)).model_dump()
        typed = {"tier": self.kv, "memory": self.kv_memory}
        kv |= {key: value for key, value in typed.items() if value is not None}
        return rollout_from_options(model, name, kv=kv, **keys)


@dataclass(frozen=True)
class ServerOptions:
    address: Annotated[
        str | None,
        option("HOST:PORT", "The server's gRPC port. [default: 127.0.0.1:50051]", envvar="SHARDLINE_ADDRESS"),
    ] = None
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS, trusting the usual authorities.")] = False
    tls_ca: Annotated[Path | None, option("FILE", "Use TLS, trusting the certificates in this file.")] = None


def with_group(name: str, group: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show a dataclass's fields as a command's last options, and pass them to it as the argument `name`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def grouped(**arguments: Any) -> None:
            values = {field.name: arguments.pop(field.name) for field in fields(group)}
            command(**arguments, **{name: group(**values)})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        parameters = own + list(inspect.signature(group).parameters.values())
        vars(grouped)["__signature__"] = inspect.Signature(parameters)
        grouped.__annotations__ = {each.name: each.annotation for each in parameters}
        return grouped

    return decorate
