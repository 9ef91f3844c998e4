"""The page pool: which bytes of a stage's arena each page has.

The arena is cut into slabs the size of one recent page, and a new page takes a whole slab. Once aged, its
tiles are appended to a log that runs through other slabs, and its own slab is free again. Released pages
leave gaps in the log; when no slab is free, the slabs with the most gaps are emptied into the log's head. So
tiles of any size pack tightly, and every freed byte can serve any page.
"""

import math
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from shardline.config.modes import Mode
from shardline.kernels.backend import Backend, Choices, Longs, Pending
from shardline.kernels.batch import PAGE_TOKENS, Ints
from shardline.kernels.pages.layout import KEYS, VALUES, CacheLayout, tile_bytes
from shardline.workers.step import Saving

ENTRY_BYTES = 8  # of the directory, per tile
_SPARE_SLABS = 2  # the log's unfinished head, and one to compact into
_MOST_PAGES_PER_SLAB = 7  # float16 down to 2.25 bits


def size_cache(cache: CacheLayout, memory: int) -> CacheLayout:
    """The largest arena that fits in `memory` together with its directory."""
    slabs = memory // _slab_cost(cache)
    return replace(cache, arena_bytes=slabs * cache.page_bytes, max_pages=slabs * _ids_per_slab(cache))


def memory_for(cache: CacheLayout, charges: int) -> int:
    """The least memory whose pool has a capacity of `charges`."""
    return (math.ceil(charges / cache.page_bytes) + cache.ages * _SPARE_SLABS) * _slab_cost(cache)


def _ids_per_slab(cache: CacheLayout) -> int:
    return _MOST_PAGES_PER_SLAB if cache.ages else 1


def _slab_cost(cache: CacheLayout) -> int:
    return cache.page_bytes + _ids_per_slab(cache) * cache.tiles * ENTRY_BYTES


def capacity(cache: CacheLayout) -> int:
    """The most that pages' charges may add up to."""
    return max(0, cache.arena_bytes - cache.ages * _SPARE_SLABS * cache.page_bytes)


@dataclass(frozen=True)
class ModeUsage:
    tiles: int
    bytes: int
    bits_per_value: float


@dataclass(frozen=True)
class Usage:
    kv_bytes_used: int
    kv_bytes_total: int
    modes: dict[str, ModeUsage]


@dataclass(eq=False)
class Page:
    entries: Longs  # its row of the directory
    charge: int
    slab: int | None  # the slab it has to itself, unless it is in the log
    reasons: np.ndarray | None = None  # per tile, once it has aged


@dataclass
class _LogSlab:
    written: int = 0
    live: int = 0
    pages: set[int] = field(default_factory=set)


