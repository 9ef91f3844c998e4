"""Keeping a router and a replica's stages alive: start them, notice their end, and replace them."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardline.cluster.control import nodes
from shardline.cluster.control.actors import ON_HEAD, actor, call, kill
from shardline.cluster.control.placement import Plan, StagePlan
from shardline.cluster.control.records import RevisionRecord
from shardline.cluster.control.router_actor import Failure, RouterActor
from shardline.cluster.control.stage_actor import Pulse, StageActor
from shardline.cluster.links.pipeline import StageAddress
from shardline.cluster.links.sockets import new_key
from shardline.cluster.routing.stats import RouterStats
from shardline.config.errors import SetupError
from shardline.workers.pool import Usage
from shardline.workers.stage import StageSpec

_SILENT_SECONDS = 4.0  # of an actor that has been serving
_STARTING_SECONDS = 90.0  # of one that is starting, when imports and compiling may hold it up
_SYNC_SECONDS = 0.5
_MOST_DEATHS_WHILE_LOADING = 3
_GPU_SHARE = 0.01  # of the card's placement group: Ray then shows the stage that card alone


def _name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(6)}"


@dataclass
class RouterRun:
    actor: str = field(default_factory=lambda: _name("router"))
    key: bytes = field(default_factory=new_key, repr=False)
    address: str | None = None
    pid: int | None = None


@dataclass
class StageRun:
    plan: StagePlan
    actor: str = field(default_factory=lambda: _name("stage"))
    pid: int | None = None
    address: StageAddress | None = None


@dataclass
class Drain:
    started: float
    busy: float  # when it last had a request
    listed: bool = True  # whether gateways may still name its revision


@dataclass
class Replica:
    revision: int
    index: int
    stages: list[StageRun]
    id: str = field(default_factory=lambda: _name("replica"))
    key: bytes = field(default_factory=new_key, repr=False)
    ready: bool = False
    drain: Drain | None = None

    @property
    def plan(self) -> Plan:
        return tuple(stage.plan for stage in self.stages)


@dataclass(frozen=True)
class Hooks:
    changed: Callable[[], None]  # stores the runs, so that no actor exists that a new controller cannot find
    event: Callable[[str], None]
    progress: Callable[[str], None]


class NodeLostError(Exception):
    pass


class RouterKeeper:
    def __init__(self, run: RouterRun, hooks: Hooks, orders: Callable[[], tuple[dict[int, str], list[str]]]):
        self.run = run
        self.stats: RouterStats | None = None  # None while there is no router
        self._hooks, self._orders = hooks, orders
        self._handle: Any = None
        self._up = asyncio.Event()

    async def handle(self) -> Any:
        await self._up.wait()
        return self._handle

    def remove(self, replica: Replica) -> None:
        if self._up.is_set():
            self._handle.remove.remote(replica.id)

    async def refresh(self, timeout: float) -> None:
        if self._up.is_set():
            self.stats = await call(self._handle.sync.remote(*self._orders()), timeout)

    async def keep(self) -> None:
        run = self.run
        while True:
            self._hooks.changed()
            try:
                host = ray.util.get_node_ip_address()
                self._handle = actor(RouterActor, run.actor, host, run.key, resources=ON_HEAD)
                limit = _SILENT_SECONDS if run.address else _STARTING_SECONDS
                run.address, run.pid = await call(self._handle.identity.remote(), limit)
                self._up.set()
                self._hooks.changed()
                while True:
                    await self.refresh(_SILENT_SECONDS)
                    await asyncio.sleep(_SYNC_SECONDS)
            except (RayError, TimeoutError):
                self._hooks.event("its router stopped answering, and is being replaced")
            self._up.clear()
            kill(run.actor)
            if not run.address:
                await asyncio.sleep(1)
            self.stats, run.actor, run.address, run.pid = None, _name("router"), None, None


class ReplicaKeeper:
    def __init__(self, replica: Replica, record: RevisionRecord, router: RouterKeeper, hooks: Hooks) -> None:
        self._replica, self._record, self._router, self._hooks = replica, record, router, hooks
        self._handles: dict[str, Any] = {}
        self.usage: dict[str, Usage] = {}  # by actor, as last reported

    async def keep(self) -> None:
        """Runs until the replica cannot be had as planned: raises SetupError or NodeLostError."""
        replica = self._replica
        while True:
            await _all(self._load(index) for index in range(len(replica.stages)))
            try:
                failure = await self._serve()
            except RayError:  # the router's own keeper replaces it
                failure = None
            replica.ready = False
            self._hooks.changed()
            if failure:
                await self._replace(*failure)
            else:
                await asyncio.sleep(0.1)

    async def refresh_usage(self, timeout: float) -> None:
        """A stage that does not answer in time keeps its last report."""
        names = [
            stage.actor for stage in self._replica.stages if stage.address and stage.actor in self._handles
        ]
        calls = (call(self._handles[name].usage.remote(), timeout) for name in names)
        for name, usage in zip(names, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(usage, Usage):
                self.usage[name] = usage

    async def _serve(self) -> Failure:
        replica, rollout, router = self._replica, self._record.rollout, await self._router.handle()
        stages = [stage.address for stage in replica.stages]
        link = (
            replica.id,
            self._record.revision(),
            stages,
            replica.key,
            rollout.kv.window,
            rollout.scheduling,
        )
        if failure := await call(router.link.remote(*link)):
            return failure
        replica.ready = True
        self._hooks.changed()
        return await call(router.failure.remote(replica.id))

    async def _load(self, index: int) -> None:
        """Return once the stage is loaded, which it may be already."""
        plan = self._replica.stages[index].plan
        try:
            for _ in range(_MOST_DEATHS_WHILE_LOADING):
                try:
                    return await self._await_loaded(self._replica.stages[index])
                except (RayError, TimeoutError):
                    await self._replace(index, "it stopped answering")
            raise SetupError("its process keeps dying while it loads; the node may be out of memory")
        except SetupError as error:
            await self._check_nodes()
            where = f"layers {plan.layers[0]}-{plan.layers[1] - 1} on node {plan.slot.node.address}"
            raise SetupError(f"{error} (loading {where})") from None

    async def _await_loaded(self, stage: StageRun) -> None:
        if stage.actor not in self._handles:
            self._handles[stage.actor] = await self._start(stage)
        said, heard = "", time.monotonic()
        while True:
            try:
                pulse: Pulse = await call(self._handles[stage.actor].pulse.remote(), _SILENT_SECONDS)
            except TimeoutError:
                if stage.address or time.monotonic() - heard > _STARTING_SECONDS:
                    raise
                await self._check_nodes()
                continue
            stage.pid, stage.address, heard = pulse.pid, pulse.address, time.monotonic()
            if pulse.address:
                return
            if pulse.progress != said:
                self._hooks.progress(said := pulse.progress)

    async def _start(self, stage: StageRun) -> Any:
        plan, record = stage.plan, self._record
        kv = replace(record.rollout.kv.settings(), memory=plan.kv_bytes)
        spec = StageSpec(
            record.source,
            plan.layers,
            record.device,
            plan.threads,
            record.rollout.weights,
            kv,
            record.max_context,
        )
        self._hooks.changed()
        return actor(
            StageActor,
            stage.actor,
            *(spec, plan.slot.node.address, self._replica.key),
            num_gpus=_GPU_SHARE if record.device == "cuda" else 0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(await nodes.claim(plan.slot), 0),
        )

    async def _replace(self, index: int, reason: str) -> None:
        stage = self._replica.stages[index]
        kill(stage.actor)
        self._handles.pop(stage.actor, None)
        self.usage.pop(stage.actor, None)
        self._replica.stages[index], self._replica.ready = StageRun(stage.plan), False
        self._hooks.changed()
        await self._check_nodes()
        where = f"stage {index} of revision {self._replica.revision} on {stage.plan.slot.node.address}"
        self._hooks.event(f"replacing {where}: {reason}")

    async def _check_nodes(self) -> None:
        for node in {stage.plan.slot.node for stage in self._replica.stages}:
            if not await nodes.reachable(node.id):
                raise NodeLostError(f"node {node.address} is gone")


async def _all(work: Any) -> None:
    """Run these together. The first error cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
