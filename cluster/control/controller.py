"""The one actor that runs a cluster's rollouts. No request passes through it.

All that it knows is kept in Ray's key-value store, so a restarted controller adopts the running actors. The
models and their history also go to the state folder, which outlives Ray.
"""

import asyncio
import logging
import os
import pickle
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from shardline.cluster.control import nodes, reports
from shardline.cluster.control.actors import NAMESPACE, kill
from shardline.cluster.control.fleet import Devices, Fleet, Running
from shardline.cluster.control.journal import Journal
from shardline.cluster.control.placement import Plan
from shardline.cluster.control.planning import Inspected, Proposal, inspect, naming, propose
from shardline.cluster.control.probe import loss_per_byte
from shardline.cluster.control.records import ModelRecord, State, StateFile
from shardline.cluster.control.rollout import Model, Probe
from shardline.cluster.control.supervision import Hooks
from shardline.cluster.control.table import Table
from shardline.cluster.routing.client import RouterClient
from shardline.cluster.tokens import Change, RequestError
from shardline.config.errors import SetupError
from shardline.config.rollout import Rollout

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_POLL_SECONDS = 2.0
_PROBE_SECONDS = 600.0


@dataclass
class _Memory:
    state: State = field(default_factory=State)
    state_dir: Path | None = None
    journal: Journal = field(default_factory=Journal)
    running: dict[str, Running] = field(default_factory=dict)
    awaited: list[tuple[str, str]] = field(
        default_factory=list
    )  # (ticket, model) of each `serve` that starts
    events: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=32))


