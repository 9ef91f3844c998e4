"""One model's requests from arrival to end: queued, placed on a replica, moved if it fails, counted."""

import logging
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import count

from shardline.cluster.links.wire import Allow, Cancel, Note, Submit, Update
from shardline.cluster.routing.job import Job, check_request
from shardline.cluster.routing.placement import Load, place
from shardline.cluster.routing.scheduler import Scheduler
from shardline.cluster.routing.stats import ReplicaStats, RevisionStats, RouterStats
from shardline.cluster.tokens import Fault, Logprob, RequestError, Revision
from shardline.config.engine import SchedulingPolicy
from shardline.kernels.batch import Samples
from shardline.workers.step import StageInfo, StageReport

log = logging.getLogger(__name__)

MAX_WAITING = 512
FAIL_AT_STRIKES = 5
_RESUME_ROOM = 8  # times the queue's bound: after a failure, what was running has to queue too
_MASK_WAIT_SECONDS = (0.003, 0.05)  # a step waits half a step's time for grammar masks, within these bounds


@dataclass(eq=False)
class Gateway:
    """One connection's requests, and what it has yet to be told."""

    tickets: dict[int, "Ticket"] = field(default_factory=dict)
    update: Update = field(default_factory=lambda: Update([], [], []))
    next_tokens: float = 0.0  # when it may next be sent an update that has only tokens


@dataclass(eq=False)
class Replica:
    revision: Revision
    context: int
    scheduler: Scheduler
    load: Load
    draining: bool = False
    unmasked: set[Job] = field(default_factory=set)  # guided jobs that the last step gave a token
    masks_due: float = 0.0


@dataclass(eq=False)
class Ticket:
    gateway: Gateway
    order: Submit
    arrival: int
    job: Job | None = None  # made once some replica has said what the model's limits are
    replica: Replica | None = None
    mask: bytes | None = None  # one that came before the job was made
    answered: bool = False


