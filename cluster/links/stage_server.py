"""A stage's serving loop: take steps from the link before, run them, and pass them on."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from shardline.cluster.links.loop import Loop
from shardline.cluster.links.sockets import Link, Listener
from shardline.cluster.links.watchdog import Watchdog
from shardline.cluster.links.wire import Attach, Attached, Broken, Idle, Result, Work, decode, encode
from shardline.kernels.backend import Pending
from shardline.kernels.batch import Floats
from shardline.workers.step import StageOutput, Step

T = TypeVar("T")
log = logging.getLogger(__name__)

_MOST_PENDING = 2
_DEVICE_POLL_SECONDS = 50e-6


class Runs(Protocol):
    def submit(self, step: Step, hidden: Floats | None) -> Pending[StageOutput]: ...


class StageServer:
    """Serves a stage at `address`, on its own thread, for the stage's whole life.

    The router that attached last names its successor.
    """

    def __init__(self, stage: Runs, host: str, key: bytes) -> None:
        self._stage = stage
        self._key = key
        self._router = b""
        self._successor: Link | None = None
        self._pipeline: bytes | None = None
        self._epoch = 0
        self._pending: deque[tuple[Work, Pending[StageOutput]]] = deque()
        self._watchdog = Watchdog()
        self._loop = Loop("stage loop", self._turn)
        self._listener = Listener(self._loop.context, host, key)
        self.address = self._listener.address
        self._loop.watch(self._listener.socket, self._receive)
        self._loop.start()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run a function on the stage's thread, between steps."""
        return self._loop.call(function)

    def close(self) -> None:
        self._watchdog.close()
        self._loop.close()

    def _receive(self) -> None:
        peer, data = self._listener.socket.recv_multipart()
        message = decode(data)
        if isinstance(message, Attach):
            self._attach(peer, message)
        elif isinstance(message, Idle):
            if not self._pending:
                self._listener.send(peer, data)
        elif message.pipeline == self._pipeline:
            self._epoch = message.step.epoch
            try:
                with self._watchdog:
                    self._pending.append((message, self._stage.submit(message.step, message.hidden)))
            except Exception as error:
                self._report(error)

    def _turn(self) -> float | None:
        while self._pending and (len(self._pending) == _MOST_PENDING or self._pending[0][1].ready()):
            self._pass_on(*self._pending.popleft())
        if not self._pending:
            return None
        # Blocking on the device would leave the next step unlaunched, so watch both it and the socket.
        time.sleep(_DEVICE_POLL_SECONDS)
        return 0

    def _pass_on(self, work: Work, pending: Pending[StageOutput]) -> None:
        try:
            with self._watchdog:
                output = pending.result()
        except Exception as error:
            if work.pipeline == self._pipeline:
                self._report(error)
            return
        if work.pipeline != self._pipeline:
            return
        reports = (*work.reports, output.report)
        if self._successor:
            self._successor.send(encode(Work(work.pipeline, work.step, reports, output.hidden)))
        else:
            self._listener.send(self._router, encode(Result(reports, output.samples)))

    def _attach(self, router: bytes, order: Attach) -> None:
        self._detach()
        self._router, self._pipeline = router, order.pipeline
        if order.successor:
            self._successor = Link(self._loop.context, order.successor, self._key)
            self._loop.watch(self._successor.alarm, self._lose_successor)
        self._listener.send(router, encode(Attached(self._epoch)))

    def _detach(self) -> None:
        self._pipeline = None
        if self._successor:
            self._loop.unwatch(self._successor.alarm)
            self._successor.close()
            self._successor = None

    def _lose_successor(self) -> None:
        self._break(Broken("the stage before it cannot reach it", successor=True))

    def _report(self, error: Exception) -> None:
        log.error("a step failed", exc_info=error)
        self._break(Broken(f"a step failed: {type(error).__name__}: {error}"))

    def _break(self, message: Broken) -> None:
        self._detach()
        self._listener.send(self._router, encode(message))
