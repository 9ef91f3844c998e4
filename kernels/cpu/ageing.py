"""The planner for ladder policies: fits a tile at each M0 width in turn until one meets the error budget.

It follows `pages/codec.py` and `pages/planner.py`, which define the fit and the error.
"""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from shardline.config.modes import Scheme
from shardline.kernels.batch import PAGE_TOKENS
from shardline.kernels.cpu.compiler import INT, Arguments, Kernel
from shardline.kernels.cpu.ir import F32, I8, I16, I32, I64, Pointer, Value
from shardline.kernels.cpu.isa import Vectors
from shardline.kernels.cpu.tiles import Tile
from shardline.kernels.pages.layout import KEYS, VALUES
from shardline.kernels.pages.planner import REACH_FLOOR, TYPICAL_REACH, Reason


@dataclass(frozen=True)
class Climb(Kernel):
    """Ages one tile. `ladders` has `rungs` mode tags per tile, padded with 0."""

    size: int
    ARGUMENTS: ClassVar = {
        "arena": I8, "entries": I64, "tiles": INT, "ladders": I32, "rungs": INT, "budgets": F32,
        "exponents": F32, "tags": I8, "reasons": I8,
    }  # fmt: skip

    def scratch_bytes(self) -> int:
        return 4 * self.size * PAGE_TOKENS + 4 * max(self.size, PAGE_TOKENS)

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        for kind in KEYS, VALUES:
            with code.when((task % 2).equals(kind)):
                self._climb(
                    code, given, task, Tile(code, given.arena, given.entries[task], kind, self.size), scratch
                )

    def _climb(self, code: Vectors, given: Arguments, task: Value, tile: Tile, scratch: Pointer) -> None:
        index, codes = task % given.tiles, scratch.to(I32)
        factors = (scratch + self.size * PAGE_TOKENS).to(I16)  # scales, then centres
        energy = Tile(code, given.arena, given.entries[task - tile.kind], KEYS, self.size).statistics()
        reach = energy[self.size // 2] * (1 / PAGE_TOKENS)
        weight = code.math("pow", (reach + REACH_FLOOR) * (1 / TYPICAL_REACH), given.exponents[index])
        chosen, reasons = code.variable(0), code.variable(0)
        with code.loop(index * given.rungs, (index + 1) * given.rungs) as rung:
            tag = given.ladders[rung]
            with code.when((tag > 0) & chosen.value.equals(0)):
                wrong, power = code.variable(code.splat(0.0)), code.variable(code.splat(0.0))
                with code.loop(0, tile.depth) as row:
                    parts = [
                        code.halves(tile.data, row * tile.width + at)
                        for at in range(0, tile.width, code.lanes)
                    ]
                    scale, centre, errors = self._fit(code, parts, tag, codes + row * tile.width)
                    factors[row], factors[tile.depth + row] = scale, centre
                    wrong.value = code.fma(
                        errors, energy[row % (self.size // 2)] if tile.kind == KEYS else 1.0, wrong.value
                    )
                    power.value = reduce(lambda total, part: code.fma(part, part, total), parts, power.value)
                over = (
                    code.max(power.value.sum(), 1e-30) if tile.kind == VALUES else self.size * PAGE_TOKENS**2
                )
                error = code.math("sqrt", wrong.value.sum() / over) * weight
                too_wrong = code.select(error > given.budgets[index], Reason.OVER_ERROR_BUDGET.value, 0)
                fault = code.select(error < np.inf, too_wrong, Reason.OUT_OF_RANGE.value)
                chosen.value, reasons.value = code.select(fault > 0, 0, tag), reasons.value | fault
        given.reasons[task] = reasons.value
        with code.when(chosen.value > 0):
            given.tags[task] = chosen.value
            self._pack(code, tile, chosen.value, codes, factors)

    def _fit(
        self, code: Vectors, parts: list[Value], tag: Value, codes: Pointer
    ) -> tuple[Value, Value, Value]:
        """Write one row's codes. Returns its stored scale and centre, and its squared errors per lane."""
        affine, count = (tag >> 4).equals(Scheme.AFFINE.value), (1 << (tag & 15)).real()
        half = (count - 1.0) * 0.5

        def inverse(value: Value) -> Value:
            return code.select(value > 0.0, 1.0 / code.max(value, 1e-30), 0.0)

        def mean(terms: list[Value]) -> Value:
            return reduce(Value.__add__, terms).sum() * (1 / (len(terms) * code.lanes))

        low, high = reduce(code.min, parts).min(), reduce(code.max, parts).max()
        reach = code.max(high, -low)
        low, high = code.select(affine, low, -reach), code.select(affine, high, reach)
        middle, factor = (high + low) * 0.5, inverse(high - low) * count
        value = [part - middle for part in parts]
        cells = (code.max(code.min(code.fma(each, factor, half), count - 1.0), 0.0) for each in value)
        level = [code.round(each) - half for each in cells]
        mean_level, mean_value = (code.select(affine, mean(terms), 0.0) for terms in (level, value))
        variance = mean([each * each for each in value]) - mean_value * mean_value
        agreement = mean([a * b for a, b in zip(level, value, strict=True)]) - mean_level * mean_value
        stored_scale = code.to_half(variance * inverse(agreement))
        scale = code.from_half(stored_scale)
        stored_centre = code.to_half(middle + mean_value - scale * mean_level)
        centre = code.from_half(stored_centre)
        errors = code.splat(0.0)
        for at, (part, each) in enumerate(zip(parts, level, strict=True)):
            codes[at * code.lanes] = (each + half).cast("fptosi", I32)
            miss = part - code.fma(each, scale, centre)
            errors = code.fma(miss, miss, errors)
        return stored_scale, stored_centre, errors

    def _pack(self, code: Vectors, tile: Tile, tag: Value, codes: Pointer, factors: Pointer) -> None:
        bits, words = tag & 15, tile.data.to(I32)
        word_count = bits * (tile.depth // 32) * tile.width
        with code.loop(0, word_count, code.lanes) as at:
            words[at] = code.splat(0)
        with code.loop(0, tile.depth) as row, code.loop(0, tile.width, code.lanes) as at:
            value, start = codes.vector(row * tile.width + at), row * bits
            low, high = ((bit >> 5) * tile.width + at for bit in (start, start + bits - 1))
            words[low] = words.vector(low) | value << (start & 31)
            words[high] = words.vector(high) | code.math("fshl", code.splat(0), value, start)
        fields = code.select((tag >> 4).equals(Scheme.AFFINE.value), 2, 1)
        with code.loop(0, fields * tile.depth, code.lanes) as at:
            (words + word_count).to(I16)[at] = factors.vector(at)
