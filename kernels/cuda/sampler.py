"""Sends a batch's sampling settings to sample.cu, and reads back what it chose."""

import numpy as np

from shardline.kernels.backend import Pending
from shardline.kernels.batch import MAX_TOP_LOGPROBS, Batch, Samples, Sampling
from shardline.kernels.cuda.device import Bytes, Device, Launch, Memory, Module, Reads, layout_of, upload

SAMPLE = Module.of("sample.cu", MAX_TOP_LOGPROBS=MAX_TOP_LOGPROBS)
_SETTINGS = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "uniform"], "f4"),
    **dict.fromkeys(["top_k", "forced", "logprobs"], "i4"),
}
_DRAW = layout_of(adjustments="u8", mask="u8", **_SETTINGS, adjustment_count="i4")
_ADJUSTMENT = layout_of(id="i4", scale="f4", shift="f4")
_SCORES = layout_of(logprob="f4", top_ids=f"{MAX_TOP_LOGPROBS}i4", top_logprobs=f"{MAX_TOP_LOGPROBS}f4")


class Sampler:
    def __init__(self, device: Device, logits: Memory, vocabulary: int, capacity: int) -> None:
        self._device, self._logits, self._vocabulary = device, logits, vocabulary
        self.tokens = upload(device, np.zeros(capacity, np.int32))  # where the next batch's embedding looks
        self._draws = device.allocate(capacity * _DRAW.itemsize)
        self._scores = upload(device, np.zeros(capacity, _SCORES))
        self._held: list[Memory] = []

    def send(self, sampling: Sampling, rows: int) -> None:
        """Rows past the batch's own are given a token, which costs nothing."""
        padded = np.zeros(rows, _DRAW)
        padded["logprobs"] = -1
        draws = padded[: len(sampling.forced)]
        for name in _SETTINGS:
            draws[name] = getattr(sampling, name)
        self._held = []
        if sampling.adjust_ids.size:
            columns = [sampling.adjust_ids, sampling.adjust_scale, sampling.adjust_shift]
            start = self._hold(np.rec.fromarrays(columns, dtype=_ADJUSTMENT).view(np.uint8))
            draws["adjustments"] = (
                start + sampling.adjust_offsets[:-1].astype(np.int64) * _ADJUSTMENT.itemsize
            )
            draws["adjustment_count"] = np.diff(sampling.adjust_offsets)
        if sampling.masks.size:
            start = self._hold(np.ascontiguousarray(sampling.masks).view(np.uint8))
            places = start + sampling.mask_rows.astype(np.int64) * sampling.masks[0].nbytes
            draws["mask"] = np.where(sampling.mask_rows < 0, 0, places)
        self._device.write(self._draws, padded)

    def launch(self, rows: int) -> Launch:
        threads = min(max(1 << (self._vocabulary // 64).bit_length(), 64), 1024)
        arguments = self._logits, self._vocabulary, self._draws, self.tokens, self._scores
        return self._device.kernel(SAMPLE, "sample", (rows,), threads, *arguments)

    def collect(self, batch: Batch) -> Pending[Samples]:
        count, most = len(batch.outputs), int(batch.sampling.logprobs.max(initial=-1))

        def samples(tokens: Bytes, *rest: Bytes) -> Samples:
            scores = rest[0].view(_SCORES) if most >= 0 else np.zeros(count, _SCORES)
            best = (scores[name][:, : max(most, 0)].copy() for name in ("top_ids", "top_logprobs"))
            logits = rest[-1].view(np.float32).reshape(count, self._vocabulary) if batch.keep_logits else None
            return Samples(tokens.view(np.int32), scores["logprob"].copy(), next(best), next(best), logits)

        parts = [(self.tokens, 4)]
        parts += [(self._scores, _SCORES.itemsize)] * (most >= 0)
        parts += [(self._logits, 4 * self._vocabulary)] * batch.keep_logits
        return Reads([self._device.read(memory, count * size) for memory, size in parts], samples)

    def _hold(self, data: Bytes) -> int:
        """Adjustments and masks have no fixed size, so they are reached through each draw's pointers."""
        self._held.append(upload(self._device, data))
        return self._held[-1].address
