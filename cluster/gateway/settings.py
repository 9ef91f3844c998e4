"""Where a gateway listens, and whom it serves."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

from shardline.config.errors import SetupError


@dataclass(frozen=True)
class GatewaySettings:
    """Raises SetupError if they are unsafe or cannot work."""

    host: str = "127.0.0.1"
    grpc_port: int = 50051  # 0 takes any free port
    http_port: int | None = 8000  # None serves no HTTP
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None  # PEM files, for both ports
    tls_key: Path | None = None
    drain_seconds: float = 30.0  # how long `drain` lets running requests finish
    max_sessions: int = 1024  # per API key
    session_idle_seconds: float = 3600.0

    def __post_init__(self) -> None:
        for name, port in (("gRPC", self.grpc_port), ("HTTP", self.http_port)):
            if port is not None and not 0 <= port <= 65535:
                raise SetupError(f"the {name} port must be from 0 to 65535, not {port}")
        for key in (*self.api_keys, *([] if self.admin_key is None else [self.admin_key])):
            if not (key and key.isascii() and key.isprintable() and key == key.strip()):
                raise SetupError("a key must be printable ASCII, not empty, with no space at either end")
        if self.admin_key in self.api_keys:
            raise SetupError("the admin key must differ from every API key")
        if not self.api_keys and not is_loopback(self.host):
            raise SetupError(
                f"listening on {self.host!r} needs an API key: set SHARDLINE_API_KEY or give --api-keys-file"
            )
        if (self.tls_cert is None) != (self.tls_key is None):
            raise SetupError("TLS needs both a certificate and its key")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
