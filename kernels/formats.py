"""The table of weight formats: how each lies in a file, and its lossless decoder onto a kernel layout.

A decoder sees a flat array of blocks. NumPy is slow over short runs, so decoders copy each field out whole
and shift it as 64-bit words.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.weights import Layout, Planes

Bytes = NDArray[np.uint8]
Blocks = NDArray[Any]
_EVERY_BYTE = 0x0101010101010101


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    layout: Layout
    block_values: int
    block: np.dtype[Any]
    decoder: Callable[[Blocks], Planes]

    @property
    def block_bytes(self) -> int:
        return self.block.itemsize

    def nbytes(self, values: int) -> int:
        """The bytes in a file of a whole number of blocks."""
        return values // self.block_values * self.block_bytes

    def decode(self, raw: Bytes) -> Planes:
        """Split [rows, bytes per row] into planes. Dense planes are views of `raw`."""
        planes = self.decoder(np.ascontiguousarray(raw).reshape(-1).view(self.block))
        shaped = {name: a.reshape(len(raw), -1) for name, a in vars(planes).items() if a is not None}
        return Planes(**shaped)


def _words(field: Blocks) -> NDArray[np.uint64]:
    return np.ascontiguousarray(field).view(np.uint64)


def _spread(field: Blocks, bits: int, run: int, shift: int = 0) -> NDArray[np.uint64]:
    """Unpack `run` bytes at a time: first the lowest `bits` of each, then the next. A byte per code."""
    words, unit = _words(field), np.dtype(f"V{run}")
    mask = np.uint64(((1 << bits) - 1 << shift) * _EVERY_BYTE)
    codes = np.empty((words.nbytes // run, 8 // bits), unit)
    for part in range(8 // bits):
        down = part * bits - shift
        moved = words >> np.uint64(down) if down >= 0 else words << np.uint64(-down)
        moved &= mask
        codes[:, part] = moved.view(unit)
    return codes.reshape(-1).view(np.uint64)


def _small_blocks(blocks: Blocks) -> Planes:
    """Q4_0, Q4_1, Q5_0, Q5_1: byte j has values j and j + 16, and bit j of `high` is value j's fifth."""
    names = blocks.dtype.names or ()
    codes = _spread(blocks["low"], 4, 16)
    if "high" in names:
        codes |= _words(np.unpackbits(blocks["high"].copy().view(np.uint8), bitorder="little")) << np.uint64(
            4
        )
    minimum = blocks["minimum"].copy() if "minimum" in names else None
    return Planes(codes.view(np.uint8), blocks["scale"].copy(), minimum)


def _q8_0(blocks: Blocks) -> Planes:
    return Planes(blocks["codes"].copy().view(np.uint8) ^ np.uint8(128), blocks["scale"].copy())


def _affine_k(blocks: Blocks) -> Planes:
    """Q4_K, Q5_K. Twelve bytes hold eight 6-bit scales and minimums; the file subtracts the minimum."""
    codes = _spread(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= _spread(blocks["high"], 1, 32, shift=4)

    def factors(first: NDArray[np.uint32], rest: NDArray[np.uint32]) -> NDArray[np.int8]:
        both = np.empty((len(blocks), 2), np.uint32)
        both[:, 0] = first & 0x3F3F3F3F
        both[:, 1] = rest & 0x0F0F0F0F | first >> 2 & 0x30303030
        return both.view(np.int8)

    return Planes(
        codes.view(np.uint8),
        blocks["scale"].copy(),
        (blocks["minimum"] ^ np.uint16(0x8000)).view(np.float16),
        factors(blocks["scales"], blocks["rest"]),
        factors(blocks["minimums"], blocks["rest"] >> 4),
    )


def _q6_k(blocks: Blocks) -> Planes:
    codes = _spread(blocks["low"], 4, 64)
    codes |= _spread(blocks["high"], 2, 32, shift=4)
    return Planes(
        codes.view(np.uint8), blocks["scale"].copy(), sub_scale=blocks["scales"].copy().view(np.int8)
    )


def _apr_q4(blocks: Blocks) -> Planes:
    """Byte j has values 2j and 2j + 1."""
    pairs = blocks["low"].copy().view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return Planes(pairs.view(np.uint8), blocks["scale"].copy())


def _apr_q8(blocks: Blocks) -> Planes:
    """Plain int8. The tensor's one scale comes before its values, and becomes `Matrix.gain`."""
    return Planes(blocks.view(np.uint8) ^ np.uint8(128), np.ones(len(blocks), np.float16))


def _block(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


_K_FACTORS = {"scale": "<f2", "minimum": "<u2", "scales": "<u4", "minimums": "<u4", "rest": "<u4"}
_TABLE: list[tuple[str, Layout, int, np.dtype[Any], Callable[[Blocks], Planes]]] = [
    ("F32", Layout(32, "float32"), 1, np.dtype("<f4"), Planes),
    ("F16", Layout(16, "float16"), 1, np.dtype("<f2"), Planes),
    ("BF16", Layout(16, "bfloat16"), 1, np.dtype("<u2"), Planes),
    ("Q4_0", Layout(4), 32, _block(scale="<f2", low="V16"), _small_blocks),
    ("Q4_1", Layout(4, affine=True), 32, _block(scale="<f2", minimum="<f2", low="V16"), _small_blocks),
    ("Q5_0", Layout(5), 32, _block(scale="<f2", high="<u4", low="V16"), _small_blocks),
    (
        "Q5_1",
        Layout(5, affine=True),
        32,
        _block(scale="<f2", minimum="<f2", high="<u4", low="V16"),
        _small_blocks,
    ),
    ("Q8_0", Layout(8), 32, _block(scale="<f2", codes="V32"), _q8_0),
    ("Q4_K", Layout(4, affine=True, span=256), 256, _block(**_K_FACTORS, low="V128"), _affine_k),
    ("Q5_K", Layout(5, affine=True, span=256), 256, _block(**_K_FACTORS, high="V32", low="V128"), _affine_k),
    (
        "Q6_K",
        Layout(6, group=16, span=256),
        256,
        _block(low="V128", high="V64", scales="V16", scale="<f2"),
        _q6_k,
    ),
    ("APR_Q4", Layout(4), 32, _block(scale="<f2", low="V16"), _apr_q4),
    ("APR_Q8", Layout(8), 32, np.dtype("V32"), _apr_q8),
]
FORMATS = {row[0]: Format(*row) for row in _TABLE}
