"""The op program: a stage's share of the decoder as a flat list of coarse ops over fixed float32 buffers.

Whatever changes per step comes from a `Batch`. `reference.py` defines what each op computes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.weights import Matrix

Vector = NDArray[np.float32]
HEAD_MULTIPLE = 32  # head sizes are multiples of this,
MAX_HEAD_SIZE = 256  # up to this


@dataclass(frozen=True)
class Buffer:
    """A [rows, width] array, with a row per token of the step or per output it asks for."""

    name: str
    width: int
    rows: Literal["tokens", "outputs"] = "tokens"


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalisation: x / sqrt(mean(x^2) + epsilon) * weight."""

    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Heads:
    """The attention geometry of every layer. Rotary pairs are split halves: channels i and i + size / 2."""

    queries: int
    kv: int
    size: int
    frequencies: Vector  # [size / 2]: pair i turns by float32(position) * frequencies[i]
    rotary_gain: float = 1.0  # multiplies both cosine and sine (YaRN)

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True, eq=False)
class Embed:
    table: Matrix
    out: Buffer


@dataclass(frozen=True, eq=False)
class Project:
    """Multiply `source`, after `norm`, by each matrix, and lay the products side by side, plus `bias`.

    If `gated` there are two matrices of one height and no bias, and the result is silu(first) * second.
    If `accumulate` the result is added to `out`. The matrices' layouts may differ.
    """

    source: Buffer
    matrices: tuple[Matrix, ...]
    out: Buffer
    norm: Norm | None = None
    bias: Vector | None = None
    gated: bool = False
    accumulate: bool = False


@dataclass(frozen=True, eq=False)
class Attend:
    """Rotate and store a step's keys and values, then attend causally over the paged cache.

    `source` is [queries | keys | values], and may be overwritten. `layer` counts from the stage's first.
    """

    source: Buffer
    layer: int
    out: Buffer
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None
    window: int | None = None  # a token sees itself and the window - 1 before it


@dataclass(frozen=True, eq=False)
class Gather:
    """Copy the rows that `Batch.outputs` names, so that later ops skip the rest."""

    source: Buffer
    out: Buffer


@dataclass(frozen=True, eq=False)
class Sample:
    """Choose or score one token per row of logits, as `Batch.sampling` says."""

    logits: Buffer


Op = Embed | Project | Attend | Gather | Sample


@dataclass(frozen=True, eq=False)
class Program:
    """Without an Embed, `hidden` is filled from the stage before; without a Sample, it goes to the next."""

    ops: tuple[Op, ...]
    hidden: Buffer
    heads: Heads

    @property
    def embeds(self) -> bool:
        return any(isinstance(op, Embed) for op in self.ops)

    @property
    def logits(self) -> Buffer | None:
        return next((op.logits for op in self.ops if isinstance(op, Sample)), None)

    def buffers(self) -> list[Buffer]:
        used = (value for op in self.ops for value in vars(op).values() if isinstance(value, Buffer))
        return list(dict.fromkeys([self.hidden, *used]))

    def matrices(self) -> list[Matrix]:
        """Each matrix once, though tied embeddings use theirs twice."""
        return list(dict.fromkeys(self._matrix_uses()))

    def _matrix_uses(self) -> Iterator[Matrix]:
        for op in self.ops:
            if isinstance(op, Embed):
                yield op.table
            elif isinstance(op, Project):
                yield from op.matrices
