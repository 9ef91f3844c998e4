"""The blocking client."""

import json
import time
from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack

import grpc

from shardline.client import shardline_pb2 as pb
from shardline.client.connection import Attempts, Connection, Method
from shardline.client.errors import NotFoundError, UnavailableError, from_rpc
from shardline.client.generation import Generation, SessionCopy
from shardline.client.replies import Change, Chunk, Model, Reply
from shardline.client.requests import ChatOptions, Options, Progress, Prompt, build


class Stream:
    """The chunks of one request. Leaving it early, by `close`, `with` or dropping it, cancels the request."""

    def __init__(self, chunks: Generator[Chunk, None, None], generation: Generation) -> None:
        self._chunks = chunks
        self._generation = generation

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._chunks.close()

    def reply(self) -> Reply:
        """Read whatever is left, and return the whole answer."""
        for _ in self._chunks:
            pass
        return self._generation.reply()


class Client(Connection):
    """A connection to one or several gateways. Threads may share it."""

    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        for endpoint in self._endpoints.values():
            endpoint.channel.close()

    def generate(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Reply:
        """Answer a prompt (text or token ids), or `messages`."""
        return self.stream(prompt, **options).reply()

    def stream(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Stream:
        """As `generate`, chunk by chunk. If a gateway fails, the stream goes on through the next."""
        return self._stream(prompt, options, None)

    def session(self, name: str) -> "Session":
        """The server's session of that name, or a new one if it has none."""
        return Session(self, name)

    def tokenize(self, prompt: str | None = None, **options: Unpack[ChatOptions]) -> list[int]:
        """The prompt tokens that `generate` would make of the same arguments."""
        request = build(pb.TokenizeRequest, prompt=prompt, **options)
        return list(self._call(lambda to: to.inference.Tokenize, request, options.get("timeout")).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        request = build(pb.DetokenizeRequest, token_ids=token_ids, model=model)
        return self._call(lambda to: to.inference.Detokenize, request).text

    def models(self) -> list[Model]:
        return [Model.read(model) for model in self._call(lambda to: to.inference.ListModels).models]

    def status(self) -> dict[str, Any]:
        """What `shardline status --json` prints."""
        return json.loads(self._call(lambda to: to.admin.Status).json)

    def plan(self, content: str | bytes, *, name: str = "rollout") -> dict[str, Any]:
        """Check a rollout file's content, and change nothing. `name` is the file's, for messages."""
        request = build(pb.RolloutFile, name=name, content=content)
        return json.loads(self._call(lambda to: to.admin.Plan, request, admin=True).json)

    def apply(self, content: str | bytes, *, name: str = "rollout", progress: Progress = None) -> Change:
        """Apply a rollout file's content and wait for the outcome. `progress` gets each line before it."""
        return self._change("Apply", build(pb.RolloutFile, name=name, content=content), progress)

    def rollback(self, name: str, *, to: int | None = None, progress: Progress = None) -> Change:
        return self._change("Rollback", build(pb.RollbackRequest, name=name, to=to), progress)

    def delete(self, name: str, *, progress: Progress = None) -> Change:
        return self._change("Delete", build(pb.DeleteRequest, name=name), progress)

    def _call(
        self, method: Method, request: Any = None, timeout: float | None = None, admin: bool = False
    ) -> Any:
        attempts = Attempts(self, timeout, admin)
        while True:
            try:
                return attempts.start(method(attempts.endpoint), request or pb.Empty())
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(from_rpc(error, attempts.endpoint.address)))

    def _change(self, method: str, request: Any, progress: Progress) -> Change:
        self.models()  # finds a live gateway; the change is sent once, as a second rollback would undo more
        endpoint = self._endpoint(self._current)
        call = getattr(endpoint.admin, method)(request, timeout=self._timeout, metadata=self._admin_metadata)
        try:
            for change in call:
                if change.outcome:
                    return Change(change.message, change.outcome)
                if progress:
                    progress(change.message)
        except grpc.RpcError as error:
            raise from_rpc(error, endpoint.address) from None
        finally:
            call.cancel()
        raise UnavailableError(f"{endpoint.address} reported no outcome")

    def _stream(self, prompt: Prompt | None, options: Options, session: "Session | None") -> Stream:
        generation = Generation(build(pb.GenerateRequest, prompt=prompt, **options), session)
        return Stream(self._chunks(generation, options.get("timeout"), session), generation)

    def _chunks(
        self, generation: Generation, timeout: float | None, session: "Session | None"
    ) -> Generator[Chunk, None, None]:
        attempts = Attempts(self, timeout)
        if session and session.holder is None:
            try:
                session.refresh(timeout=attempts.remaining)
            except NotFoundError:
                session._agree(pb.SessionState(), self)
        while generation.usage is None:
            endpoint = attempts.endpoint
            call = attempts.start(endpoint.inference.Stream, generation.request(endpoint.address))
            try:
                for message in call:
                    attempts.failures = 0
                    yield generation.receive(message)
                time.sleep(generation.pause_after(None, attempts))
            except grpc.RpcError as error:
                time.sleep(generation.pause_after(from_rpc(error, endpoint.address), attempts))
            finally:
                call.cancel()


class Session(SessionCopy):
    """A named run of tokens on the server. Each turn sends only what is new, and joins it when it ends."""

    def __init__(self, client: Client, name: str) -> None:
        super().__init__(name)
        self._client = client

    def generate(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Reply:
        return self.stream(prompt, **options).reply()

    def stream(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Stream:
        return self._client._stream(prompt, options, self)

    def refresh(self, *, timeout: float | None = None) -> None:
        """Take the server's tokens, as after another client's turn. Raises NotFoundError if it has none."""
        request = build(pb.SessionName, name=self.name)
        state = self._client._call(lambda to: to.inference.GetSession, request, timeout)
        self._agree(state, self._client)

    def reset(self) -> None:
        """Forget every token."""
        request = build(pb.SessionName, name=self.name, writer=self._writer)
        self._client._call(lambda to: to.inference.ResetSession, request)
        self._agree(pb.SessionState(), self._client)
