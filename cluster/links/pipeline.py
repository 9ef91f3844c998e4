"""The router's end of one replica's links: steps go to the first stage, and results come from the last."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from shardline.cluster.links.loop import Loop
from shardline.cluster.links.sockets import Link
from shardline.cluster.links.wire import Attach, Attached, Broken, Result, Work, decode, encode
from shardline.workers.step import StageInfo, Step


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
        self._links = [Link(loop.context, address, key) for address in addresses]
        for stage, (link, successor) in enumerate(zip(self._links, [*addresses[1:], None], strict=True)):
            loop.watch(link.socket, partial(self._receive, stage))
            loop.watch(link.alarm, partial(self._fail, stage, "it stopped answering"))
            link.send(encode(Attach(self._name, successor)))

    def send(self, step: Step) -> None:
        self._links[0].send(encode(Work(self._name, step)))

    def close(self) -> None:
        while self._links:
            link = self._links.pop()
            self._loop.unwatch(link.socket)
            self._loop.unwatch(link.alarm)
            link.close()

    def _receive(self, stage: int) -> None:
        match message := decode(self._links[stage].socket.recv()):
            case Result():
                self._finished(message)
            case Attached(epoch):
                self._epochs.append(epoch)
                if len(self._epochs) == len(self._links):
                    self._linked(max(self._epochs) + 1)
            case Broken(reason, successor):
                self._fail(stage + successor, reason)

    def _fail(self, stage: int, reason: str) -> None:
        self.close()
        self._failed(LinkError(stage, reason))
