"""Weight matrices on the device, in the layout that weights.cuh describes."""

from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.cuda.device import (
    Device,
    Launch,
    Memory,
    Module,
    ceil_div,
    layout_of,
    struct,
    upload,
)
from shardline.kernels.weights import Layout, Matrix

TILE_ROWS, STEP_COLUMNS = 16, 64
_BAND_VALUES = 1 << 22
_MATRIX = layout_of(
    records="u8", spans="u8", rows="i4", steps="i4", gain="f4", column="i4", first_block="i4", second="i4"
)
_PLANES = layout_of(codes="u8", scale="u8", minimum="u8", sub_scale="u8", sub_minimum="u8")


def layout_type(layout: Layout) -> str:
    dense = (layout.dense or "coded").upper()
    return f"Layout<{layout.bits}, {dense}, {int(layout.affine)}, {layout.group}, {layout.span}>"


def weights_module(layout: Layout) -> Module:
    return Module.of("weights.cu", LAYOUT=layout_type(layout))


def _span_bytes(layout: Layout) -> int:
    """Of a tile's float16 factors for one span, where those lie apart from the records."""
    return layout.nested * TILE_ROWS * 2 * (1 + layout.affine)


def _record_bytes(layout: Layout) -> int:
    return (TILE_ROWS * layout.span_bytes - _span_bytes(layout)) * STEP_COLUMNS // layout.span


def staged_bytes(layout: Layout) -> int:
    return _record_bytes(layout) + _span_bytes(layout)


class PackedMatrix:
    def __init__(self, device: Device, matrix: Matrix, readers: Executor) -> None:
        """Reads the matrix a band at a time, and packs each on the device."""
        self._device = device
        self.layout, self.rows, self.columns, self.gain = (
            matrix.layout,
            matrix.rows,
            matrix.columns,
            matrix.gain,
        )
        self.tiles, self.steps = ceil_div(self.rows, TILE_ROWS), ceil_div(self.columns, STEP_COLUMNS)
        self._module = weights_module(self.layout)
        size = self.tiles * self.steps * _record_bytes(self.layout)
        spans = self.tiles * (self.columns // self.layout.span) * _span_bytes(self.layout)
        self.records = device.allocate(size + spans)
        self._spans = self.records + size

        height = TILE_ROWS * min(max(1, _BAND_VALUES // (TILE_ROWS * self.columns)), 4096)
        starts = range(0, self.rows, height)
        bands = readers.map(lambda start: matrix.planes(start, min(start + height, self.rows)), starts)
        for start, planes in zip(starts, bands, strict=True):
            parts = planes.codes, planes.scale, planes.minimum, planes.sub_scale, planes.sub_minimum
            held = [None if part is None else upload(device, part) for part in parts]
            rows = len(planes.codes)
            grid = ceil_div(self.steps, 4), ceil_div(rows, TILE_ROWS)
            arguments = self.argument(), struct(_PLANES, *held), start // TILE_ROWS, rows, self.columns
            device.kernel(self._module, "pack", grid, 128, *arguments)()

    def argument(self, column: int = 0, first_block: int = 0, second: bool = False) -> NDArray[np.void]:
        return struct(
            _MATRIX, self.records, self._spans, self.rows, self.steps, self.gain, column, first_block, second
        )

    def embed(self, tokens: Memory, sampled: Memory | None, out: Memory, count: int) -> Launch:
        grid = ceil_div(self.columns, 128 * 16), count
        arguments = self.argument(), tokens, sampled, out, self.columns
        return self._device.kernel(self._module, "embed", grid, 128, *arguments)

    def expand(self, start: int, rows: int, out: Memory) -> Launch:
        """Write whole tiles from row `start` as float16, without the gain."""
        grid = ceil_div(self.steps, 4), ceil_div(rows, TILE_ROWS)
        return self._device.kernel(
            self._module, "expand", grid, 128, self.argument(), start // TILE_ROWS, out
        )


Packed = Mapping[Matrix, PackedMatrix]
