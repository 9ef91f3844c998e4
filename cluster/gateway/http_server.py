"""Running uvicorn on the gateway's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import uvicorn

from shardline.cluster.gateway.http_api import HttpApi, fire
from shardline.cluster.gateway.service import Service
from shardline.cluster.gateway.settings import GatewaySettings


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
        http="httptools",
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
