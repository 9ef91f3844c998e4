"""Reads KV tiles of every mode (see `pages/layout.py`), a row of float32 vectors at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from shardline.config.modes import Scheme
from shardline.kernels.batch import PAGE_TOKENS
from shardline.kernels.cpu.ir import F32, I8, I16, I32, Operand, Pointer, Value
from shardline.kernels.cpu.isa import Vectors
from shardline.kernels.pages.layout import (
    KEYS,
    LUT_ENTRIES,
    SKETCH_RANK,
    TURBO3_LEVELS,
    project_rank,
    tile_shape,
)

Row = Callable[[Value], Callable[[Operand], Value]]  # row -> first column -> vector


class Tile:
    """The tile that a directory entry points to."""

    def __init__(self, code: Vectors, arena: Pointer, entry: Value, kind: int, head_size: int) -> None:
        self.code, self.kind, self.head_size = code, kind, head_size
        self.depth, self.width = tile_shape(kind, head_size)
        self.data, self.scheme, self.bits = arena + (entry >> 8), entry >> 4 & 15, entry & 15

    def is_any(self, *schemes: Scheme) -> Value:
        return (1 << self.scheme & sum(1 << scheme for scheme in schemes)) > 0

    def statistics(self) -> Pointer:
        """Those of the page, which follow its recent key tile."""
        return (self.data + self.code.select(self.is_any(Scheme.FLOAT32), 4, 2) * self.depth * self.width).to(
            F32
        )

    def read_common(self, use: Callable[[Row], None], otherwise: Callable[[], None]) -> None:
        """Emit `use` once for each of the modes that the built-in tiers pick, reading the stored bytes."""
        code = self.code
        readers: list[tuple[Value, Callable[[], Row]]] = [
            (self.is_any(Scheme.AFFINE, Scheme.SYMMETRIC), lambda: self._uniform(self.depth)),
            (
                self.is_any(Scheme.FLOAT16),
                lambda: lambda row: lambda at: code.halves(self.data, row * self.width + at),
            ),
        ]
        with ExitStack() as others:
            for condition, reader in readers:
                yes, no = others.enter_context(code.either(condition))
                with yes:
                    use(reader())
                others.enter_context(no)
            otherwise()

    def expand(self, out: Pointer, spare: Pointer, basis: Pointer, each_row: Callable[[Value], None]) -> None:
        """Write the tile to `out` as float32. `spare` has room for another; `basis` is the head's, for M4."""
        self.read_common(
            lambda rows: self._write(rows, out, self.depth, each_row), lambda: self._rare(out, spare, basis)
        )

    def _rare(self, out: Pointer, spare: Pointer, basis: Pointer) -> None:
        code = self.code
        with code.when(self.is_any(Scheme.FLOAT32)):
            self._write(
                lambda row: lambda at: self.data.to(F32).vector(row * self.width + at), out, self.depth
            )
        with code.when(self.is_any(Scheme.INT8)):
            scales = self._factors(self.depth, 0, PAGE_TOKENS)

            def int8(row: Value) -> Any:
                codes = self._codes(row)
                return lambda at: (
                    (codes(at) - 128).real() * (scales.vector(at) if self.kind == KEYS else scales[row])
                )

            self._write(int8, out, self.depth)
        with code.when(self.is_any(Scheme.LUT, Scheme.TURBO3)):
            self._looked_up(out)
        if self.kind == KEYS:
            with code.when(self.is_any(Scheme.TURBO3)):
                self._rotate_columns(out)
            with code.when(self.is_any(Scheme.SKETCH, Scheme.PROJECT)):
                self._low_rank(out, spare, basis)

    def _write(
        self, rows: Row, out: Pointer, depth: Operand, each_row: Callable[[Value], None] | None = None
    ) -> None:
        code, run = self.code, min(self.width, 32)
        with code.loop(0, depth) as row:
            vector = rows(row)
            if each_row:
                each_row(row)
            with code.loop(0, self.width, run if self.width > 4 * code.lanes else self.width) as start:
                for at in range(0, run if self.width > 4 * code.lanes else self.width, code.lanes):
                    out[row * self.width + start + at] = vector(start + at)

    def _halves(self, rows: Operand) -> Pointer:
        """The float16 fields, which follow the codes."""
        return (self.data.to(I32) + (rows * self.bits + 31 >> 5) * self.width).to(I16)

    def _factors(self, rows: Operand, skip: Operand, count: int) -> Pointer:
        """`count` of the float16 fields as float32, after the first `skip`."""
        code, found = self.code, self.code.stack(F32, count)
        with code.loop(0, count, code.lanes) as at:
            found[at] = code.halves(self._halves(rows), skip + at)
        return found

    def _codes(self, row: Value) -> Callable[[Operand], Value]:
        start, words = row * self.bits, self.data.to(I32)
        low, high = words + (start >> 5) * self.width, words + (start + self.bits - 1 >> 5) * self.width
        shift, mask = self.code.splat(start), self.code.splat((1 << self.bits) - 1)
        return lambda at: self.code.math("fshr", high.vector(at), low.vector(at), shift) & mask

    def _uniform(self, rows: Operand) -> Row:
        code, half = self.code, ((1 << self.bits) - 1).real() * 0.5
        scales, offsets = code.stack(F32, self.depth), code.stack(F32, self.depth)
        centred = ~self.is_any(Scheme.SYMMETRIC)
        with code.loop(0, rows, code.lanes) as at:
            scales[at] = scale = code.halves(self._halves(rows), at)
            centre = code.halves(self._halves(rows), code.select(centred, rows, 0) + at)
            offsets[at] = code.fma(scale, -half, code.select(centred, centre, 0.0))

        def read(row: Value) -> Callable[[Operand], Value]:
            codes, scale, offset = self._codes(row), scales[row], offsets[row]
            return lambda at: code.fma(codes(at).real(), scale, offset)

        return read

    def _looked_up(self, out: Pointer) -> None:
        code, scales = self.code, self._factors(self.depth, 0, self.depth)
        table = code.stack(F32, LUT_ENTRIES)
        for index, level in enumerate(TURBO3_LEVELS):
            table[index] = level
        with code.when(self.is_any(Scheme.LUT)), code.loop(0, LUT_ENTRIES, code.lanes) as at:
            table[at] = code.halves(self._halves(self.depth), self.depth + at)
        self._write(lambda row: lambda at: self._codes(row)(at).view(code.reals), out, self.depth)
        with code.loop(0, self.depth) as row, code.loop(row * self.width, (row + 1) * self.width) as at:
            out[at] = table[out.to(I32)[at]] * scales[row]

    def _rotate_columns(self, out: Pointer) -> None:
        code, block = self.code, self.depth & -self.depth
        with code.loop(0, block.bit_length() - 1) as level, code.loop(0, self.depth) as row:
            upper, lower = out + row * self.width, out + (row ^ 1 << level) * self.width
            with code.when((row >> level & 1).equals(0)), code.loop(0, self.width, code.lanes) as at:
                a, b = upper.vector(at), lower.vector(at)
                upper[at], lower[at] = (a + b) * 0.5**0.5, (a - b) * 0.5**0.5

    def _low_rank(self, out: Pointer, coefficients: Pointer, shared: Pointer) -> None:
        code, sketch = self.code, self.is_any(Scheme.SKETCH)
        rank = code.select(sketch, SKETCH_RANK, project_rank(self.head_size))
        self._write(self._uniform(rank), coefficients, rank)
        means, own = self._factors(rank, 2 * rank, self.depth), code.stack(F32, SKETCH_RANK * self.depth)
        with code.when(sketch), code.loop(0, SKETCH_RANK * self.depth, code.lanes) as at:
            own[at] = code.halves(self._halves(rank), 2 * rank + self.depth + at)
        basis = Pointer(code, code.builder.select(sketch.raw, own.raw, shared.raw), F32)
        with code.loop(0, self.depth) as row, code.loop(0, self.width, code.lanes) as at:
            total = code.variable(code.splat(means[row]))
            with code.loop(0, rank) as k:
                total.value = code.fma(
                    coefficients.vector(k * self.width + at), basis[k * self.depth + row], total.value
                )
            out[row * self.width + at] = total.value

    def prefetch_row(self, row: Value) -> None:
        """Ask for this tile's bytes a little at a time, while the one before it is read."""
        share = self.code.select(self.is_any(Scheme.FLOAT16), 2 * self.width, self.bits * self.width // 8 + 4)
        for line in range(0, 2 * self.width, 64):
            self.data.to(I8).prefetch(row * share + self.code.min(share, line))
