"""Models with random weights, and caches full of pages in the modes that real text gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from op_cases import floats, ints, make_heads, random_matrix, random_norm

from shardline.config.kv import TIERS
from shardline.config.modes import FLOAT16, Mode, Scheme
from shardline.kernels.backend import Backend
from shardline.kernels.batch import PAGE_TOKENS
from shardline.kernels.pages.codec import encode
from shardline.kernels.pages.layout import KEYS, VALUES, CacheLayout, tile_shape
from shardline.kernels.program import Attend, Buffer, Embed, Gather, Heads, Op, Program, Project, Sample
from shardline.kernels.weights import Matrix, Planes

# The share of aged tiles at each width under `balanced`, as `shardline eval` reports it for SmolLM2-360M.
BALANCED_MIX = {
    KEYS: (Scheme.AFFINE, {2: 0.02, 3: 0.23, 4: 0.32, 5: 0.36, 6: 0.07}),
    VALUES: (Scheme.SYMMETRIC, {2: 0.24, 3: 0.35, 4: 0.40, 5: 0.01}),
}
_RECENT_PAGES = 3  # the window and the page being written; the first page stays exact too
_DISTINCT_ROWS = 1021


@dataclass(frozen=True)
class Sizes:
    """A model's shape, and the work that it is timed on."""

    layers: int
    hidden: int
    mlp: int
    vocabulary: int
    heads: Heads
    prompt: int
    short: tuple[int, int]  # streams and their context, for decode
    long: tuple[int, int]  # the same, for attention alone
    square: int  # the side of the product that shows the card's matrix rate
    repeats: int
    cases_every: int = 1


LLAMA_8B = Sizes(32, 4096, 14336, 128_256, make_heads(32, 8, 128), 2048, (256, 1000), (32, 8192), 8192, 30)
TINY = Sizes(2, 256, 256, 300, make_heads(4, 2, 64), 130, (5, 330), (2, 400), 64, 1, cases_every=20)


@cache
def _random_rows(format_name: str, columns: int) -> Matrix:
    return random_matrix(np.random.default_rng(columns), format_name, _DISTINCT_ROWS, columns)


def matrix(rng: np.random.Generator, format_name: str, rows: int, columns: int) -> Matrix:
    """Rows drawn from a small random matrix, which is quick. On the device, each has memory of its own."""
    source, order = _random_rows(format_name, columns), rng.integers(0, _DISTINCT_ROWS, rows)
    parts = {name: part for name, part in vars(source.planes(0, _DISTINCT_ROWS)).items() if part is not None}

    def planes(start: int, stop: int) -> Planes:
        return Planes(**{name: part[order[start:stop]] for name, part in parts.items()})

    return replace(source, rows=rows, planes=planes)


def decoder(sizes: Sizes, weights: str) -> Program:
    """`weights` is a format, or Q4_K_M: Q6_K for the head and half the value and down matrices, else Q4_K."""
    rng, heads = np.random.default_rng(0), sizes.heads
    queries, kv = heads.queries * heads.size, heads.kv * heads.size
    hidden, qkv, attended = (
        Buffer("hidden", sizes.hidden),
        Buffer("qkv", queries + 2 * kv),
        Buffer("out", queries),
    )
    gated, kept = Buffer("gated", sizes.mlp), Buffer("kept", sizes.hidden, "outputs")
    logits = Buffer("logits", sizes.vocabulary, "outputs")

    def weight(rows: int, columns: int = sizes.hidden, finer: bool = False) -> Matrix:
        return matrix(rng, ("Q6_K" if finer else "Q4_K") if weights == "Q4_K_M" else weights, rows, columns)

    ops: list[Op] = [Embed(weight(sizes.vocabulary), hidden)]
    for layer in range(sizes.layers):
        finer, norm = layer % 2 == 0, random_norm(rng, sizes.hidden)
        ops += [
            Project(hidden, (weight(queries), weight(kv), weight(kv, finer=finer)), qkv, norm),
            Attend(qkv, layer, attended),
            Project(attended, (weight(sizes.hidden, queries),), hidden, accumulate=True),
            Project(hidden, (weight(sizes.mlp), weight(sizes.mlp)), gated, norm, gated=True),
            Project(gated, (weight(sizes.hidden, sizes.mlp, finer),), hidden, accumulate=True),
        ]
    head = Project(kept, (weight(sizes.vocabulary, finer=True),), logits, random_norm(rng, sizes.hidden))
    return Program((*ops, Gather(hidden, kept), head, Sample(logits)), hidden, heads)


def histories(
    heads: Heads, layers: int, streams: int, context: int
) -> tuple[CacheLayout, Callable[[Backend], None]]:
    """A `balanced` cache, and what fills it so that stream i has `context` tokens in `page_ids(i, context)`.

    One layer of one stream is encoded on the host, and copied on the device to all the others.
    """
    rng, pages = np.random.default_rng(1), len(page_ids(0, context))
    layout = CacheLayout(heads.kv, heads.size, (TIERS["balanced"],) * layers)

    @cache
    def encoded(mode: Mode, kind: int) -> np.ndarray:
        return encode(np, floats(rng.standard_normal((1, *tile_shape(kind, heads.size)))), mode, kind)[0]

    tiles, tags = [], []
    for page, tile in np.ndindex(pages, 2 * heads.kv):
        scheme, shares = BALANCED_MIX[tile % 2]
        aged = 0 < page < pages - _RECENT_PAGES
        mode = Mode(scheme, int(rng.choice(list(shares), p=list(shares.values())))) if aged else FLOAT16
        data = encoded(mode, tile % 2)
        tiles.append(data if aged else np.pad(data, (0, layout.recent_sizes[tile] - len(data))))
        tags.append(mode.tag)
    unit, sizes = np.concatenate(tiles), np.array([len(tile) for tile in tiles])
    entries = ((sizes.cumsum() - sizes) << 8 | tags).reshape(1, pages, 1, -1)
    starts = np.arange(streams * layers) * len(unit)

    def fill(backend: Backend) -> None:
        backend.write(0, unit)
        backend.move(0 * starts[1:], starts[1:], np.full(len(starts) - 1, len(unit)))
        rows = entries + (starts.reshape(streams, 1, layers, 1) << 8)
        backend.assign(ints(range(streams * pages)), rows.reshape(streams * pages, -1))

    return replace(layout, arena_bytes=len(starts) * len(unit), max_pages=streams * pages), fill


def page_ids(stream: int, context: int) -> range:
    pages = -(-context // PAGE_TOKENS)
    return range(stream * pages, (stream + 1) * pages)
