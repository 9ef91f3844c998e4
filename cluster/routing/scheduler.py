"""One replica's scheduler: which tokens each step computes. Pure logic, with no clock and no sockets."""

from bisect import insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from shardline.cluster.routing.batching import BatchBuilder, Output, ints
from shardline.cluster.routing.budget import Pace, context_cap, order, row_budget
from shardline.cluster.routing.cache import PageCache, pages_for
from shardline.cluster.routing.job import Job
from shardline.cluster.routing.stats import RevisionStats
from shardline.cluster.tokens import Fault, Logprob, RequestError
from shardline.config.engine import SchedulingPolicy
from shardline.kernels.batch import PAGE_TOKENS, Batch, Samples
from shardline.workers.step import StageInfo, StageReport, Step

ISOLATE_AT_STRIKES = 2
_SHORT_SHARE = 0.75  # of the prompt budget goes first to prompts that end within it
_SHORT_TOKENS = 256  # a request this short may be admitted before an older one that does not fit,
_MOST_OVERTAKES = 32  # this many times, so that the older one is not starved
_AGE_PER_STEP = 2  # pages, plus one for each page's worth of tokens
_AGE_WHEN_EMPTY = 8
_ARRIVAL = attrgetter("arrival")


class Sink(Protocol):
    """Told what becomes of jobs. A job that ends has already left the scheduler."""

    def token(self, job: Job, token: int, logprob: Logprob | None) -> None: ...

    def end(self, job: Job, error: RequestError | None = None) -> None: ...


@dataclass(frozen=True)
class _Flight:
    jobs: list[Job]
    outputs: list[Output]
    prompt_tokens: int
    cleared: list[Job]  # jobs that it takes past the place where a stage failed


