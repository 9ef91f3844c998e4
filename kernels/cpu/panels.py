"""Weights as the CPU keeps them: in panels, where a vector lane is an output row.

A panel is two vectors' worth of rows, and is read once from start to end. Each of its spans holds
`[scale][minimum][sub_scale][sub_minimum][block]...`, as far as the layout has them, each with the row
innermost. A block is 32 columns, as 32-bit words:

    float32   a column per word
    float16   a column per half word, the row still innermost
    bfloat16  two columns per word, as the dot-product instruction pairs them
    8 bits    word q is *quad* q: the four columns that one integer dot product takes
    4 bits    word j has quad j in its low nibbles and quad j + 4 in its high ones
    5, 6      the same, then the upper bits: of quad q, at bit q * (bits - 4) of the bytes of one or two words
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.cpu.ir import I8, I32, Operand, Pointer, Value
from shardline.kernels.cpu.isa import Vectors
from shardline.kernels.weights import Layout, Matrix

VECTORS = 2  # per panel
BLOCK = 32
_EVERY_BYTE = 0x01010101


@dataclass(frozen=True)
class Panels:
    layout: Layout
    lanes: int

    @property
    def height(self) -> int:
        return VECTORS * self.lanes

    @property
    def span_bytes(self) -> int:
        return self.layout.span_bytes * self.height

    @property
    def block_bytes(self) -> int:
        return self.layout.bits * BLOCK // 8 * self.height

    @property
    def factor_bytes(self) -> int:
        return self.span_bytes - self.block_bytes * (self.layout.span // BLOCK)

    def shape(self, matrix: Matrix) -> tuple[int, int, int]:
        return -(-matrix.rows // self.height), matrix.columns // self.layout.span, self.span_bytes

    def pack(self, matrix: Matrix, start: int, stop: int, packed: NDArray[np.uint8]) -> None:
        """Fill in a band of rows of `packed`, which has this layout's `shape`."""
        planes, bits = matrix.planes(start, stop), self.layout.bits
        target = packed[start // self.height : -(-stop // self.height)]
        factors = [planes.scale, planes.minimum, planes.sub_scale, planes.sub_minimum]
        parts = [self._row_innermost(plane) for plane in factors if plane is not None]
        words = self._row_innermost(
            planes.codes if self.layout.dense == "float16" else planes.codes.view(np.uint32)
        )
        if bits < 8:
            words = _squeeze(words.reshape(-1, 8, self.height), bits)
        at = 0
        for part in [*parts, words]:
            data = part.reshape(*target.shape[:2], -1).view(np.uint8)
            target[:, :, at : at + data.shape[2]] = data
            at += data.shape[2]

    def _row_innermost(self, plane: NDArray[Any]) -> NDArray[Any]:
        if short := -len(plane) % self.height:
            plane = np.pad(plane, ((0, short), (0, 0)))
        return np.ascontiguousarray(plane.reshape(-1, self.height, plane.shape[1]).swapaxes(1, 2))

    def word(self, block: Pointer, index: Operand, vector: Operand) -> Value:
        return block.to(I32).vector(index * self.height + vector * self.lanes)

    def columns(self, code: Vectors, block: Pointer, pair: Operand, vector: Operand) -> Iterator[Value]:
        """Two columns of a dense block, as float32."""
        for column in 0, 1:
            if self.layout.dense == "float16":
                yield code.halves(block, (2 * pair + column) * self.height + vector * self.lanes)
            elif self.layout.dense == "float32":
                yield self.word(block, 2 * pair + column, vector).view(code.reals)
            else:
                both = self.word(block, pair, vector)
                yield (both & 0xFFFF0000 if column else both << 16).view(code.reals)

    def quad(self, block: Pointer, quad: int, vector: Operand) -> Value:
        """Four columns of codes, a byte each."""
        if self.layout.bits == 8:
            return self.word(block, quad, vector)
        codes = self.word(block, quad % 4, vector) >> quad // 4 * 4 & 15 * _EVERY_BYTE
        if extra := self.layout.bits - 4:
            index, shift = divmod(quad * extra, 8)
            upper = self.word(block, 4 + index, vector)
            upper = upper << 4 - shift if shift < 4 else upper >> shift - 4
            codes |= upper & ((1 << extra) - 1 << 4) * _EVERY_BYTE
        return codes

    def factor(
        self, code: Vectors, span: Pointer, group: Operand, vector: Operand, minimum: bool = False
    ) -> Value:
        """The scale, or the minimum, of a group of columns within a span."""
        layout, row = self.layout, vector * self.lanes
        value = code.halves(span, minimum * self.height + row)
        if layout.nested:
            index = 2 * (1 + layout.affine) + minimum * (layout.span // layout.group) + group
            value *= span.to(I8).vector(index * self.height + row).real()
        return value


def _squeeze(quads: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    """[blocks, 8 quads, rows] to [blocks, bits, rows]."""
    words = np.zeros((len(quads), bits, quads.shape[2]), np.uint32)
    low = quads if bits == 4 else quads & 15 * _EVERY_BYTE
    np.bitwise_or(low[:, :4], low[:, 4:] << 4, out=words[:, :4])
    if extra := bits - 4:
        upper = (quads ^ low) >> 4
        for quad in range(8):
            index, shift = divmod(quad * extra, 8)
            words[:, 4 + index] |= upper[:, quad] << shift
    return words
