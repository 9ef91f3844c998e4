"""Reads KV tiles of every mode (see `pages/layout.py`), as float32 vectors."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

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

_BAND = 4  # rows of codes that always fit in a word
Prefetch = Callable[[Value, int], None]  # called as reading gets to (row, count of rows)


@dataclass(frozen=True)
class Rows:
    """A tile's values, `band` rows at a time. With `factors`, each row has yet to be scaled and offset."""

    read: Callable[[Value, Operand], list[Value]]  # (first row, first column) -> a vector of each row
    band: int = 1
    factors: tuple[Pointer, Pointer] | None = None

    @classmethod
    def floats(cls, source: Pointer, width: int) -> "Rows":
        return cls(lambda row, at: [source.vector(row * width + at)])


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

    def read_common(self, use: Callable[[Rows], None], otherwise: Callable[[], None]) -> None:
        """Emit `use` once for each of the modes that the built-in tiers pick, reading the stored bytes."""
        code = self.code
        readers: list[tuple[Value, Callable[[], Rows]]] = [
            (self.is_any(Scheme.AFFINE, Scheme.SYMMETRIC), lambda: self._uniform(self.depth)),
            (
                self.is_any(Scheme.FLOAT16),
                lambda: Rows(lambda row, at: [code.halves(self.data, row * self.width + at)]),
            ),
        ]
        with ExitStack() as others:
            for condition, reader in readers:
                yes, no = others.enter_context(code.either(condition))
                with yes:
                    use(reader())
                others.enter_context(no)
            otherwise()

    def expand(self, out: Pointer, spare: Pointer, basis: Pointer, prefetch: Prefetch) -> None:
        """Write the tile to `out` as float32. `spare` has room for another; `basis` is the head's, for M4."""
        self.read_common(
            lambda rows: self._write(rows, out, self.depth, prefetch), lambda: self._rare(out, spare, basis)
        )

    def _rare(self, out: Pointer, spare: Pointer, basis: Pointer) -> None:
        code = self.code
        with code.when(self.is_any(Scheme.FLOAT32)):
            self._write(Rows.floats(self.data.to(F32), self.width), out, self.depth)
        with code.when(self.is_any(Scheme.INT8)):
            scales = self._factors(self.depth, 0, PAGE_TOKENS)

            def int8(row: Value, at: Operand) -> list[Value]:
                scale = scales.vector(at) if self.kind == KEYS else scales[row]
                return [((self._stream(row, at) & 255) - 128).real() * scale]

            self._write(Rows(int8), out, self.depth)
        with code.when(self.is_any(Scheme.LUT, Scheme.TURBO3)):
            self._looked_up(out)
        if self.kind == KEYS:
            with code.when(self.is_any(Scheme.TURBO3)):
                self._rotate_columns(out)
            with code.when(self.is_any(Scheme.SKETCH, Scheme.PROJECT)):
                self._low_rank(out, spare, basis)

    def _write(self, rows: Rows, out: Pointer, depth: Operand, prefetch: Prefetch | None = None) -> None:
        code = self.code
        run = 32 if self.width > 4 * code.lanes else self.width
        with code.loop(0, depth, rows.band) as first:
            if prefetch:
                prefetch(first, rows.band)
            factors = [[each[first + i] for each in rows.factors or ()] for i in range(rows.band)]
            with code.loop(0, self.width, run) as start:
                for at in (start + offset for offset in range(0, run, code.lanes)):
                    for i, value in enumerate(rows.read(first, at)):
                        out[(first + i) * self.width + at] = (
                            code.fma(value, *factors[i]) if rows.factors else value
                        )

    def _halves(self, rows: Operand) -> Pointer:
        """The float16 fields, which follow the codes."""
        return (self.data.to(I32) + (rows * self.bits + 31 >> 5) * self.width).to(I16)

    def _factors(self, rows: Operand, skip: Operand, count: int) -> Pointer:
        """`count` of the float16 fields as float32, after the first `skip`."""
        code, found = self.code, self.code.stack(F32, count)
        with code.loop(0, count, code.lanes) as at:
            found[at] = code.halves(self._halves(rows), skip + at)
        return found

    def _stream(self, row: Value, at: Operand, rows: int = 1) -> Value:
        """Some columns' bits from this row's on. Above those of `rows` rows they are arbitrary."""
        start, words = row * self.bits, self.data.to(I32) + at
        low, high = ((bit >> 5) * self.width for bit in (start, start + rows * self.bits - 1))
        return self.code.math("fshr", words.vector(high), words.vector(low), self.code.splat(start))

    def _uniform(self, rows: Operand) -> Rows:
        """A band's codes are masked where they lie, and each row's scale makes up for its place.

        The last row's are moved down one place first, clear of the sign bit.
        """
        code, top = self.code, (1 << self.bits) - 1
        places = [min(row, _BAND - 2) for row in range(_BAND)]
        worth = (1 << code.constant(places * (code.lanes // _BAND)) * self.bits).real()
        scales, offsets = code.stack(F32, self.depth), code.stack(F32, self.depth)
        centred, inverse = ~self.is_any(Scheme.SYMMETRIC), 1.0 / worth
        with code.loop(0, rows, code.lanes) as at:
            scale = code.halves(self._halves(rows), at)
            centre = code.halves(self._halves(rows), code.select(centred, rows, 0) + at)
            scales[at] = scale * inverse
            offsets[at] = code.fma(scale, top.real() * -0.5, code.select(centred, centre, 0.0))

        def read(first: Value, at: Operand) -> list[Value]:
            word = self._stream(first, at, _BAND)
            words = [word] * (_BAND - 1) + [word >> self.bits]
            return [
                (each & top << place * self.bits).real() for each, place in zip(words, places, strict=True)
            ]

        return Rows(read, _BAND, (scales, offsets))

    def _looked_up(self, out: Pointer) -> None:
        code, scales = self.code, self._factors(self.depth, 0, self.depth)
        table = code.stack(F32, LUT_ENTRIES)
        for index, level in enumerate(TURBO3_LEVELS):
            table[index] = level
        with code.when(self.is_any(Scheme.LUT)), code.loop(0, LUT_ENTRIES, code.lanes) as at:
            table[at] = code.halves(self._halves(self.depth), self.depth + at)
        mask = (1 << self.bits) - 1
        self._write(Rows(lambda row, at: [(self._stream(row, at) & mask).view(code.reals)]), out, self.depth)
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

    def prefetch(self, row: Value, count: int) -> None:
        """Ask for these rows' share of this tile's bytes, while an earlier tile is read."""
        code = self.code
        share = code.select(self.is_any(Scheme.FLOAT16), 2 * self.width, self.bits * self.width // 8 + 4)
        part, sure = self.data.to(I8) + row * share, max(2, count * 3 // 4) * self.width  # enough for 5 bits
        for line in range(0, sure, 64):
            part.prefetch(code.min(share * count, line))
        if count > 1:
            with code.loop(sure, share * count, 64) as at:
                part.prefetch(at)
