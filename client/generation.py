"""One generation as its client sees it: what has arrived, and what to send to continue. No I/O."""

import secrets
from dataclasses import dataclass, field, replace

from shardline.client import shardline_pb2 as pb
from shardline.client.connection import Attempts, Connection
from shardline.client.errors import NotFoundError, ShardlineError, UnavailableError
from shardline.client.replies import Chunk, DryStats, Logprob, Reply, ToolCall, Usage


@dataclass
class SessionCopy:
    """The client's copy of a session, from which a server that lacks it is restored."""

    name: str
    state: pb.SessionState = field(default_factory=pb.SessionState)
    holder: str | None = None  # the address of the gateway that last agreed with it; None before any has
    _writer: str = field(default_factory=lambda: secrets.token_hex(8), repr=False)

    @property
    def token_ids(self) -> list[int]:
        return list(self.state.token_ids)

    def _agree(self, state: pb.SessionState, connection: Connection) -> None:
        self.state, self.holder = state, connection._addresses[connection._current]


class Generation:
    def __init__(self, request: pb.GenerateRequest, session: SessionCopy | None) -> None:
        self._request = request
        self._session = session
        self._restore = False
        self._address = ""
        self._start: pb.Start | None = None
        self._revision = 0
        self._choices: list[_Choice] = []
        self._prompt_logprobs: list[Logprob] = []
        self.usage: Usage | None = None  # set by the last chunk

    def request(self, address: str) -> pb.GenerateRequest:
        """What to send to this gateway, to start or to continue."""
        self._address = address
        if self._start is not None:
            progress = [
                pb.Progress(token_ids=choice.token_ids, finished=choice.last.finish_reason is not None)
                for choice in self._choices
            ]
            self._request.resume.CopyFrom(pb.Resume(start=self._start, choices=progress))
        if session := self._session:
            self._restore |= session.holder != address
            turn = pb.Turn(
                name=session.name,
                expected_length=len(session.state.token_ids),
                restore=session.state if self._restore else None,
                writer=session._writer,
            )
            self._request.session.CopyFrom(turn)
        return self._request

    def pause_after(self, error: ShardlineError | None, attempts: Attempts) -> float:
        """A call ended. Say how long to wait before the next, if one is needed, or raise."""
        if self.usage is not None:
            return 0
        if self._session and isinstance(error, NotFoundError) and not self._restore:
            self._restore = True  # the server has lost the session
            return 0
        error = error or UnavailableError(f"{self._address} ended the stream early")
        self._restore |= isinstance(error, UnavailableError)  # it may have committed the turn as it broke
        return attempts.pause_after(error)

    def receive(self, message: pb.Chunk) -> Chunk:
        if self._start is None:
            self._start, self._revision = message.start, message.start.origin.revision
            self._choices = [_Choice(index) for index in range(self._request.n or 1)]
            if self._session:
                self._session.holder = ""  # until the last chunk, the server may be a turn ahead of this copy
        chunk = Chunk(
            message.index,
            message.text,
            message.token_ids[:],
            message.reasoning_content,
            revision=self._revision,
        )
        if calls := message.tool_calls:
            chunk.tool_calls = [ToolCall(call.index, call.id, call.name, call.arguments) for call in calls]
        if logprobs := message.logprobs:
            chunk.logprobs = [_logprob(entry) for entry in logprobs]
        if logprobs := message.prompt_logprobs:
            self._prompt_logprobs = [_logprob(entry) for entry in logprobs]
        if message.finish_reason:
            self._finish(message, chunk, self._start)
        self._choices[chunk.index].add(chunk)
        return chunk

    def _finish(self, message: pb.Chunk, chunk: Chunk, start: pb.Start) -> None:
        chunk.finish_reason = message.finish_reason
        if message.HasField("dry"):
            chunk.dry = DryStats(**{entry.name: value for entry, value in message.dry.ListFields()})
        if message.HasField("usage"):
            usage = message.usage
            chunk.usage = self.usage = Usage(
                usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            )
            if self._session:
                tokens = [*start.prompt_token_ids, *self._choices[0].token_ids, *chunk.token_ids]
                self._session.state = pb.SessionState(origin=start.origin, token_ids=tokens)
                self._session.holder = self._address

    def reply(self) -> Reply:
        if self._start is None or self.usage is None:
            raise ShardlineError("the stream has not been read to its end")
        choices = [choice.whole() for choice in self._choices]
        first = choices[0]
        return Reply(
            text=first.text,
            token_ids=first.token_ids,
            reasoning_content=first.reasoning_content,
            tool_calls=first.tool_calls,
            logprobs=first.logprobs,
            finish_reason=first.finish_reason,
            dry=first.dry,
            choices=choices,
            prompt_token_ids=list(self._start.prompt_token_ids),
            prompt_logprobs=self._prompt_logprobs,
            usage=self.usage,
            model=self._start.origin.model,
            revision=self._revision,
            seed=self._start.seed,
            request_id=self._start.request_id,
        )


class _Choice:
    """The chunks of one choice, added up."""

    def __init__(self, index: int) -> None:
        self.last = Chunk(index)
        self.token_ids: list[int] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[Logprob] = []
        self._calls: dict[int, list[ToolCall]] = {}

    def add(self, chunk: Chunk) -> None:
        self.last = chunk
        self.token_ids += chunk.token_ids
        self._text.append(chunk.text)
        self._reasoning.append(chunk.reasoning_content)
        self._logprobs += chunk.logprobs
        for part in chunk.tool_calls:
            self._calls.setdefault(part.index, []).append(part)

    def whole(self) -> Chunk:
        return replace(
            self.last,
            text="".join(self._text),
            token_ids=self.token_ids,
            reasoning_content="".join(self._reasoning),
            tool_calls=[
                replace(parts[0], arguments="".join(part.arguments for part in parts))
                for parts in self._calls.values()
            ],
            logprobs=self._logprobs,
            usage=None,
        )


def _logprob(entry: pb.Logprob) -> Logprob:
    top = tuple([Logprob(other.token_id, other.token, other.logprob) for other in entry.top])
    return Logprob(entry.token_id, entry.token, entry.logprob, top)
