"""This process's connection to Ray, and its calls to the controller, which ride out a restart of it."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayError
from ray.job_config import JobConfig

from shardline.cluster.control.actors import NAMESPACE, ON_HEAD, actor, call
from shardline.cluster.control.controller import Controller
from shardline.cluster.control.nodes import answers
from shardline.cluster.tokens import Fault, RequestError
from shardline.config.errors import SetupError

log = logging.getLogger("shardline.control")

_RESTART_SECONDS = 60.0
_FROZEN_SECONDS = 20.0  # a poll is answered within a tenth of this


class Driver:
    def __init__(self) -> None:
        self._controller: Any = None

    async def join(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        if address != "auto":
            if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
                raise SetupError(f"--ray-address: write `auto`, or the Ray head's HOST:PORT, not {address!r}")
            if not await answers(host.strip("[]"), int(port), 5):
                raise SetupError(f"--ray-address: no Ray head answers at {address}")
        joining = asyncio.create_task(asyncio.to_thread(self._init, address))
        try:
            await asyncio.shield(joining)
        except asyncio.CancelledError:
            await asyncio.wait([joining])  # Ray cannot be left while it is being joined
            raise

    def leave(self) -> None:
        ray.shutdown()

    async def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        """Call the controller, again if it dies meanwhile. Every one of its methods may be repeated."""
        deadline = None
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not deadline or time.monotonic() < deadline:
                    try:
                        return await call(getattr(self._controller, method).remote(*arguments))
                    except RayActorError as error:
                        deadline = deadline or time.monotonic() + _RESTART_SECONDS
                        await self._recover(error)
        raise RequestError(Fault.UNAVAILABLE, "the controller does not answer", retry_after=2.0)

    async def poll(self, method: str, *arguments: Any) -> Any:
        """A call that the controller answers soon, or None. One that is frozen is restarted."""
        try:
            return await call(getattr(self._controller, method).remote(*arguments), _FROZEN_SECONDS)
        except TimeoutError:
            log.warning("the controller does not answer, and is being restarted")
            await asyncio.to_thread(ray.kill, self._controller, no_restart=False)
        except RayError as error:
            await self._recover(error)
        return None

    async def _recover(self, error: RayError) -> None:
        await asyncio.sleep(0.2)
        if isinstance(error, ActorDiedError):
            await asyncio.to_thread(self._find_controller)

    def _init(self, address: str) -> None:
        # Ray would print its own notices, such as of a dead worker, on standard output among a reply's text.
        ray._private.worker.print_to_stdstream = lambda data, ignore_prefix: log.debug("%s", data["lines"])
        # It would also record the command line, with any prompt, where the whole cluster can read it.
        ray._private.utils.get_entrypoint_name = lambda: "shardline"
        try:
            ray.init(
                address,
                namespace=NAMESPACE,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                job_config=JobConfig(
                    _client_job=True
                ),  # keeps the working folder off the actors' import path
            )
        except (ConnectionError, RuntimeError, ValueError, RayError) as error:
            raise SetupError(f"--ray-address: cannot join Ray at {address}: {error}") from None
        self._find_controller()

    def _find_controller(self) -> None:
        self._controller = actor(Controller, "controller", resources=ON_HEAD, max_restarts=-1)
