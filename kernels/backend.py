"""What a stage needs from a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import Batch, Floats, Ints, Samples

T = TypeVar("T", covariant=True)
Longs = NDArray[np.int64]
Progress = Callable[[str], None]  # told what a slow start is busy with


class Pending(Protocol[T]):
    """Work handed to a device."""

    def ready(self) -> bool: ...

    def result(self) -> T:
        """Wait for the work. The value is the caller's own: later work does not change it."""


@dataclass(frozen=True)
class Done(Generic[T]):
    value: T

    def ready(self) -> bool:
        return True

    def result(self) -> T:
        return self.value


@dataclass(frozen=True)
class Choices:
    """What the planner did with some pages' tiles. Arrays are [pages, tiles]."""

    tags: NDArray[np.uint8]  # the mode each tile now has
    reasons: NDArray[np.uint8]  # `pages.planner.Reason` flags: why earlier candidates were passed over


class Backend(Protocol):
    """Runs one program over one arena of pages. Calls take effect in the order they are made.

    Built as `Backend(program, cache: CacheLayout, limits, ...)`. It owns the arena of `cache.arena_bytes`
    and the [cache.max_pages, cache.tiles] directory that `pages/layout.py` describes. The pool decides
    where tiles go.
    """

    def launch(self, batch: Batch, hidden: Floats | None) -> Pending[Floats | Samples]:
        """Start a forward pass, which yields samples or hidden rows. At most two are pending at once."""

    def assign(self, pages: Ints, entries: Longs) -> None:
        """Set these pages' rows of the directory."""

    def age(self, pages: Ints) -> Pending[Choices]:
        """Re-encode every tile of these full, recent pages where it lies, and retag its directory entry."""

    def move(self, sources: Longs, targets: Longs, sizes: Longs) -> None:
        """Copy byte ranges of the arena. All are multiples of TILE_ALIGN; no target overlaps a source."""

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """A copy of some of the arena's bytes."""

    def write(self, offset: int, data: NDArray[np.uint8]) -> None: ...

    def close(self) -> None: ...
