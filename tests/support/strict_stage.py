"""A stage without a model that checks every rule a real one relies on, and a cluster of them without sockets.

Its pages hold token ids, and it samples a hash of whatever the page list says the context is. So a wrong,
lost or overwritten page changes the reply, and `expected_reply` says what the reply must be.
"""

import random
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from shardline.cluster.links.wire import Allow, Cancel, Submit, decode, encode
from shardline.cluster.routing.dispatch import Dispatcher, Gateway
from shardline.cluster.tokens import Revision, SamplingParams, TokenRequest
from shardline.config.engine import ModelSource
from shardline.kernels.backend import Done
from shardline.kernels.batch import PAGE_TOKENS, Limits, Samples
from shardline.workers.step import Saving, StageInfo, StageOutput, StageReport

VOCABULARY = 1000
CONTEXT = 16384
PAGE_BYTES = 1000
REVISION = Revision("test", 1, ModelSource("strict"), VOCABULARY, CONTEXT, "exact")
LIMITS = Limits(512, 64, CONTEXT)


def next_token(context):
    return zlib.crc32(np.array(context, np.int32).tobytes()) % VOCABULARY


def score(context, token):
    return -float((next_token(context) + token) % 97)


def expected_reply(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[len(request.prompt) :]


def prompt_of(length, seed=0):
    return tuple(np.random.default_rng(seed).integers(1, VOCABULARY, length).tolist())


def request_for(prompt, max_tokens=8, sampling=None, **options):
    return TokenRequest("test", tuple(prompt), max_tokens, sampling or SamplingParams(0, 0.0), **options)


class StrictStage:
    def __init__(self, pages=256, aged_bytes=None, first=True, last=True, limits=LIMITS, seed=0):
        ages = aged_bytes is not None
        ids = pages * (7 if ages else 1)
        self.info = StageInfo((0, 1), "cpu", limits, PAGE_BYTES, pages * PAGE_BYTES, ids, ages, 0)
        self.first, self.last, self.aged_bytes = first, last, aged_bytes
        self.token_seconds = 1e-3
        self.poison = None  # a token id that makes a step raise
        self.random = random.Random(seed)
        self.epoch = -1
        self.steps = []
        self.store = np.zeros((ids, PAGE_TOKENS), np.int32)

    def submit(self, step, hidden=None):
        assert step.epoch >= self.epoch
        if step.epoch > self.epoch:
            self.epoch, self.sampled = step.epoch, None
            self.charges, self.filled, self.aged, self.ageing = {}, {}, set(), []
        self.steps.append(step)
        for page in step.release.tolist():
            del self.charges[page], self.filled[page]
            self.aged.discard(page)
        for page in step.age.tolist():
            assert self.filled[page] == PAGE_TOKENS and page not in self.aged
            self.aged.add(page)
            if self.info.ages:
                size = self.random.randint(*self.aged_bytes)
                self.ageing.append((Saving(page, step.index, size), self.charges[page]))
        savings = []
        while self.ageing and (step.batch is None or self.random.random() < 0.6):
            saving, charge = self.ageing.pop(0)  # reported even if the page has been released since
            charge[0] = saving.charge
            savings.append(saving)
        for page in step.allocate.tolist():
            assert page not in self.charges and 0 <= page < self.info.max_pages
            self.charges[page], self.filled[page] = [PAGE_BYTES], 0
        assert self.used <= self.info.capacity
        samples = step.batch and self._run(step.batch)
        tokens = len(step.batch.tokens) if step.batch else 0
        report = StageReport(tokens * self.token_seconds, tuple(savings))
        return Done(StageOutput(report, samples=samples if self.last else None))

    @property
    def used(self):
        return sum(charge for (charge,) in self.charges.values())

    def _run(self, batch):
        limits, tokens = self.info.limits, batch.tokens.copy()
        assert 0 < len(tokens) <= limits.tokens
        assert max(len(batch.outputs), len(batch.positions)) <= limits.outputs
        assert (np.diff(batch.outputs) > 0).all()
        if (ahead := tokens < 0).any():
            assert self.first and self.last
            tokens[ahead] = self.sampled[-1 - tokens[ahead]]
        if self.poison is not None and self.poison in tokens:
            raise FloatingPointError("poisoned")
        filled_before, contexts = dict(self.filled), []
        for chunk, start in enumerate(batch.positions.tolist()):
            low, high = batch.offsets[chunk : chunk + 2].tolist()
            pages = batch.pages[batch.page_offsets[chunk] : batch.page_offsets[chunk + 1]].tolist()
            stop = start + high - low
            assert start < stop <= limits.context and len(pages) == -(-stop // PAGE_TOKENS)
            assert pages[0] not in self.aged
            assert all(filled_before[page] == PAGE_TOKENS for page in pages[: start // PAGE_TOKENS])
            for position, token in enumerate(tokens[low:high].tolist(), start):
                page = pages[position // PAGE_TOKENS]
                assert self.filled[page] == position % PAGE_TOKENS  # nothing is written twice
                self.store[page, self.filled[page]] = token
                self.filled[page] += 1
            context = self.store[pages].ravel()
            contexts += [context[: start + row - low + 1] for row in batch.outputs if low <= row < high]
        return self._sample(contexts, batch.sampling)

    def _sample(self, contexts, sampling):
        picks = [next_token(context) for context in contexts]
        for row, pick in enumerate(picks):
            if sampling.forced[row] >= 0:
                picks[row] = int(sampling.forced[row])
            elif sampling.mask_rows[row] >= 0:
                bits = np.unpackbits(
                    sampling.masks[sampling.mask_rows[row]].view(np.uint8), bitorder="little"
                )
                allowed = np.flatnonzero(bits[:VOCABULARY])
                picks[row] = int(allowed[pick % len(allowed)])
            elif sampling.temperature[row]:
                picks[row] = int(sampling.uniform[row] * VOCABULARY)
        self.sampled = np.array(picks, np.int32)
        scores = np.array([score(*pair) for pair in zip(contexts, picks, strict=True)], np.float32)
        top = np.tile(np.arange(sampling.logprobs.max(initial=0), dtype=np.int32), (len(picks), 1))
        return Samples(self.sampled, scores, top, -top.astype(np.float32))


def strict_stages(count=1, **options):
    return [StrictStage(first=i == 0, last=i == count - 1, seed=i, **options) for i in range(count)]


def mask_of(allowed):
    bits = np.zeros(-(-VOCABULARY // 32) * 32, np.uint8)
    bits[list(allowed)] = 1
    return np.packbits(bits, bitorder="little").tobytes()


@dataclass
class Reply:
    stream: int
    request: TokenRequest
    tokens: list = field(default_factory=list)
    notes: list = field(default_factory=list)
    cancelled: bool = False

    @property
    def finish(self):
        return self.notes[-1].finish if self.notes else None

    @property
    def error(self):
        return self.notes[-1].error if self.notes else None

    @property
    def over(self):
        return bool(self.cancelled or self.finish or self.error)


class Simulation:
    """A dispatcher, replicas and a gateway. A tick sends what steps it can, and finishes one a replica."""

    def __init__(self, stages=None, max_waiting=10_000, **options):
        self.now = 0.0
        self.dispatcher = Dispatcher(max_waiting, lambda: self.now)
        self.gateway = Gateway()
        self.replies, self.stages, self.flights = [], {}, defaultdict(deque)
        self.epochs = count()
        if stages:
            self.add_replica("a", stages, **options)

    def add_replica(self, name, stages, window=128, policy="completion-first", revision=REVISION):
        self.stages[name] = stages
        infos = [stage.info for stage in stages]
        self.dispatcher.add_replica(name, revision, infos, window, policy, next(self.epochs))

    def fail(self, name):
        self.flights.pop(name, None)
        self.dispatcher.remove_replica(name, failed=True)

    @property
    def scheduler(self):
        return self.dispatcher.replicas["a"].scheduler

    @property
    def stats(self):
        return self.dispatcher.stats().revisions[1]

    def submit(self, request):
        self.replies.append(Reply(len(self.replies), request))
        self.dispatcher.handle(self.gateway, Submit(len(self.replies) - 1, 1, request))
        self._read()
        return self.replies[-1]

    def allow(self, reply, allowed):
        self.dispatcher.handle(self.gateway, Allow(reply.stream, mask_of(allowed)))

    def cancel(self, reply):
        reply.cancelled |= not reply.over
        self.dispatcher.handle(self.gateway, Cancel(reply.stream))

    def tick(self):
        """Whether anything ran."""
        self.now += 0.01
        busy = False
        for name, replica in list(self.dispatcher.replicas.items()):
            flights = self.flights[name]
            if self.dispatcher.wait_for_masks(replica):
                busy = True
            else:
                flights.extend(iter(replica.scheduler.next_step, None))
            if flights:
                busy, step, outputs = True, decode(encode(flights.popleft())), []
                try:
                    for stage in self.stages[name]:
                        outputs.append(stage.submit(step, outputs[-1].hidden if outputs else None).result())
                except FloatingPointError:
                    self.fail(name)
                    self.add_replica(name, self.stages[name])
                else:
                    self.dispatcher.complete(replica, [out.report for out in outputs], outputs[-1].samples)
        self._read()
        return busy

    def run(self, ticks=50_000):
        assert any(not self.tick() for _ in range(ticks)), "it never came to rest"

    def _read(self):
        update = self.gateway.update
        for stream, token in zip(update.streams, update.tokens, strict=True):
            assert not self.replies[stream].over
            self.replies[stream].tokens.append(token)
        for note in update.notes:
            assert not self.replies[note.stream].over
            self.replies[note.stream].notes.append(note)
        self.gateway.update = type(update)([], [], [])
