"""The arena and page directory on the device: the page half of `Backend`."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from shardline.config.modes import FLOAT32, Scheme
from shardline.kernels.backend import Choices, Done, Longs, Pending
from shardline.kernels.batch import PAGE_TOKENS, Ints
from shardline.kernels.cuda.device import Bytes, Device, Memory, Module, Reads, layout_of, upload
from shardline.kernels.pages.layout import KEYS, SKETCH_RANK, TURBO3_LEVELS, CacheLayout, tile_bytes
from shardline.kernels.pages.planner import REACH_FLOOR, TYPICAL_REACH, Reason, age_pages, is_ladder

_LADDER = layout_of(max_error="f4", reach_exponent="f4", statistics_at="i4", tags="16u1")


class Modes(IntEnum):
    """Which tile readers attention is compiled with; see tiles.cuh."""

    DIRECT_MODES = 0
    ANY_MODE = 1
    WIDE_MODES = 2

    @classmethod
    def reading(cls, schemes: Iterable[int]) -> "Modes":
        rest = set(schemes) - {Scheme.FLOAT16, Scheme.AFFINE, Scheme.SYMMETRIC}
        return cls.WIDE_MODES if FLOAT32.scheme in rest else cls.ANY_MODE if rest else cls.DIRECT_MODES


def tile_macros(head_size: int, modes: Modes) -> dict[str, object]:
    return {
        "HEAD_SIZE": head_size,
        "PAGE_TOKENS": PAGE_TOKENS,
        "MODES": modes.name,
        "SCHEME_NAMES": ", ".join(f"{scheme.name} = {scheme.value}" for scheme in Scheme),
        "SKETCH_RANK": SKETCH_RANK,
        "TURBO3_LEVEL_LIST": ", ".join(f"{level}f" for level in TURBO3_LEVELS),
    }


def pages_module(head_size: int) -> Module:
    return Module.of(
        "pages.cu",
        **tile_macros(head_size, Modes.DIRECT_MODES),
        OVER_ERROR_BUDGET=Reason.OVER_ERROR_BUDGET.value,
        OUT_OF_RANGE=Reason.OUT_OF_RANGE.value,
        REACH_FLOOR=f"{REACH_FLOOR}f",
        TYPICAL_REACH=f"{TYPICAL_REACH}f",
    )


def statistics_at(cache: CacheLayout, layer: int) -> int:
    """Where a page's statistics lie from the start of its recent key tile, or 0 if the layer keeps none."""
    return cache.has_statistics(layer) * tile_bytes(cache.policies[layer][KEYS].recent, KEYS, cache.head_size)


class DevicePages:
    def __init__(self, device: Device, cache: CacheLayout) -> None:
        self.device, self.cache = device, cache
        self.arena = device.allocate(cache.arena_bytes)
        self.directory = device.allocate(cache.max_pages * cache.tiles * 8)
        policies = [cache.policy(tile) for tile in range(cache.tiles)]
        self.modes = Modes.reading(mode.scheme for p in policies for mode in (p.recent, *p.candidates))
        self._module = pages_module(cache.head_size)

        ladders = np.zeros(cache.tiles, _LADDER)
        for tile, policy in enumerate(policies):
            if is_ladder(policy):
                tags = [*dict.fromkeys(mode.tag for mode in policy.candidates), *[0] * 16][:16]
                offset = statistics_at(cache, tile // (2 * cache.kv_heads))
                ladders[tile] = min(policy.max_error, 3e38), policy.reach_exponent, offset, tags
        self._ladders = upload(device, ladders)
        self._other_tiles = np.flatnonzero([bool(p.candidates) and not is_ladder(p) for p in policies])

    def assign(self, pages: Ints, entries: Longs) -> None:
        if not len(pages):
            return
        self.modes = max(self.modes, Modes.reading(np.flatnonzero(np.bincount((entries >> 4 & 15).ravel()))))
        ids, rows = self._upload_ids(pages), upload(self.device, np.asarray(entries, np.int64))
        arguments = self.directory, self.cache.tiles, ids, rows
        self.device.kernel(self._module, "assign", (len(pages),), 128, *arguments)()

    def age(self, pages: Ints) -> Pending[Choices]:
        shape = len(pages), self.cache.tiles

        def choices(data: Bytes) -> Choices:
            return Choices(data[0::2].reshape(shape), data[1::2].reshape(shape))

        size = 2 * len(pages) * self.cache.tiles
        ids, chosen = self._upload_ids(pages), self.device.allocate(size)
        if size:
            arguments = self.arena, self.directory, ids, self._ladders, chosen
            self.device.kernel(
                self._module, "age", shape, max(self.cache.head_size, PAGE_TOKENS), *arguments
            )()
        pending = Reads([self.device.read(chosen, size)], choices)
        return Done(self._age_others(pages, pending.result())) if size and self._other_tiles.size else pending

    def move(self, sources: Longs, targets: Longs, sizes: Longs) -> None:
        if len(sizes):
            ranges = upload(self.device, np.stack([sources, targets, sizes], axis=1).astype(np.int64))
            self.device.kernel(self._module, "move_ranges", (len(sizes),), 128, self.arena, ranges)()

    def read(self, offset: int, size: int) -> Bytes:
        return self.device.read(self.arena + offset, size).result()

    def write(self, offset: int, data: Bytes) -> None:
        self.device.write(self.arena + offset, data)

    def _age_others(self, pages: Ints, climbed: Choices) -> Choices:
        """Policies with screens or rare modes run as array code, for which the host waits."""
        size = self.cache.tiles * 8
        rows = [self.device.read(self.directory + page * size, size) for page in pages.tolist()]
        entries = np.stack([row.result().view(np.int64) for row in rows])
        with self.device.arrays():
            choices = age_pages(self.device.xp, self.arena.array, entries, self.cache, self._other_tiles)
        self.assign(pages, entries & ~255 | choices.tags)
        return Choices(choices.tags, choices.reasons | climbed.reasons)

    def _upload_ids(self, pages: Ints) -> Memory:
        return upload(self.device, np.asarray(pages, np.int32))
