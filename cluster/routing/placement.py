"""Which replica gets a request: the one that can reuse most of it, unless its load costs more than that."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile

from shardline.cluster.routing.job import Job
from shardline.cluster.routing.scheduler import Scheduler
from shardline.kernels.batch import PAGE_TOKENS

# Costs are in prompt tokens.
_LIVE_JOB_COST = 64
_BACKLOG_WEIGHT = 0.5
_TIE_SHARE = 1 / 8  # of a prompt: a smaller saving, such as a chat template's opening, decides nothing


class Load:
    """What placement remembers of one replica."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.assigned = 0  # tokens it was ever given to compute
        # The load it has borne beyond the lightest replica's, since it last was the lightest. Once that
        # passes the cost of computing a hot prefix again, another replica gets a copy.
        self.strain = 0
        self._latest: deque[Job] = deque(maxlen=8)  # their prompts may not be in the tree yet

    @property
    def jobs(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def backlog(self) -> int:
        jobs = (*self.scheduler.running, *self.scheduler.waiting)
        return sum(min(job.fresh, max(len(job.tokens) - job.computed, 0)) for job in jobs)

    def fresh(self, job: Job) -> int:
        """How many of the job's tokens would have to be computed here."""
        pages = len(self.scheduler.cache.match(job))
        for other in self._latest:
            pending = other in self.scheduler.running or other in self.scheduler.waiting
            if pending and other.request.scope == job.request.scope:
                pairs = zip(job.reusable_contents(), other.reusable_contents(), strict=False)
                pages = max(pages, sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return len(job.tokens) - pages * PAGE_TOKENS

    def take(self, job: Job, fresh: int) -> None:
        job.fresh = fresh
        self.assigned += fresh
        self._latest.append(job)


def place(job: Job, loads: Sequence[Load]) -> int:
    """The index of the replica for this job."""
    if len(loads) == 1:
        return 0
    lightest = min(load.jobs for load in loads)
    fresh, costs = [load.fresh(job) for load in loads], []
    for load, tokens in zip(loads, fresh, strict=True):
        if load.jobs == lightest:
            load.strain = 0
        costs.append(tokens + _BACKLOG_WEIGHT * load.backlog() + _LIVE_JOB_COST * load.jobs + load.strain)
    tied = [i for i, cost in enumerate(costs) if cost <= min(costs) + _TIE_SHARE * len(job.tokens)]
    best = min(tied, key=lambda i: (loads[i].jobs, loads[i].assigned))
    loads[best].strain += _LIVE_JOB_COST * (loads[best].jobs - lightest)
    loads[best].take(job, fresh[best])
    return best
