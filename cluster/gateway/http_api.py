"""The HTTP face of the service: OpenAI's endpoints, health and metrics."""

import asyncio
import math
import time
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from shardline.cluster.gateway import limits, metrics
from shardline.cluster.gateway.conversation import Json
from shardline.cluster.gateway.fields import FieldError, parse_json, quote
from shardline.cluster.gateway.load import shutting_down
from shardline.cluster.gateway.openai_replies import Writer, dump
from shardline.cluster.gateway.openai_requests import Call, read_call
from shardline.cluster.gateway.run import Run
from shardline.cluster.gateway.service import Service, as_request_error, new_request_id
from shardline.cluster.gateway.settings import is_loopback
from shardline.cluster.tokens import Fault, RequestError

_UPLOAD_SECONDS = 120
_STATUS = {
    Fault.INVALID_ARGUMENT: (400, "invalid_request_error"),
    Fault.UNAUTHENTICATED: (401, "authentication_error"),
    Fault.PERMISSION_DENIED: (403, "permission_error"),
    Fault.NOT_FOUND: (404, "invalid_request_error"),
    Fault.FAILED_PRECONDITION: (400, "invalid_request_error"),
    Fault.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    Fault.INTERNAL: (500, "server_error"),
    Fault.UNAVAILABLE: (503, "server_error"),
    Fault.DEADLINE_EXCEEDED: (504, "timeout_error"),
}


class HttpApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())
        self.interrupts: set[asyncio.Timeout] = set()  # one per generation under way
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", partial(self._generate, chat=True), methods=["POST"]),
                Route("/v1/completions", partial(self._generate, chat=False), methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/metrics", self._metrics),
            ],
            middleware=[] if service.keys.required else [Middleware(_NoWebPages)],
            exception_handlers=dict.fromkeys((HTTPException, RequestError, Exception), _refusal),
        )
        self.app.add_exception_handler(404, _no_such_endpoint)

    def _tenant(self, request: Request) -> bytes:
        return self._service.keys.tenant(request.headers.get("authorization", ""))

    async def _generate(self, request: Request, chat: bool) -> ASGIApp:
        tenant = self._tenant(request)
        call = read_call(parse_json(await _body(request), "body"), tenant, chat)
        return _Generation(self._service, call, self.interrupts)

    async def _models(self, request: Request) -> Response:
        self._tenant(request)
        models = {
            revision.name: {
                "id": revision.name,
                "object": "model",
                "created": self._started,
                "owned_by": "shardline",
                "max_model_len": revision.max_context,
            }
            for revision in self._service.newest_revisions()
        }
        if not (name := request.path_params.get("name")):
            return _json({"object": "list", "data": list(models.values())})
        if name not in models:
            raise FieldError("model", f"{quote(name)} is not served here", Fault.NOT_FOUND)
        return _json(models[name])

    async def _health(self, request: Request) -> Response:
        if self._service.healthy:
            return _json({"status": "ok"})
        return _json({"status": "draining" if self._service.load.draining else "unavailable"}, 503)

    async def _metrics(self, request: Request) -> Response:
        return Response(await metrics.scrape(self._service), media_type=metrics.CONTENT_TYPE)


@dataclass
class _Generation:
    """A response that runs its request. Headers wait for the first chunk, so a refusal has a true status."""

    service: Service
    call: Call
    interrupts: set[asyncio.Timeout]
    streaming: bool = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = new_request_id()
        headers = {"x-request-id": request_id}
        try:
            body = await self._until_interrupted(receive, send, request_id)
        except RequestError as error:
            if isinstance(error, FieldError) and error.field == "json_schema":
                error = FieldError(self.call.schema_field, str(error).partition(": ")[2])
            response = _refusal(None, error)
            response.headers.update(headers)
            body = f"data: {bytes(response.body).decode()}\n\n"
        else:
            response = Response(body, headers=headers, media_type="application/json")
        if self.streaming:
            await send({"type": "http.response.body", "body": body.encode()})
        else:
            await response(scope, receive, send)

    async def _until_interrupted(self, receive: Receive, send: Send, request_id: str) -> str:
        """Run until done, the client hangs up or the gateway closes. Returns what is left to send."""

        async def watch() -> None:
            await receive()  # the body has been read, so this can only be the hang-up
            fire(interrupt)

        interrupt = asyncio.timeout(None)
        watcher = asyncio.create_task(watch())
        self.interrupts.add(interrupt)
        try:
            async with interrupt, self.service.run(self.call.request, request_id) as run:
                writer = Writer(self.call, run.job)
                if self.call.stream:
                    return await self._stream(run, writer, send)
                chunks = await run.whole()
                if self.call.logprobs or self.call.prompt_logprobs:
                    return await asyncio.to_thread(writer.whole, chunks, run.usage)
                return writer.whole(chunks, run.usage)
        except TimeoutError:
            raise shutting_down() from None
        finally:
            self.interrupts.discard(interrupt)
            watcher.cancel()

    async def _stream(self, run: Run, writer: Writer, send: Send) -> str:
        async with aclosing(run.chunks()) as chunks:
            async for chunk in chunks:
                if not self.streaming:
                    self.streaming = True
                    headers = [
                        (b"content-type", b"text/event-stream; charset=utf-8"),
                        (b"cache-control", b"no-cache"),
                        (b"x-accel-buffering", b"no"),
                        (b"x-request-id", run.job.start.request_id.encode()),
                    ]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                if events := writer.events(chunk):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        return ""


def fire(interrupt: asyncio.Timeout) -> None:
    if not interrupt.expired():
        interrupt.reschedule(0)


class _NoWebPages:
    """Without a key, only programs may call. A page names its origin, or, rebinding DNS, its own host."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Request(scope).headers
        host = headers.get("host", "localhost")
        host = host[: host.find("]") + 1] if host.startswith("[") else host.partition(":")[0]
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        answer = self._app
        if "origin" in headers or not is_loopback(host):
            problem = "a server without an API key answers only programs on its own machine, and no web page"
            answer = _refusal(None, RequestError(Fault.PERMISSION_DENIED, problem))
        elif scope["method"] == "POST" and kind != "application/json":  # all that a plain form cannot send
            answer = _refusal(None, HTTPException(415, "Content-Type: must be application/json"))
        await answer(scope, receive, send)


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"body: the limit is {limits.BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limits.BODY_BYTES:
                    raise too_large
    except (ClientDisconnect, TimeoutError):
        raise HTTPException(408, "body: it did not all arrive") from None
    return bytes(body)


def _json(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dump(value), status, headers, media_type="application/json")


def _no_such_endpoint(request: Request, _: Exception) -> Response:
    served = "/v1/chat/completions, /v1/completions, /v1/models, /health and /metrics"
    problem = f"{quote(request.scope['path'])} is not an endpoint here; they are {served}"
    return _refusal(request, HTTPException(404, problem))


def _refusal(_: Request | None, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        body = {"message": error.detail, "type": "invalid_request_error", "param": None, "code": None}
        return _json({"error": body}, error.status_code, dict(error.headers or {}))
    failure = as_request_error(error)
    status, kind = _STATUS[failure.fault]
    field = failure.field if isinstance(failure, FieldError) else None
    code = {
        Fault.UNAUTHENTICATED: "invalid_api_key",
        Fault.NOT_FOUND: "model_not_found",
    }.get(failure.fault, getattr(failure, "code", failure.fault.value))
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if failure.retry_after is not None:
        headers["retry-after"] = str(math.ceil(failure.retry_after))
    return _json(
        {"error": {"message": str(failure), "type": kind, "param": field, "code": code}}, status, headers
    )
