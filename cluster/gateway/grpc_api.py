"""The gRPC face of the service."""

import functools
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import Message

from shardline.client import shardline_pb2 as pb
from shardline.client import shardline_pb2_grpc as rpc
from shardline.cluster.gateway import limits
from shardline.cluster.gateway.fields import FieldError, Fields
from shardline.cluster.gateway.job import Request
from shardline.cluster.gateway.service import Service, as_request_error, new_request_id
from shardline.cluster.tokens import Change, Fault, RequestError, RolloutFile
from shardline.config.errors import SetupError

Context = Any  # grpc.aio.ServicerContext
_MOST = {"messages": limits.MESSAGES, "tool_calls": limits.TOOLS, "logit_bias": limits.TOKEN_LIST}
_DETAIL_BYTES = 2400  # a status message travels percent-encoded, in a header of at most 8 KiB


def _guarded(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Check the caller's key, pass on who it is, and turn any failure into a status."""

    @functools.wraps(handler)
    async def guarded(self: Any, request: Any, context: Context) -> Any:
        try:
            return await handler(self, request, context, self.service.keys.tenant(_authorization(context)))
        except Exception as error:
            failure = as_request_error(error)
        hint = () if failure.retry_after is None else (("retry-after", f"{failure.retry_after:g}"),)
        details = str(failure).encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
        await context.abort(grpc.StatusCode[failure.fault.name], details, hint)

    return guarded


def _authorization(context: Context) -> str:
    return next((value for key, value in context.invocation_metadata() if key == "authorization"), "")


async def _write(context: Context, message: Message) -> bool:
    """False if the client has gone."""
    try:
        await context.write(message)
    except grpc.aio.InternalError:
        return False
    return True


class Inference(rpc.InferenceServicer):
    def __init__(self, service: Service) -> None:
        self.service = service

    @_guarded
    async def Generate(self, message: pb.GenerateRequest, context: Context, tenant: bytes) -> Message:
        if message.HasField("resume"):
            raise FieldError("resume", "is for Stream only")
        async with self.service.run(_request(message, context, tenant), new_request_id()) as run:
            reply = pb.GenerateReply(choices=await run.whole(), start=run.job.start, usage=run.usage)
        for choice in reply.choices:
            choice.ClearField("start")
            choice.ClearField("usage")
        return reply

    @_guarded
    async def Stream(self, message: pb.GenerateRequest, context: Context, tenant: bytes) -> None:
        request_id = message.resume.start.request_id
        if not re.fullmatch("[0-9a-f]{32}", request_id):
            request_id = new_request_id()
        request = _request(message, context, tenant)
        async with self.service.run(request, request_id) as run, aclosing(run.chunks()) as chunks:
            async for chunk in chunks:
                if not await _write(context, chunk):
                    break

    @_guarded
    async def Tokenize(self, message: pb.TokenizeRequest, context: Context, tenant: bytes) -> Message:
        return pb.Tokens(token_ids=await self.service.tokenize(_request(message, context, tenant)))

    @_guarded
    async def Detokenize(self, message: pb.DetokenizeRequest, context: Context, tenant: bytes) -> Message:
        return pb.DetokenizeReply(text=await self.service.detokenize(Fields(_values(message))))

    @_guarded
    async def ListModels(self, message: pb.Empty, context: Context, tenant: bytes) -> Message:
        listed = pb.ModelList()
        for revision in self.service.newest_revisions():
            listed.models.add(
                name=revision.name,
                revision=revision.number,
                source=revision.source.model,
                max_context=revision.max_context,
                kv_tier=revision.kv_tier,
            )
        return listed

    @_guarded
    async def GetSession(self, message: pb.SessionName, context: Context, tenant: bytes) -> Message:
        return self.service.sessions.get(tenant, message.name).state

    @_guarded
    async def ResetSession(self, message: pb.SessionName, context: Context, tenant: bytes) -> Message:
        # An empty session, not none: another client would take that for a loss, and restore it.
        self.service.sessions.put(tenant, message.name, pb.SessionState(), message.writer)
        return pb.Empty()


class Admin(rpc.AdminServicer):
    def __init__(self, service: Service) -> None:
        self.service = service

    @_guarded
    async def Status(self, message: pb.Empty, context: Context, tenant: bytes) -> Message:
        return pb.Report(json=json.dumps(await self.service.cluster.status()))

    @_guarded
    async def Plan(self, message: pb.RolloutFile, context: Context, tenant: bytes) -> Message:
        try:
            plan = await self.service.cluster.plan(RolloutFile(message.name, message.content))
        except (SetupError, RequestError) as error:
            if as_request_error(error).fault is not Fault.UNAVAILABLE:
                self._require_admin_for_reason(context)
            raise
        return pb.Report(json=json.dumps(plan))

    @_guarded
    async def Apply(self, message: pb.RolloutFile, context: Context, tenant: bytes) -> None:
        self.service.keys.require_admin(_authorization(context))
        await _report(self.service.cluster.apply(RolloutFile(message.name, message.content)), context)

    @_guarded
    async def Rollback(self, message: pb.RollbackRequest, context: Context, tenant: bytes) -> None:
        self.service.keys.require_admin(_authorization(context))
        to = message.to if message.HasField("to") else None
        await _report(self.service.cluster.rollback(message.name, to), context)

    @_guarded
    async def Delete(self, message: pb.DeleteRequest, context: Context, tenant: bytes) -> None:
        self.service.keys.require_admin(_authorization(context))
        await _report(self.service.cluster.delete(message.name), context)

    def _require_admin_for_reason(self, context: Context) -> None:
        """Why a model does not open tells which paths this machine has, and can quote their files."""
        try:
            self.service.keys.require_admin(_authorization(context))
        except RequestError:
            problem = "this rollout would be refused; only the admin key (SHARDLINE_ADMIN_KEY) is told why"
            raise RequestError(Fault.PERMISSION_DENIED, problem) from None


async def _report(changes: AsyncIterator[Change], context: Context) -> None:
    async for change in changes:
        if not await _write(context, pb.Change(message=change.message, outcome=change.outcome)):
            break


def _request(message: Message, context: Context, tenant: bytes) -> Request:
    values = _values(message)
    prompts = [(name, value) for name, value in values.items() if name in ("prompt", "prompt_token_ids")]
    if len(prompts) > 1:
        raise FieldError("prompt_token_ids", "cannot be used with a prompt")
    turn, resume = values.pop("session", None), values.pop("resume", None)
    remaining = context.time_remaining()
    deadline = None if remaining is None else time.monotonic() + remaining
    return Request(Fields(values), tenant, prompts, deadline, turn, resume)


def _values(message: Message) -> dict[str, Any]:
    """The fields that are set, as the JSON values that the HTTP API would have been sent."""
    values = {}
    for field, value in message.ListFields():
        if field.name in _MOST and len(value) > _MOST[field.name]:  # millions of empty ones fit a message
            raise FieldError(field.name, f"has {len(value)} items; the limit is {_MOST[field.name]}")
        if field.name == "messages":
            value = [{"content": "", **_values(item)} for item in value]
        elif field.name == "tool_calls":
            value = [{"id": call.id, "function": _values(call)} for call in value]
        elif field.name == "logit_bias":
            value = dict(value)
        elif field.is_repeated:
            value = value[:]
        values[field.name] = value
    return values
