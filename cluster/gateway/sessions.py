"""The sessions that one gateway holds: token lists, private to their key, bounded in number and idle time."""

import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway import limits
from shardline.cluster.gateway.fields import FieldError, quote
from shardline.cluster.tokens import Fault


@dataclass(eq=False)
class Session:
    """One state of a session. A turn replaces it whole, so one that began earlier cannot commit."""

    state: pb.SessionState
    writer: str  # the id of the client that made it, if it gave one
    used: float = field(default_factory=time.monotonic)

    def gives_way_to(self, turn: pb.Turn) -> bool:
        """Whether the turn's copy loses nothing of another client's. An empty session may be a reset."""
        held, restored = self.state.token_ids[:], turn.restore.token_ids
        contained = restored[: len(held)] == held if held else not restored
        return contained or self.writer == turn.writer != ""


class Sessions:
    def __init__(self, limit: int, idle_seconds: float) -> None:
        self._limit = limit
        self._idle_seconds = idle_seconds
        self._by_tenant: defaultdict[bytes, OrderedDict[str, Session]] = defaultdict(OrderedDict)

    def get(self, tenant: bytes, name: str) -> Session:
        if (session := self._find(tenant, name)) is None:
            raise FieldError("session", f"{quote(name)} is unknown here, or has expired", Fault.NOT_FOUND)
        return session

    def put(self, tenant: bytes, name: str, state: pb.SessionState, writer: str) -> Session:
        _check(name)
        if len(writer) > limits.NAME_CHARACTERS:
            raise FieldError("session.writer", f"may have at most {limits.NAME_CHARACTERS} characters")
        sessions = self._by_tenant[tenant]
        session = sessions[name] = Session(pb.SessionState(), writer)
        session.state.CopyFrom(state)  # or it would keep the whole request that it is part of alive
        sessions.move_to_end(name)
        if len(sessions) > self._limit:
            sessions.popitem(last=False)
        return session

    def begin(self, tenant: bytes, turn: pb.Turn) -> Session:
        """The state that a turn starts from."""
        held = self._find(tenant, turn.name)
        if turn.HasField("restore"):
            if held and not held.gives_way_to(turn):
                problem = f"{quote(turn.name)} was changed by another client; refresh or reset it"
                raise FieldError("session", problem, Fault.FAILED_PRECONDITION)
            session = self.put(tenant, turn.name, turn.restore, turn.writer)
        elif turn.expected_length == 0:
            session = held or self.put(tenant, turn.name, pb.SessionState(), turn.writer)
        else:
            session = self.get(tenant, turn.name)
        if (length := len(session.state.token_ids)) != turn.expected_length:
            problem = f"{quote(turn.name)} holds {length} tokens, not the {turn.expected_length} expected"
            raise FieldError("session", f"{problem}; refresh or reset it", Fault.FAILED_PRECONDITION)
        return session

    def commit(self, tenant: bytes, turn: pb.Turn, began: Session, state: pb.SessionState) -> None:
        if self._find(tenant, turn.name) not in (began, None):
            problem = (
                f"{quote(turn.name)} was changed by another turn or a reset, so this one did not join it"
            )
            raise FieldError("session", problem, Fault.FAILED_PRECONDITION)
        self.put(tenant, turn.name, state, turn.writer)

    def expire(self) -> None:
        oldest = time.monotonic() - self._idle_seconds
        for sessions in self._by_tenant.values():
            while sessions and next(iter(sessions.values())).used < oldest:
                sessions.popitem(last=False)

    def _find(self, tenant: bytes, name: str) -> Session | None:
        _check(name)
        self.expire()
        sessions = self._by_tenant[tenant]
        if session := sessions.get(name):
            session.used = time.monotonic()
            sessions.move_to_end(name)
        return session


def _check(name: str) -> None:
    if not 0 < len(name) <= limits.NAME_CHARACTERS:
        raise FieldError("session", f"its name must have 1 to {limits.NAME_CHARACTERS} characters")
