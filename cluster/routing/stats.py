"""What a router reports: the state of each replica, and running totals for each revision."""

from bisect import bisect_left
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate

_BUCKETS_PER_DOUBLING = 8
GAP_BOUNDS = tuple(1e-4 * 2 ** (i / _BUCKETS_PER_DOUBLING) for i in range(20 * _BUCKETS_PER_DOUBLING))


@dataclass(frozen=True)
class ReplicaStats:
    revision: int
    ready: bool  # a replica is listed only once its stages are linked
    draining: bool
    running: int
    waiting: int
    pages_held: int  # by live requests
    pages_cached: int  # kept only for their prefixes
    kv_bytes_used: tuple[int, ...]  # per stage
    kv_bytes_total: tuple[int, ...]


@dataclass
class RevisionStats:
    """`running` and `waiting` are as of now. The rest count up from the router's start."""

    running: int = 0
    waiting: int = 0  # those held for want of a replica too
    requests: int = 0  # that finished, or ended in one of `errors`
    errors: int = 0  # through no fault of the request or the load
    rejected: int = 0  # by a full queue
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that a prefix hit saved
    computed_tokens: int = 0  # every token run through the model, recomputation included
    generated_tokens: int = 0
    preemptions: int = 0
    recoveries: int = 0  # requests rewound because a stage failed
    gaps: list[int] = field(default_factory=lambda: [0] * len(GAP_BOUNDS))  # between tokens, by bound

    def count_gaps(self, seconds: float, count: int) -> None:
        self.gaps[bisect_left(GAP_BOUNDS, seconds, hi=len(GAP_BOUNDS) - 1)] += count

    def since(self, earlier: "RevisionStats") -> "RevisionStats":
        """What was counted after `earlier`, which must come from the same router."""
        names = {entry.name for entry in fields(self)} - {"running", "waiting", "gaps"}
        gaps = [now - before for now, before in zip(self.gaps, earlier.gaps, strict=True)]
        return replace(self, gaps=gaps, **{n: getattr(self, n) - getattr(earlier, n) for n in names})

    def gap_quantile(self, share: float) -> float | None:
        """Seconds between a stream's tokens, rounded up by at most 9%. None before there is any gap."""
        totals = list(accumulate(self.gaps))
        return GAP_BOUNDS[bisect_left(totals, share * totals[-1])] if totals[-1] else None


@dataclass(frozen=True)
class RouterStats:
    replicas: dict[str, ReplicaStats]
    revisions: dict[int, RevisionStats]
