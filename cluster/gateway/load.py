"""How much a gateway has under way: whether it takes more, and how often each stream may send."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardline.cluster.gateway import limits
from shardline.cluster.tokens import Fault, RequestError

# A chunk costs its sender and its reader far more than a token does. A crowded gateway shares this rate among
# its streams, so that tokens travel several to a chunk and the cores stay free for scheduling.
_CHUNKS_PER_SECOND = 6400
_CROWD = 64
_LONGEST_PAUSE = 0.05


def shutting_down() -> RequestError:
    return RequestError(Fault.UNAVAILABLE, "this gateway is shutting down", retry_after=1.0)


class Load:
    def __init__(self) -> None:
        self.draining = False
        self.open_choices = 0
        self.pause = 0.0  # seconds for a stream to wait after each chunk

    @contextmanager
    def admitted(self, choices: int, draining_too: bool = False) -> Iterator[None]:
        if self.draining and not draining_too:
            raise shutting_down()
        if self.open_choices + choices > limits.OPEN_CHOICES:
            message = f"this gateway is at its limit of {limits.OPEN_CHOICES} open choices"
            raise RequestError(Fault.RESOURCE_EXHAUSTED, message, retry_after=1.0)
        self._add(choices)
        try:
            yield
        finally:
            self._add(-choices)

    def _add(self, choices: int) -> None:
        self.open_choices = count = self.open_choices + choices
        self.pause = min(count / _CHUNKS_PER_SECOND, _LONGEST_PAUSE) if count > _CROWD else 0.0
