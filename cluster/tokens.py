"""The token-level service that gateways are built on: what they ask of a cluster, and what they get."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Protocol

from shardline.config.engine import ModelSource


class Fault(Enum):
    """Why a request failed, named as gRPC names its status codes."""

    INVALID_ARGUMENT = "invalid_argument"
    NOT_FOUND = "not_found"
    FAILED_PRECONDITION = "failed_precondition"
    RESOURCE_EXHAUSTED = "resource_exhausted"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    UNAUTHENTICATED = "unauthenticated"
    PERMISSION_DENIED = "permission_denied"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class RequestError(Exception):
    """One request cannot be served. The message is for its sender."""

    def __init__(self, fault: Fault, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.fault = fault
        self.retry_after = retry_after  # seconds, when trying again later can help


@dataclass(frozen=True)
class Dry:
    multiplier: float
    base: float = 1.75
    allowed_length: int = 8
    window: int = 512
    breakers: tuple[int, ...] = ()
    include_prompt: bool = False


@dataclass(frozen=True)
class DryStats:
    """Positions count generated tokens from 0."""

    fires: int = 0
    max_match: int = 0
    max_penalty: float = 0.0
    sum_penalty: float = 0.0
    first_position: int | None = None
    last_position: int | None = None


@dataclass(frozen=True)
class SamplingParams:
    """Validated, with every default filled in."""

    seed: int  # 0 to 2^64 - 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0  # over prompt and reply
    presence_penalty: float = 0.0  # over the reply
    frequency_penalty: float = 0.0
    dry: Dry | None = None


@dataclass(frozen=True)
class TokenRequest:
    """One choice of one request. Choices that arrive together share their prompt's pages."""

    request_id: str  # for logs
    prompt: tuple[int, ...]
    max_tokens: int  # counts `generated` too; 0 only scores the prompt
    sampling: SamplingParams
    generated: tuple[int, ...] = ()  # the reply so far, when resuming; not sent back again
    choice: int = 0
    stop_ids: tuple[int, ...] = ()  # the stop token is the last one sent
    logprobs: int | None = None  # how many of the best to report beside each token's own
    prompt_logprobs: int | None = None
    guided: bool = False  # each token waits for `TokenStream.allow`
    scope: bytes = b""  # prefixes are shared only within one scope (API key and cache salt)
    timeout: float | None = None  # seconds from now


@dataclass(frozen=True)
class Logprob:
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class TokenEvent:
    """Whatever is new since the last event. A slow reader gets fewer, larger events."""

    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()  # one per token, if asked for
    prompt_logprobs: tuple[Logprob, ...] = ()  # whole, in the first event: one per prompt token but the first
    cached_tokens: int = 0  # the same in every event
    finish: Literal["stop", "length"] | None = None


class TokenStream(Protocol):
    """A running request. It outlives stages and routers; iterating raises RequestError if it fails."""

    def __aiter__(self) -> AsyncIterator[TokenEvent]: ...

    def allow(self, mask: bytes) -> None:
        """Give a guided request's next token its bit mask: ceil(vocabulary / 32) little-endian words."""

    def close(self) -> None:
        """Cancel the request if it still runs. Always call it."""


@dataclass(frozen=True)
class Revision:
    """One revision of a served model."""

    name: str
    number: int
    source: ModelSource  # pinned
    vocabulary: int  # rows of logits, which may be more than the tokenizer has
    max_context: int
    kv_tier: str


@dataclass(frozen=True)
class Change:
    """A line of progress from an apply, rollback or delete. The last one has an outcome."""

    message: str
    outcome: Literal["done", "refused", "rolled_back"] | None = None


@dataclass(frozen=True)
class RolloutFile:
    name: str  # for messages
    content: bytes = field(repr=False)


class Cluster(Protocol):
    """A gateway's view of the cluster. Every method is called on the gateway's event loop."""

    def revisions(self) -> list[Revision]:
        """Every revision that is serving or about to, so that its tokenizer can be loaded ahead."""

    def choose(self, model: str | None, revision: int | None = None) -> Revision:
        """The revision a request goes to: the one named, or else by the rollout's traffic shares."""

    def generate(self, revision: Revision, request: TokenRequest) -> TokenStream: ...

    def can_answer(self) -> bool:
        """Whether some model could answer a request now."""

    async def status(self) -> dict[str, Any]:
        """What `shardline status --json` prints."""

    async def plan(self, file: RolloutFile) -> dict[str, Any]: ...

    def apply(self, file: RolloutFile) -> AsyncIterator[Change]: ...

    def rollback(self, name: str, to: int | None) -> AsyncIterator[Change]: ...

    def delete(self, name: str) -> AsyncIterator[Change]: ...
