"""What the SDK's calls return."""

from dataclasses import dataclass, field

from shardline.client import shardline_pb2 as pb


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that were not computed again
    completion_tokens: int = 0  # of all choices


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a chunk, a call's first part has its id and name, and every part adds to its arguments."""

    index: int
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class DryStats:
    """Positions count generated tokens from 0."""

    fires: int = 0
    max_match: int = 0
    max_penalty: float = 0.0
    sum_penalty: float = 0.0
    first_position: int | None = None
    last_position: int | None = None


@dataclass(slots=True)
class Chunk:
    """What is new in one choice. In a Reply, all of that choice."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None  # in a choice's last chunk: "stop", "length" or "tool_calls"
    dry: DryStats | None = None  # in a choice's last chunk, if DRY is on
    usage: Usage | None = None  # in the request's last chunk
    revision: int = 0


@dataclass(frozen=True)
class Reply:
    """A whole answer. The fields from `text` to `dry` are those of its first choice."""

    text: str
    token_ids: list[int]
    reasoning_content: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprob]
    finish_reason: str | None
    dry: DryStats | None
    choices: list[Chunk] = field(repr=False)
    prompt_token_ids: list[int] = field(repr=False)
    prompt_logprobs: list[Logprob]  # of every prompt token but the first
    usage: Usage
    model: str
    revision: int
    seed: int
    request_id: str


@dataclass(frozen=True)
class Model:
    name: str
    revision: int
    source: str
    max_context: int
    kv_tier: str

    @classmethod
    def read(cls, model: pb.Model) -> "Model":
        return cls(model.name, model.revision, model.source, model.max_context, model.kv_tier)


@dataclass(frozen=True)
class Change:
    """How an apply, rollback or delete ended."""

    message: str
    outcome: str  # "done", "refused" or "rolled_back"
