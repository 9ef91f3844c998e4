"""The Python SDK. It imports grpcio and protobuf only."""

from shardline.client.aio import AsyncClient, AsyncSession, AsyncStream
from shardline.client.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    ShardlineError,
    UnauthenticatedError,
    UnavailableError,
)
from shardline.client.replies import Change, Chunk, DryStats, Logprob, Model, Reply, ToolCall, Usage
from shardline.client.requests import Options
from shardline.client.sync import Client, Session, Stream

__all__ = [
    "AsyncClient",
    "AsyncSession",
    "AsyncStream",
    "Change",
    "Chunk",
    "Client",
    "DeadlineExceededError",
    "DryStats",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "Logprob",
    "Model",
    "NotFoundError",
    "Options",
    "PermissionDeniedError",
    "Reply",
    "ResourceExhaustedError",
    "Session",
    "ShardlineError",
    "Stream",
    "ToolCall",
    "UnauthenticatedError",
    "UnavailableError",
    "Usage",
]
