"""Turns a Project op into launches: the packed kernels for up to `Tuning.own_rows` rows, cuBLAS beyond."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.cuda.device import (
    Device,
    Gemm,
    Launch,
    Memory,
    Module,
    ceil_div,
    layout_of,
    round_up,
    struct,
    upload,
    upload_floats,
)
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.cuda.weights import (
    STEP_COLUMNS,
    TILE_ROWS,
    Packed,
    PackedMatrix,
    layout_type,
    staged_bytes,
)
from shardline.kernels.program import Buffer, Project
from shardline.kernels.weights import Layout

ROWS = Module("rows.cu")
_RESIDENT_ROWS = 4
_BLOCK_ROWS = 64
STATIC_SHARED = 1024  # more than the kernel's own variables take
_SOURCE = layout_of(
    values="u8", norm="u8", operand="u8", factors="u8", rows="i4", columns="i4", epsilon="f4", padded="i4"
)
_OUTPUT = layout_of(values="u8", bias="u8", width="i4", accumulate="i4")
_SPLIT = layout_of(sums="u8", counters="u8", depth_shift="i4")


class Scratch:
    """The working memory that all of a program's products share."""

    def __init__(
        self, device: Device, tuning: Tuning, ops: Sequence[Project], capacity: Mapping[str, int]
    ) -> None:
        def padded(op: Project) -> int:
            return round_up(op.source.width, STEP_COLUMNS)

        def largest(sizes: Iterator[int]) -> Memory:
            return device.allocate(max(sizes, default=0))

        large = [op for op in ops if capacity[op.source.rows] > tuning.own_rows]
        heights = {op: _panel_height(op, tuning) for op in large}
        self.capacity = capacity
        self.operand = largest(capacity[op.source.rows] * padded(op) * 2 for op in ops)
        self.factors = largest(rows * 4 for rows in capacity.values())
        self.panel = largest(height * padded(op) * 2 for op, height in heights.items() if _expands(op))
        self.raw = largest(
            (1 + op.gated) * rows * capacity[op.source.rows] * 4 for op, rows in heights.items()
        )
        self.blocks = device.multiprocessors * tuning.product_blocks  # a split product has no more than this
        self.sums = device.allocate(self.blocks * _BLOCK_ROWS * 8 * 2 * TILE_ROWS * 4)
        self.counters = upload(device, np.zeros(self.blocks, np.uint32))


def _expands(op: Project) -> bool:
    """Whether cuBLAS needs the scratch tile, as it cannot read all of the matrices where they lie."""
    return {matrix.layout.dense for matrix in op.matrices} not in ({"bfloat16"}, {"float16"})


