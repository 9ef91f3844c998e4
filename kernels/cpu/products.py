"""Matrix products on packed weights, the input rows they take, and the embedding look-up.

Inputs are laid out [tile of tokens][block of 32 columns][token], so a tile is read as one stream. A *record*
is one token's block: floats for dense weights; for coded weights 32 int8 values, their scale, their scaled
sum for the weights' minimum, and the start of each group's dot product, which takes out their zero point.
"""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Literal

from shardline.kernels.cpu.compiler import INT, REAL, Arguments, Kernel
from shardline.kernels.cpu.ir import F32, I8, I16, I32, I64, Operand, Pointer, Value, Variable
from shardline.kernels.cpu.isa import LOG2_E, WHOLE, WHOLE_BITS, Isa, Vectors
from shardline.kernels.cpu.panels import BLOCK, VECTORS, Panels
from shardline.kernels.weights import Layout

STORE, ADD, GATE = range(3)  # what a product does with `out`: replace it, add to it, or multiply by its SiLU
ROWS_PER_TASK = 8
_SCALE, _SCALED_SUM, _STARTS = range(8, 11)  # words of an int8 record, after the values
_PREFETCH_BYTES = 4096
_INPUT_BYTES = 384 << 10  # of input that is kept in the L2 cache while the panels pass