class Controller:
    async def __init__(self) -> None:  # type: ignore[misc]  # Ray runs this on the actor's event loop
        self._stored: bytes | None = _internal_kv_get("controller", namespace=NAMESPACE)
        self._memory: _Memory = pickle.loads(self._stored) if self._stored else _Memory()
        self._file: StateFile | None = None
        self._state_problem: str | None = None
        self._devices = Devices()
        self._fleets = self._devices.fleets
        self._probes: dict[str, tuple[object, asyncio.Task[None]]] = {}
        self._capacity: list[dict[str, int]] = []
        self._table = Table(secrets.token_hex(8))
        self._commands, self._wake, self._ticked = asyncio.Lock(), asyncio.Event(), asyncio.Condition()
        self._adopt()
        self._ticker = asyncio.create_task(self._tick_forever())

    async def use_state_dir(self, folder: Path) -> None:
        memory = self._memory
        if memory.state_dir == folder:
            return
        if memory.state_dir:
            raise SetupError(f"--state-dir: this cluster already keeps its state in {memory.state_dir}")
        file = StateFile(folder)
        try:
            if (state := file.read()).models and memory.state.models:
                raise SetupError(
                    f"--state-dir: {folder} holds models, and this cluster serves others already"
                )
            file.write(state := memory.state if memory.state.models else state)
        except SetupError:
            file.close()
            raise
        memory.state, memory.state_dir, self._file = state, folder, file
        self._adopt()
        await self._tick()

    async def table(self, known: str) -> Table | None:
        """The table, once its version is not the one known; None if that takes long."""
        return await self._when(lambda: self._table if self._table.version != known else None)

    async def changes(self, ticket: str, start: int) -> list[Change]:
        if ticket not in self._memory.journal:
            raise SetupError("the controller no longer knows of this change; see `shardline status`")
        return await self._when(lambda: self._memory.journal.read(ticket, start)) or []

    async def status(self) -> dict[str, Any]:
        models = await asyncio.gather(*map(reports.status, list(self._fleets.values())))
        return {"models": models, "controller_pid": os.getpid(), "message": self._state_problem}

    async def plan(self, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        models = [await self._inspect(rollout, rollouts) for rollout in rollouts]
        proposals = await self._propose(models, rollouts)
        return {"models": [proposal.describe(self._action(proposal)) for proposal in proposals]}

    async def apply(self, ticket: str, rollouts: Sequence[Rollout]) -> None:
        async def begin() -> None:
            models = [await self._inspect(rollout, rollouts) for rollout in rollouts]
            proposals = await self._propose(models, rollouts)
            self._memory.journal.open(ticket, len(proposals))
            for found, proposal in zip(models, proposals, strict=True):
                self._memory.state.applied[found.rollout.name] = found.given
                self._apply(proposal, ticket)

        await self._command(ticket, begin)

    async def start(self, ticket: str, rollouts: Sequence[Rollout]) -> None:
        """As `apply`, but only of what has changed since the last start, and done once the models answer."""

        async def begin() -> None:
            memory, state, changed = self._memory, self._memory.state, []
            for rollout in rollouts:
                try:
                    found = await self._inspect(rollout, rollouts)
                except SetupError:
                    if any(last.rollout == rollout for last in state.given(rollout.name)):
                        continue  # what is stored may be another model, which still loads
                    raise
                if found.given in state.given(rollout.name):
                    state.started[rollout.name] = found.given
                else:
                    changed.append(found)
            proposals = await self._propose(changed, rollouts)
            memory.journal.open(ticket, len(rollouts))
            for found, proposal in zip(changed, proposals, strict=True):
                state.started[found.rollout.name] = found.given
                state.applied.pop(found.rollout.name, None)
                self._apply(proposal, ticket, waits=False)
            memory.awaited += [(ticket, rollout.name) for rollout in rollouts]

        await self._command(ticket, begin)

    async def rollback(self, ticket: str, name: str, to: int | None) -> None:
        async def begin() -> None:
            model = (fleet := self._fleet(name)).model
            record = model.revision(target := model.rollback_target(to))
            serving = model.revision(model.record.serving or target)
            recreate = record.rollout.strategy.recreate or serving.rollout.strategy.recreate
            if target != model.record.serving:
                found = await self._inspect(record.rollout, (), record.source.pin)
                await self._propose([found], (), recreate)
            self._memory.journal.open(ticket)
            self._fleet(name).model.rollback(target, ticket, recreate)
            fleet.forget_problems()

        await self._command(ticket, begin)

    async def delete(self, ticket: str, name: str) -> None:
        async def begin() -> None:
            model = self._fleet(name, deleting=True).model
            self._memory.journal.open(ticket)
            model.delete(ticket)

        await self._command(ticket, begin)

    async def _command(self, ticket: str, begin: Callable[[], Awaitable[None]]) -> None:
        """Commands begin in the order they come. One that is sent again after a crash begins once."""
        async with self._commands:
            if ticket in (journal := self._memory.journal):
                return
            try:
                if self._state_problem:
                    raise SetupError(self._state_problem)
                await begin()
            except SetupError as error:
                journal.open(ticket)
                journal.finish([ticket], str(error), "refused")
            await self._tick()

    def _fleet(self, name: str, deleting: bool = False) -> Fleet:
        fleet = self._fleets.get(name)
        if not fleet or (fleet.model.record.deleting is not None and not deleting):
            raise SetupError(
                f"no model is named {name!r}; those served are: {', '.join(self._fleets) or 'none'}"
            )
        return fleet

    async def _inspect(self, rollout: Rollout, among: Sequence[Rollout], pin: str | None = None) -> Inspected:
        with naming(rollout, among):
            try:
                return await asyncio.to_thread(inspect, rollout, pin)
            except SetupError as error:
                here = ray.util.get_node_ip_address()
                raise SetupError(
                    f"{error}" + f" (on the head node, {here})" * (here != "127.0.0.1")
                ) from None

    async def _propose(
        self, models: Sequence[Inspected], among: Sequence[Rollout], recreate: bool = False
    ) -> list[Proposal]:
        """Plan each model beside the others, as they are or as they are proposed."""
        slots = await self._devices.survey() if models else []
        plans: dict[str, list[Plan]] = {
            name: [replica.plan for replica in fleet.replicas if not replica.drain]
            for name, fleet in self._fleets.items()
        }
        proposals = []
        for found in models:
            rollout, fleet = found.rollout, self._fleets.get(found.rollout.name)
            serving = []
            if (
                fleet
                and (number := fleet.model.record.serving)
                and not fleet.model.find(rollout, found.source)
            ):
                serving = [replica.plan for replica in fleet.live(number)]
            others = [plan for name, held in plans.items() if name != rollout.name for plan in held]
            downtime = recreate or rollout.strategy.recreate
            with naming(rollout, among):
                proposals.append(await asyncio.to_thread(propose, found, slots, others, serving, downtime))
            plans[rollout.name] = proposals[-1].plans
        return proposals

    def _action(self, proposal: Proposal) -> str:
        rollout = proposal.record.rollout
        if not (fleet := self._fleets.get(rollout.name)):
            return "create"
        if not (number := fleet.model.find(rollout, proposal.record.source)):
            return "roll out"
        return "none" if fleet.model.revision(number).rollout.replicas == rollout.replicas else "scale"

    def _apply(self, proposal: Proposal, ticket: str, waits: bool = True) -> None:
        name, memory = proposal.record.rollout.name, self._memory
        memory.state.models.setdefault(name, ModelRecord())
        fleet = self._fleets.get(name) or self._manage(name)
        if proposal.note:
            memory.journal.say([ticket], proposal.note)
        number = fleet.model.apply(proposal.record, [ticket] if waits else [])
        fleet.demands.setdefault(number, proposal.demand)
        fleet.forget_problems()

    def _manage(self, name: str) -> Fleet:
        memory = self._memory

        def progress(message: str) -> None:
            change = model.record.transition
            starting = [ticket for ticket, awaited in memory.awaited if awaited == name]
            memory.journal.say([*starting, *(change.tickets if change else [])], message)

        def event(message: str) -> None:
            log.warning("%s: %s", name, message)
            memory.events.append((time.time(), f"{name}: {message}"))

        model = Model(name, memory.state.models[name], memory.journal, event)
        running = memory.running.setdefault(name, Running())
        self._fleets[name] = Fleet(model, running, self._devices, Hooks(self._changed, event, progress))
        return self._fleets[name]

    def _adopt(self) -> None:
        """Manage every stored model, and end what a crash left half stopped."""
        memory = self._memory
        for name in memory.state.models.keys() - self._fleets.keys():
            self._manage(name)
        known = {stage.actor for stage in self._devices.stages()}
        known |= {running.router.actor for running in memory.running.values()}
        for name in ray.util.list_named_actors():
            if str(name).startswith(("stage-", "router-")) and name not in known:
                kill(str(name))
        self._devices.release_unused()

    def _changed(self) -> None:
        self._store()
        self._wake.set()

    def _store(self) -> None:
        if (stored := pickle.dumps(self._memory)) == self._stored and not self._state_problem:
            return
        try:
            if self._memory.state_dir:
                self._file = self._file or StateFile(self._memory.state_dir)
                self._file.write(self._memory.state)
            self._state_problem = None
        except SetupError as error:  # serving goes on, and changes are refused until this mends
            self._state_problem = str(error)
        _internal_kv_put("controller", stored, overwrite=True, namespace=NAMESPACE)
        self._stored = stored

    async def _when(self, find: Callable[[], Any]) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS), self._ticked:
                return await self._ticked.wait_for(find)

    async def _tick_forever(self) -> None:
        while True:
            self._wake.clear()
            try:
                await self._tick()
            except Exception:
                log.exception("a round of the controller failed")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _TICK_SECONDS)

    async def _tick(self) -> None:
        for name, fleet in list(self._fleets.items()):
            before = fleet.model.progress
            fleet.model.advance(fleet.observe())
            fleet.reconcile()
            self._run_probe(fleet)
            if not fleet.model.record.serving and not fleet.model.record.transition:
                self._memory.state.forget_given(name)  # it never ran, so the same file is worth another try
            if fleet.model.progress != before:
                self._wake.set()
            if fleet.model.record.deleting is not None and not fleet.replicas and not fleet.placing:
                self._forget(name)
        self._memory.awaited = [entry for entry in self._memory.awaited if not self._started(*entry)]
        self._store()
        self._request_capacity()
        routes = {name: reports.route(fleet) for name, fleet in self._fleets.items()}
        if (routes, events := tuple(self._memory.events)) != (self._table.routes, self._table.events):
            self._table = Table(secrets.token_hex(8), routes, events)
        async with self._ticked:
            self._ticked.notify_all()

    def _started(self, ticket: str, name: str) -> bool:
        """Give a starting `serve` this model's outcome, if it has one."""
        journal = self._memory.journal
        if not (fleet := self._fleets.get(name)):
            journal.finish([ticket], f"{name} was deleted, and stays so until it is applied again", "done")
            return True
        model, record = fleet.model, fleet.model.record
        group = fleet.observe().group(record.serving)
        if not record.serving and record.deleting is not None:
            journal.finish([ticket], record.revisions[-1].rejected or f"{name} was deleted", "refused")
        elif record.serving and group.ready and not group.starting:
            context = model.revision(record.serving).max_context
            journal.finish(
                [ticket], f"{name}: revision {record.serving} is serving, with a context of {context}", "done"
            )
        elif group.problem and not group.starting and not record.transition:
            journal.finish([ticket], group.problem, "refused")
        else:
            return False
        return True

    def _forget(self, name: str) -> None:
        memory = self._memory
        memory.awaited = [e for e in memory.awaited if e[1] != name or not self._started(*e)]
        self._fleets.pop(name).close()
        del memory.running[name]
        record = memory.state.models.pop(name)
        memory.journal.finish(record.deleting or [], f"{name} is deleted", "done")

    def _run_probe(self, fleet: Fleet) -> None:
        model, run = fleet.model, fleet.router.run
        probe = model.probe()
        usable = probe and run.address and fleet.observe().group(probe.revision).ready
        wanted = (probe, run.address) if usable else None
        key, task = self._probes.get(model.name, (None, None))
        if task and (key != wanted or task.done()):
            task.cancel()
            del self._probes[model.name]
        if probe and wanted and model.name not in self._probes:
            self._probes[model.name] = wanted, asyncio.create_task(self._score(fleet, probe))

    async def _score(self, fleet: Fleet, probe: Probe) -> None:
        client, run = RouterClient(), fleet.router.run
        loss: float | str
        try:
            client.connect(run.address or "", run.key)
            async with asyncio.timeout(_PROBE_SECONDS):
                loss = await loss_per_byte(client, fleet.model.revision(probe.revision), probe.text)
        except (SetupError, RequestError) as error:
            if getattr(error, "retry_after", None):  # a full queue says nothing of the revision
                await asyncio.sleep(0.5)
                return
            loss = str(error)
        except TimeoutError:
            loss = f"it took over {_PROBE_SECONDS:g} s"
        finally:
            client.close()
        with suppress(RayError, TimeoutError):  # a new router's counts do not hold the probe
            await fleet.router.refresh(_POLL_SECONDS)  # or the first step would take the probe for traffic
        fleet.model.scored(probe, loss)
        self._wake.set()

    def _request_capacity(self) -> None:
        bundles = [bundle for fleet in self._fleets.values() for bundle in fleet.capacity()]
        if bundles != self._capacity:
            nodes.request_capacity(bundles)
            self._capacity = bundles
