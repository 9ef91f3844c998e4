"""A model as others see it: its route for gateways, and its entry in `status`."""

import asyncio
from dataclasses import asdict
from typing import Any

from shardline.cluster.control.fleet import Fleet
from shardline.cluster.control.planning import describe_stage
from shardline.cluster.control.supervision import Replica
from shardline.cluster.control.table import Route

_ANSWER_SECONDS = 0.4  # `status` waits no longer for a router or stage, and then uses its last report
_HISTORY = 20
_TOTALS = ("running", "waiting", "preemptions", "recoveries")


def route(fleet: Fleet) -> Route:
    model, seen, run = fleet.model, fleet.observe(), fleet.router.run
    shares = {number: share for number, share in model.shares().items() if share}
    # A revision between replicas gets no new requests while the other can take them.
    if answering := [number for number in model.shares() if seen.group(number).ready]:
        shares = shares if set(shares) <= set(answering) else {answering[0]: 1.0}
    elif all(seen.group(number).problem and not seen.group(number).starting for number in shares):
        shares = {}
    draining = {replica.revision for replica in fleet.replicas if replica.drain and replica.drain.listed}
    named = frozenset(model.shares().keys() | draining)
    numbers = named | model.wanted().keys() | {replica.revision for replica in fleet.replicas}
    return Route(
        router=(run.address, run.key) if run.address else None,
        revisions={number: model.revision(number).revision() for number in sorted(numbers)},
        named=named,
        shares=shares,
        ready=bool(answering and run.address),
        problem=seen.group(model.record.serving).problem or f"it is {_phase(fleet)}",
    )


async def status(fleet: Fleet) -> dict[str, Any]:
    usages = [keeper.refresh_usage(_ANSWER_SECONDS) for keeper in fleet.keepers.values()]
    await asyncio.gather(fleet.router.refresh(_ANSWER_SECONDS), *usages, return_exceptions=True)
    model, seen, routed = fleet.model, fleet.observe(), route(fleet)
    record, change = model.record, model.record.transition
    number = record.serving or len(record.revisions)
    current = model.revision(number)
    return {
        "name": model.name,
        "phase": _phase(fleet),
        "message": next((group.problem for group in seen.groups.values() if group.problem), None),
        "revision": number,
        "model": current.source.model,
        "pin": current.source.pin,
        "max_context": current.max_context,
        "kv_tier": current.rollout.kv.tier,
        "replicas_wanted": record.count,
        "rollout": change and {"revision": change.target, "phase": change.phase, "step": change.step},
        "traffic": {str(revision): round(share * 100, 3) for revision, share in routed.shares.items()},
        "router_pid": fleet.router.run.pid,
        **{key: sum(getattr(stats, key) for stats in seen.stats.values()) for key in _TOTALS},
        "counters": {
            str(revision): {key: value for key, value in asdict(stats).items() if key != "gaps"}
            for revision, stats in seen.stats.items()
        },
        "replicas": [_replica(fleet, replica) for replica in fleet.replicas],
        "history": [
            {"revision": r.number, "model": r.source.model, "pin": r.source.pin, "rejected": r.rejected}
            for r in record.revisions[-_HISTORY:]
        ],
    }


def _phase(fleet: Fleet) -> str:
    record = fleet.model.record
    group, change = fleet.observe().group(record.serving), record.transition
    if record.deleting is not None:
        return "deleting"
    if not record.serving:
        return "loading"
    if change and change.phase != "finishing":
        return "rolling back" if change.phase == "restoring" else "rolling out"
    if not group.ready or not fleet.router.run.address:
        return "unavailable" if group.problem and not group.starting else "recovering"
    return "ready" if group.ready >= record.count else "degraded" if group.problem else "scaling"


def _replica(fleet: Fleet, replica: Replica) -> dict[str, Any]:
    stats = fleet.router.stats.replicas.get(replica.id) if fleet.router.stats else None
    stages = []
    for stage in replica.stages:
        usage = fleet.keepers[replica.id].usage.get(stage.actor)
        modes = {mode: asdict(used) for mode, used in usage.modes.items()} if usage else {}
        used = usage.kv_bytes_used if usage else 0
        stages.append(
            describe_stage(stage.plan) | {"pid": stage.pid, "kv_bytes_used": used, "kv_modes": modes}
        )
    counts = {key: getattr(stats, key, 0) for key in ("running", "waiting", "pages_held", "pages_cached")}
    ready = replica.ready and stats is not None
    return {
        "revision": replica.revision,
        "ready": ready,
        "draining": bool(replica.drain),
        **counts,
        "stages": stages,
    }
