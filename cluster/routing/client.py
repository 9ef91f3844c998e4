"""A gateway's end of the link to one model's router. Its streams outlive the router."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import count
from typing import Any

import zmq.asyncio

from shardline.cluster.links.sockets import Link
from shardline.cluster.links.wire import Allow, Cancel, Note, Submit, Update, decode, encode
from shardline.cluster.tokens import Fault, Logprob, RequestError, TokenEvent, TokenRequest

MAX_UNREAD_TOKENS = 1024
PATIENCE_SECONDS = 120.0
_REDIAL_SECONDS = 0.2


class RouterClient:
    """Use it on one event loop. Streams wait `patience` seconds for a router, then fail."""

    def __init__(self, patience: float = PATIENCE_SECONDS) -> None:
        self.connected = False
        self._patience = patience
        self._target: tuple[str, bytes] | None = None
        self._link: Link | None = None
        self._task: asyncio.Task[None] | None = None
        self._giving_up: asyncio.TimerHandle | None = None
        self._closed: RequestError | None = None
        self._numbers = count()
        self._streams: dict[int, Stream] = {}
        self._outbox: list[bytes] = []

    def connect(self, address: str, key: bytes) -> None:
        """Use this router from now on. Running streams resume there."""
        if self._target != (address, key):
            self._hang_up()
            self._target, self._closed = (address, key), None
            self._task = asyncio.create_task(self._keep_linked(address, key))

    def generate(self, revision: int, request: TokenRequest) -> "Stream":
        stream = Stream(self, revision, request)
        self.start(stream)
        return stream

    def close(self, error: RequestError | None = None) -> None:
        """End every stream with this error."""
        self._closed = error or RequestError(Fault.UNAVAILABLE, "the model is no longer served")
        self._fail_all(self._closed)
        self._hang_up()
        self._target = None

    def start(self, stream: "Stream") -> None:
        if self._closed:
            stream.fail(self._closed)
            return
        stream.number = next(self._numbers)
        self._streams[stream.number] = stream
        self._watch_outage()
        if self._link:
            stream.submit()

    def forget(self, stream: "Stream", cancel: bool) -> None:
        if self._streams.pop(stream.number, None) and cancel:
            self.send(Cancel(stream.number))

    def send(self, message: Submit | Allow | Cancel) -> None:
        """What is sent in one turn of the event loop reaches the router together."""
        if self._link:
            self._outbox.append(encode(message))
            if len(self._outbox) == 1:
                asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        if self._link and self._outbox:
            self._link.send(encode(self._outbox))
            self._outbox.clear()

    async def _keep_linked(self, address: str, key: bytes) -> None:
        while True:
            # A new link each time: the router forgets the old one's requests, and nothing stale can arrive.
            self._link = link = Link(zmq.asyncio.Context.instance(), address, key)
            link.send(encode(()))  # the router answers this greeting
            for stream in list(self._streams.values()):
                stream.submit()
            reader = asyncio.create_task(self._read(link))
            try:
                await link.alarm.poll()
            finally:
                reader.cancel()
            self._drop_link()
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _read(self, link: Link) -> None:
        streams = self._streams
        while True:
            update: Update = decode(await link.socket.recv())
            if link is not self._link:
                return
            if not self.connected:
                self.connected = True
                self._watch_outage()
            noted = {note.stream: note for note in update.notes}
            last = {number: index for index, number in enumerate(update.streams)}
            for index, (number, token) in enumerate(zip(update.streams, update.tokens, strict=True)):
                if stream := streams.get(number):
                    stream.receive(token, noted.pop(number, None) if index == last[number] else None)
            for number, note in noted.items():
                if stream := streams.get(number):
                    stream.receive(None, note)

    def _hang_up(self) -> None:
        if self._task:
            self._task.cancel()
        self._drop_link()

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        for stream in self._streams.values():
            stream.accepted |= self.connected
        self._link, self.connected = None, False
        self._outbox.clear()
        self._watch_outage()

    def _watch_outage(self) -> None:
        stranded = self._streams and not self.connected
        if stranded and not self._giving_up:
            error = RequestError(Fault.UNAVAILABLE, "the model's router cannot be reached", retry_after=5.0)
            self._giving_up = asyncio.get_running_loop().call_later(self._patience, self._fail_all, error)
        elif self._giving_up and not stranded:
            self._giving_up.cancel()
            self._giving_up = None

    def _fail_all(self, error: RequestError) -> None:
        for stream in list(self._streams.values()):
            stream.fail(error)
        self._watch_outage()


class Stream:
    """A `TokenStream`. It keeps the reply so far, which is all that a router needs to carry on.

    When its reader stalls it leaves the router, and resumes from the prefix cache at the next read.
    """

    def __init__(self, client: RouterClient, revision: int, request: TokenRequest) -> None:
        self.number = -1
        self.accepted = False  # by a router that has since gone
        self._client = client
        self._revision = revision
        self._request = request
        self._tokens = list(request.generated)
        self._read = len(self._tokens)
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: tuple[Logprob, ...] = ()
        self._cached: int | None = None  # known once the router has said anything
        self._mask: bytes | None = None  # for the token that has not come yet
        self._finish: Any = None
        self._error: RequestError | None = None
        self._paused = self._over = False
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        if request.timeout is not None:
            error = RequestError(Fault.DEADLINE_EXCEEDED, "the request's deadline passed")
            self._deadline = self._loop.call_later(request.timeout, self.fail, error)

    def __aiter__(self) -> AsyncIterator[TokenEvent]:
        return self

    async def __anext__(self) -> TokenEvent:
        while self._read == len(self._tokens) and not self._finish:
            if self._error:
                raise self._error
            if self._over:
                raise StopAsyncIteration
            self._waiter = self._loop.create_future()
            await self._waiter
        tokens = tuple(self._tokens[self._read :])
        event = TokenEvent(
            tokens, tuple(self._logprobs), self._prompt_logprobs, self._cached or 0, self._finish
        )
        self._read += len(tokens)
        self._logprobs, self._prompt_logprobs, self._finish = [], (), None
        if self._paused and not self._over:
            self._paused = False
            self._client.start(self)
        return event

    def allow(self, mask: bytes) -> None:
        self._mask = mask
        self._client.send(Allow(self.number, mask))

    def close(self) -> None:
        self._end(cancel=True)

    def fail(self, error: RequestError) -> None:
        if not self._over:
            self._error = error
            self._end(cancel=True)

    def submit(self) -> None:
        request = replace(self._request, generated=tuple(self._tokens))
        if self._cached is not None:
            request = replace(request, prompt_logprobs=None)
        resumed = self.accepted or bool(self._tokens)
        try:
            self._client.send(Submit(self.number, self._revision, request, resumed))
        except (OverflowError, TypeError, UnicodeError):
            self.fail(RequestError(Fault.INVALID_ARGUMENT, "the request has a value that is out of range"))
        if self._mask is not None:
            self.allow(self._mask)

    def receive(self, token: int | None, note: Note | None) -> None:
        if token is not None:
            self._tokens.append(token)
            self._mask = None
        if note:
            self._take(note)
        if len(self._tokens) - self._read >= MAX_UNREAD_TOKENS:
            self._paused = True
            self._client.forget(self, cancel=True)
        self._wake()

    def _take(self, note: Note) -> None:
        if self._cached is None:
            self._cached, self._prompt_logprobs = note.cached_tokens, note.prompt_logprobs
        if note.logprob:
            self._logprobs.append(note.logprob)
        if note.error:
            fault, message, retry_after = note.error
            self._error = RequestError(Fault(fault), message, retry_after)
        if note.finish or note.error:
            self._finish = note.finish
            self._end(cancel=False)

    def _end(self, cancel: bool) -> None:
        self._over = True
        self._client.forget(self, cancel)
        if self._deadline:
            self._deadline.cancel()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
