"""The router's end of one replica's links: steps go to the first stage, and results come from the last."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from shardline.cluster.links.loop import Loop
from shardline.cluster.links.sockets import Link
from shardline.cluster.links.wire import Attach, Attached, Broken, Idle, Result, Work, decode, encode
from shardline.workers.step import StageInfo, Step

# Nothing tells a long step from one that spins for ever, so this is far above any real step.
STUCK_SECONDS = 300.0


@dataclass(frozen=True)
class StageAddress:
    address: str
    info: StageInfo


class LinkError(Exception):
    """A stage died, froze, was cut off or failed a step."""

    def __init__(self, stage: int, reason: str) -> None:
        super().__init__(stage, reason)
        self.stage = stage
        self.reason = reason

    def __str__(self) -> str:
        return f"stage {self.stage}: {self.reason}"


class Pipeline:
    """Lives for one epoch. It calls `linked(epoch)` once every stage is ready, and `failed` at most once."""

    def __init__(
        self,
        loop: Loop,
        addresses: Sequence[str],
        key: bytes,
        linked: Callable[[int], None],
        finished: Callable[[Result], None],
        failed: Callable[[LinkError], None],
    ) -> None:
        self._loop = loop
        self._linked, self._finished, self._failed = linked, finished, failed
        self._name = secrets.token_bytes(8)
        self._epochs: list[int] = []
        self._in_flight = 0
        self._heard = 0.0  # when the wait for the next result began
        self._busy: set[int] | None = None  # once asked, the stages that have not said that they are idle
        self._links = [Link(loop.context, address, key) for address in addresses]
        for stage, (link, successor) in enumerate(zip(self._links, [*addresses[1:], None], strict=True)):
            loop.watch(link.socket, partial(self._receive, stage))
            loop.watch(link.alarm, partial(self._fail, stage, "it stopped answering"))
            link.send(encode(Attach(self._name, successor)))

    def send(self, step: Step) -> None:
        self._links[0].send(encode(Work(self._name, step)))
        if not self._in_flight:
            self._heard = time.monotonic()
        self._in_flight += 1

    def check(self) -> None:
        """Call now and then: it fails a stage whose process lives but whose step never ends."""
        waited = time.monotonic() - self._heard if self._in_flight else 0
        if waited > STUCK_SECONDS and self._busy is not None:
            self._fail(min(self._busy, default=0), f"a step has not ended in {waited:.0f} s")
        elif waited > STUCK_SECONDS * 0.9 and self._busy is None:
            self._busy = set(range(len(self._links)))
            for link in self._links:
                link.send(encode(Idle()))

    def close(self) -> None:
        while self._links:
            link = self._links.pop()
            self._loop.unwatch(link.socket)
            self._loop.unwatch(link.alarm)
            link.close()

    def _receive(self, stage: int) -> None:
        match message := decode(self._links[stage].socket.recv()):
            case Result():
                self._in_flight -= 1
                self._heard, self._busy = time.monotonic(), None
                self._finished(message)
            case Idle() if self._busy:
                self._busy.discard(stage)
            case Attached(epoch):
                self._epochs.append(epoch)
                if len(self._epochs) == len(self._links):
                    self._linked(max(self._epochs) + 1)
            case Broken(reason, successor):
                self._fail(stage + successor, reason)

    def _fail(self, stage: int, reason: str) -> None:
        self.close()
        self._failed(LinkError(stage, reason))
