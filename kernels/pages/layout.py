"""Where KV bytes lie. Every back end reads and writes exactly these layouts.

A page is PAGE_TOKENS tokens of one sequence. It has a *tile* per layer, KV head and kind (keys, values).
The directory holds `offset << 8 | mode tag` for each, as int64 [page id, tile].

A tile is a [depth, width] matrix that attention sums over its depth:

    keys    [head size, PAGE_TOKENS]   a row is a channel, after the rotary turn
    values  [PAGE_TOKENS, head size]   a row is a token, after a Hadamard rotation (undone on the output)

So scaling each row on its own gives per-channel keys and per-token values with one decoder, and a row's
scale can be folded into the query or the softmax weight that multiplies it.

Codes are packed down the depth: column j is one little-endian bit stream, whose 32-bit word w lies at
words[w, j]. Row r has bits [r * bits, (r + 1) * bits). Adjacent columns thus unpack with one shift.

    scheme      fields (see `fields`)                          value at [r, j]
    float16/32  floats                                         floats[r, j]
    affine      words, scale, centre                           scale[r] * (code - half) + centre[r]
    symmetric   words, scale                                   scale[r] * (code - half)
    lut         words, scale, table                            scale[r] * table[code]
    turbo3      words, scale                                   scale[r] * TURBO3_LEVELS[code]; for keys this
                                                               is the Hadamard rotation of each column
    int8        words, scale (one per token)                   scale[token] * (code - 128)
    sketch      words, scale, centre (rank rows), mean, basis  mean[r] + sum_k basis[k, r] * affine[k, j]
    project     the same, with `CacheLayout.bases` as basis

where half = (2^bits - 1) / 2. A recent tile holds garbage, NaN included, past the last token written.

In a layer that ages, a recent key tile is followed by the page's *statistics*, by which the planner weighs
errors. They are float32 sums over the page's tokens, each averaged over the group's query heads, and writing
the page's first token resets them. So they depend on the page's own prefix, and on no other request.

    energy  [head size / 2]  q^2, averaged over both channels of each rotary pair
    reach   [1]              the squared attention weights on *distant* tokens: those of the token's own page
                             less NEAR_PAGES, or earlier, but not of the first page. A token that is too early
                             to have any adds EARLY_REACH.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from shardline.config.kv import Policy
from shardline.config.modes import Mode, Scheme
from shardline.kernels.batch import PAGE_TOKENS

KEYS, VALUES = 0, 1
TILE_ALIGN = 64
LUT_ENTRIES = 16  # a table of fewer levels repeats to fill them
SKETCH_RANK = 8
NEAR_PAGES = 2
EARLY_REACH = 0.01
TURBO3_LEVELS = (-2.152, -1.344, -0.756, -0.245, 0.245, 0.756, 1.344, 2.152)


@dataclass(frozen=True)
class Field:
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * np.dtype(self.dtype).itemsize


def tile_shape(kind: int, head_size: int) -> tuple[int, int]:
    return (head_size, PAGE_TOKENS) if kind == KEYS else (PAGE_TOKENS, head_size)


def statistics_bytes(head_size: int) -> int:
    return head_size * 2 + TILE_ALIGN


def project_rank(head_size: int) -> int:
    return head_size // 2


@cache
def fields(mode: Mode, kind: int, head_size: int) -> dict[str, Field]:
    """A tile's arrays, which lie end to end in this order."""
    depth, width = tile_shape(kind, head_size)
    scheme = mode.scheme
    if scheme in (Scheme.FLOAT16, Scheme.FLOAT32):
        return {"floats": Field(0, scheme.name.lower(), (depth, width))}
    rows = {Scheme.SKETCH: SKETCH_RANK, Scheme.PROJECT: project_rank(head_size)}.get(scheme, depth)
    halves: dict[str, tuple[int, ...]] = {"scale": (PAGE_TOKENS if scheme == Scheme.INT8 else rows,)}
    if scheme in (Scheme.AFFINE, Scheme.SKETCH, Scheme.PROJECT):
        halves["centre"] = (rows,)
    if scheme in (Scheme.SKETCH, Scheme.PROJECT):
        halves["mean"] = (depth,)
    if scheme == Scheme.SKETCH:
        halves["basis"] = (rows, depth)
    if scheme == Scheme.LUT:
        halves["table"] = (LUT_ENTRIES,)
    last = Field(0, "uint32", (math.ceil(rows * mode.bits / 32), width))
    found = {"words": last}
    for name, shape in halves.items():
        found[name] = last = Field(last.end, "float16", shape)
    return found


def tile_bytes(mode: Mode, kind: int, head_size: int) -> int:
    end = max(field.end for field in fields(mode, kind, head_size).values())
    return math.ceil(end / TILE_ALIGN) * TILE_ALIGN


@cache
def hadamard(head_size: int) -> NDArray[np.float32]:
    """A head's rotation, its own inverse: Sylvester blocks of the largest power of two that divides it."""
    block = np.ones((1, 1))
    while len(block) < head_size & -head_size:
        block = np.block([[block, block], [block, -block]]) / math.sqrt(2)
    return np.kron(np.eye(head_size // len(block)), block).astype(np.float32)


@dataclass(frozen=True, eq=False)
class CacheLayout:
    """The shape of one stage's cache. A page's tiles are numbered (layer * kv_heads + head) * 2 + kind."""

    kv_heads: int
    head_size: int
    policies: tuple[tuple[Policy, Policy], ...]  # [layer][kind]
    arena_bytes: int = 0
    max_pages: int = 0
    bases: NDArray[np.float32] | None = None  # [layer, head, project_rank, head size], if a policy has M4

    @property
    def tiles(self) -> int:
        return len(self.policies) * self.kv_heads * 2

    @property
    def ages(self) -> bool:
        return any(policy.candidates for pair in self.policies for policy in pair)

    def policy(self, tile: int) -> Policy:
        return self.policies[tile // (2 * self.kv_heads)][tile % 2]

    def has_statistics(self, layer: int) -> bool:
        return any(policy.candidates for policy in self.policies[layer])

    @cached_property
    def recent_sizes(self) -> NDArray[np.int64]:
        """The bytes of each tile of a recent page, statistics included."""
        sizes = [
            [
                tile_bytes(keys.recent, KEYS, self.head_size)
                + self.has_statistics(layer) * statistics_bytes(self.head_size),
                tile_bytes(values.recent, VALUES, self.head_size),
            ]
            for layer, (keys, values) in enumerate(self.policies)
        ]
        return np.tile(np.array(sizes, np.int64).reshape(-1, 2), self.kv_heads).ravel()

    @property
    def page_bytes(self) -> int:
        return int(self.recent_sizes.sum())

    @cached_property
    def recent_entries(self) -> NDArray[np.int64]:
        """The directory row of a recent page that starts at offset 0."""
        tags = np.array([self.policy(tile).recent.tag for tile in range(self.tiles)], np.int64)
        return (self.recent_sizes.cumsum() - self.recent_sizes) << 8 | tags
