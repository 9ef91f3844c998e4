"""A request while it runs: its choices' token streams, merged into one stream of chunks."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway.choice import Choice
from shardline.cluster.gateway.job import Job
from shardline.cluster.gateway.load import Load
from shardline.cluster.gateway.tally import Tally
from shardline.cluster.tokens import Cluster, Fault, RequestError, TokenEvent, TokenStream


class Run:
    """Read it once, by `chunks` or `whole`. Whoever starts it closes it."""

    def __init__(self, job: Job, tally: Tally, load: Load, arrived: float, resume: pb.Resume | None) -> None:
        self.job = job
        self.on_finish: Callable[[], None] | None = None  # called before the last chunk; it may refuse
        self.finished = False
        self._tally = tally
        self._load = load
        self._arrived = arrived
        self._open = [choice for choice in job.choices if not choice.finish]
        self._streams: dict[int, TokenStream] = {}
        self._pumps: list[asyncio.Task[None]] = []
        self._per_prompt = len(job.choices) // len(job.prompts)
        self._cached = {0: resume.start.cached_tokens} if resume else {}  # by prompt
        self._heard: dict[int, float] = {}  # when each choice's last token came
        self._started = False

    def start(self, cluster: Cluster, deadline: float | None) -> None:
        """Submit every choice in one turn of the event loop, so that they share their prompt's pages."""
        timeout = None if deadline is None else deadline - time.monotonic()
        if timeout is not None and timeout <= 0:
            raise RequestError(Fault.DEADLINE_EXCEEDED, "the request's deadline passed")
        for choice in self._open:
            stream = cluster.generate(self.job.model.revision, replace(choice.request, timeout=timeout))
            self._streams[choice.index] = stream
            if choice.index in self.job.guides:
                stream.allow(self.job.guides[choice.index][1])

    def close(self) -> None:
        for pump in self._pumps:
            pump.cancel()
        for stream in self._streams.values():
            stream.close()

    @property
    def usage(self) -> pb.Usage:
        return pb.Usage(
            prompt_tokens=sum(map(len, self.job.prompts)),
            cached_tokens=sum(self._cached.values()),
            completion_tokens=sum(len(choice.tokens) for choice in self.job.choices),
        )

    def chunks(self) -> AsyncGenerator[pb.Chunk, None]:
        alone = len(self._open) == 1 and not self.job.guides
        return self._read_directly() if alone else self._read_pumps(only_whole=False)

    async def whole(self) -> list[pb.Chunk]:
        """One chunk for each choice, in order."""
        chunks = []
        async for chunk in self._read_pumps(only_whole=True):
            chunks.append(chunk)
            await asyncio.sleep(0)  # a batch of long scored prompts must not hold the loop throughout
        return sorted(chunks, key=lambda chunk: chunk.index)

    async def _read_directly(self) -> AsyncGenerator[pb.Chunk, None]:
        """The usual case needs no task of its own: what the client is too slow for waits in the stream."""
        choice = self._open[0]
        async for event in self._streams[choice.index]:
            self._feed(choice, event)
            yield self._take(choice)
            if choice.finish:
                return
            if pause := self._load.pause:
                await asyncio.sleep(pause)
        raise _cut_short()

    async def _read_pumps(self, only_whole: bool) -> AsyncGenerator[pb.Chunk, None]:
        """A task feeds each choice, so that neither a sibling nor a grammar ever waits for the client."""
        news: dict[Choice, None] = {}
        errors: list[Exception] = []
        wake = asyncio.Event()

        async def pump(choice: Choice) -> None:
            stream, guided = self._streams[choice.index], self.job.guides.get(choice.index)
            try:
                async for event in stream:
                    self._feed(choice, event)
                    if choice.finish or not only_whole:
                        news[choice] = None
                        wake.set()
                    if choice.finish:
                        return
                    if guided and event.tokens:
                        stream.allow(await guided[0].next_mask(event.tokens))
                raise _cut_short()
            except Exception as error:
                errors.append(error)
                wake.set()

        self._pumps = [asyncio.create_task(pump(choice)) for choice in self._open]
        while self._open:
            await wake.wait()
            wake.clear()
            for choice in list(news):
                del news[choice]
                yield self._take(choice)
            if errors:
                self.close()
                if not news:  # what came before the failure is sent first
                    raise errors[0]
            elif self._open and (pause := self._load.pause):
                await asyncio.sleep(pause)

    def _feed(self, choice: Choice, event: TokenEvent) -> None:
        now, before = time.monotonic(), len(choice.tokens)
        choice.feed(event)
        count = len(choice.tokens) - before
        tally = self._tally
        tally.generated_tokens += count
        if (last := self._heard.get(choice.index)) is None:
            self._first_event(choice, event, now)
        elif count:
            tally.token_gap.add((now - last) / count, count)
        self._heard[choice.index] = now
        if choice.finish:
            self._streams[choice.index].close()
            tally.finished[choice.finish] += 1

    def _first_event(self, choice: Choice, event: TokenEvent, now: float) -> None:
        if (prompt := choice.index // self._per_prompt) not in self._cached:
            self._cached[prompt] = event.cached_tokens
            self._tally.prompt_tokens += len(choice.request.prompt)
            self._tally.cached_tokens += event.cached_tokens
            self._tally.first_token.add(now - self._arrived)

    def _take(self, choice: Choice) -> pb.Chunk:
        chunk = choice.take()
        if not self._started:
            self._started = True
            self.job.start.cached_tokens = self._cached.get(0, 0)
            chunk.start.CopyFrom(self.job.start)
        if choice.finish:
            self._open.remove(choice)
            if not self._open:
                if self.on_finish:
                    self.on_finish()
                self.finished = True
                self._tally.latency.add(time.monotonic() - self._arrived)
                chunk.usage.CopyFrom(self.usage)
        return chunk


def _cut_short() -> RequestError:
    return RequestError(Fault.UNAVAILABLE, "the model stopped before the reply was complete")
