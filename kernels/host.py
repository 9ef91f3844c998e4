"""The arena and page directory of a back end that keeps them in host memory."""

import mmap

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.backend import Choices, Done, Longs, Pending
from shardline.kernels.batch import Ints
from shardline.kernels.pages.layout import CacheLayout
from shardline.kernels.pages.planner import age_pages


def lazy_bytes(size: int) -> NDArray[np.uint8]:
    """Page-aligned zeros that take memory only as they are touched, in huge pages where there are any."""
    region = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)[:size]


class HostPages:
    """The page half of `Backend`."""

    def __init__(self, cache: CacheLayout) -> None:
        self.cache = cache
        self.arena = lazy_bytes(cache.arena_bytes)
        self.directory = np.zeros((cache.max_pages, cache.tiles), np.int64)

    def assign(self, pages: Ints, entries: Longs) -> None:
        self.directory[pages] = entries

    def age(self, pages: Ints) -> Pending[Choices]:
        choices = self._encode(pages)
        self.directory[pages] = self.directory[pages] & ~255 | choices.tags
        return Done(choices)

    def _encode(self, pages: Ints) -> Choices:
        return age_pages(np, self.arena, self.directory[pages], self.cache)

    def move(self, sources: Longs, targets: Longs, sizes: Longs) -> None:
        arena = self.arena.data
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            arena[target : target + size] = arena[source : source + size]

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        return self.arena[offset : offset + size].copy()

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self.arena[offset : offset + len(data)] = data
