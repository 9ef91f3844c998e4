"""Picks one output's token, without sorting the vocabulary.

Top-k and top-p each come down to a threshold on the weights. Weights are not negative, so their bit patterns
order as integers, and bisection finds a threshold exactly. Every few rounds the weights that can no longer
matter are dropped, so that most rounds read only a handful.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shardline.kernels.batch import MAX_TOP_LOGPROBS
from shardline.kernels.cpu.compiler import INT, Arguments, Kernel
from shardline.kernels.cpu.ir import F32, I32, I64, Operand, Pointer, Value
from shardline.kernels.cpu.isa import LOG2_E, Vectors

PADDING = 64  # a row of logits has room for a whole number of these
_ONE = 0x3F800000  # the bits of the largest weight


@dataclass(frozen=True)
class Choose(Kernel):
    vocabulary: int
    ARGUMENTS: ClassVar = {
        "logits": F32, "stride": INT, "temperature": F32, "top_k": I32, "top_p": F32, "min_p": F32,
        "uniform": F32, "forced": I32, "logprobs": I32, "adjust_offsets": I32, "mask_rows": I32,
        "sparse": I64, "tokens": I32, "token_logprobs": F32, "top_ids": I32, "top_logprobs": F32,
    }  # fmt: skip

    @property
    def _length(self) -> int:
        return -(-self.vocabulary // PADDING) * PADDING

    def scratch_bytes(self) -> int:
        return 8 * self._length

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        logits, token = given.logits + task * given.stride, code.variable(given.forced[task])
        with code.loop(self.vocabulary, self._length) as at:
            logits[at] = -np.inf
        with code.when(token.value < 0):
            self._adjust(code, given, task, logits, scratch)
            best, temperature = self._largest(code, scratch), given.temperature[task]
            token.value = self._find(code, scratch, best)
            with code.when((temperature > 0.0) & (token.value >= 0)):
                factor = LOG2_E / code.max(temperature, 1e-30)
                with self._vectors(code) as at:
                    scratch[at] = code.exp2((scratch.vector(at) - best) * factor)
                floor = self._floor(code, given, task, scratch)
                token.value = self._draw(code, scratch, floor, given.uniform[task], token.value)
        given.tokens[task] = token.value
        with code.when((given.logprobs[task] >= 0) & (token.value >= 0)):
            self._report(code, given, task, logits, token.value)

    @contextmanager
    def _vectors(self, code: Vectors, length: Operand = None) -> Iterator[Value]:
        with code.loop(0, self._length if length is None else length, code.lanes) as at:
            yield at

    def _sum(
        self, code: Vectors, values: Pointer, term: Callable[[Value], Value], length: Operand = None
    ) -> Value:
        total = code.variable(code.splat(0.0))
        with self._vectors(code, length) as at:
            total.value += term(values.vector(at))
        return total.value.sum()

    def _largest(self, code: Vectors, values: Pointer) -> Value:
        best = code.variable(code.splat(-np.inf))
        with self._vectors(code) as at:
            best.value = code.max(values.vector(at), best.value)
        return best.value.max()

    def _find(self, code: Vectors, values: Pointer, best: Value) -> Value:
        """The lowest id that has the largest value, or -1 if that is not finite or any value is NaN."""
        found = code.variable(code.splat(1 << 30))
        with self._vectors(code) as at:
            part = values.vector(at)
            ids = code.select(part.equals(best), code.iota() + at, 1 << 30)
            found.value = code.min(code.select(part.equals(part), ids, -1), found.value)
        return code.select(abs(best) < np.inf, found.value.min().cast("sext", I64), -1)

    def _adjust(self, code: Vectors, given: Arguments, task: Value, logits: Pointer, out: Pointer) -> None:
        ids, scales, shifts, masks = (
            code.address(given.sparse[i], t) for i, t in enumerate((I32, F32, F32, I32))
        )
        with self._vectors(code) as at:
            out[at] = logits.vector(at)
        with code.loop(given.adjust_offsets[task], given.adjust_offsets[task + 1]) as index:
            logit, scale = out[ids[index]], scales[index]
            out[ids[index]] = code.select(logit > 0.0, logit / scale, logit * scale) + shifts[index]
        with code.when(given.mask_rows[task] >= 0), self._vectors(code, self.vocabulary) as at:
            word = masks[given.mask_rows[task] * -(-self.vocabulary // 32) + at // 32] >> at % 32
            out[at] = code.select((code.splat(word) >> code.iota() & 1) > 0, out.vector(at), -np.inf)

    def _floor(self, code: Vectors, given: Arguments, task: Value, weights: Pointer) -> Value:
        """The least weight that top-k, top-p and min-p keep."""
        floor, top_k, top_p = code.variable(0.0), given.top_k[task], given.top_p[task]
        with code.when((top_k > 0) & (top_k < self.vocabulary)):
            floor.value = self._threshold(code, weights, lambda _: 1.0, top_k.real())
        with code.when(top_p < 1.0):
            kept = self._sum(code, weights, lambda w: code.select(w >= floor.value, w, 0.0))
            floor.value = code.max(self._threshold(code, weights, lambda w: w, kept * top_p), floor.value)
        return code.max(floor.value, given.min_p[task])

    def _threshold(
        self, code: Vectors, weights: Pointer, worth: Callable[[Value], Operand], goal: Value
    ) -> Value:
        """The largest weight such that those at or above it are worth `goal` together."""
        low, high = code.variable(0), code.variable(_ONE + 1)
        short, length = weights + self._length, code.variable(self._length)
        with self._vectors(code) as at:
            short[at] = weights.vector(at)

        def real(bits: Value) -> Value:
            return bits.cast("trunc", I32).view(F32)

        with code.loop(0, 31) as turn:
            middle = (low.value + high.value) >> 1
            found = self._sum(
                code, short, lambda w: code.select(w >= real(middle), worth(w), 0.0), length.value
            )
            enough = found >= goal
            low.value, high.value = (
                code.select(enough, middle, low.value),
                code.select(enough, high.value, middle),
            )
            with code.when(enough & (turn % 2).equals(1)):
                kept = code.variable(0)
                with self._vectors(code, length.value) as at:
                    short[kept.value] = part = short.vector(at)
                    kept.value += code.select((part >= real(middle)).any(), code.lanes, 0)
                length.value = kept.value
        return real(low.value)

    def _draw(self, code: Vectors, weights: Pointer, floor: Value, uniform: Value, best: Value) -> Value:
        """Find the run of ids where the running sum passes the draw, then the id within it."""
        ends, running = weights + self._length, code.variable(0.0)
        with code.loop(0, self._length // PADDING) as run:
            total = self._sum(
                code, weights + run * PADDING, lambda w: code.select(w >= floor, w, 0.0), PADDING
            )
            ends[run] = running.value
            running.value += total
        goal, chosen = code.min(uniform, 1 - 2**-22) * running.value, code.variable(0)
        with code.loop(0, self._length // PADDING) as run:
            chosen.value = code.select(ends[run] <= goal, run, chosen.value)
        token, running.value = code.variable(best), ends[chosen.value]
        with (
            code.loop(chosen.value * PADDING, (chosen.value + 1) * PADDING) as at,
            code.when((weights[at] >= floor) & (weights[at] > 0.0) & (running.value <= goal)),
        ):
            token.value, running.value = at, running.value + weights[at]
        return token.value

    def _report(self, code: Vectors, given: Arguments, task: Value, logits: Pointer, token: Value) -> None:
        best = self._largest(code, logits)
        total = self._sum(code, logits, lambda part: code.exp2((part - best) * LOG2_E))
        base, wanted = best + code.math("log", total), given.logprobs[task]
        given.token_logprobs[task] = logits[token] - base
        # An insertion sort of the few logits that beat the worst of the best so far.
        ids, tops = given.top_ids + task * MAX_TOP_LOGPROBS, given.top_logprobs + task * MAX_TOP_LOGPROBS
        with code.loop(0, wanted) as rank:
            ids[rank], tops[rank] = 0, -np.inf
        with (
            code.when(wanted > 0),
            self._vectors(code) as start,
            code.when((logits.vector(start) > tops[wanted - 1]).any()),
            code.loop(start, start + code.lanes) as at,
            code.when(logits[at] > tops[wanted - 1]),
        ):
            carried, carried_id, moving = code.variable(logits[at]), code.variable(at), code.variable(at < 0)
            with code.loop(0, wanted) as rank, code.when(moving.value | (carried.value > tops[rank])):
                tops[rank], carried.value = carried.value, tops[rank]
                ids[rank], carried_id.value = carried_id.value, ids[rank]
                moving.value = 1
        with code.loop(0, wanted) as rank:
            tops[rank] -= base
