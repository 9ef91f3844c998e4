"""Encrypted sockets that only holders of one key can reach, and that notice a silent peer.

Both ends derive the same CURVE key pair from the key. The handshake never sends the listener's public key,
and cannot be started without it, so a stranger gets no message in or out.

Heartbeats are ZeroMQ's own. Its I/O thread sends and answers them without the GIL, so a long step is never
taken for death, while a frozen process or a cut cable is.
"""

import secrets
from typing import Any

import zmq
from zmq.utils import z85

HEARTBEAT_MS = 500
SILENCE_MS = 3000
CONNECT_MS = 4000


def new_key() -> bytes:
    return secrets.token_bytes(32)


def _socket(context: zmq.Context[Any], kind: int, key: bytes) -> Any:
    socket = context.socket(kind)
    secret = z85.encode(key)
    socket.curve_secretkey, socket.curve_publickey = secret, zmq.curve_public(secret)
    socket.linger = 0
    # A full queue would stop heartbeats from being read. What is in flight is bounded by the protocol.
    socket.sndhwm = socket.rcvhwm = 0
    socket.handshake_ivl = CONNECT_MS
    socket.heartbeat_timeout = SILENCE_MS
    return socket


class Listener:
    """A port that any number of links dial. `watch` also drops those that fall silent."""

    def __init__(self, context: zmq.Context[Any], host: str, key: bytes, watch: bool = False) -> None:
        self.socket = _socket(context, zmq.ROUTER, key)
        self.socket.curve_server = True
        self.socket.router_mandatory = True
        self.socket.heartbeat_ivl = HEARTBEAT_MS if watch else 0
        self.socket.ipv6 = ":" in host
        self.socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address: str = self.socket.last_endpoint.decode()

    def send(self, peer: bytes, data: bytes) -> bool:
        """Whether the peer is still connected."""
        try:
            self.socket.send(peer, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self.socket.send(data, copy=False)
        return True


class Link:
    """One connection to a listener. `alarm` turns readable when it fails, after which the link is spent."""

    def __init__(self, context: zmq.Context[Any], address: str, key: bytes) -> None:
        self.socket = _socket(context, zmq.DEALER, key)
        self.socket.curve_serverkey = zmq.curve_public(z85.encode(key))
        self.socket.heartbeat_ivl = HEARTBEAT_MS
        self.socket.connect_timeout = CONNECT_MS
        self.socket.ipv6 = "[" in address
        # Named at random: the default name reuses a file descriptor that a closing link may still hold.
        self.alarm = self.socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED, f"inproc://alarm-{secrets.token_hex(8)}"
        )
        self.socket.connect(address)

    def send(self, data: bytes) -> None:
        self.socket.send(data, copy=False)

    def close(self) -> None:
        self.socket.disable_monitor()
        self.alarm.close(linger=0)
        self.socket.close()
