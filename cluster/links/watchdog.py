"""Tells a blocked step from a long one, which heartbeats cannot: a long one keeps using processor time."""

import faulthandler
import logging
import os
import threading
import time

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_BLOCKED_TICKS = 8  # counted, not timed, so that a process that was suspended is not blamed


class Watchdog:
    """Ends the process if a thread inside `with watchdog:` stops running.

    A blocked stage cannot use its sockets to say so. Its death is seen at once, and it is replaced.
    """

    def __init__(self) -> None:
        self._clock: int | None = None  # the processor-time clock of the thread inside
        self._entries = 0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="stage watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._entries += 1
        self._clock = time.pthread_getcpuclockid(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._clock = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        before, still = None, 0
        while not self._closed.wait(_TICK_SECONDS):
            clock = self._clock
            now = None if clock is None else (self._entries, time.clock_gettime_ns(clock))
            before, still = now, still + 1 if now and now == before else 0
            if still == _BLOCKED_TICKS:
                log.critical("a step has been blocked for %g s, so the stage ends", still * _TICK_SECONDS)
                faulthandler.dump_traceback(2)
                os._exit(1)
