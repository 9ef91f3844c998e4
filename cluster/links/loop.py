"""A thread that owns some sockets, sleeps until one is readable, and runs calls from other threads."""

import logging
import math
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import zmq

T = TypeVar("T")
log = logging.getLogger(__name__)


class Loop:
    """`turn` runs after each round of messages, and returns the most seconds to sleep, or None for no limit.

    If anything raises, the sockets close, so that peers see a death and not a hang.
    """

    def __init__(self, name: str, turn: Callable[[], float | None]) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        self._turn = turn
        self._poller = zmq.Poller()
        self._handlers: dict[Any, Callable[[], None]] = {}
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._open = True
        self._bell, self._clapper = socket.socketpair()
        self.watch(self._bell.fileno(), self._run_calls)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def watch(self, source: Any, handler: Callable[[], None]) -> None:
        self._handlers[source] = handler
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: Any) -> None:
        del self._handlers[source]
        self._poller.unregister(source)

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run a function on the loop's thread."""
        future: Future[T] = Future()
        with self._lock:
            if not self._open:
                raise RuntimeError(f"the {self._thread.name} has stopped")
            self._calls.append((function, future))
            self._clapper.send(b"\0")
        return future

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._open = False
            self._clapper.send(b"\0")
        self._thread.join()

    def _run_calls(self) -> None:
        for _ in self._bell.recv(4096):
            if self._calls:
                function, future = self._calls.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except Exception as error:
                        future.set_exception(error)

    def _run(self) -> None:
        try:
            while self._open:
                seconds = self._turn()
                for source, _ in self._poller.poll(None if seconds is None else math.ceil(seconds * 1000)):
                    if handler := self._handlers.get(source):
                        handler()
        except Exception:
            log.exception("the %s failed", self._thread.name)
        finally:
            self._bell.close()
            with self._lock:
                self._open = False
                self._clapper.close()
            self.context.destroy(linger=0)
            for _, future in self._calls:
                if future.set_running_or_notify_cancel():
                    future.set_exception(RuntimeError(f"the {self._thread.name} has stopped"))
