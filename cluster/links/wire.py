"""The wire format: msgpack, with arrays as raw buffers and a closed list of dataclasses. Never pickle."""

from dataclasses import dataclass, fields
from typing import Any

import msgpack
import numpy as np

from shardline.cluster.tokens import Dry, Logprob, SamplingParams, TokenRequest
from shardline.kernels.batch import Batch, Floats, Samples, Sampling
from shardline.workers.step import Saving, StageReport, Step


@dataclass(frozen=True)
class Attach:
    """Router to stage: answer to me from now on, and pass steps to `successor`."""

    pipeline: bytes  # random. Work of any other, as from an old stage that thaws, is dropped.
    successor: str | None


@dataclass(frozen=True)
class Attached:
    """Stage to router: ready. The router picks an epoch above every stage's."""

    epoch: int


@dataclass(frozen=True)
class Work:
    """A step on its way down a pipeline, with what the stages before have added."""

    pipeline: bytes
    step: Step
    reports: tuple[StageReport, ...] = ()
    hidden: Floats | None = None


@dataclass(frozen=True)
class Result:
    """Last stage to router."""

    reports: tuple[StageReport, ...]
    samples: Samples | None


@dataclass(frozen=True)
class Broken:
    """Stage to router: a step raised here, or the successor stopped answering."""

    reason: str
    successor: bool = False


@dataclass(frozen=True)
class Idle:
    """Router to stage, when a step is long overdue. A stage that has no step under way sends it back."""


@dataclass(frozen=True)
class Submit:
    """Gateway to router. `stream` names the request on this connection."""

    stream: int
    revision: int
    request: TokenRequest
    resumed: bool = False  # it was accepted once, so it gets past a full queue


@dataclass(frozen=True)
class Allow:
    stream: int
    mask: bytes


@dataclass(frozen=True)
class Cancel:
    stream: int


@dataclass(frozen=True)
class Note:
    """What a stream is told besides a bare token."""

    stream: int
    cached_tokens: int = 0
    logprob: Logprob | None = None
    prompt_logprobs: tuple[Logprob, ...] = ()
    finish: str | None = None
    error: tuple[str, str, float | None] | None = None  # a RequestError's fault, message and retry hint


@dataclass(frozen=True)
class Update:
    """Router to gateway, at most once a step. `streams[i]` got `tokens[i]`.

    A stream may have several tokens, but only one note, which goes with the last of them.
    """

    streams: list[int]
    tokens: list[int]
    notes: list[Note]


_TYPES: tuple[Any, ...] = (
    *(Attach, Attached, Work, Result, Broken, Idle),
    *(Step, Batch, Sampling, Samples, StageReport, Saving),
    *(Submit, Allow, Cancel, Note, Update, TokenRequest, SamplingParams, Dry, Logprob),
)
_LAYOUTS = {kind: (kind.__name__, [field.name for field in fields(kind)]) for kind in _TYPES}


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()  # compiled kernels want writable arrays


_BUILDERS = {"array": _array} | {kind.__name__: kind for kind in _TYPES}


def _flatten(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"array": (value.dtype.str, value.shape, np.ascontiguousarray(value).data)}
    if isinstance(value, np.generic):
        return value.item()
    if type(value) not in _LAYOUTS:
        raise TypeError(f"{value!r} cannot be sent over a link")
    name, names = _LAYOUTS[type(value)]
    return {name: [getattr(value, field) for field in names]}


def _build(tagged: dict[str, tuple[Any, ...]]) -> Any:
    ((name, values),) = tagged.items()
    return _BUILDERS[name](*values)


def encode(message: object) -> bytes:
    return msgpack.packb(message, default=_flatten)


def decode(data: bytes) -> Any:
    """Lists come back as tuples."""
    return msgpack.unpackb(data, object_hook=_build, use_list=False)