@dataclass(frozen=True)
class Inputs:
    kind: Literal["int8", "bfloat16", "float32"]
    tile: int
    zero: int = 0  # of the weights' codes, where the dot product leaves it in
    groups: int = 1  # per block

    @classmethod
    def for_layout(cls, layout: Layout, isa: Isa) -> "Inputs":
        if not layout.dense:
            zero = 0 if isa.dot_removes_zero(layout.bits) else layout.zero
            return cls("int8", 4, zero, BLOCK // layout.group)
        paired = layout.dense == "bfloat16" and isa.bfloat_dot
        return cls("bfloat16" if paired else "float32", isa.registers // 4)

    @property
    def record_bytes(self) -> int:
        return {"int8": 48, "bfloat16": 64, "float32": 128}[self.kind]

    def nbytes(self, tokens: int, columns: int) -> int:
        return (tokens + self.tile) * columns // BLOCK * self.record_bytes

    def tokens_per_pass(self, columns: int) -> int:
        return max(32, _INPUT_BYTES // (columns // BLOCK * self.record_bytes) // self.tile * self.tile)


@dataclass(frozen=True)
class Prepare(Kernel):
    """Normalises rows, if `normed`, and writes them as input records."""

    inputs: Inputs
    ARGUMENTS: ClassVar = {
        "source": F32, "stride": INT, "columns": INT, "count": I64, "normed": INT, "weight": F32,
        "epsilon": REAL, "records": I8,
    }  # fmt: skip

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        tile, size, blocks = self.inputs.tile, self.inputs.record_bytes, given.columns // BLOCK
        offsets = range(0, BLOCK, code.lanes)
        with code.loop(task * ROWS_PER_TASK, code.min((task + 1) * ROWS_PER_TASK, given.count[0])) as token:
            row, factor = given.source + token * given.stride, code.variable(1.0)
            with code.when(given.normed > 0):
                squares = [code.variable(code.splat(0.0)) for _ in offsets]
                with code.loop(0, given.columns, BLOCK) as column:
                    for total, offset in zip(squares, offsets, strict=True):
                        part = row.vector(column + offset)
                        total.value = code.fma(part, part, total.value)
                mean = reduce(Value.__add__, (total.value for total in squares)).sum() / given.columns.real()
                factor.value = 1.0 / code.math("sqrt", mean + given.epsilon)
            with code.loop(0, blocks) as block:
                at = [block * BLOCK + offset for offset in offsets]
                parts = [row.vector(i) * factor.value * given.weight.vector(i) for i in at]
                self._write(
                    code,
                    given.records + ((token // tile * blocks + block) * tile + token % tile) * size,
                    parts,
                )

    def _write(self, code: Vectors, record: Pointer, parts: list[Value]) -> None:
        if self.inputs.kind == "int8":
            # Compared as integers, so that a NaN wins and is passed on in the scale.
            scale = reduce(code.max, (abs(part).view(code.ints) for part in parts)).max().view(F32) * (
                1 / 127
            )
            inverse = 1.0 / code.max(scale, 1e-30)
            parts = [code.fma(part, inverse, WHOLE).view(code.ints) - WHOLE_BITS for part in parts]
            size = len(parts) // self.inputs.groups
            sums = [reduce(Value.__add__, parts[at : at + size]).sum() for at in range(0, len(parts), size)]
            record.to(F32)[_SCALE] = scale
            record.to(F32)[_SCALED_SUM] = scale * reduce(Value.__add__, sums).real()
            for group, total in enumerate(sums):  # the first is ready for `Vectors.whole_times`
                record.to(I32)[_STARTS + group] = (0 if group else WHOLE_BITS) - total * self.inputs.zero
        elif self.inputs.kind == "bfloat16":
            record, parts = record.to(I16), [(part.view(code.ints) + 0x8000) >> 16 for part in parts]
        else:
            record = record.to(F32)
        for index, part in enumerate(parts):
            record[index * code.lanes] = part


@dataclass(frozen=True)
class Product(Kernel):
    """Some panels of a matrix times every token. A tile of tokens by a panel's rows stays in registers.

    A token's sum runs in one order whatever the batch, so its result does not depend on its batch-mates.
    """

    panels: Panels
    inputs: Inputs
    ARGUMENTS: ClassVar = {
        "weights": I8, "rows": INT, "columns": INT, "tasks": INT, "gain": REAL, "bias": F32, "records": I8,
        "count": I64, "tokens_per_pass": INT, "out": F32, "stride": INT, "finish": INT,
    }  # fmt: skip

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        height, tile, count = self.panels.height, self.inputs.tile, given.count[0]
        panel_count, spans = (given.rows + height - 1) // height, given.columns // self.panels.layout.span
        sums = code.stack(F32, tile * height)
        with (
            code.loop(0, count, given.tokens_per_pass) as first,
            code.loop(task * panel_count // given.tasks, (task + 1) * panel_count // given.tasks) as panel,
            code.loop(first, code.min(first + given.tokens_per_pass, count), tile) as token,
        ):
            weights = given.weights + panel * spans * self.panels.span_bytes
            records = given.records + token * (given.columns // BLOCK) * self.inputs.record_bytes
            left = code.min(count - token, tile)
            # A lone tile is bound by memory and prefetches just ahead of itself. Several tiles share the work
            # of prefetching the next panel, so that reading it overlaps all of their arithmetic.
            tiles = (code.min(count - first, given.tokens_per_pass) + tile - 1) // tile
            size = spans * self.panels.span_bytes
            share = size + (token - first) // tile * (size // tiles)
            ahead = (
                weights + code.select(tiles > 1, share, _PREFETCH_BYTES),
                code.convert(self._block_share, I64) // tiles,
            )
            out = given.out + token * given.stride + panel * height
            with code.loop(0, left) as index:
                for offset in range(0, height, code.lanes):
                    out.prefetch(index * given.stride + offset)
            for rows in (1 << level for level in range(tile.bit_length())):
                with code.when((left > rows // 2) & (left <= rows)):
                    self._multiply(code, weights, records, spans, rows, sums, *ahead)
            with code.loop(0, left) as index, code.loop(0, height, code.lanes) as lane:
                row = panel * height + lane
                value = code.fma(sums.vector(index * height + lane), given.gain, given.bias.vector(row))
                self._finish(code, given, out + index * given.stride + lane, value, given.rows - row)

    @property
    def _block_share(self) -> int:
        """The bytes of a panel per block, its factors included."""
        return -(-self.panels.span_bytes * BLOCK // self.panels.layout.span)

    def _finish(self, code: Vectors, given: Arguments, out: Pointer, value: Value, count: Value) -> None:
        result = code.variable(value)
        with code.when(given.finish.equals(ADD)):
            result.value = value + out.vector()
        with code.when(given.finish.equals(GATE)):
            gate = out.vector()
            result.value = value * gate / (1.0 + code.exp2(code.min(gate * -LOG2_E, 120.0)))
        code.store_some(out, result.value, count)

    def _multiply(
        self,
        code: Vectors,
        weights: Pointer,
        records: Pointer,
        spans: Value,
        tokens: int,
        sums: Pointer,
        ahead: Pointer,
        pace: Value,
    ) -> None:
        panels, size, blocks = self.panels, self.inputs.record_bytes, self.panels.layout.span // BLOCK
        totals = [[code.variable(code.splat(0.0)) for _ in range(VECTORS)] for _ in range(tokens)]
        with code.loop(0, spans) as index, code.loop(0, blocks) as within:
            span = weights + index * panels.span_bytes
            block = span + panels.factor_bytes + within * panels.block_bytes
            for offset in range(0, self._block_share, 64):
                ahead.prefetch((index * blocks + within) * pace + offset)
            first = records + (index * blocks + within) * self.inputs.tile * size
            inputs = [first + token * size for token in range(tokens)]
            if panels.layout.dense:
                self._dense_block(code, block, inputs, totals)
            else:
                self._coded_block(code, span, block, within, inputs, totals)
        for token, row in enumerate(totals):
            for vector, total in enumerate(row):
                sums[token * panels.height + vector * code.lanes] = total.value

    def _dense_block(
        self, code: Vectors, block: Pointer, inputs: list[Pointer], totals: list[list[Variable]]
    ) -> None:
        with code.loop(0, BLOCK // 2, 4) as start:
            for pair in (start + step for step in range(4)):
                if self.inputs.kind == "bfloat16":
                    words = [self.panels.word(block, pair, vector) for vector in range(VECTORS)]
                    for record, row in zip(inputs, totals, strict=True):
                        for total, word in zip(row, words, strict=True):
                            total.value = code.bfloat_dot(total.value, word, code.splat(record.to(I32)[pair]))
                    continue
                columns = zip(
                    *(self.panels.columns(code, block, pair, v) for v in range(VECTORS)), strict=True
                )
                for column, values in enumerate(columns):
                    for record, row in zip(inputs, totals, strict=True):
                        for total, value in zip(row, values, strict=True):
                            total.value = code.fma(value, record.to(F32)[2 * pair + column], total.value)

    def _coded_block(
        self, code: Vectors, span: Pointer, block: Pointer, within: Value, inputs: list[Pointer],
        totals: list[list[Variable]],
    ) -> None:  # fmt: skip
        panels, layout = self.panels, self.panels.layout
        groups = BLOCK // layout.group
        scaled: dict[tuple[int, int], Value] = {}
        for group in range(groups):
            dots = self._dots(code, block, inputs, group)
            for vector in range(VECTORS):
                scale = panels.factor(code, span, within * groups + group, vector)
                for token, row in enumerate(dots):
                    if group:
                        scaled[token, vector] = code.fma(row[vector].real(), scale, scaled[token, vector])
                    else:
                        scaled[token, vector] = code.whole_times(row[vector], scale)
        for (token, vector), value in scaled.items():
            total, record = totals[token][vector], inputs[token].to(F32)
            total.value = code.fma(value, record[_SCALE], total.value)
            if layout.affine:
                minimum = panels.factor(code, span, within, vector, minimum=True)
                total.value = code.fma(minimum, record[_SCALED_SUM], total.value)

    def _dots(self, code: Vectors, block: Pointer, inputs: list[Pointer], group: int) -> list[list[Value]]:
        """One group's integer dot products, [token][vector].

        Two quads go through every token before the next are unpacked, so that the tile fits the registers.
        Where they can, the two are those that share a word.
        """
        layout, records = self.panels.layout, [record.to(I32) for record in inputs]
        quads = range(group * layout.group // 4, (group + 1) * layout.group // 4)
        dots = [[code.splat(record[_STARTS + group])] * VECTORS for record in records]
        for pair in (quads[first :: len(quads) // 2] for first in range(len(quads) // 2)):
            codes = [[self.panels.quad(block, quad, vector) for quad in pair] for vector in range(VECTORS)]
            for record, row in zip(records, dots, strict=True):
                values = [code.splat(record[quad]) for quad in pair]
                for vector, some in enumerate(codes):
                    row[vector] = code.dot(row[vector], list(zip(some, values, strict=True)), layout.bits)
        return dots


@dataclass(frozen=True)
class Lookup(Kernel):
    """Copies a token's row out of the packed embedding, which a tied output head shares."""

    panels: Panels
    ARGUMENTS: ClassVar = {
        "weights": I8,
        "columns": INT,
        "gain": REAL,
        "tokens": I32,
        "out": F32,
        "stride": INT,
    }

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        panels, layout = self.panels, self.panels.layout
        token, spans, blocks = given.tokens[task], given.columns // layout.span, layout.span // BLOCK
        vector, rows = token % panels.height // code.lanes, code.stack(F32, BLOCK * code.lanes)
        with code.loop(0, spans) as index, code.loop(0, blocks) as within:
            span = given.weights + (token // panels.height * spans + index) * panels.span_bytes
            block = span + panels.factor_bytes + within * panels.block_bytes
            for column, values in enumerate(self._columns(code, span, block, within, vector)):
                rows[column * code.lanes] = values
            out = given.out + task * given.stride + (index * blocks + within) * BLOCK
            with code.loop(0, BLOCK) as at:
                out[at] = rows[at * code.lanes + token % code.lanes] * given.gain

    def _columns(
        self, code: Vectors, span: Pointer, block: Pointer, within: Value, vector: Operand
    ) -> list[Value]:
        panels, layout = self.panels, self.panels.layout
        if layout.dense:
            return [
                value for pair in range(BLOCK // 2) for value in panels.columns(code, block, pair, vector)
            ]
        minimum = panels.factor(code, span, within, vector, minimum=True) if layout.affine else 0.0
        found = []
        for column in range(BLOCK):
            codes = (panels.quad(block, column // 4, vector) >> column % 4 * 8 & 255) - layout.zero
            scale = panels.factor(
                code, span, within * (BLOCK // layout.group) + column // layout.group, vector
            )
            found.append(code.fma(codes.real(), scale, minimum))
        return found


@dataclass(frozen=True)
class Pick(Kernel):
    """Copies the rows that a batch wants outputs for."""

    ARGUMENTS: ClassVar = {"source": F32, "outputs": I32, "out": F32, "width": INT, "stride": INT}

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        with code.loop(0, given.width, code.lanes) as at:
            given.out[task * given.stride + at] = given.source.vector(given.outputs[task] * given.stride + at)
