"""The process of one model's router. Every call may be repeated, as a restarted controller will."""

import asyncio
import os
from collections.abc import Mapping, Sequence

from shardline.cluster.links.pipeline import LinkError, StageAddress
from shardline.cluster.routing.router import Router
from shardline.cluster.routing.stats import RouterStats
from shardline.cluster.tokens import Revision
from shardline.config.engine import SchedulingPolicy

Failure = tuple[int, str]  # the stage, and what became of it


class RouterActor:
    async def __init__(self, host: str, key: bytes) -> None:  # type: ignore[misc]  # run on the actor's loop
        loop = asyncio.get_running_loop()

        def failed(replica: str, stage: int, reason: str) -> None:
            loop.call_soon_threadsafe(self._fail, replica, stage, reason)

        self._router = Router(host, key, failed)
        self._failures: dict[str, asyncio.Future[Failure]] = {}
        self._refusals: Mapping[int, str] = {}

    async def identity(self) -> tuple[str, int]:
        return self._router.address, os.getpid()

    async def link(
        self,
        replica: str,
        revision: Revision,
        stages: Sequence[StageAddress],
        key: bytes,
        window: int,
        policy: SchedulingPolicy,
    ) -> Failure | None:
        """Start to use a replica, unless it is in use."""
        linked = self._router.stats().replicas.get(replica)
        if linked and not linked.draining and not self._failures[replica].done():
            return None
        self._failures[replica] = asyncio.Future()
        try:
            added = self._router.add_replica(replica, revision, stages, key, window=window, policy=policy)
            await asyncio.wrap_future(added)
        except LinkError as error:
            return error.stage, error.reason
        return None

    async def failure(self, replica: str) -> Failure:
        """Wait until a linked replica fails."""
        return await asyncio.shield(self._failures[replica])

    async def remove(self, replica: str) -> None:
        self._router.remove_replica(replica)
        self._fail(replica, 0, "its replica was removed")
        self._failures.pop(replica, None)

    async def sync(self, refusals: Mapping[int, str], draining: Sequence[str]) -> RouterStats:
        """Take the revisions that have no replica coming, and the replicas that get no new requests."""
        for revision in self._refusals.keys() - refusals.keys():
            self._router.expect(revision)
        for revision, reason in refusals.items() - self._refusals.items():
            self._router.refuse(revision, reason)
        self._refusals = refusals
        stats = self._router.stats()
        for replica in draining:
            if replica in stats.replicas and not stats.replicas[replica].draining:
                self._router.drain(replica)
        return stats

    def _fail(self, replica: str, stage: int, reason: str) -> None:
        if (failure := self._failures.get(replica)) and not failure.done():
            failure.set_result((stage, reason))
