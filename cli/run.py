"""`shardline run`: load a model for one answer or a chat."""

import contextlib
import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardline.cli.options import EngineOptions, Model, RayAddress, option, with_group
from shardline.cli.terminal import progress_display, read_text
from shardline.config.errors import SetupError

_MAX_PROMPT = 16 << 20  # characters; more than a request may hold


@with_group("engine", EngineOptions)
def run(
    engine: EngineOptions,
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Left out: a chat, or read from a pipe.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    system: Annotated[str | None, option("TEXT", "A system message.")] = None,
    max_tokens: Annotated[int | None, option("N", "[default: the rest of the context]", min=1)] = None,
    temperature: Annotated[float | None, option("T", "0 is greedy. [default: the model's]", min=0)] = None,
    top_p: Annotated[float | None, option("P", "[default: the model's]", min=0, max=1)] = None,
    top_k: Annotated[int | None, option("K", "[default: the model's]", min=0)] = None,
    seed: Annotated[int | None, option("N", "Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, option("TEXT", "End the reply here. May be repeated.")] = None,
    ray_address: RayAddress = None,
) -> None:
    """Stream a model's answer to standard output, or chat with it."""
    from shardline.cli.hosting import hosted
    from shardline.cluster.gateway.fields import FieldError, Fields
    from shardline.cluster.gateway.options import check_early
    from shardline.cluster.gateway.settings import GatewaySettings
    from shardline.config.loader import locate_in_options

    # On a shared cluster, a name of its own keeps this model from replacing one that is being served.
    rollout = engine.rollout(model, f"run-{secrets.token_hex(4)}" if ray_address else None)
    if prompt is None and not sys.stdin.isatty():
        prompt = read_text(Path("-"), _MAX_PROMPT)
    if prompt is not None and not (prompt if raw else prompt.strip()):
        raise SetupError("the prompt is empty; give one after MODEL, or run this on a terminal to chat")
    if raw and system is not None:
        raise SetupError("--system needs the chat template, which --raw leaves out")
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    options = sampling | {"seed": seed, "stop": stop or None}
    try:
        check_early(Fields(options))
    except FieldError as error:
        raise SetupError(f"--{error}".replace(error.field, error.field.replace("_", "-"), 1)) from None

    key = secrets.token_urlsafe()  # other users of this machine can reach the port
    with contextlib.ExitStack() as stack:
        with progress_display() as progress:
            settings = GatewaySettings(grpc_port=0, http_port=None, api_keys=(key,))
            host = stack.enter_context(hosted(settings, ray_address, None))
            if ray_address:
                host.delete_on_close(rollout.name)
            change = host.start([rollout], progress)
        if change.outcome != "done":
            raise SetupError(locate_in_options(change.message))

        from shardline.cli.chat import Conversation, chat
        from shardline.client import Client

        client = stack.enter_context(Client(host.gateway.grpc_address, api_key=key, admin_key=""))
        conversation = Conversation(client, options | {"model": rollout.name}, raw, system)
        if prompt is None:
            chat(conversation, model)
        else:
            conversation.answer(prompt)
