"""Lays a batch out for the kernels, in one buffer that never moves, so that captured graphs stay valid."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from shardline.kernels.batch import PAGE_TOKENS, Batch, Ints, Limits
from shardline.kernels.cuda.device import Device, ceil_div
from shardline.kernels.cuda.tuning import Tuning

_RUN = 5  # the ints of attention.cuh's Run: token, count, position, pages, row


@dataclass(frozen=True)
class Shape:
    """Everything about a batch that launches depend on. Counts include padding."""

    tokens: int
    outputs: int
    stores: int  # runs of tokens within one page
    decodes: int  # chunks of one token
    prompts: int  # blocks of longer chunks

    def rows(self, kind: str) -> int:
        return self.tokens if kind == "tokens" else self.outputs


class Schedule:
    def __init__(self, device: Device, tuning: Tuning, limits: Limits, group: int) -> None:
        self._device, self._tuning, self._group = device, tuning, group
        tokens, chunks = tuning.bucket(limits.tokens), tuning.bucket(limits.outputs)
        self.capacity = {"tokens": tokens, "outputs": chunks}
        sizes = {
            "tokens": tokens,
            "outputs": chunks,
            "stores": _RUN * (2 * chunks + tokens // PAGE_TOKENS),
            "decodes": _RUN * chunks,
            "prompts": _RUN * (chunks + tokens * group // (16 * tuning.prompt_warps)),
            "pages": chunks
            * ceil_div(limits.context, PAGE_TOKENS),  # last, so that only what is used is sent
        }
        *starts, end = accumulate(sizes.values(), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._sizes = sizes
        self._memory = device.allocate(4 * end)
        self.places = {name: self._memory + 4 * start for name, start in self._starts.items()}

    def send(self, batch: Batch) -> Shape:
        counts = np.diff(batch.offsets)
        runs = np.stack([batch.offsets[:-1], counts, batch.positions, batch.page_offsets[:-1], 0 * counts], 1)
        tokens = self._tuning.bucket(len(batch.tokens))
        if len(runs) == len(batch.tokens):
            stores, decodes, prompts = runs, runs, runs[:0]
            shape = self.decode_shape(tokens, len(batch.outputs) > 0)
        else:
            stores, decodes, prompts = _by_page(runs), runs[counts == 1], self._by_block(runs[counts > 1])
            outputs = self._tuning.bucket(len(batch.outputs))
            shape = Shape(tokens, outputs, len(stores), len(decodes), len(prompts))
        parts = batch.tokens, batch.outputs, stores, decodes, prompts, batch.pages
        staged = np.zeros(self._starts["pages"] + len(batch.pages), np.int32)
        for (name, start), part in zip(self._starts.items(), parts, strict=True):
            if part.size > self._sizes[name]:
                raise ValueError(f"the batch has more {name} than the back end's limits allow")
            staged[start : start + part.size] = part.ravel()
        self._device.write(self._memory, staged)
        return shape

    @staticmethod
    def decode_shape(bucket: int, has_outputs: bool) -> Shape:
        return Shape(bucket, bucket * has_outputs, bucket, bucket, 0)

    def _by_block(self, runs: Ints) -> Ints:
        """A run per block of `attend_prompt`. Those with the most context, the slowest, come first."""
        rows = 16 * self._tuning.prompt_warps
        blocks, index = _repeated(runs, -(-runs[:, 1] * self._group // rows))
        blocks[:, 4] = index * rows
        return blocks[np.argsort(-(blocks[:, 2] + blocks[:, 4] // self._group))]


def _by_page(runs: Ints) -> Ints:
    first, last = runs[:, 2] // PAGE_TOKENS, (runs[:, 2] + runs[:, 1] - 1) // PAGE_TOKENS
    parts, index = _repeated(runs, last - first + 1)
    token, count, position = parts.T[:3].copy()
    page_start = (position // PAGE_TOKENS + index) * PAGE_TOKENS
    start, stop = np.maximum(position, page_start), np.minimum(position + count, page_start + PAGE_TOKENS)
    parts.T[:3] = token + start - position, stop - start, start
    return parts


def _repeated(runs: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Each run several times, and each copy's index among its own."""
    return runs.repeat(counts, axis=0), np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
