"""Paged attention in three phases: store the new keys and values, attend in pieces, merge the pieces.

A *run* is a step's tokens within one page. A *piece* is some tokens of one chunk against some of its pages:
a prompt is cut along its tokens, and a decode along its pages, so that both spread over threads. Where the
cuts fall depends on the sequence alone. Scores are in base 2.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

import numpy as np

from shardline.config.modes import Scheme
from shardline.kernels.batch import PAGE_TOKENS, Batch
from shardline.kernels.cpu.compiler import INT, REAL, Arguments, Kernel
from shardline.kernels.cpu.ir import F32, I8, I16, I32, I64, Operand, Pointer, Value
from shardline.kernels.cpu.isa import LOG2_E, Vectors
from shardline.kernels.cpu.tiles import Prefetch, Rows, Tile
from shardline.kernels.pages.layout import EARLY_REACH, KEYS, NEAR_PAGES, VALUES, project_rank

NO_WINDOW = 1 << 30
MAX_SPLITS = 8  # pieces of one decode
_SPLIT_PAGES = 4  # the fewest pages worth a piece
_PIECE_ROWS = 96  # queries that share one expansion of a tile
_TILE_ROWS = 6  # queries whose sums are held in registers together
_STATE = 16  # floats after a partial result: its running maximum, total and reach, padded to a cache line
_SLACK = 6.0  # the running maximum may trail the true one by this much, so it is seldom rescaled
_NEGLIGIBLE = -40.0  # smaller weights count as 0, so that their squares are never subnormal
_TILES_AHEAD, _ENTRIES_AHEAD = 2, 4  # pages by which prefetching leads
RUN_FIELDS, PIECE_FIELDS = 4, 7
_PAGE_FIELDS = 3, 4, 5  # of a piece: where its page list starts, its first page and its end


def plan_runs(batch: Batch) -> list[tuple[int, ...]]:
    """(first token, count, first position, page id) of each run."""
    runs: list[tuple[int, ...]] = []
    for start, stop, position, first_page in _chunks(batch):
        while start < stop:
            page, slot = divmod(position, PAGE_TOKENS)
            count = min(stop - start, PAGE_TOKENS - slot)
            runs.append((start, count, position, batch.pages[first_page + page]))
            start, position = start + count, position + count
    return runs


def plan_pieces(batch: Batch, group: int, window: int) -> tuple[list[tuple[int, ...]], list[int]]:
    """The pieces, longest first, and where each token's partial results start. `window` is the widest."""
    pieces, starts, most = [], [0], piece_tokens(group)
    for start, stop, position, page_list in _chunks(batch):
        if stop - start == 1:
            pages = position // PAGE_TOKENS + 1
            hidden = max(position - window + 1, 0) // PAGE_TOKENS
            splits = min(MAX_SPLITS, max(1, (pages - hidden) // _SPLIT_PAGES))
            for i in range(splits):
                first, last = (hidden + n * (pages - hidden) // splits for n in (i, i + 1))
                pieces.append((start, 1, position, page_list, first, last, starts[-1] + i))
            starts.append(starts[-1] + splits)
            continue
        for token in range(start, stop, most):
            count, at, result = min(most, stop - token), position + token - start, starts[-1]
            pieces.append((token, count, at, page_list, 0, (at + count - 1) // PAGE_TOKENS + 1, result))
            starts.extend(range(result + 1, result + count + 1))
    return sorted(pieces, key=lambda piece: piece[1] * (piece[4] - piece[5])), starts


def piece_tokens(group: int) -> int:
    return max(1, _PIECE_ROWS // group)


def _chunks(batch: Batch) -> list[list[int]]:
    return np.stack(
        [batch.offsets[:-1], batch.offsets[1:], batch.positions, batch.page_offsets[:-1]], 1
    ).tolist()


@dataclass(frozen=True)
class _Geometry(Kernel):
    group: int
    size: int

    @property
    def partial_floats(self) -> int:
        return self.size + _STATE

    def head(self, code: Vectors, source: Pointer) -> list[Value]:
        return [source.vector(at) for at in range(0, self.size, code.lanes)]

    def run(self, code: Vectors, given: Arguments, task: Value) -> tuple[Value, Value, Value, Tile, Tile]:
        """A task's first token, count and first position, and its KV head's two tiles."""
        first, count, position, page = (
            given.runs[task // given.kv * RUN_FIELDS + i] for i in range(RUN_FIELDS)
        )
        entries = given.directory + page * given.tiles + 2 * (task % given.kv)
        keys, values = (Tile(code, given.arena, entries[kind], kind, self.size) for kind in (KEYS, VALUES))
        return first, count, position, keys, values

    def put(self, code: Vectors, target: Pointer, parts: list[Value]) -> None:
        for index, part in enumerate(parts):
            target[index * code.lanes] = part


@dataclass(frozen=True)
class Store(_Geometry):
    """For one run and KV head: turns the queries in place, and writes the keys and values to the page."""

    normed: bool
    ARGUMENTS: ClassVar = {
        "source": F32, "stride": INT, "kv": INT, "runs": I32, "turns": F32, "arena": I8, "directory": I64,
        "tiles": INT, "tallies": INT, "query_weight": F32, "key_weight": F32, "epsilon": REAL,
    }  # fmt: skip

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        size, group, head = self.size, self.group, task % given.kv
        first, count, position, keys, values = self.run(code, given, task)
        with code.loop(0, count) as index:
            row, slot = given.source + (first + index) * given.stride, (position + index) % PAGE_TOKENS
            turn = partial(self._turn, code, given.turns + (first + index) * size, given.epsilon)
            power = [code.variable(code.splat(0.0)) for _ in range(size // 2 // code.lanes)]
            with code.loop(head * group, (head + 1) * group) as query:
                parts = turn(row + query * size, given.query_weight)
                self.put(code, row + query * size, [part * (LOG2_E / size**0.5) for part in parts])
                for at, part in enumerate(parts):
                    power[at % len(power)].value = code.fma(part, part, power[at % len(power)].value)
            with code.when(given.tallies > 0):
                energy = keys.statistics()
                for at, total in enumerate(power):
                    before = code.select(slot > 0, energy.vector(at * code.lanes), 0.0)
                    energy[at * code.lanes] = code.fma(total.value, 0.5 / group, before)
            key = row + (given.kv * group + head) * size
            self._write(code, keys, slot, turn(key, given.key_weight))
            self._write(code, values, slot, code.hadamard(self.head(code, key + given.kv * size)))

    def _turn(
        self, code: Vectors, turns: Pointer, epsilon: Value, source: Pointer, weight: Pointer
    ) -> list[Value]:
        parts, angles = self.head(code, source), self.head(code, turns)
        if self.normed:
            squares = reduce(Value.__add__, (part * part for part in parts)).sum()
            factor = 1.0 / code.math("sqrt", squares * (1 / self.size) + epsilon)
            parts = [part * factor * each for part, each in zip(parts, self.head(code, weight), strict=True)]
        half = len(parts) // 2
        pairs = list(zip(parts[:half], parts[half:], angles[:half], angles[half:], strict=True))
        return [a * cos - b * sin for a, b, cos, sin in pairs] + [
            b * cos + a * sin for a, b, cos, sin in pairs
        ]

    def _write(self, code: Vectors, tile: Tile, slot: Value, parts: list[Value]) -> None:
        def write(kind: object, stored: list[Value]) -> None:
            target = tile.data.to(kind)
            if tile.kind == VALUES:
                return self.put(code, target + slot * self.size, stored)
            column = code.stack(kind, self.size)
            self.put(code, column, stored)
            with code.loop(0, self.size, 8) as channel:
                for step in range(8):
                    target[(channel + step) * PAGE_TOKENS + slot] = column[channel + step]

        with code.either(tile.is_any(Scheme.FLOAT32)) as (wide, narrow):
            with wide:
                write(F32, parts)
            with narrow:
                write(I16, [code.to_half(code.max(-65504.0, code.min(65504.0, part))) for part in parts])


@dataclass(frozen=True)
class Pieces(_Geometry):
    """One piece and KV head, with an online softmax over its pages.

    A decode multiplies each tile's rows as they are unpacked. Many queries share a float32 copy of the tile.
    """

    ARGUMENTS: ClassVar = {
        "source": F32, "stride": INT, "kv": INT, "pieces": I32, "pages": I32, "arena": I8, "directory": I64,
        "tiles": INT, "bases": F32, "window": INT, "partials": F32,
    }  # fmt: skip

    @property
    def _rows(self) -> int:
        return piece_tokens(self.group) * self.group + _TILE_ROWS

    def scratch_bytes(self) -> int:
        return 4 * (2 * self.size * PAGE_TOKENS + self._rows * (2 * self.size + PAGE_TOKENS + 3 * _STATE))

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        size, group, head = self.size, self.group, task % given.kv
        piece = given.pieces + task // given.kv * PIECE_FIELDS
        token, count, position, _, first_page, last_page, result = (piece[i] for i in range(PIECE_FIELDS))
        expanded, spare, queries = (scratch + i * size * PAGE_TOKENS for i in range(3))
        sums = queries + self._rows * size
        scores = sums + self._rows * size
        totals = scores + self._rows * PAGE_TOKENS  # per lane, so that a page needs no sum across lanes
        reaches = totals + self._rows * _STATE
        peaks = reaches + self._rows * _STATE
        rows, zero = count * group, code.splat(0.0)
        with code.loop(0, rows + _TILE_ROWS - 1) as row:
            real = code.min(row, rows - 1)
            query = (
                given.source + (token + real // group) * given.stride + (head * group + real % group) * size
            )
            self.put(code, queries + row * size, self.head(code, query))
            self.put(code, sums + row * size, [zero] * (size // code.lanes))
            totals[row * _STATE], reaches[row * _STATE], peaks[row] = zero, zero, -1e30

        entries = partial(self._entries, code, given, task)

        def multiply(page: Value, kind: int, left: Pointer, out: Pointer, depth: Operand) -> None:
            this, ahead = (
                Tile(code, given.arena, entries(page + n)[kind], kind, size) for n in (0, _TILES_AHEAD)
            )
            product = partial(self._multiply, code, this, depth)
            shared = code.variable(rows > _TILE_ROWS) if group <= _TILE_ROWS else code.variable(rows > 0)
            shared.value = shared.value | (count > 1)
            if group <= _TILE_ROWS:
                with code.when(~shared.value):
                    direct = partial(product, left, out, group, ahead.prefetch)
                    this.read_common(direct, lambda: setattr(shared, "value", 1))
            with code.when(shared.value):
                this.expand(expanded, spare, given.bases + head * project_rank(size) * size, ahead.prefetch)
                with code.loop(0, rows, _TILE_ROWS) as row:
                    some = left + row * this.depth, out + row * this.width
                    product(*some, _TILE_ROWS, None, Rows.floats(expanded, this.width))

        oldest = code.max(position - given.window + 1, 0) // PAGE_TOKENS
        with code.loop(code.max(first_page, oldest), last_page) as page:
            newest = position - page * PAGE_TOKENS  # the slot of the first query's own token
            entries(page + _ENTRIES_AHEAD).prefetch()
            multiply(page, KEYS, queries, scores, size)
            with (
                code.when((newest < PAGE_TOKENS - 1) | (newest + count > given.window)),
                code.loop(0, rows) as row,
            ):
                self._hide(code, scores + row * PAGE_TOKENS, newest + row // group, given.window)
            with code.loop(0, rows) as row:
                distant = (page > 0) & (newest + row // group >= NEAR_PAGES * PAGE_TOKENS)
                state = totals + row * _STATE, reaches + row * _STATE, peaks + row
                self._weigh(code, scores + row * PAGE_TOKENS, sums + row * size, distant, *state)
            multiply(page, VALUES, scores, sums, code.min(newest + count, PAGE_TOKENS))
        with code.loop(0, rows) as row:
            index = ((result + row // group) * given.kv + head) * group + row % group
            out = given.partials + index * self.partial_floats
            self.put(code, out, self.head(code, sums + row * size))
            out[size], out[size + 1] = peaks[row], totals.vector(row * _STATE).sum()
            out[size + 2] = reaches.vector(row * _STATE).sum()

    def _entries(self, code: Vectors, given: Arguments, task: Value, page: Value) -> Pointer:
        """Where the directory has a page's keys and values. Past a task's last page come the next task's."""

        def pages_of(task: Value) -> list[Value]:
            return [given.pieces[task // given.kv * PIECE_FIELDS + field] for field in _PAGE_FIELDS]

        (own_list, _, end), (next_list, next_first, next_end) = pages_of(task), pages_of(given.next_task)
        later = next_list + code.min(next_first + page - end, next_end - 1)
        place = code.select(page < end, own_list + page, later)
        head = code.select(page < end, task % given.kv, given.next_task % given.kv)
        return given.directory + given.pages[place] * given.tiles + 2 * head

    def _multiply(
        self, code: Vectors, tile: Tile, depth: Operand, left: Pointer, out: Pointer, rows: int,
        prefetch: Prefetch | None, right: Rows,
    ) -> None:  # fmt: skip
        """out = left @ right for keys, and out += left @ right for values."""
        vectors, room = tile.width // code.lanes, min(8, (code.isa.registers - 2) // (rows + 1))
        across = max(n for n in range(1, room + 1) if vectors % n == 0)
        shifts: list[Value] = []
        if right.factors:
            left, shifts = self._fold(code, left, rows, tile.depth, *right.factors)
        with code.loop(0, tile.width, across * code.lanes) as start:
            columns = [start + i * code.lanes for i in range(across)]
            places = [[row * tile.width + at for at in columns] for row in range(rows)]
            held = [
                [code.variable(code.splat(0.0) if tile.kind == KEYS else out.vector(at)) for at in row]
                for row in places
            ]
            with code.loop(0, depth, right.band) as first:
                if prefetch:
                    prefetch(first, right.band)
                for inner, parts in enumerate(zip(*(right.read(first, at) for at in columns), strict=True)):
                    for row, totals in enumerate(held):
                        factor = code.splat(left[row * tile.depth + first + inner])
                        for total, part in zip(totals, parts, strict=True):
                            total.value = code.fma(part, factor, total.value)
            for row, totals in enumerate(held):
                for at, total in zip(places[row], totals, strict=True):
                    out[at] = total.value + shifts[row] if shifts else total.value

    def _fold(
        self, code: Vectors, left: Pointer, rows: int, depth: int, scales: Pointer, offsets: Pointer
    ) -> tuple[Pointer, list[Value]]:
        """`left` times a tile's scales, and what the tile's offsets add to each row of the product."""
        scaled, shifts = code.stack(F32, rows * depth), [code.variable(code.splat(0.0)) for _ in range(rows)]
        with code.loop(0, depth, code.lanes) as at:
            for row, shift in enumerate(shifts):
                part = left.vector(row * depth + at)
                scaled[row * depth + at] = part * scales.vector(at)
                shift.value = code.fma(part, offsets.vector(at), shift.value)
        return scaled, [shift.value.sum() for shift in shifts]

    def _hide(self, code: Vectors, scores: Pointer, own: Value, window: Value) -> None:
        with code.loop(0, PAGE_TOKENS, code.lanes) as at:
            age = code.splat(own - at) - code.iota()
            scores[at] = code.select((age >= 0) & (age < window), scores.vector(at), -np.inf)

    def _weigh(
        self,
        code: Vectors,
        scores: Pointer,
        sums: Pointer,
        distant: Value,
        total: Pointer,
        reach: Pointer,
        peak: Pointer,
    ) -> None:
        """Turn one query's scores into weights."""
        parts = [scores.vector(at) for at in range(0, PAGE_TOKENS, code.lanes)]
        highest = reduce(code.max, parts)
        with code.when((highest > peak[0] + _SLACK).any()):
            new = highest.max()
            shrink = code.exp2(code.splat(peak[0] - new), _NEGLIGIBLE)
            peak[0], total[0], reach[0] = new, total.vector() * shrink, reach.vector() * shrink * shrink
            self.put(code, sums, [part * shrink for part in self.head(code, sums)])
        level = peak[0]
        weights = [code.exp2(part - level, _NEGLIGIBLE) for part in parts]
        self.put(code, scores, weights)
        total[0] = total.vector() + reduce(Value.__add__, weights)
        with code.when(distant):
            reach[0] = reduce(lambda squares, each: code.fma(each, each, squares), weights, reach.vector())


@dataclass(frozen=True)
class Merge(_Geometry):
    """For one run and KV head: joins each token's partial results, and undoes the values' rotation."""

    ARGUMENTS: ClassVar = {
        "kv": INT, "runs": I32, "arena": I8, "directory": I64, "tiles": INT, "tallies": INT, "partials": F32,
        "starts": I32, "out": F32, "stride": INT,
    }  # fmt: skip

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        first, count, position, keys, _ = self.run(code, given, task)
        first_head, reach = task % given.kv * self.group, code.variable(0.0)
        with code.loop(first, first + count) as token, code.loop(first_head, first_head + self.group) as head:
            reach.value += self._join(code, given, token, head)
        with code.when(given.tallies > 0):
            tally, early = keys.statistics() + self.size // 2, position // PAGE_TOKENS <= NEAR_PAGES
            added = code.select(early, count.real() * EARLY_REACH, reach.value * (1 / self.group))
            tally[0] = added + code.select(position % PAGE_TOKENS > 0, tally[0], 0.0)

    def _join(self, code: Vectors, given: Arguments, token: Value, head: Value) -> Value:
        """Write one query's result, and return its reach."""
        size, stride = self.size, given.kv * self.group * self.partial_floats
        pieces, span = (
            given.partials + head * self.partial_floats,
            (given.starts[token], given.starts[token + 1]),
        )
        peak, total, reach = code.variable(-np.inf), code.variable(0.0), code.variable(0.0)
        sums = [code.variable(code.splat(0.0)) for _ in range(size // code.lanes)]
        with code.loop(*span) as index:
            peak.value = code.max(pieces[index * stride + size], peak.value)
        with code.loop(*span) as index:
            piece = pieces + index * stride
            weight = code.exp2(code.splat(piece[size] - peak.value), _NEGLIGIBLE)[0]
            total.value += weight * piece[size + 1]
            reach.value += weight * weight * piece[size + 2]
            for each, part in zip(sums, self.head(code, piece), strict=True):
                each.value = code.fma(part, weight, each.value)
        inverse = 1.0 / total.value
        out = given.out + token * given.stride + head * size
        self.put(code, out, code.hadamard([each.value * inverse for each in sums]))
        return reach.value * inverse * inverse
