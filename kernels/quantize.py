"""Quantizing weights as they load, with llama.cpp's rounding."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.formats import FORMATS
from shardline.kernels.weights import Layout, Matrix, Planes

Floats = NDArray[np.float32]


def quantized_layout(layout: Layout, target: str) -> Layout:
    """The layout after quantizing to `target` ("Q8_0" or "Q4_0"): unchanged unless that is narrower."""
    wanted = FORMATS[target].layout
    return wanted if wanted.bits < layout.bits else layout


def quantized(matrix: Matrix, target: str) -> Matrix:
    """The matrix in `target` format. Like any matrix, it does its work when rows are read."""
    layout = quantized_layout(matrix.layout, target)
    if layout == matrix.layout:
        return matrix

    def planes(start: int, stop: int) -> Planes:
        with np.errstate(over="ignore", invalid="ignore"):  # a block of denormals has no finite inverse
            codes, scale = _ROUNDERS[target](matrix.values(start, stop).reshape(-1, layout.span))
            return Planes(codes.reshape(stop - start, -1), scale.astype(np.float16).reshape(stop - start, -1))

    return Matrix(matrix.name, layout, matrix.rows, matrix.columns, planes)


def _peaks(blocks: Floats) -> Floats:
    """Each block's first value of the greatest size, with its sign."""
    # Sizes order as their bits do, and NumPy's integer argmax is the quickest reduction over short rows.
    places = (blocks.view(np.int32) & 0x7FFFFFFF).argmax(axis=1)
    return blocks.reshape(-1)[places + np.arange(0, blocks.size, blocks.shape[1])]


def _divide(blocks: Floats, scale: Floats) -> None:
    blocks *= np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)[:, None]


def _round_q8_0(blocks: Floats) -> tuple[NDArray[np.uint8], Floats]:
    scale = np.divide(np.abs(_peaks(blocks)), 127, dtype=np.float32)
    _divide(blocks, scale)
    # Halves round away from zero, and trunc(2x) - trunc(x) does that exactly. Bytes wrap harmlessly.
    whole = blocks.astype(np.int32).astype(np.uint8)
    blocks += blocks
    return blocks.astype(np.int32).astype(np.uint8) - whole + np.uint8(128), scale


def _round_q4_0(blocks: Floats) -> tuple[NDArray[np.uint8], Floats]:
    scale = _peaks(blocks) / np.float32(-8)
    _divide(blocks, scale)
    blocks += np.float32(8.5)
    codes = blocks.astype(np.uint8)
    codes -= codes > 15
    return codes, scale


_ROUNDERS: dict[str, Callable[[Floats], tuple[NDArray[np.uint8], Floats]]] = {
    "Q8_0": _round_q8_0,
    "Q4_0": _round_q4_0,
}
