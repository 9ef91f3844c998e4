"""The asyncio client: the calls of `Client`, awaited."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, Unpack

import grpc

from shardline.client import shardline_pb2 as pb
from shardline.client.connection import Attempts, Connection, Method
from shardline.client.errors import NotFoundError, UnavailableError, from_rpc
from shardline.client.generation import Generation, SessionCopy
from shardline.client.replies import Change, Chunk, Model, Reply
from shardline.client.requests import ChatOptions, Options, Progress, Prompt, build


class AsyncStream:
    """The chunks of one request. Leaving it early, by `close`, `with` or dropping it, cancels the request."""

    def __init__(self, chunks: AsyncGenerator[Chunk, None], generation: Generation) -> None:
        self._chunks = chunks
        self._generation = generation

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._chunks.aclose()

    async def reply(self) -> Reply:
        async for _ in self._chunks:
            pass
        return self._generation.reply()


class AsyncClient(Connection):
    """A connection to one or several gateways. Use it from one event loop."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        for endpoint in self._endpoints.values():
            await endpoint.channel.close()

    async def generate(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Reply:
        return await self.stream(prompt, **options).reply()

    def stream(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> AsyncStream:
        return self._stream(prompt, options, None)

    def session(self, name: str) -> "AsyncSession":
        return AsyncSession(self, name)

    async def tokenize(self, prompt: str | None = None, **options: Unpack[ChatOptions]) -> list[int]:
        request = build(pb.TokenizeRequest, prompt=prompt, **options)
        return list(
            (await self._call(lambda to: to.inference.Tokenize, request, options.get("timeout"))).token_ids
        )

    async def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        request = build(pb.DetokenizeRequest, token_ids=token_ids, model=model)
        return (await self._call(lambda to: to.inference.Detokenize, request)).text

    async def models(self) -> list[Model]:
        return [Model.read(model) for model in (await self._call(lambda to: to.inference.ListModels)).models]

    async def status(self) -> dict[str, Any]:
        return json.loads((await self._call(lambda to: to.admin.Status)).json)

    async def plan(self, content: str | bytes, *, name: str = "rollout") -> dict[str, Any]:
        request = build(pb.RolloutFile, name=name, content=content)
        return json.loads((await self._call(lambda to: to.admin.Plan, request, admin=True)).json)

    async def apply(
        self, content: str | bytes, *, name: str = "rollout", progress: Progress = None
    ) -> Change:
        return await self._change("Apply", build(pb.RolloutFile, name=name, content=content), progress)

    async def rollback(self, name: str, *, to: int | None = None, progress: Progress = None) -> Change:
        return await self._change("Rollback", build(pb.RollbackRequest, name=name, to=to), progress)

    async def delete(self, name: str, *, progress: Progress = None) -> Change:
        return await self._change("Delete", build(pb.DeleteRequest, name=name), progress)

    async def _call(
        self, method: Method, request: Any = None, timeout: float | None = None, admin: bool = False
    ) -> Any:
        attempts = Attempts(self, timeout, admin)
        while True:
            try:
                return await attempts.start(method(attempts.endpoint), request or pb.Empty())
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(from_rpc(error, attempts.endpoint.address)))

    async def _change(self, method: str, request: Any, progress: Progress) -> Change:
        await self.models()  # finds a live gateway, as the change is sent only once
        endpoint = self._endpoint(self._current)
        call = getattr(endpoint.admin, method)(request, timeout=self._timeout, metadata=self._admin_metadata)
        try:
            async for change in call:
                if change.outcome:
                    return Change(change.message, change.outcome)
                if progress:
                    progress(change.message)
        except grpc.RpcError as error:
            raise from_rpc(error, endpoint.address) from None
        finally:
            call.cancel()
        raise UnavailableError(f"{endpoint.address} reported no outcome")

    def _stream(self, prompt: Prompt | None, options: Options, session: "AsyncSession | None") -> AsyncStream:
        generation = Generation(build(pb.GenerateRequest, prompt=prompt, **options), session)
        return AsyncStream(self._chunks(generation, options.get("timeout"), session), generation)

    async def _chunks(
        self, generation: Generation, timeout: float | None, session: "AsyncSession | None"
    ) -> AsyncGenerator[Chunk, None]:
        attempts = Attempts(self, timeout)
        if session and session.holder is None:
            try:
                await session.refresh(timeout=attempts.remaining)
            except NotFoundError:
                session._agree(pb.SessionState(), self)
        while generation.usage is None:
            endpoint = attempts.endpoint
            call = attempts.start(endpoint.inference.Stream, generation.request(endpoint.address))
            try:
                while (message := await call.read()) is not grpc.aio.EOF:
                    attempts.failures = 0
                    yield generation.receive(message)
                await asyncio.sleep(generation.pause_after(None, attempts))
            except grpc.RpcError as error:
                await asyncio.sleep(generation.pause_after(from_rpc(error, endpoint.address), attempts))
            finally:
                call.cancel()


class AsyncSession(SessionCopy):
    """A named run of tokens on the server. Each turn sends only what is new, and joins it when it ends."""

    def __init__(self, client: AsyncClient, name: str) -> None:
        super().__init__(name)
        self._client = client

    async def generate(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Reply:
        return await self.stream(prompt, **options).reply()

    def stream(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> AsyncStream:
        return self._client._stream(prompt, options, self)

    async def refresh(self, *, timeout: float | None = None) -> None:
        request = build(pb.SessionName, name=self.name)
        state = await self._client._call(lambda to: to.inference.GetSession, request, timeout)
        self._agree(state, self._client)

    async def reset(self) -> None:
        request = build(pb.SessionName, name=self.name, writer=self._writer)
        await self._client._call(lambda to: to.inference.ResetSession, request)
        self._agree(pb.SessionState(), self._client)