class Dispatcher:
    def __init__(self, max_waiting: int = MAX_WAITING, clock: Callable[[], float] = time.monotonic) -> None:
        self.replicas: dict[str, Replica] = {}
        self._max_waiting = max_waiting
        self._clock = clock
        self._stats: defaultdict[int, RevisionStats] = defaultdict(RevisionStats)
        self._held: dict[Ticket, None] = {}  # their revisions have no replica
        self._refusals: dict[int, RequestError] = {}
        self._tickets: dict[Job, Ticket] = {}
        self._arrivals = count()
        self._token_times: dict[Job, float] = {}
        self._earlier_times: list[float | None] = []  # of the jobs that this result gave a token
        self._now = self._last_end = clock()
        self._end_interval = 0.0

    def add_replica(
        self,
        name: str,
        revision: Revision,
        stages: Sequence[StageInfo],
        window: int,
        policy: SchedulingPolicy,
        epoch: int = 0,
    ) -> None:
        scheduler = Scheduler(stages, window, policy, self, self._stats[revision.number], epoch)
        context = min(revision.max_context, *(stage.limits.context for stage in stages))
        self.replicas[name] = Replica(revision, context, scheduler, Load(scheduler))
        self.expect(revision.number)
        self._place_held()
        self.rebalance()

    def remove_replica(self, name: str, failed: bool = False) -> None:
        if replica := self.replicas.pop(name, None):
            for job in replica.scheduler.abandon(failed):
                if job.strikes < FAIL_AT_STRIKES:
                    self._place(self._tickets[job])
                else:
                    message = f"stages failed {job.strikes} times running this request, lately with no other"
                    self.end(job, RequestError(Fault.INTERNAL, message))

    def drain(self, name: str) -> None:
        if replica := self.replicas.get(name):
            replica.draining = True
            self._place_again(replica, list(replica.scheduler.waiting))

    def rebalance(self) -> None:
        """Offer half of a replica's queue to the others, if one of them has none."""
        for replica in self.replicas.values():
            waiting = replica.scheduler.waiting
            if waiting and any(not r.scheduler.waiting for r in self._open(replica.revision.number)):
                self._place_again(replica, waiting[len(waiting) // 2 :])

    def refuse(self, revision: int, error: RequestError) -> None:
        self._refusals[revision] = error
        self._place_held()

    def expect(self, revision: int) -> None:
        self._refusals.pop(revision, None)

    def handle(self, gateway: Gateway, message: Submit | Allow | Cancel) -> None:
        if isinstance(message, Submit):
            self._submit(gateway, message)
        elif ticket := gateway.tickets.get(message.stream):
            if isinstance(message, Allow):
                self._allow(ticket, message.mask)
            else:
                self._withdraw(ticket)
                self._forget(ticket)

    def drop(self, gateway: Gateway) -> None:
        for stream in list(gateway.tickets):
            self.handle(gateway, Cancel(stream))

    def wait_for_masks(self, replica: Replica) -> float:
        """Seconds to hold the next step, so that guided rows stay in the batch."""
        left = replica.masks_due - self._clock() if replica.unmasked else 0
        if left <= 0:
            replica.unmasked.clear()
        return max(left, 0)

    def complete(self, replica: Replica, reports: Sequence[StageReport], samples: Samples | None) -> None:
        self._now, self._earlier_times = self._clock(), []
        unmasked = len(replica.unmasked)
        replica.scheduler.complete(reports, samples)
        stats = self._stats[replica.revision.number]
        stats.generated_tokens += len(self._earlier_times)
        for earlier, jobs in Counter(self._earlier_times).items():
            if earlier is not None:
                stats.count_gaps(self._now - earlier, jobs)
        if len(replica.unmasked) > unmasked:
            least, most = _MASK_WAIT_SECONDS
            replica.masks_due = self._now + min(max(reports[-1].seconds / 2, least), most)

    def token(self, job: Job, token: int, logprob: Logprob | None) -> None:
        ticket = self._tickets[job]
        update, stream = ticket.gateway.update, ticket.order.stream
        update.streams.append(stream)
        update.tokens.append(token)
        self._earlier_times.append(self._token_times.get(job))
        self._token_times[job] = self._now
        if logprob or not ticket.answered:
            self._note(ticket, Note(stream, logprob=logprob))
        if job.request.guided and ticket.replica:
            ticket.replica.unmasked.add(job)
            ticket.gateway.next_tokens = 0.0  # the next step waits for this token's mask

    def end(self, job: Job, error: RequestError | None = None) -> None:
        self._end(self._tickets[job], error)

    def stats(self) -> RouterStats:
        replicas = {name: _describe(replica) for name, replica in self.replicas.items()}
        revisions = deepcopy(self._stats)
        for ticket in self._held:
            revisions[ticket.order.revision].waiting += 1
        for replica in replicas.values():
            revisions[replica.revision].running += replica.running
            revisions[replica.revision].waiting += replica.waiting
        return RouterStats(replicas, dict(revisions))

    def _submit(self, gateway: Gateway, order: Submit) -> None:
        ticket = gateway.tickets[order.stream] = Ticket(gateway, order, next(self._arrivals))
        waiting = len(self._held) + sum(len(replica.scheduler.waiting) for replica in self.replicas.values())
        if waiting < self._max_waiting * (_RESUME_ROOM if order.resumed else 1):
            self._place(ticket)
            return
        self._stats[order.revision].rejected += 1
        wait = min(max(round(self._end_interval * waiting / 8), 1), 30)  # until an eighth of it has cleared
        message = f"the server is overloaded: {waiting} requests are already waiting"
        self._end(ticket, RequestError(Fault.RESOURCE_EXHAUSTED, message, retry_after=float(wait)))

    def _allow(self, ticket: Ticket, mask: bytes) -> None:
        if ticket.job is None:
            ticket.mask = mask
            return
        try:
            ticket.job.allow(mask)
        except RequestError as error:
            self._withdraw(ticket)
            self._end(ticket, error)
        if ticket.replica:
            ticket.replica.unmasked.discard(ticket.job)

    def _open(self, revision: int) -> list[Replica]:
        replicas = [replica for replica in self.replicas.values() if replica.revision.number == revision]
        return [replica for replica in replicas if not replica.draining] or replicas

    def _place(self, ticket: Ticket) -> None:
        ticket.replica = None
        replicas = self._open(ticket.order.revision)
        if not replicas:
            if refusal := self._refusals.get(ticket.order.revision):
                self._end(ticket, refusal)
            else:
                self._held[ticket] = None
            return
        try:
            job = self._job(ticket, replicas[0].revision.vocabulary, min(r.context for r in replicas))
        except RequestError as error:
            self._end(ticket, error)
            return
        if job.finish:
            self._end(ticket, None)
            return
        ticket.replica = replicas[place(job, [replica.load for replica in replicas])]
        ticket.replica.scheduler.add(job)

    def _job(self, ticket: Ticket, vocabulary: int, context: int) -> Job:
        if ticket.job is None:
            try:
                check_request(ticket.order.request, vocabulary, context)
                ticket.job = Job(ticket.order.request, vocabulary, context, ticket.arrival)
            except (TypeError, ValueError, struct.error) as error:
                raise RequestError(Fault.INVALID_ARGUMENT, f"the request is malformed: {error}") from None
            self._tickets[ticket.job] = ticket
            if ticket.mask is not None:
                ticket.job.allow(ticket.mask)
        elif ticket.job.end > context:
            if len(ticket.job.tokens) >= context:
                message = f"the model's context fell to {context} tokens when its stages were replaced"
                raise RequestError(Fault.RESOURCE_EXHAUSTED, message)
            ticket.job.end = context
        return ticket.job

    def _place_held(self) -> None:
        held, self._held = self._held, {}
        for ticket in sorted(held, key=lambda ticket: ticket.arrival):
            self._place(ticket)

    def _place_again(self, replica: Replica, jobs: list[Job]) -> None:
        for job in jobs:
            replica.scheduler.remove(job)
        for job in jobs:
            self._place(self._tickets[job])

    def _note(self, ticket: Ticket, note: Note) -> None:
        """A stream gets one note an update, and its first has what is known of the prompt."""
        notes, job = ticket.gateway.update.notes, ticket.job
        if job and not ticket.answered and not note.error:
            note = replace(note, cached_tokens=job.cached, prompt_logprobs=tuple(job.scores))
            ticket.answered = True
            if not ticket.order.resumed:
                stats = self._stats[ticket.order.revision]
                stats.prompt_tokens += len(job.request.prompt)
                stats.cached_tokens += job.cached
        if notes and notes[-1].stream == note.stream:
            note = replace(notes.pop(), finish=note.finish, error=note.error)
        notes.append(note)

    def _end(self, ticket: Ticket, error: RequestError | None) -> None:
        order, stats = ticket.order, self._stats[ticket.order.revision]
        if error:
            self._note(ticket, Note(order.stream, error=(error.fault.value, str(error), error.retry_after)))
            if error.fault in (Fault.INTERNAL, Fault.UNAVAILABLE):
                log.warning("request %r failed: %s", order.request.request_id, error)
                stats.errors += 1
                stats.requests += 1
        else:
            assert ticket.job
            self._note(ticket, Note(order.stream, finish=ticket.job.finish))
            stats.requests += 1
            self._end_interval += (min(self._now - self._last_end, 10) - self._end_interval) / 16
            self._last_end = self._now
        self._forget(ticket)

    def _withdraw(self, ticket: Ticket) -> None:
        if ticket.job and ticket.replica:
            ticket.replica.scheduler.remove(ticket.job)

    def _forget(self, ticket: Ticket) -> None:
        del ticket.gateway.tickets[ticket.order.stream]
        self._held.pop(ticket, None)
        if ticket.job:
            del self._tickets[ticket.job]
            self._token_times.pop(ticket.job, None)
            if ticket.replica:
                ticket.replica.unmasked.discard(ticket.job)


def _describe(replica: Replica) -> ReplicaStats:
    scheduler = replica.scheduler
    ledger = scheduler.cache.ledger
    return ReplicaStats(
        revision=replica.revision.number,
        ready=True,
        draining=replica.draining,
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        pages_held=ledger.pages_held,
        pages_cached=len(ledger.pages) - ledger.pages_held,
        kv_bytes_used=tuple(ledger.used),
        kv_bytes_total=tuple(stage.capacity for stage in ledger.stages),
    )