def _panel_height(op: Project, tuning: Tuning) -> int:
    """How many rows of a matrix go to cuBLAS at once in a full batch: equal parts that fit the scratch."""
    fitting = tuning.panel_rows // (1 + op.gated)
    if _expands(op):
        fitting = min(fitting, tuning.panel_bytes // (2 * round_up(op.source.width, STEP_COLUMNS)))
    most = max(1, fitting // TILE_ROWS)
    tiles = ceil_div(max(matrix.rows for matrix in op.matrices), TILE_ROWS)
    return ceil_div(tiles, ceil_div(tiles, most)) * TILE_ROWS


@dataclass(frozen=True)
class Block:
    """The shape of a block of product.cu."""

    resident: bool
    token_tiles: int
    warps: int
    depth_warps: int
    stages: int

    @property
    def pairs(self) -> int:
        return self.warps // self.depth_warps

    def shared_bytes(self, slot_bytes: int, rows: int, steps: int) -> int:
        tokens = 8 * self.token_tiles
        if self.resident:
            operand = rows * (steps * 128 + 16)
        else:
            operand = self.stages * tokens * (self.depth_warps * 128 + 16)
        return max(self.warps * self.stages * slot_bytes + operand, self.warps * tokens * 36 * 4)


def product_module(first: Layout, second: Layout, gated: bool, bfloat: bool, block: Block) -> Module:
    return Module.of(
        "product.cu",
        LAYOUT_A=layout_type(first),
        LAYOUT_B=layout_type(second),
        MIXED=first != second,
        GATED=gated,
        BFLOAT_OPERANDS=bfloat,
        RESIDENT=block.resident,
        TOKEN_TILES=block.token_tiles,
        STAGES=block.stages,
    )


class Product:
    def __init__(
        self,
        device: Device,
        tuning: Tuning,
        op: Project,
        packed: Packed,
        buffers: Mapping[Buffer, Memory],
        scratch: Scratch,
    ) -> None:
        self._device, self._tuning, self._op, self._scratch = device, tuning, op, scratch
        self._matrices = [packed[matrix] for matrix in op.matrices]
        self._columns = [0, 0] if op.gated else [0, *accumulate(matrix.rows for matrix in op.matrices)]
        self._steps = self._matrices[0].steps
        self._bfloat = all(matrix.layout.dense == "bfloat16" for matrix in op.matrices)
        self._norm = upload_floats(device, op.norm.weight if op.norm else None)
        self._bias = upload_floats(device, op.bias)
        self._values = buffers[op.source]
        self._out = struct(_OUTPUT, buffers[op.out], self._bias, op.out.width, op.accumulate)
        self.launches = lru_cache(32)(self._launches)

    def _launches(self, rows: int) -> list[Launch]:
        op, scratch = self._op, self._scratch
        sizes = rows, op.source.width, op.norm.epsilon if op.norm else 0, self._steps * STEP_COLUMNS
        source = struct(_SOURCE, self._values, self._norm, scratch.operand, scratch.factors, *sizes)
        prepare = self._device.kernel(ROWS, "prepare", (rows,), 256, source, self._bfloat)
        if rows > self._tuning.own_rows:
            return [prepare, *self._with_cublas(rows)]
        together = len(self._matrices) <= 3 and len({matrix.layout for matrix in self._matrices}) <= 2
        indices = range(len(self._matrices))
        launches, prepared = [], False
        for parts in [list(indices)] if together else [[index] for index in indices]:
            launch, resident = self._packed(parts, rows, source)
            launches.append(launch)
            prepared |= not resident
        return [prepare] * prepared + launches

    def _packed(self, parts: list[int], rows: int, source: NDArray[np.void]) -> tuple[Launch, bool]:
        gated, scratch = self._op.gated, self._scratch
        matrices = [self._matrices[index] for index in parts]
        layouts = list(dict.fromkeys(matrix.layout for matrix in matrices))
        sizes = staged_bytes(layouts[0]), staged_bytes(layouts[-1])
        slot_bytes = sum(sizes) if gated else 2 * max(sizes)
        pairs = [matrices[0].tiles] if gated else [ceil_div(matrix.tiles, 2) for matrix in matrices]
        block = self._block(rows, sum(pairs), slot_bytes)

        starts = [0, *accumulate(ceil_div(count, block.pairs) for count in pairs)]
        arguments = [
            matrix.argument(self._columns[index], 0 if gated else start, matrix.layout != layouts[0])
            for index, matrix, start in zip(parts, matrices, starts, strict=False)
        ]
        arguments += [matrices[0].argument(first_block=starts[-1])] * (3 - len(parts))  # parts with no block
        layers = ceil_div(rows, 8 * block.token_tiles)
        most = 1 if block.resident else self._steps // (block.depth_warps * block.stages)
        splits = max(1, min(scratch.blocks // (starts[-1] * layers), most))
        module = product_module(layouts[0], layouts[-1], gated, self._bfloat, block)
        split = struct(_SPLIT, scratch.sums, scratch.counters, block.depth_warps.bit_length() - 1)
        launch = self._device.kernel(
            *(module, "product", (starts[-1], splits, layers), 32 * block.warps),
            *(*arguments, source, self._out, split),
            shared=block.shared_bytes(slot_bytes, rows, self._steps),
        )
        return launch, block.resident

    def _block(self, rows: int, pairs: int, slot_bytes: int) -> Block:
        room = self._device.shared_limit - STATIC_SHARED
        blocks = self._blocks(rows, pairs, slot_bytes)
        return next(block for block in blocks if block.shared_bytes(slot_bytes, rows, self._steps) <= room)

    def _blocks(self, rows: int, pairs: int, slot_bytes: int) -> Iterator[Block]:
        """Block shapes, best first. The last fits any supported GPU."""
        tuning = self._tuning
        token_tiles = 1 << (ceil_div(min(rows, _BLOCK_ROWS), 8) - 1).bit_length()
        # A block that stages its own rows would race with others that write to them.
        few = rows <= _RESIDENT_ROWS and self._op.source != self._op.out
        for resident in [True] * few + [False]:
            warps = tuning.resident_warps if resident else tuning.streamed_warps
            if pairs > self._device.multiprocessors:  # two blocks must fit on one, or they would run in waves
                warps = min(warps, 8)
            while warps > 4 and warps * tuning.stages * slot_bytes > tuning.ring_bytes:
                warps //= 2
            # Warps share the depth only as far as it takes to fill the GPU, as they then share no operands.
            most = min(warps if resident else min(4, 16 // token_tiles), self._steps)
            depth = 1
            while 2 * depth <= most and pairs * depth < warps * self._scratch.blocks:
                depth *= 2
            for stages in range(tuning.stages, 1, -1):
                yield Block(resident, token_tiles, warps, depth, stages)
            if resident and warps > 8:
                yield Block(True, 1, 8, min(depth, 8), tuning.stages)
        yield Block(False, token_tiles, 4, 1, 2)

    def _with_cublas(self, rows: int) -> Iterator[Launch]:
        height = _panel_height(self._op, self._tuning)
        if not _expands(self._op):  # only the results take room, so fewer rows allow a taller panel
            height *= self._scratch.capacity[self._op.source.rows] // rows
        groups = [self._matrices] if self._op.gated else [[matrix] for matrix in self._matrices]
        for matrices, column in zip(groups, self._columns, strict=False):
            for start in range(0, matrices[0].rows, height):
                yield from self._panel(matrices, start, min(height, matrices[0].rows - start), rows, column)

    def _panel(
        self, matrices: list[PackedMatrix], start: int, height: int, rows: int, column: int
    ) -> Iterator[Launch]:
        scratch, depth = self._scratch, self._steps * STEP_COLUMNS
        raws = [scratch.raw + index * rows * height * 4 for index in range(len(matrices))]
        for matrix, raw in zip(matrices, raws, strict=True):
            weights = scratch.panel
            if self._bfloat or matrix.layout.dense == "float16":
                weights = matrix.records + start * depth * 2
            else:
                yield matrix.expand(start, height, weights)
            yield self._device.gemm(Gemm(scratch.operand, weights, raw, rows, height, depth, self._bfloat))
        yield self._device.kernel(
            *(ROWS, "finish", (ceil_div(height, 1024), rows), 256),
            *(
                raws[0],
                raws[1] if self._op.gated else None,
                float(matrices[0].gain),
                float(matrices[-1].gain),
            ),
            *(scratch.factors, height, self._out, column + start),
        )
