"""Running uvicorn on the gateway's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardline.cluster.gateway import limits
from shardline.cluster.gateway.http_api import HttpApi, fire
from shardline.cluster.gateway.service import Service
from shardline.cluster.gateway.settings import GatewaySettings


class _Protocol(HttpToolsProtocol):
    """httptools keeps headers of any size, and they come before any key is checked."""

    _head_bytes: int | None = None  # None unless headers are being read

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > limits.HEADER_BYTES:
                self.send_400_response("The request's headers are too large.")


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # signals belong to the program that runs the gateway


@asynccontextmanager
async def serve_http(
    service: Service, settings: GatewaySettings, listener: socket.socket
) -> AsyncIterator[None]:
    api = HttpApi(service)
    config = uvicorn.Config(
        api.app,
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # a query string can hold anything
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than common proxies and clients keep an idle connection
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        for interrupt in api.interrupts:
            fire(interrupt)
        await asyncio.wait([serving], timeout=1)
        for connection in list(server.server_state.connections):  # those whose clients have stopped reading
            connection.transport.abort()
        await serving
