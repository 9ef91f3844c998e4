"""How many replicas a model needs, judged by its queue."""

from shardline.config.rollout import Replicas

GROW_AFTER = 5.0  # seconds with a queue
SHRINK_AFTER = 120.0  # seconds in which one replica fewer would have had room to spare


class Scaler:
    """Moves one replica at a time, and starts its clocks again after each move."""

    def __init__(self) -> None:
        self._queued_since: float | None = None
        self._slack_since: float | None = None
        self._full = 1.0  # requests that a replica was running when a queue last formed

    def count(self, now: float, bounds: Replicas, count: int, ready: int, running: int, waiting: int) -> int:
        queued = 0 < count <= ready and waiting >= ready
        slack = not waiting and running <= self._full * (count - 1) / 2
        self._queued_since = _since(self._queued_since, queued, now)
        self._slack_since = _since(self._slack_since, slack, now)
        if queued:
            self._full = max(1.0, running / ready)
        if self._queued_since is not None and now - self._queued_since >= GROW_AFTER:
            self._queued_since, count = None, count + 1
        elif self._slack_since is not None and now - self._slack_since >= SHRINK_AFTER:
            self._slack_since, count = None, count - 1
        return min(max(count, bounds.min), bounds.max)


def _since(start: float | None, holds: bool, now: float) -> float | None:
    return (now if start is None else start) if holds else None
