"""A client's gateways, and when and where a failed call is tried again."""

import os
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from shardline.client import shardline_pb2_grpc as rpc
from shardline.client.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    ShardlineError,
    UnavailableError,
)

Tls = bool | str | os.PathLike[str] | bytes

_LONGEST_TIMEOUT = 1e7  # seconds; gRPC takes a deadline that overflows for one that has passed
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit another's reconnect delay
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    # Pings find a gateway that froze or lost its network, however long a healthy stream stays silent.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
)


@dataclass(frozen=True)
class Endpoint:
    address: str
    channel: Any
    inference: rpc.InferenceStub
    admin: rpc.AdminStub


class Connection:
    """What the sync and async clients share. Calls go to one gateway until it fails, then to the next."""

    _grpc: Any  # grpc or grpc.aio

    def __init__(
        self,
        addresses: str | Sequence[str] = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: Tls = False,
        timeout: float | None = None,
        max_retries: int = 6,
    ) -> None:
        """
        addresses: HOST:PORT of one gateway, or of several in a list or between commas.
        api_key, admin_key: SHARDLINE_API_KEY and SHARDLINE_ADMIN_KEY if unset.
        tls: True to trust the usual authorities, or the path or PEM bytes of the certificates to trust.
        timeout: seconds for a whole call, retries included.
        max_retries: how often a call that makes no progress goes round the addresses again.
        """
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        self._addresses = [address.strip() for address in listed if address.strip()]
        if not self._addresses:
            raise InvalidArgumentError("addresses: give at least one HOST:PORT")
        if any(address.lower().startswith(("http://", "https://")) for address in self._addresses):
            raise InvalidArgumentError("addresses: give the gRPC port as HOST:PORT, not a URL")
        user, admin = _bearer("api_key", api_key), _bearer("admin_key", admin_key)
        self._metadata, self._admin_metadata = user or admin, admin or user
        self._credentials = None
        if tls:
            roots = None if tls is True else tls if isinstance(tls, bytes) else Path(tls).read_bytes()
            self._credentials = grpc.ssl_channel_credentials(roots)
        self._timeout = timeout and min(timeout, _LONGEST_TIMEOUT)
        self._max_retries = max_retries
        self._endpoints: dict[int, Endpoint] = {}
        self._current = 0
        self._closed = False

    def _endpoint(self, index: int) -> Endpoint:
        # Opened on first use, so that an async channel belongs to the loop that uses it.
        if self._closed:
            raise ShardlineError("the client is closed")
        if index not in self._endpoints:
            address = self._addresses[index]
            if self._credentials:
                channel = self._grpc.secure_channel(address, self._credentials, _CHANNEL_OPTIONS)
            else:
                channel = self._grpc.insecure_channel(address, _CHANNEL_OPTIONS)
            endpoint = Endpoint(address, channel, rpc.InferenceStub(channel), rpc.AdminStub(channel))
            self._endpoints.setdefault(index, endpoint)
        return self._endpoints[index]


Method = Callable[[Endpoint], Any]


def _bearer(name: str, key: str | None) -> tuple[tuple[str, str], ...]:
    key = (os.environ.get(f"SHARDLINE_{name.upper()}", "") if key is None else key).strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidArgumentError(f"{name}: must be printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


class Attempts:
    """One call's deadline and retries."""

    def __init__(self, connection: Connection, timeout: float | None, admin: bool = False) -> None:
        timeout = connection._timeout if timeout is None else min(timeout, _LONGEST_TIMEOUT)
        self._connection = connection
        self._metadata = connection._admin_metadata if admin else connection._metadata
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._index = connection._current
        self.failures = 0  # since the call last made progress

    @property
    def endpoint(self) -> Endpoint:
        return self._connection._endpoint(self._index)

    @property
    def remaining(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def start(self, method: Any, request: Any) -> Any:
        return method(request, timeout=self.remaining, metadata=self._metadata)

    def pause_after(self, error: ShardlineError) -> float:
        """Move to the next gateway and say how long to wait first, or raise if trying again cannot help."""
        connection, count = self._connection, len(self._connection._addresses)
        self.failures += 1
        rounds, tried = divmod(self.failures, count)
        may_pass = isinstance(error, UnavailableError) or error.retry_after is not None
        if not may_pass or rounds > connection._max_retries:
            raise error from None
        self._index = (self._index + 1) % count
        if isinstance(error, UnavailableError):
            connection._current = self._index
        pause = 0.0 if tried else (error.retry_after or min(0.05 * 2**rounds, 2)) * random.uniform(1, 1.25)
        if (remaining := self.remaining) is not None and remaining <= pause:
            if error.retry_after is not None:
                raise error from None
            raise DeadlineExceededError(f"the deadline leaves no time to try again: {error}") from None
        return pause
