"""Weight matrices as back ends receive them: lazily read, and split into a few common layouts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

COLUMN_MULTIPLE = 32  # every matrix's column count; row counts are free
_BAND_VALUES = 1 << 19  # small enough that a band's temporaries stay in cache


@dataclass(frozen=True)
class Layout:
    """The arithmetic of a format, apart from its byte order. Kernels are written per layout.

    A dense layout holds floats of type `dense`. A coded one holds unsigned `bits`-wide codes, and

        weight = scale * sub_scale * (code - zero) + minimum * sub_minimum

    `scale` and `minimum` are float16, one per `span` columns. Where `group` is less than `span`, the int8
    `sub_scale` and `sub_minimum` refine them per `group` columns; elsewhere they are 1. Only an `affine`
    layout has the minimum term, and its zero is 0.
    """

    bits: int
    dense: str | None = None  # "float32", "float16" or "bfloat16"
    affine: bool = False
    group: int = 32
    span: int = 32

    @property
    def zero(self) -> int:
        return 0 if self.affine else 1 << self.bits - 1

    @property
    def nested(self) -> bool:
        return self.group < self.span

    @property
    def span_bytes(self) -> int:
        """The bytes that one row's span takes in memory."""
        factors = 0 if self.dense else 2 + self.nested * self.span // self.group
        return self.span * self.bits // 8 + factors * (1 + self.affine)


@dataclass(frozen=True)
class Planes:
    """Some rows of a matrix, one array per term of its layout."""

    codes: NDArray[Any]  # [rows, columns]: uint8, or the dense type (bfloat16 as its uint16 bits)
    scale: NDArray[np.float16] | None = None  # [rows, columns / span]
    minimum: NDArray[np.float16] | None = None
    sub_scale: NDArray[np.int8] | None = None  # [rows, columns / group]
    sub_minimum: NDArray[np.int8] | None = None


@dataclass(frozen=True, eq=False)
class Matrix:
    """An [out, in] matrix. Identity matters: ops that share one object share its memory on the device."""

    name: str
    layout: Layout
    rows: int
    columns: int
    planes: Callable[[int, int], Planes]  # reads rows [start, stop); safe to call from several threads
    gain: float = 1.0  # a float32 factor on every weight

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns // self.layout.span * self.layout.span_bytes

    def bands(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Row ranges, each starting on a multiple of `multiple`, small enough to repack one at a time."""
        height = max(1, _BAND_VALUES // (self.columns * multiple)) * multiple
        return ((start, min(start + height, self.rows)) for start in range(0, self.rows, height))

    def values(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Rows as float32."""
        layout, planes = self.layout, self.planes(start, self.rows if stop is None else stop)
        if layout.dense == "bfloat16":
            return (planes.codes.astype(np.uint32) << 16).view(np.float32) * np.float32(self.gain)
        values = planes.codes.astype(np.float32)
        if planes.scale is not None:
            values -= layout.zero
            values *= self._per_column(planes.scale, planes.sub_scale)
        if planes.minimum is not None:
            values += self._per_column(planes.minimum, planes.sub_minimum)
        return values * np.float32(self.gain)

    def _per_column(self, factor: NDArray[np.float16], sub: NDArray[np.int8] | None) -> NDArray[np.float32]:
        wide = factor.astype(np.float32).repeat(self.layout.span, axis=1)
        return wide if sub is None else wide * sub.repeat(self.layout.group, axis=1)
