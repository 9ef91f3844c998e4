"""Turns the chunks chosen for a step into the arrays that stages read."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardline.cluster.routing.job import SETTINGS, Job
from shardline.kernels.batch import Batch, Floats, Ints, Sampling

Output = tuple[Job, int]  # whose logits, and at which position


def ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int32)


def uniforms(streams: NDArray[np.uint64], positions: Sequence[int]) -> Floats:
    """SplitMix64, read at a position: a token's random number needs no state that a failure could lose."""
    x = streams + np.array(positions, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (x >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)


class BatchBuilder:
    """Adding a chunk counts it as computed. Its job must have the pages for it."""

    def __init__(self, step: int) -> None:
        self.jobs: list[Job] = []
        self.tokens = array("i")
        self.outputs: list[Output] = []
        self._step = step
        self._offsets = [0]
        self._positions: list[int] = []
        self._rows: list[int] = []
        self._settings: list[bytes] = []
        self._forced: dict[int, int] = {}
        self._steered: list[Job] = []

    def add_decode(self, job: Job) -> None:
        self.tokens.append(-1 - job.output if job.sampling else job.tokens[-1])
        self._close_chunk(job, 1)
        self._sample(job)

    def add_prompt(self, job: Job, count: int) -> None:
        start, stop = job.computed, job.computed + count
        for position in range(job.scored, min(stop, job.to_score)):
            self._forced[len(self.outputs)] = job.tokens[position + 1]
            self._rows.append(len(self.tokens) + position - start)
            self._settings.append(job.score_settings)
            self.outputs.append((job, position))
            job.scored += 1
        self.tokens.extend(job.tokens[start:stop])
        self._close_chunk(job, count)
        if stop == len(job.tokens):
            self._sample(job)

    def build(self) -> Batch:
        pages = [job.page_ids for job in self.jobs]
        return Batch(
            tokens=ints(self.tokens),
            offsets=ints(self._offsets),
            positions=ints(self._positions),
            page_offsets=ints([0, *accumulate(map(len, pages))]),
            pages=np.frombuffer(b"".join(pages), np.int32),
            outputs=ints(self._rows),
            sampling=self._sampling(),
        )

    def _close_chunk(self, job: Job, count: int) -> None:
        self.jobs.append(job)
        self._offsets.append(len(self.tokens))
        self._positions.append(job.computed)
        job.computed += count
        job.last_step = self._step

    def _sample(self, job: Job) -> None:
        job.sampling += 1
        job.output = len(self.outputs)
        self._rows.append(len(self.tokens) - 1)
        self._settings.append(job.settings)
        self.outputs.append((job, job.computed - 1))
        if job.adjustments or job.mask:
            self._steered.append(job)

    def _sampling(self) -> Sampling:
        count = len(self.outputs)
        settings = np.frombuffer(b"".join(self._settings), SETTINGS)
        forced, mask_rows = np.full(count, -1, np.int32), np.full(count, -1, np.int32)
        if self._forced:
            forced[list(self._forced)] = list(self._forced.values())
        sizes = np.zeros(count + 1, np.int32)
        changes = [(ints([]), np.zeros(0, np.float32), np.zeros(0, np.float32))]
        masks: dict[bytes, int] = {}  # rows at the same point of a grammar share one
        for job in self._steered:
            if job.adjustments and (change := job.adjustments.changes()):
                changes.append(change)
                sizes[job.output + 1] = len(change[0])
            if job.mask:
                mask_rows[job.output] = masks.setdefault(job.mask, len(masks))
        ids, scale, shift = (np.concatenate(part) for part in zip(*changes, strict=True))
        return Sampling(
            temperature=settings["temperature"],
            top_k=settings["top_k"],
            top_p=settings["top_p"],
            min_p=settings["min_p"],
            uniform=uniforms(settings["stream"], [position for _, position in self.outputs]),
            forced=forced,
            logprobs=settings["logprobs"],
            adjust_offsets=sizes.cumsum(dtype=np.int32),
            adjust_ids=ids,
            adjust_scale=scale,
            adjust_shift=shift,
            mask_rows=mask_rows,
            masks=np.frombuffer(b"".join(masks), np.uint32).reshape((len(masks), -1) if masks else (0, 0)),
        )
