"""A gateway: its listeners, its health, and how it stops."""

import asyncio
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline.client import shardline_pb2 as pb
from shardline.client import shardline_pb2_grpc as rpc
from shardline.cluster.gateway import limits
from shardline.cluster.gateway.grpc_api import Admin, Inference
from shardline.cluster.gateway.service import Service
from shardline.cluster.gateway.settings import GatewaySettings
from shardline.cluster.tokens import Cluster, RequestError
from shardline.config.errors import SetupError

_TICK_SECONDS = 0.2
_SERVICES = [service.full_name for service in pb.DESCRIPTOR.services_by_name.values()]
_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a busy port is shared without a word
    ("grpc.max_receive_message_length", limits.BODY_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # the SDK pings during a silent stream
    ("grpc.keepalive_time_ms", 30_000),  # finds a client that vanished, and frees its requests
    ("grpc.keepalive_timeout_ms", 30_000),
    # gRPC cancels calls, with no reason or hint, once 1,000 wait for the event loop or one has for 30 s.
    ("grpc.server.max_pending_requests", limits.UNREAD_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", limits.UNREAD_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 300),
)


class _Health(health.aio.HealthServicer):
    """Looks again before it answers a check."""

    def __init__(self, refresh: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self._refresh = refresh

    async def Check(self, request: Any, context: Any) -> Any:
        await self._refresh()
        return await super().Check(request, context)


class Gateway:
    """Entering binds the ports, or raises SetupError. Until `attach`, it answers that it is starting."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.grpc_address = ""
        self.http_address: str | None = None
        self._settings = settings
        self._service = Service(settings)
        self._health = _Health(self._tick)
        self._was_healthy: bool | None = None

    async def __aenter__(self) -> Self:
        settings = self._settings
        _check_tls(settings)
        async with AsyncExitStack() as stack:
            stack.callback(self._service.close)
            await self._serve_grpc(stack)
            if settings.http_port is not None:
                listener = stack.enter_context(_listen(settings.host, settings.http_port, "HTTP"))
                self.http_address = _address(settings.host, listener.getsockname()[1])
                from shardline.cluster.gateway.http_server import serve_http

                await stack.enter_async_context(serve_http(self._service, settings, listener))
            stack.callback(asyncio.create_task(self._keep_up()).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._service.load.draining = True
        await self._stack.aclose()

    async def attach(self, cluster: Cluster) -> None:
        self._service.attach(cluster)
        await self._tick()

    async def drain(self) -> None:
        """Refuse new requests and wait for running ones. Leaving then sends the rest to other gateways."""
        self._service.load.draining = True
        await self._tick()
        deadline = time.monotonic() + self._settings.drain_seconds
        while self._service.load.open_choices and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def _serve_grpc(self, stack: AsyncExitStack) -> None:
        settings = self._settings
        _listen(settings.host, settings.grpc_port, "gRPC").close()  # gRPC itself does not say why it failed
        server = grpc.aio.server(options=_GRPC_OPTIONS)
        rpc.add_InferenceServicer_to_server(Inference(self._service), server)
        rpc.add_AdminServicer_to_server(Admin(self._service), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        address = _address(settings.host, settings.grpc_port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise SetupError(f"cannot listen for gRPC on {address}") from None
        self.grpc_address = _address(settings.host, port)
        await self._tick()
        await server.start()
        # The moment's grace lets a finished stream's last bytes out.
        stack.push_async_callback(lambda: server.stop(0 if self._service.load.open_choices else 0.5))

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._tick()

    async def _tick(self) -> None:
        service = self._service
        service.sessions.expire()
        with suppress(RequestError):
            service.models.keep(service.cluster.revisions())
        if (healthy := service.healthy) != self._was_healthy:
            self._was_healthy = healthy
            answer = health_pb2.HealthCheckResponse
            for name in ("", pb.DESCRIPTOR.services_by_name["Inference"].full_name):
                await self._health.set(name, answer.SERVING if healthy else answer.NOT_SERVING)


def _address(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int, purpose: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SetupError(f"cannot listen for {purpose} on {_address(host, port)}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listener


def _check_tls(settings: GatewaySettings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
        except OSError as error:
            problem = "they are not a matching pair of unencrypted PEM files"
            reason = problem if isinstance(error, ssl.SSLError) else error.strerror
            raise SetupError(
                f"cannot use {settings.tls_cert} and {settings.tls_key} for TLS: {reason}"
            ) from None
