"""Named Ray actors that outlive whoever started them, and calls to them that fail plainly."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayTaskError

from shardline.cluster.tokens import RequestError
from shardline.config.errors import SetupError

NAMESPACE = "shardline"
ON_HEAD = {"node:__internal_head__": 0.001}


def actor(kind: type, name: str, *arguments: Any, **options: Any) -> Any:
    """The actor of this name, started with these arguments if there is none."""
    options |= {"name": name, "get_if_exists": True, "lifetime": "detached", "num_cpus": 0}
    return ray.remote(kind).options(**options).remote(*arguments)


def kill(name: str) -> None:
    with suppress(ValueError):  # there is none
        ray.kill(ray.get_actor(name))


async def call(reference: Any, timeout: float | None = None) -> Any:
    """A call's result. An error meant for users is raised as itself, without Ray's traceback in its text."""
    try:
        async with asyncio.timeout(timeout):
            return await reference
    except RayTaskError as error:
        if isinstance(error.cause, SetupError | RequestError):
            raise error.cause from None
        raise
