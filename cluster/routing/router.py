"""One model's router: a thread that takes requests from gateways and drives every replica's stages."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import zmq

from shardline.cluster.links.loop import Loop
from shardline.cluster.links.pipeline import LinkError, Pipeline, StageAddress
from shardline.cluster.links.sockets import Listener
from shardline.cluster.links.wire import Result, Update, decode, encode
from shardline.cluster.routing.dispatch import MAX_WAITING, Dispatcher, Gateway
from shardline.cluster.routing.stats import RouterStats
from shardline.cluster.tokens import Fault, RequestError, Revision
from shardline.config.engine import SchedulingPolicy

# While there are requests: how often to look for vanished gateways, stuck steps and uneven queues.
_TICK_SECONDS = 1.0
# Tokens in mid-stream travel together if they come faster than this. Each message wakes a gateway and a
# client, which on a CPU takes a core from the kernels. First and last tokens never wait.
_TOKEN_SECONDS = 0.02
_MESSAGES_PER_TURN = 64


def _promise() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it under us
    return future


class Router:
    """Every method may be called from any thread.

    `on_failure(replica, stage, reason)` runs on the router's thread, once the replica has been removed and
    its requests moved to another or held. Its surviving stages can be added again as they are.
    """

    def __init__(
        self,
        host: str,
        key: bytes,
        on_failure: Callable[[str, int, str], None] = lambda *_: None,
        max_waiting: int = MAX_WAITING,
    ) -> None:
        self._on_failure = on_failure
        self._dispatcher = Dispatcher(max_waiting)
        self._pipelines: dict[str, Pipeline] = {}
        self._linking: dict[str, Future[None]] = {}
        self._drains: list[tuple[str, Future[None]]] = []
        self._gateways: dict[bytes, Gateway] = {}
        self._next_tick = 0.0
        self._loop = Loop("router", self._turn)
        self._listener = Listener(self._loop.context, host, key, watch=True)
        self.address = self._listener.address
        self._loop.watch(self._listener.socket, self._receive)
        self._loop.start()

    def add_replica(
        self,
        replica_id: str,
        revision: Revision,
        stages: Sequence[StageAddress],
        key: bytes,
        *,
        window: int,
        policy: SchedulingPolicy,
    ) -> Future[None]:
        """Link the stages and start to use them. The future raises LinkError if one does not answer."""
        added = _promise()

        def linked(epoch: int) -> None:
            infos = [stage.info for stage in stages]
            self._dispatcher.add_replica(replica_id, revision, infos, window, policy, epoch)
            self._linking.pop(replica_id).set_result(None)

        def link() -> None:
            self._remove(replica_id)
            addresses = [stage.address for stage in stages]
            finished, failed = partial(self._finished, replica_id), partial(self._failed, replica_id)
            self._pipelines[replica_id] = Pipeline(self._loop, addresses, key, linked, finished, failed)
            self._linking[replica_id] = added

        self._loop.call(link).result()
        return added

    def drain(self, replica_id: str) -> Future[None]:
        """Send new requests to the revision's other replicas. Done once this one has none, or is gone."""
        drained = _promise()

        def begin() -> None:
            self._dispatcher.drain(replica_id)
            self._drains.append((replica_id, drained))

        self._loop.call(begin).result()
        return drained

    def remove_replica(self, replica_id: str) -> None:
        """Its requests move to another replica, or are held until there is one."""
        self._loop.call(partial(self._remove, replica_id)).result()

    def refuse(self, revision: int, reason: str, fault: Fault = Fault.UNAVAILABLE) -> None:
        """No replica of this revision is coming: fail its requests, where they would be held."""
        self._loop.call(partial(self._dispatcher.refuse, revision, RequestError(fault, reason))).result()

    def expect(self, revision: int) -> None:
        """Undo `refuse`, as adding a replica does."""
        self._loop.call(partial(self._dispatcher.expect, revision)).result()

    def stats(self) -> RouterStats:
        return self._loop.call(self._dispatcher.stats).result()

    def close(self) -> None:
        self._loop.close()

    def _remove(self, replica_id: str, error: LinkError | None = None) -> None:
        if pipeline := self._pipelines.pop(replica_id, None):
            pipeline.close()
        if linking := self._linking.pop(replica_id, None):
            linking.set_exception(error or LinkError(0, "its replica was removed"))
        self._dispatcher.remove_replica(replica_id, failed=error is not None)

    def _failed(self, replica_id: str, error: LinkError) -> None:
        was_serving = replica_id in self._dispatcher.replicas
        self._remove(replica_id, error)
        if was_serving:
            self._on_failure(replica_id, error.stage, error.reason)

    def _finished(self, replica_id: str, result: Result) -> None:
        self._dispatcher.complete(self._dispatcher.replicas[replica_id], result.reports, result.samples)

    def _receive(self) -> None:
        with suppress(zmq.Again):
            for _ in range(_MESSAGES_PER_TURN):
                peer, data = self._listener.socket.recv_multipart(zmq.NOBLOCK)
                gateway = self._gateways.get(peer) or self._gateways.setdefault(peer, Gateway())
                messages = decode(data)
                for message in messages:
                    self._dispatcher.handle(gateway, decode(message))
                if not messages:
                    self._tell(peer, gateway)

    def _turn(self) -> float | None:
        dispatcher, now = self._dispatcher, time.monotonic()
        if tick := now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            for pipeline in list(self._pipelines.values()):
                pipeline.check()
            dispatcher.rebalance()
        sleep = _TICK_SECONDS
        for name, replica in dispatcher.replicas.items():
            if wait := dispatcher.wait_for_masks(replica):
                sleep = min(sleep, wait)
                continue
            while step := replica.scheduler.next_step():
                self._pipelines[name].send(step)
        for peer, gateway in list(self._gateways.items()):
            if gateway.update.streams and not gateway.update.notes and now < gateway.next_tokens:
                sleep = min(sleep, gateway.next_tokens - now + _TOKEN_SECONDS / 2)  # or the next step ends
            elif gateway.update.streams or gateway.update.notes or (tick and gateway.tickets):
                sleep = sleep if self._tell(peer, gateway) else 0
            if not gateway.tickets:
                self._gateways.pop(peer, None)
        for name, drained in list(self._drains):
            if name not in dispatcher.replicas or not dispatcher.replicas[name].load.jobs:
                self._drains.remove((name, drained))
                drained.set_result(None)
        return sleep if self._gateways or sleep < _TICK_SECONDS else None

    def _tell(self, peer: bytes, gateway: Gateway) -> bool:
        """Send the gateway its update. If it has gone, drop its requests."""
        update, gateway.update = gateway.update, Update([], [], [])
        gateway.next_tokens = time.monotonic() + _TOKEN_SECONDS
        if not (present := self._listener.send(peer, encode(update))):
            self._dispatcher.drop(gateway)
        return present