class PagePool:
    def __init__(self, cache: CacheLayout, backend: Backend) -> None:
        self.cache = cache
        self.capacity = capacity(cache)
        self._backend = backend
        self._slab_bytes = cache.page_bytes
        self._kinds = np.arange(cache.tiles) % 2
        self._bytes_by_tag = np.zeros((2, 256), np.int64)
        for policy in {policy for pair in cache.policies for policy in pair}:
            for mode in (policy.recent, *policy.candidates):
                for kind in KEYS, VALUES:
                    self._bytes_by_tag[kind, mode.tag] = tile_bytes(mode, kind, cache.head_size)
        self.clear()

    def clear(self) -> None:
        self.pages: dict[int, Page] = {}
        self.used = 0
        self._free = list(range(self.cache.arena_bytes // self._slab_bytes))[::-1]  # a stack: touch few
        self._log: dict[int, _LogSlab] = {}
        self._head: int | None = None
        self._ageing: deque[tuple[int, dict[int, Page], Pending[Choices]]] = deque()
        self._tiles_by_tag = np.zeros((2, 256), np.int64)

    def allocate(self, ids: Ints) -> None:
        if self.used + len(ids) * self._slab_bytes > self.capacity or self.pages.keys() & set(ids.tolist()):
            raise RuntimeError(f"pages {ids.tolist()} are in use or do not fit: the router's ledger is wrong")
        for page_id in ids.tolist():
            while self.cache.ages and len(self._free) < _SPARE_SLABS:
                self._compact()
            slab = self._free.pop()
            page = Page(self.cache.recent_entries + (slab * self._slab_bytes << 8), self._slab_bytes, slab)
            self.pages[page_id] = page
            self._count(page, +1)
        self._publish(ids.tolist())

    def release(self, ids: Ints) -> None:
        for page_id in ids.tolist():
            page = self.pages.pop(page_id)
            self._count(page, -1)
            if page.slab is None:
                self._leave_log(page_id, page.entries, self._sizes(page))
            else:
                self._free.append(page.slab)

    def age(self, ids: Ints, asked: int) -> None:
        if len(ids):
            pages = {page_id: self.pages[page_id] for page_id in ids.tolist()}
            self._ageing.append((asked, pages, self._backend.age(ids)))

    def collect(self, wait: bool) -> list[Saving]:
        """Pack the pages that the device has finished re-encoding."""
        savings = []
        while self._ageing and (wait or self._ageing[0][2].ready()):
            asked, pages, pending = self._ageing.popleft()
            choices = pending.result()
            for (page_id, page), tags, reasons in zip(
                pages.items(), choices.tags, choices.reasons, strict=True
            ):
                if self.pages.get(page_id) is page:
                    page.reasons = reasons
                    self._shrink(page_id, page, tags)
                    savings.append(Saving(page_id, asked, page.charge))
        return savings

    def usage(self) -> Usage:
        """Safe to call from another thread."""
        tiles, values = self._tiles_by_tag.copy(), PAGE_TOKENS * self.cache.head_size
        modes = {}
        for tag in np.flatnonzero(tiles.sum(axis=0)).tolist():
            count, size = int(tiles[:, tag].sum()), int(tiles[:, tag] @ self._bytes_by_tag[:, tag])
            modes[str(Mode.from_tag(tag))] = ModeUsage(count, size, size * 8 / (count * values))
        return Usage(self.used, self.capacity, modes)

    def _sizes(self, page: Page) -> Longs:
        return self._bytes_by_tag[self._kinds, page.entries & 255]

    def _count(self, page: Page, sign: int) -> None:
        self.used += sign * page.charge
        np.add.at(self._tiles_by_tag, (self._kinds, page.entries & 255), sign)

    def _publish(self, ids: list[int]) -> None:
        if ids:
            self._backend.assign(np.array(ids, np.int32), np.stack([self.pages[i].entries for i in ids]))

    def _shrink(self, page_id: int, page: Page, tags: np.ndarray) -> None:
        self._count(page, -1)
        page.entries = page.entries & ~255 | tags
        # A log slab can end in a gap of less than one tile, so each byte pays its share of that.
        usable = self._slab_bytes - int(self.cache.recent_sizes.max())
        charge = math.ceil(int(self._sizes(page).sum()) * self._slab_bytes / usable)
        if charge < page.charge and page.slab is not None:
            self._append(page_id, np.arange(self.cache.tiles))
            self._free.append(page.slab)
            page.charge, page.slab = charge, None
        self._count(page, +1)

    def _append(self, page_id: int, tiles: Longs) -> None:
        """Move some of a page's tiles to the head of the log."""
        page = self.pages[page_id]
        sizes, targets = self._sizes(page)[tiles], np.empty(len(tiles), np.int64)
        done = 0
        while done < len(tiles):
            if self._head is None or self._log[self._head].written + sizes[done] > self._slab_bytes:
                self._head = self._free.pop()
                self._log[self._head] = _LogSlab()
            head, ends = self._log[self._head], sizes[done:].cumsum()
            ends = ends[ends <= self._slab_bytes - head.written]
            span = slice(done, done + len(ends))
            targets[span] = self._head * self._slab_bytes + head.written + ends - sizes[span]
            head.written += int(ends[-1])
            head.live += int(ends[-1])
            head.pages.add(page_id)
            done = span.stop
        self._backend.move(page.entries[tiles] >> 8, targets, sizes)
        page.entries[tiles] = targets << 8 | page.entries[tiles] & 255
        self._publish([page_id])

    def _leave_log(self, page_id: int, entries: Longs, sizes: Longs) -> None:
        slabs = (entries >> 8) // self._slab_bytes
        for index in set(slabs.tolist()):
            slab = self._log[index]
            slab.live -= int(sizes[slabs == index].sum())
            slab.pages.remove(page_id)
            if not slab.pages:
                del self._log[index]
                self._free.append(index)
                self._head = None if index == self._head else self._head

    def _compact(self) -> None:
        closed = (index for index in self._log if index != self._head)
        victim = max(closed, key=lambda index: self._log[index].written - self._log[index].live)
        for page_id in list(self._log[victim].pages):
            page = self.pages[page_id]
            tiles = np.flatnonzero((page.entries >> 8) // self._slab_bytes == victim)
            entries = page.entries[tiles]
            self._append(page_id, tiles)
            self._leave_log(page_id, entries, self._sizes(page)[tiles])
