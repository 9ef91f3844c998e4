"""The way in: start or join a Ray cluster, find its controller, and act as a gateway's `Cluster`."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.cluster.control.embedded import EmbeddedRay
from shardline.cluster.control.table import Table
from shardline.cluster.tokens import (
    Change,
    Fault,
    RequestError,
    Revision,
    RolloutFile,
    TokenRequest,
    TokenStream,
)
from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from shardline.cluster.control.driver import Driver
    from shardline.cluster.routing.client import RouterClient
    from shardline.config.rollout import Rollout

log = logging.getLogger("shardline.control")

_STATUS_SECONDS = 10.0
# Ray reads these when it is imported.
_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else `uv run` makes Ray upload the working folder
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a stack trace on SIGTERM
}


@asynccontextmanager
async def open_cluster(address: str | None = None, state_dir: Path | None = None) -> AsyncIterator["Session"]:
    """Join the Ray cluster at `address`, or start an embedded one that ends with the block.

    An embedded Ray starts in the background, so the caller can load what it needs meanwhile. A process can do
    this once. Raises SetupError. Installs no signal handler.
    """
    os.environ.update(_ENVIRONMENT)
    with ExitStack() as stack:
        embedded = None if address else EmbeddedRay()
        if embedded:
            stack.callback(embedded.stop)
            os.environ.update(embedded.environment)
        else:  # by default, Ray dials a port that is not its head's for several minutes
            os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
            os.environ.setdefault("RAY_py_gcs_connect_timeout_s", "5")
        session = Session(embedded or address or "", state_dir and state_dir.expanduser().resolve())
        try:
            if address:
                await session.connected()
            yield session
        finally:
            await session.close()


class Session:
    """A `Cluster`. Requests go by the last table it was sent, so they do not need the controller."""

    def __init__(self, ray: EmbeddedRay | str, state_dir: Path | None) -> None:
        self._table = Table()
        self._routers: dict[str, RouterClient] = {}
        self._turns: dict[str, count[int]] = {}
        self._logged = time.time()
        self._driver: Driver | None = None
        self._following: asyncio.Task[None] | None = None
        self._connecting = asyncio.create_task(self._connect(ray, state_dir))

    async def connected(self) -> "Driver":
        return await asyncio.shield(self._connecting)

    async def close(self) -> None:
        tasks = [task for task in (self._connecting, self._following) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for router in self._routers.values():
            router.close()
        if self._driver:
            self._driver.leave()

    def revisions(self) -> list[Revision]:
        return [revision for route in self._table.routes.values() for revision in route.revisions.values()]

    def choose(self, model: str | None, revision: int | None = None) -> Revision:
        routes = self._table.routes
        if not self._table.version or (model is None and not routes):
            raise RequestError(Fault.UNAVAILABLE, "no model is being served yet", retry_after=2.0)
        served = ", ".join(sorted(routes)) or "none"
        # A model that is still loading must not take the default away from one that is serving.
        defaults = [name for name, route in routes.items() if route.named] or list(routes)
        if model is None and len(defaults) > 1:
            raise RequestError(Fault.INVALID_ARGUMENT, f"model: name one of those served: {served}")
        if (name := defaults[0] if model is None else model) not in routes:
            raise RequestError(Fault.NOT_FOUND, f"model: {name[:200]!r} is not among those served: {served}")
        return routes[name].choose(name, revision, next(self._turns[name]) if revision is None else 0)

    def generate(self, revision: Revision, request: TokenRequest) -> TokenStream:
        route = self._table.routes.get(revision.name)
        if not route or route.revisions.get(revision.number) != revision:
            message = f"revision {revision.number} of {revision.name} is no longer served"
            raise RequestError(Fault.UNAVAILABLE, message, retry_after=0.1)
        return self._routers[revision.name].generate(revision.number, request)

    def can_answer(self) -> bool:
        return any(
            route.ready and self._routers[name].connected for name, route in self._table.routes.items()
        )

    async def status(self) -> dict[str, Any]:
        return await (await self.connected()).ask("status", patience=_STATUS_SECONDS)

    async def plan(self, file: RolloutFile) -> dict[str, Any]:
        return await (await self.connected()).ask("plan", await _load(file))

    async def apply(self, file: RolloutFile) -> AsyncIterator[Change]:
        try:
            rollouts = await _load(file)
        except SetupError as error:
            yield Change(str(error), "refused")
            return
        async for change in self._follow("apply", rollouts):
            yield change

    def rollback(self, name: str, to: int | None) -> AsyncIterator[Change]:
        return self._follow("rollback", name, to)

    def delete(self, name: str) -> AsyncIterator[Change]:
        return self._follow("delete", name)

    async def start(self, rollouts: Sequence["Rollout"]) -> AsyncIterator[Change]:
        """Serve what a command was started with. Ends once those models can answer.

        Unlike `apply`, stored state wins over a rollout that has not changed since it was last given.
        """
        if not self._connecting.done():
            yield Change("Starting Ray")
        await self.connected()
        if rollouts:
            yield Change(f"Opening {', '.join(rollout.model for rollout in rollouts)}")
            async for change in self._follow("start", rollouts):
                yield change

    async def _follow(self, command: str, *arguments: Any) -> AsyncIterator[Change]:
        driver, ticket, read = await self.connected(), secrets.token_hex(8), 0
        await driver.ask(command, ticket, *arguments)
        while True:
            for change in await driver.ask("changes", ticket, read):
                read += 1
                if change.outcome:
                    await self._catch_up(driver)
                yield change
                if change.outcome:
                    return

    async def _catch_up(self, driver: "Driver") -> None:
        """So that the request that follows a command's outcome sees that outcome."""
        self._take(await driver.ask("table", ""))
        for _ in range(200):
            if all(
                self._routers[name].connected for name, route in self._table.routes.items() if route.ready
            ):
                return
            await asyncio.sleep(0.01)

    async def _connect(self, ray: EmbeddedRay | str, state_dir: Path | None) -> "Driver":
        from shardline.cluster.control.driver import Driver  # imports Ray, while an embedded one starts

        self._driver = driver = Driver()
        await driver.join(ray if isinstance(ray, str) else await asyncio.to_thread(ray.address))
        if state_dir:
            await driver.ask("use_state_dir", state_dir)
        self._take(await driver.ask("table", ""))
        self._following = asyncio.create_task(self._follow_table(driver))
        return driver

    async def _follow_table(self, driver: "Driver") -> None:
        while True:
            if table := await driver.poll("table", self._table.version):
                self._take(table)

    def _take(self, table: Table) -> None:
        from shardline.cluster.routing.client import RouterClient

        self._table = table
        for name in self._routers.keys() - table.routes.keys():
            self._routers.pop(name).close()
            del self._turns[name]
        for name, route in table.routes.items():
            if name not in self._routers:
                self._routers[name], self._turns[name] = RouterClient(), count(secrets.randbelow(1 << 16))
            if route.router:
                self._routers[name].connect(*route.router)
        for moment, event in table.events:
            if moment > self._logged:
                self._logged = moment
                log.info("%s", event)


async def _load(file: RolloutFile) -> Sequence["Rollout"]:
    from shardline.config.loader import load_rollouts

    return await asyncio.to_thread(load_rollouts, file.name, file.content)
