"""One model's router and replicas, brought to the counts that its rollout wants."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from shardline.cluster.control import nodes
from shardline.cluster.control.actors import kill
from shardline.cluster.control.placement import Demand, NoRoomError, Plan, Slot, make_room
from shardline.cluster.control.planning import inspect
from shardline.cluster.control.rollout import Group, Model, Observation
from shardline.cluster.control.supervision import (
    Drain,
    Hooks,
    NodeLostError,
    Replica,
    ReplicaKeeper,
    RouterKeeper,
    RouterRun,
    StageRun,
)
from shardline.config.errors import SetupError

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0  # longer than a request takes from choosing a revision to reaching the router
_LISTED_SECONDS = 60.0  # after this, sessions can no longer keep a retired revision busy
_MOST_DRAIN_SECONDS = 900.0
_ROOM_RETRY_SECONDS = 2.0
_LOAD_RETRY_SECONDS = 15.0
_GPU_RELEASE_SECONDS = 1.0  # for the driver to free a dead process's memory, and Ray to offer the card again


@dataclass
class Running:
    """What exists of a model in Ray. A new controller adopts it."""

    router: RouterRun = field(default_factory=RouterRun)
    replicas: list[Replica] = field(default_factory=list)


@dataclass(frozen=True)
class _Problem:
    message: str
    no_room: bool
    retry_at: float


class Devices:
    """What all models share: one placement is made at a time, with every replica in view."""

    def __init__(self) -> None:
        self.fleets: dict[str, Fleet] = {}
        self.lock = asyncio.Lock()
        self.releases = 0
        self.released_gpu_at = 0.0

    def stages(self) -> list[StageRun]:
        return [stage for fleet in self.fleets.values() for r in fleet.replicas for stage in r.stages]

    def release_unused(self) -> None:
        self.releases += 1
        nodes.release_all_but([stage.plan.slot for stage in self.stages()])

    async def survey(self) -> list[Slot]:
        await asyncio.sleep(self.released_gpu_at + _GPU_RELEASE_SECONDS - time.monotonic())
        pids: dict[str, list[int]] = {}
        for stage in self.stages():
            pids.setdefault(stage.plan.slot.node.id, []).append(stage.pid or -1)
        return await nodes.survey([stage.plan.slot for stage in self.stages()], pids)


class Fleet:
    def __init__(self, model: Model, running: Running, devices: Devices, hooks: Hooks) -> None:
        self.model, self.replicas = model, running.replicas
        self.router = RouterKeeper(running.router, hooks, self._orders)
        self.keepers: dict[str, ReplicaKeeper] = {}
        self.demands: dict[int, Demand] = {}  # kept, so that placing a replica need not open the model again
        self._devices, self._hooks = devices, hooks
        self._problems: dict[int, _Problem] = {}
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._spawn("router", self.router.keep())
        for replica in self.replicas:
            self._supervise(replica)

    def live(self, revision: int | None) -> list[Replica]:
        return [replica for replica in self.replicas if replica.revision == revision and not replica.drain]

    def observe(self) -> Observation:
        groups = {}
        for number in {replica.revision for replica in self.replicas} | self._problems.keys():
            live, problem = self.live(number), self._problems.get(number)
            ready = sum(replica.ready for replica in live)
            groups[number] = Group(
                ready=ready,
                starting=len(live) - ready,
                draining=sum(replica.revision == number for replica in self.replicas) - len(live),
                no_room=problem.message if problem and problem.no_room else None,
                failure=problem.message if problem and not problem.no_room else None,
            )
        stats = self.router.stats
        return Observation(time.monotonic(), groups, stats.revisions if stats else {}, self.router.run.actor)

    def reconcile(self) -> None:
        wanted, now = self.model.wanted(), time.monotonic()
        for number in wanted.keys() | {replica.revision for replica in self.replicas}:
            goal, live = wanted.get(number, 0), self.live(number)
            for replica in sorted(live, key=lambda replica: (not replica.ready, replica.index))[goal:]:
                replica.drain = Drain(now, now)
            draining = [r for r in self.replicas if r.revision == number and r.drain]
            for replica in draining[: max(0, goal - len(live))]:
                replica.drain = None
                self._supervise(replica)
            problem = self._problems.get(number)
            due = not problem or now >= problem.retry_at
            if len(self.live(number)) < goal and due and number not in self._tasks:
                self._spawn(number, self._grow(number))
        for number in list(self._problems):
            if sum(replica.ready for replica in self.live(number)) >= wanted.get(number, 0):
                del self._problems[number]
        for replica in list(self.replicas):
            self._drain(replica, now)

    @property
    def placing(self) -> bool:
        return any(isinstance(key, int) for key in self._tasks)

    def capacity(self) -> list[dict[str, int]]:
        """What to ask Ray's autoscaler for: all that the replicas take, if the model may need more."""
        bundles = []
        for number, goal in self.model.wanted().items():
            record, live = self.model.revision(number), self.live(number)
            if record.rollout.replicas.max > record.rollout.replicas.min or number in self._problems:
                slots = {stage.slot for stage in live[0].plan} if live else set()
                # A stage takes a whole node's cores, so a replica adds no speed without a node of its own.
                cores = min((slot.node.cores for slot in slots), default=record.rollout.threads or 1)
                devices = len(slots) or record.rollout.engine().stages or 1
                bundles += [{"GPU": 1} if record.device == "cuda" else {"CPU": cores}] * devices * goal
        return bundles

    def forget_problems(self) -> None:
        self._problems.clear()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        kill(self.router.run.actor)

    def resize(self, replica: Replica, plan: Plan) -> None:
        """Reload the stages whose pools change. The replica's requests move, or wait for it."""
        if plan == replica.plan:
            return
        self._hooks.event(f"shrinking the KV pool of revision {replica.revision} to make room")
        self.router.remove(replica)
        replica.ready = False
        for index, stage in enumerate(plan):
            if stage != replica.stages[index].plan:
                kill(replica.stages[index].actor)
                replica.stages[index] = StageRun(stage)
        self._supervise(replica, after=_GPU_RELEASE_SECONDS)

    def _orders(self) -> tuple[dict[int, str], list[str]]:
        wanted, refusals, name = self.model.wanted(), {}, self.model.name
        for record in self.model.record.revisions:
            if any(replica.revision == record.number for replica in self.replicas):
                continue
            if not wanted.get(record.number):
                refusals[record.number] = f"revision {record.number} of {name} is no longer served"
            elif problem := self._problems.get(record.number):
                refusals[record.number] = f"{name} has no replica: {problem.message}"
        return refusals, [replica.id for replica in self.replicas if replica.drain]

    def _drain(self, replica: Replica, now: float) -> None:
        if not (drain := replica.drain):
            return
        stats = self.router.stats
        # With no other replica to go to, requests that the router holds are this one's too.
        others = any(other.ready for other in self.live(replica.revision))
        load = stats and (stats.replicas.get(replica.id) if others else stats.revisions.get(replica.revision))
        if not stats or (load and load.running + load.waiting):
            drain.busy = now
        quiet = now - drain.busy >= _QUIET_SECONDS
        if drain.listed and (quiet or now - drain.started > _LISTED_SECONDS):
            drain.listed, drain.busy = False, now
        elif quiet or now - drain.started > _MOST_DRAIN_SECONDS:
            self._tasks[replica.id].cancel()
            self._stop(replica)

    def _stop(self, replica: Replica) -> None:
        self.router.remove(replica)
        for stage in replica.stages:
            kill(stage.actor)
        self.replicas.remove(replica)
        del self.keepers[replica.id]
        if replica.plan[0].slot.device == "cuda":
            self._devices.released_gpu_at = time.monotonic()
        self._devices.release_unused()
        self._problems = {number: p for number, p in self._problems.items() if not p.no_room}
        self._hooks.changed()

    def _supervise(self, replica: Replica, after: float = 0.0) -> None:
        keeper = ReplicaKeeper(replica, self.model.revision(replica.revision), self.router, self._hooks)

        async def keep() -> None:
            await asyncio.sleep(after)
            try:
                await keeper.keep()
            except NodeLostError as error:
                self._hooks.event(
                    f"{error}; splitting revision {replica.revision} over the nodes that remain"
                )
            except Exception as error:
                self._report(replica.revision, error)
            self._stop(replica)

        self.keepers[replica.id] = keeper
        self._spawn(replica.id, keep())

    async def _grow(self, number: int) -> None:
        devices, record = self._devices, self.model.revision(number)
        try:
            if number not in self.demands:
                found = await asyncio.to_thread(inspect, record.rollout, record.source.pin)
                self.demands[number] = Demand(
                    record.rollout, found.footprint, record.max_context, record.device
                )
            async with devices.lock:
                releases, slots = devices.releases, await devices.survey()
                try:
                    while len(self.live(number)) < self.model.wanted().get(number, 0):
                        await self._add(number, slots)
                except NoRoomError:
                    if releases == devices.releases:  # else there may be room by now
                        raise
        except Exception as error:
            self._report(number, error)
        self._hooks.changed()

    async def _add(self, number: int, slots: list[Slot]) -> None:
        siblings = self.live(number)
        rest = [
            (fleet, r) for fleet in self._devices.fleets.values() for r in fleet.replicas if r not in siblings
        ]
        # Shrinking a pool pauses its replica, so first wait for those that drain or can be replaced in turn.
        own = [replica for fleet, replica in rest if fleet is self]
        patient = len(own) > 1 or any(replica.drain for replica in own)
        elastic = [] if patient else [(fleet, replica) for fleet, replica in rest if not replica.drain]
        fixed = [replica.plan for fleet, replica in rest if (fleet, replica) not in elastic]
        index = next(i for i in count() if all(replica.index != i for replica in siblings))
        beside, yielding = [replica.plan for replica in siblings], [replica.plan for _, replica in elastic]
        plan, resized = await asyncio.to_thread(
            make_room,
            self.demands[number],
            slots,
            beside,
            fixed,
            yielding,
            self.model.full_count(number),
            index,
        )
        pause = 0.0
        for (fleet, other), smaller in zip(elastic, resized, strict=True):
            if smaller != other.plan and other in fleet.replicas:
                fleet.resize(other, smaller)
                pause = _GPU_RELEASE_SECONDS
        self.replicas.append(replica := Replica(number, index, [StageRun(stage) for stage in plan]))
        if (problem := self._problems.get(number)) and problem.no_room:
            del self._problems[number]
        self._supervise(replica, after=pause)

    def _report(self, number: int, error: Exception) -> None:
        if not isinstance(error, SetupError):
            log.error("a replica could not be started", exc_info=error)
        no_room, known = isinstance(error, NoRoomError), self._problems.get(number)
        if not known or known.no_room != no_room:
            self._hooks.event(f"revision {number} lacks a replica: {error}")
        wait = _ROOM_RETRY_SECONDS if no_room else _LOAD_RETRY_SECONDS
        self._problems[number] = _Problem(str(error) or repr(error), no_room, time.monotonic() + wait)

    def _spawn(self, key: object, work: Coroutine[Any, Any, None]) -> None:
        """Run a task in place of any other under the same key."""

        def forget(task: asyncio.Task[None]) -> None:
            if self._tasks.get(key) is task:
                del self._tasks[key]

        if key in self._tasks:
            self._tasks[key].cancel()
        self._tasks[key] = asyncio.create_task(work)
        self._tasks[key].add_done_callback(forget)