class Scheduler:
    """Call `next_step` until it returns None, and `complete` for each step in the order they were made."""

    def __init__(
        self,
        stages: Sequence[StageInfo],
        window: int,
        policy: SchedulingPolicy,
        sink: Sink,
        stats: RevisionStats,
        epoch: int = 0,
    ) -> None:
        self.cache = PageCache(stages, window)
        self.epoch = epoch
        self.waiting: list[Job] = []  # oldest first
        self.running: dict[Job, None] = {}  # in the order they were admitted
        self.flights: deque[_Flight] = deque()
        self._stages = len(stages)
        self._most_tokens = min(stage.limits.tokens for stage in stages)
        self._most_outputs = min(self._most_tokens, *(stage.limits.outputs for stage in stages))
        self._completion_first = policy == "completion-first"
        self._sink = sink
        self._stats = stats
        self._pace = Pace()
        self._index = 0
        self._cursor = 0
        self._overtakes = 0
        self._preempted: set[Job] = set()  # not admitted again until some job has left
        self._suspects: list[Job] = []
        self._unreported = False  # some ageing may be under way that no step has waited for

    def add(self, job: Job) -> None:
        insort(self.waiting, job, key=_ARRIVAL)

    def remove(self, job: Job) -> None:
        """Whatever it still has in flight is ignored."""
        if job in self.running:
            del self.running[job]
            self.cache.drop(job)
            self._preempted.clear()
        else:
            self.waiting.remove(job)
            self._preempted.discard(job)

    def abandon(self, failed: bool) -> list[Job]:
        """Give up every job, rewound. If a stage failed, those in flight are under suspicion."""
        if failed:
            for job in {job for flight in self.flights for job in flight.jobs if job in self.running}:
                job.strikes += 1
                job.struck_at = max(job.struck_at, job.computed)
            self._stats.recoveries += len(self.running)
        jobs = sorted([*self.running, *self.waiting], key=_ARRIVAL)
        for job in jobs:
            job.rewind()
        self.running, self.waiting = {}, []
        return jobs

    def next_step(self) -> Step | None:
        # A lone stage has a second step queued, so that it never waits for the router.
        while len(self.flights) < max(self._stages, 2):
            self._admit()
            if (chosen := self._choose()) is None:
                return None
            decodes, prompts, decoding = chosen
            builder = BatchBuilder(self._index)
            starved = not self._add_decodes(builder, decodes)
            if not starved and prompts:
                self._add_prompts(builder, prompts, decoding)
                starved = not builder.jobs
            if builder.jobs:
                return self._launch(builder, len(builder.tokens) - len(decodes))
            if self.flights or (self.running and not starved and not self.cache.due):
                return None
            if self.cache.due or self._unreported or (not starved and self.cache.ledger.released):
                return self._launch(builder, 0)
            if not starved:
                return None
            self._preempt()
        return None

    def complete(self, reports: Sequence[StageReport], samples: Samples | None) -> None:
        flight = self.flights.popleft()
        for stage, report in enumerate(reports):
            for saving in report.savings:
                self.cache.ledger.credit(stage, saving)
        self._pace.measure(flight.prompt_tokens, sum(report.seconds for report in reports))
        for job in flight.cleared:
            job.strikes = 0
        if flight.outputs:
            assert samples
            self._take_samples(flight.outputs, samples)

    def _admit(self) -> None:
        most = self._most_outputs * self._stages
        if not self.waiting or len(self.running) >= most:
            return
        recent, aged = self.cache.expected_growth(self.running)
        blocked = 0  # jobs at the front that stay
        while blocked < min(len(self.waiting), 8) and len(self.running) < most:
            job = self.waiting[blocked]
            may_pass = len(job.tokens) <= _SHORT_TOKENS and self._overtakes < _MOST_OVERTAKES
            if (blocked and not may_pass) or not self._has_room(job, (recent, aged)):
                blocked += 1
                continue
            del self.waiting[blocked]
            self._overtakes = self._overtakes + 1 if blocked else 0
            if self._cannot_fit(job):
                self._sink.end(job, self._outgrown(job))
                continue
            self.running[job] = None
            self.cache.follow(job)
            if job.strikes >= ISOLATE_AT_STRIKES:
                self._suspects.append(job)
            more_recent, more_aged = self.cache.expected_growth([job])
            recent, aged = recent + more_recent, aged + more_aged

    def _has_room(self, job: Job, promised: tuple[int, int]) -> bool:
        if not self.running or self._cannot_fit(job):
            return True  # waiting would not help
        return job not in self._preempted and self.cache.admits(job, promised)

    def _cannot_fit(self, job: Job) -> bool:
        ledger = self.cache.ledger
        fixed = (stage.capacity // stage.page_bytes for stage in ledger.stages if not stage.ages)
        return pages_for(job.goal) > min([ledger.max_pages, *fixed])

    def _outgrown(self, job: Job) -> RequestError:
        return RequestError(
            Fault.RESOURCE_EXHAUSTED,
            f"the request's {len(job.tokens)} tokens do not fit in the KV pool, even alone: "
            "shorten it, or serve with more kv memory or a smaller kv tier",
        )

    def _choose(self) -> tuple[list[Job], list[Job], bool] | None:
        """This step's decodes, the prompts that could run, and whether any job is decoding. None to wait."""
        jobs = self._suspect() or self.running
        if jobs is not self.running and self.flights:
            return None
        decodes: list[Job] = []
        prompts: list[Job] = []
        sampling = 0
        for job in jobs:
            if not job.sampling:
                if len(job.tokens) - job.computed > PAGE_TOKENS:
                    self.cache.follow(job)
                if job.computed < job.goal:
                    (decodes if job.computed + 1 == len(job.tokens) else prompts).append(job)
            elif len(job.tokens) + 1 < job.end:
                if self._stages > 1:
                    sampling += 1
                elif job.looks_ahead:
                    decodes.append(job)
                else:
                    return None  # a second batch would cost a second read of the weights
        share = min(-(-(len(decodes) + sampling) // self._stages), self._most_outputs)
        if len(decodes) > share:
            decodes = sorted(decodes, key=attrgetter("last_step"))[:share]
        return decodes, prompts, bool(decodes or sampling)

    def _suspect(self) -> list[Job]:
        """A job that must run alone until it has got past the place where stages kept failing."""
        if self._suspects:
            self._suspects = [job for job in self._suspects if job.strikes and job in self.running]
        return [job for job in self._suspects if job.sampling or job.computed < job.goal][:1]

    def _add_decodes(self, builder: BatchBuilder, decodes: list[Job]) -> bool:
        """Add all of them, or none if their pages do not fit."""
        growing = [job for job in decodes if not job.computed % PAGE_TOKENS]
        if growing and len(growing) > self.cache.ledger.possible_pages():
            return False
        for job in growing:
            self.cache.grow(job, job.computed + 1)
        for job in decodes:
            builder.add_decode(job)
        return True

    def _add_prompts(self, builder: BatchBuilder, prompts: list[Job], decoding: bool) -> None:
        leads = self._leaders(prompts)
        decode_rows = len(builder.jobs)
        left = budget = min(self._pace.budget(decoding), self._most_tokens - decode_rows)
        rows = order(leads, self._cursor)
        if self._completion_first:
            rows = _short_first(rows, prompts, int(budget * _SHORT_SHARE))
        for served, row in enumerate(rows):
            outputs = self._most_outputs - max(len(builder.outputs), len(builder.jobs))
            if not left or not outputs:
                return
            job = prompts[row]
            first = self._completion_first
            cap = context_cap(
                job.computed, len(rows), budget + decode_rows, decode_rows > 0, job.cached > 0, first
            )
            share = row_budget(left, len(rows) - served, first)
            count = min(job.goal - job.computed, share, cap or share, self.cache.room(job))
            if job.scored < job.to_score:
                count = min(count, job.scored - job.computed + outputs)
            if count > 0:
                self.cache.grow(job, job.computed + count)
                builder.add_prompt(job, count)
                left -= count
                self._cursor = 0 if first else row + (job.computed < job.goal)  # one that is done drops out

    def _leaders(self, prompts: list[Job]) -> list[bool]:
        """Which prompts should run. Of those about to compute the same page, one does and the rest wait."""
        full = [job for job in prompts if (job.shared + 1) * PAGE_TOKENS <= job.goal]
        writers = {job.next_place(): job for job in reversed(full)}
        writers |= {job.next_place(): job for job in full if len(job.pages) > job.shared}
        followers = {
            job
            for job in full
            if len(job.pages) == job.shared < job.reusable_pages and writers[job.next_place()] is not job
        }
        return [job not in followers for job in prompts]

    def _preempt(self) -> None:
        job, _ = self.running.popitem()
        self.cache.drop(job)
        if self.running:
            self._stats.preemptions += 1
            self.add(job)
            self._preempted.add(job)
        else:
            self._sink.end(job, self._outgrown(job))

    def _launch(self, builder: BatchBuilder, prompt_tokens: int) -> Step:
        ledger, count = self.cache.ledger, len(builder.tokens)
        batch: Batch | None = builder.build() if count else None
        age = self.cache.take_due(
            _AGE_PER_STEP + count // PAGE_TOKENS if batch else _AGE_WHEN_EMPTY, self._index
        )
        step = Step(self.epoch, self._index, ints(ledger.released), ints(age), ints(ledger.allocated), batch)
        ledger.released, ledger.allocated = [], []
        self._unreported = batch is not None and (self._unreported or bool(age))
        self._index += 1
        self._stats.computed_tokens += count
        cleared = [job for job in builder.jobs if job.strikes and job.computed >= job.struck_at]
        self.flights.append(_Flight(builder.jobs, builder.outputs, prompt_tokens, cleared))
        self.cache.advance(builder.jobs)
        return step

    def _take_samples(self, outputs: list[Output], samples: Samples) -> None:
        for row, ((job, position), token) in enumerate(zip(outputs, samples.tokens.tolist(), strict=True)):
            if job not in self.running:
                continue
            request = job.request
            if position < job.to_score:
                job.scores.append(_logprob(samples, row, request.prompt_logprobs))
                if len(job.scores) == job.to_score and len(job.tokens) >= job.end:
                    job.finish = "length"
            elif 0 <= token < job.vocabulary:
                job.append(token)
                wanted = request.logprobs
                self._sink.token(job, token, None if wanted is None else _logprob(samples, row, wanted))
            else:
                self.remove(job)
                self._sink.end(job, RequestError(Fault.INTERNAL, "the model gave no token to choose from"))
            if job.finish:
                self.remove(job)
                self._sink.end(job)


def _short_first(rows: list[int], prompts: list[Job], tokens: int) -> list[int]:
    """Move to the front the oldest rows that can all be finished within this many tokens."""
    short, long = [], []
    for row in rows:
        left = prompts[row].goal - prompts[row].computed
        if left <= tokens:
            tokens -= left
            short.append(row)
        else:
            long.append(row)
    return short + long


def _logprob(samples: Samples, row: int, count: int | None) -> Logprob:
    top = zip(samples.top_ids[row, :count].tolist(), samples.top_logprobs[row, :count].tolist(), strict=True)
    return Logprob(float(samples.logprobs[row]), tuple(top))
