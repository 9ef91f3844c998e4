"""The NumPy back end. It defines what each op means, and is written for clarity alone."""

import numpy as np
from numpy.typing import NDArray

from shardline.config.modes import Mode
from shardline.kernels.backend import Done, Pending
from shardline.kernels.batch import PAGE_TOKENS, Batch, Floats, Ints, Limits, Samples, Sampling
from shardline.kernels.host import HostPages
from shardline.kernels.pages.codec import decode
from shardline.kernels.pages.layout import (
    EARLY_REACH,
    KEYS,
    NEAR_PAGES,
    VALUES,
    CacheLayout,
    fields,
    hadamard,
    tile_bytes,
)
from shardline.kernels.program import Attend, Embed, Gather, Norm, Program, Project, Sample


class ReferenceBackend(HostPages):
    def __init__(self, program: Program, cache: CacheLayout, limits: Limits) -> None:
        super().__init__(cache)
        self._program = program
        self._weights = {matrix: matrix.values() for matrix in program.matrices()}
        self._sampled: Ints = np.zeros(0, np.int32)

    def launch(self, batch: Batch, hidden: Floats | None) -> Pending[Floats | Samples]:
        rows = {} if hidden is None else {self._program.hidden: hidden}
        for op in self._program.ops:
            match op:
                case Embed():
                    tokens = [
                        token if token >= 0 else max(self._sampled[-1 - token], 0) for token in batch.tokens
                    ]
                    rows[op.out] = self._weights[op.table][tokens]
                case Project():
                    product = self._project(op, rows[op.source])
                    rows[op.out] = rows[op.out] + product if op.accumulate else product
                case Attend():
                    chunks = range(len(batch.positions))
                    rows[op.out] = np.concatenate(
                        [self._attend(op, rows[op.source], batch, i) for i in chunks]
                    )
                case Gather():
                    rows[op.out] = rows[op.source][batch.outputs]
                case Sample():
                    samples = sample(rows[op.logits], batch.sampling, batch.keep_logits)
                    self._sampled = samples.tokens
                    return Done(samples)
        return Done(rows[self._program.hidden])

    def close(self) -> None:
        self._weights.clear()

    def _project(self, op: Project, source: Floats) -> Floats:
        products = [_normalise(source, op.norm) @ self._weights[matrix].T for matrix in op.matrices]
        if op.gated:
            gate, up = products
            return gate * (1 + np.tanh(gate / 2)) / 2 * up
        joined = np.concatenate(products, axis=1)
        return joined if op.bias is None else joined + op.bias

    def _attend(self, op: Attend, source: Floats, batch: Batch, chunk: int) -> Floats:
        heads = self._program.heads
        rows = source[batch.offsets[chunk] : batch.offsets[chunk + 1]]
        pages = batch.pages[batch.page_offsets[chunk] : batch.page_offsets[chunk + 1]]
        positions = batch.positions[chunk] + np.arange(len(rows))
        q, k, v = np.split(rows.reshape(len(rows), -1, heads.size), [heads.queries, -heads.kv], axis=1)
        q = self._turn(_normalise(q, op.query_norm), positions).reshape(len(rows), heads.kv, -1, heads.size)
        k = self._turn(_normalise(k, op.key_norm), positions)
        v = v @ hadamard(heads.size)
        age = positions[:, None, None] - np.arange(positions[-1] + 1)
        visible = (age >= 0) & (age < (op.window or np.inf))
        out = np.empty_like(q)
        for head in range(heads.kv):
            tile = (op.layer * heads.kv + head) * 2
            for row, position in enumerate(positions):
                page, slot = pages[position // PAGE_TOKENS], position % PAGE_TOKENS
                self._store(page, tile, slot, k[row, head], v[row, head])
            keys = np.concatenate([self._tile(page, tile + KEYS) for page in pages], axis=1)
            values = np.concatenate([self._tile(page, tile + VALUES) for page in pages])
            scores = q[:, head] @ keys[:, : positions[-1] + 1] / np.sqrt(heads.size)
            weights = _softmax(np.where(visible, scores, -np.inf))
            out[:, head] = weights @ values[: positions[-1] + 1]
            for row, position in enumerate(positions if self.cache.has_statistics(op.layer) else ()):
                self._tally(pages, tile, position, q[row, head], weights[row])
        return (out @ hadamard(heads.size)).reshape(len(rows), -1)

    def _turn(self, x: Floats, positions: NDArray[np.int64]) -> Floats:
        heads = self._program.heads
        angles = (positions.astype(np.float32)[:, None] * heads.frequencies)[:, None]
        cos, sin = np.cos(angles) * heads.rotary_gain, np.sin(angles) * heads.rotary_gain
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def _store(self, page: int, tile: int, slot: int, key: Floats, value: Floats) -> None:
        size = self.cache.head_size
        for kind, vector in (KEYS, key), (VALUES, value):
            offset, tag = divmod(int(self.directory[page, tile + kind]), 256)
            field = fields(Mode.from_tag(tag), kind, size)["floats"]
            floats = self.arena[offset : offset + field.end].view(field.dtype).reshape(field.shape)
            largest = np.finfo(field.dtype).max
            (floats.T if kind == KEYS else floats)[slot] = np.clip(vector, -largest, largest)

    def _tally(self, pages: Ints, tile: int, position: int, queries: Floats, weights: Floats) -> None:
        """Add one token to its page's statistics."""
        size, (page, slot) = self.cache.head_size, divmod(position, PAGE_TOKENS)
        start = (self.directory[pages[page], tile] >> 8) + tile_bytes(
            self.cache.policy(tile).recent, KEYS, size
        )
        sums = self.arena[start:][: size * 2 + 4].view(np.float32)
        distant = weights[:, PAGE_TOKENS : (page - NEAR_PAGES + 1) * PAGE_TOKENS]
        reach = (distant**2).sum(axis=1).mean() if page > NEAR_PAGES else EARLY_REACH
        sums[:] = np.append((queries**2).reshape(-1, size // 2).mean(axis=0), reach) + (sums if slot else 0)

    def _tile(self, page: int, tile: int) -> Floats:
        cache, kind = self.cache, tile % 2
        offset, tag = divmod(int(self.directory[page, tile]), 256)
        mode = Mode.from_tag(tag)
        data = self.arena[None, offset : offset + tile_bytes(mode, kind, cache.head_size)]
        bases = None if cache.bases is None else cache.bases[divmod(tile // 2, cache.kv_heads)][None]
        with np.errstate(invalid="ignore"):  # garbage past the last token
            return decode(np, data, mode, kind, cache.head_size, bases)[0]


def _normalise(x: Floats, norm: Norm | None) -> Floats:
    if norm is None:
        return x
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + np.float32(norm.epsilon)) * norm.weight


def _softmax(x: NDArray[np.floating]) -> NDArray[np.floating]:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def probabilities(logits: Floats, sampling: Sampling, row: int) -> NDArray[np.float64]:
    """The distribution that output `row` draws from, or zeros if there is none."""
    x = logits.astype(np.float64)
    span = slice(*sampling.adjust_offsets[row : row + 2])
    ids, scale = sampling.adjust_ids[span], sampling.adjust_scale[span]
    x[ids] = np.where(x[ids] > 0, x[ids] / scale, x[ids] * scale) + sampling.adjust_shift[span]
    if sampling.mask_rows[row] >= 0:
        allowed = np.unpackbits(sampling.masks[sampling.mask_rows[row]].view(np.uint8), bitorder="little")
        x[allowed[: len(x)] == 0] = -np.inf
    if not np.isfinite(x.max()):
        return np.zeros(len(x))
    if sampling.temperature[row] == 0:
        return (np.arange(len(x)) == x.argmax()).astype(np.float64)
    p = _softmax(x / sampling.temperature[row])
    if 0 < sampling.top_k[row] < len(p):
        p[p < np.sort(p)[-sampling.top_k[row]]] = 0
    if sampling.top_p[row] < 1:
        ordered = np.sort(p)[::-1]
        p[p < ordered[np.searchsorted(ordered.cumsum(), sampling.top_p[row] * p.sum())]] = 0
    p[p < sampling.min_p[row] * p.max()] = 0
    return p / p.sum()


def sample(logits: Floats, sampling: Sampling, keep_logits: bool = False) -> Samples:
    tokens = sampling.forced.copy()
    for row in np.flatnonzero(tokens < 0).tolist():
        running = probabilities(logits[row], sampling, row).cumsum()
        if running[-1]:
            tokens[row] = np.searchsorted(running, sampling.uniform[row] * running[-1], side="right")
    shifted = logits - logits.max(axis=1, keepdims=True)
    logprobs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    best = np.argsort(-logits, axis=1, kind="stable")[:, : sampling.logprobs.max(initial=0)]
    return Samples(
        tokens,
        logprobs[np.arange(len(tokens)), tokens],
        best.astype(np.int32),
        np.take_along_axis(logprobs, best, axis=1),
        logits if keep_logits else None,
    )
