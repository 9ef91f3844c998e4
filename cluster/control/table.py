"""What gateways are told of the served models, and how one picks a revision from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardline.cluster.tokens import Fault, RequestError, Revision

_GOLDEN = 0.6180339887498949


@dataclass(frozen=True)
class Route:
    router: tuple[str, bytes] | None = field(repr=False)  # its address and key
    revisions: Mapping[int, Revision]  # those that run or are about to
    named: frozenset[int]  # those that a session or a resumed stream may ask for
    shares: Mapping[int, float]  # of new requests
    ready: bool  # whether a new request would be answered now
    problem: str  # why there are no shares

    def choose(self, name: str, revision: int | None, turn: int) -> Revision:
        """Successive turns spread evenly over [0, 1), so a share holds over any run of requests."""
        if revision in self.named:
            return self.revisions[revision]
        if revision is not None:
            raise RequestError(Fault.NOT_FOUND, f"revision {revision} of {name} is not being served")
        if not self.shares:
            raise RequestError(Fault.UNAVAILABLE, f"{name} cannot answer: {self.problem}", retry_after=2.0)
        point = turn * _GOLDEN % 1
        for number, share in self.shares.items():
            if (point := point - share) < 0:
                return self.revisions[number]
        return self.revisions[number]


@dataclass(frozen=True)
class Table:
    version: str = ""
    routes: Mapping[str, Route] = field(default_factory=dict)
    events: tuple[tuple[float, str], ...] = ()  # the latest, each with its time
