"""Where tensors lie in their files, checked against the architecture and read a band at a time."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from shardline.config.errors import SetupError
from shardline.kernels.formats import Format
from shardline.kernels.program import Vector
from shardline.kernels.weights import Matrix, Planes
from shardline.workers.architecture import EMBEDDING, HEAD, Architecture, layer_tensor
from shardline.workers.checkpoints.files import File
from shardline.workers.families import EXPERTS_REFUSAL

_SAMPLE_BYTES = 512


@dataclass(frozen=True)
class Tensor:
    name: str  # as its file has it
    file: File
    format: Format
    shape: tuple[int, ...]
    offset: int
    gain: float = 1.0
    paired_rows: int = 0  # if set, each run of this many rows is a head whose rotary pairs are adjacent

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(math.prod(self.shape))

    def refuse(self, reason: str) -> SetupError:
        return self.file.refuse(f"tensor {self.name[:200]!r} {reason}")

    def checked(self, stated_bytes: int | None = None) -> "Tensor":
        """This tensor, if the file has all of it. `stated_bytes` is its length by the file's header."""
        shape = list(self.shape)
        if not shape or min(shape) < 1:
            raise self.refuse(f"is empty: its shape is {shape}")
        if self.nbytes >= 2**63:
            raise self.refuse(f"has a shape whose size overflows: {shape}")
        if shape[-1] % self.format.block_values:
            raise self.refuse(
                f"has rows of {shape[-1]} values, which are not whole {self.format.name} blocks"
            )
        present = max(self.file.size - self.offset, 0)
        found = present if stated_bytes is None else max(min(stated_bytes, present), 0)
        if found < self.nbytes:
            cause = "; the file is truncated" * (present < self.nbytes)
            raise self.refuse(f"has {found} bytes, and needs {self.nbytes} for shape {shape}{cause}")
        return self

    def matrix(self) -> Matrix:
        rows, columns = math.prod(self.shape[:-1]), self.shape[-1]
        return Matrix(self.name, self.format.layout, rows, columns, self._planes, self.gain)

    def vector(self) -> Vector:
        with np.errstate(all="ignore"):
            values = replace(self, paired_rows=0).matrix().values().reshape(-1)
        if not np.isfinite(values).all():
            raise self.refuse("holds values that are not finite")
        return values[self._stored_rows(0, len(values))] if self.paired_rows else values

    def sample(self) -> bytes:
        """A few bytes from the start, middle and end: enough to tell separately trained weights apart."""
        size = min(_SAMPLE_BYTES, self.nbytes)
        return b"".join(self.file.read(self.offset + (self.nbytes - size) * i // 2, size) for i in range(3))

    def _stored_rows(self, start: int, stop: int) -> np.ndarray:
        """Where the file has the rows that go at [start, stop) once rotary pairs are split halves."""
        head, channel = np.divmod(np.arange(start, stop), self.paired_rows)
        side, pair = np.divmod(channel, self.paired_rows // 2)
        return head * self.paired_rows + pair * 2 + side

    def _planes(self, start: int, stop: int) -> Planes:
        width = self.format.nbytes(self.shape[-1])
        rows = self._stored_rows(start, stop) if self.paired_rows else None
        if rows is not None:
            start, stop = int(rows.min()), int(rows.max()) + 1
        raw = self.file.array(self.offset + start * width, (stop - start) * width).reshape(-1, width)
        return self.format.decode(raw if rows is None else raw[rows - start])


Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Contents:
    """What a reader finds: exactly the architecture's tensors, under their Hugging Face names."""

    architecture: Architecture
    tensors: Tensors


def by_name(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in named:
        if tensors.setdefault(name, tensor) is not tensor:
            raise tensor.refuse("appears twice")
    return tensors


def as_tensors_say(architecture: Architecture, tensors: Tensors) -> Architecture:
    """For formats whose metadata leaves tying and biases to be seen from the tensors."""
    return replace(
        architecture,
        tied=HEAD not in tensors,
        qkv_bias=architecture.qkv_bias or layer_tensor(0, "self_attn.q_proj.bias") in tensors,
        output_bias=layer_tensor(0, "self_attn.o_proj.bias") in tensors,
    )


def assemble(label: str, architecture: Architecture, tensors: Tensors, adjacent_pairs: bool) -> Contents:
    """Check that the tensors are the architecture's, no more and no fewer."""
    shapes = architecture.shapes()
    for name, tensor in tensors.items():
        if "expert" in name or "_exps" in name:
            raise tensor.file.refuse(EXPERTS_REFUSAL)
    for name, shape in shapes.items():
        if name not in tensors:
            raise SetupError(f"{label}: tensor {name!r} is missing")
        if tensors[name].shape != shape:
            raise tensors[name].refuse(
                f"has shape {list(tensors[name].shape)}; the model needs {list(shape)}"
            )
    for name, tensor in tensors.items():
        if name not in shapes:
            raise tensor.refuse(f"is no part of this {architecture.family} model, and cannot be ignored")
    in_order = sorted(tensors.values(), key=lambda tensor: (tensor.file.label, tensor.offset))
    for tensor, following in itertools.pairwise(in_order):
        if tensor.file is following.file:
            tensor.checked(following.offset - tensor.offset)
    if adjacent_pairs:
        turned = (name for name in tensors if ".self_attn.q_" in name or ".self_attn.k_" in name)
        tensors = tensors | {
            name: replace(tensors[name], paired_rows=architecture.heads.size) for name in turned
        }
    return Contents(architecture, tensors)


def without_copied_head(tensors: Tensors) -> Tensors:
    """Drop the head of a tied model that was saved twice. A head that differs is the model's own."""
    head, embedding = tensors.get(HEAD), tensors.get(EMBEDDING)
    if head and (not embedding or (head.shape, head.sample()) == (embedding.shape, embedding.sample())):
        return {name: tensor for name, tensor in tensors.items() if name != HEAD} | {
            EMBEDDING: embedding or head
        }
    return tensors
