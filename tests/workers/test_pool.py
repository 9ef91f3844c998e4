"""The pool, over a back end whose tiles are random bytes of random modes."""

import numpy as np
import pytest
from op_cases import ints

from shardline.config.kv import TIERS
from shardline.config.modes import Mode
from shardline.kernels.backend import Choices
from shardline.kernels.host import HostPages
from shardline.kernels.pages.layout import CacheLayout, tile_bytes
from shardline.workers.pool import ENTRY_BYTES, PagePool, capacity, memory_for, size_cache


class Late:
    """A result that is not ready until it is waited for, as on a GPU."""

    def __init__(self, value):
        self.result, self.ready = lambda: value, lambda: False


class RandomModes(HostPages):
    def __init__(self, cache, rng):
        super().__init__(cache)
        self.rng = rng

    def age(self, pages):
        done = super().age(pages)
        return Late(done.result()) if self.rng.random() < 0.3 else done

    def _encode(self, pages):
        policy = self.cache.policy(0)
        options = [mode.tag for mode in (*policy.candidates, policy.recent)][
            self.rng.choice([0, 0, 0, 4, 6]) :
        ]
        tags = self.rng.choice(options, (len(pages), self.cache.tiles)).astype(np.uint8)
        return Choices(tags, np.zeros_like(tags))

    def move(self, sources, targets, sizes):
        touched = np.zeros(self.cache.arena_bytes // 64, int)
        for start, size in zip([*sources, *targets], [*sizes, *sizes], strict=True):
            touched[start // 64 : (start + size) // 64] += 1
        assert touched.max() == 1
        super().move(sources, targets, sizes)

    def tiles(self, page):
        for tile, entry in enumerate(self.directory[page].tolist()):
            yield self.arena[entry >> 8 :][: tile_bytes(Mode.from_tag(entry & 255), tile % 2, 32)]


def make_pool(layers, slabs, rng):
    cache = CacheLayout(2, 32, (TIERS["balanced"],) * layers)
    cache = size_cache(cache, memory_for(cache, slabs * cache.page_bytes))
    backend = RandomModes(cache, rng)
    return PagePool(cache, backend), backend


@pytest.mark.parametrize("seed", range(12))
def test_no_byte_is_lost_and_every_freed_byte_serves_a_new_page(seed):
    rng = np.random.default_rng(seed)
    pool, backend = make_pool(int(rng.choice([1, 3, 8])), int(rng.integers(1, 12)), rng)
    page_bytes, contents, charges, recent, asked = pool.cache.page_bytes, {}, {}, set(), {}
    for step in range(250):
        released = [page for page in contents if rng.random() < (0.04 if step % 100 else 0.5)]
        pool.release(ints(released))
        for page in released:
            del contents[page], charges[page]
        recent -= set(released)
        ageing = [page for page in sorted(recent) if rng.random() < 0.6]
        pool.age(ints(ageing), step)
        recent -= set(ageing)
        asked |= dict.fromkeys(ageing, step)
        for saving in pool.collect(wait=rng.random() < 0.3):
            assert saving.asked == asked.pop(saving.page) and 0 < saving.charge <= charges[saving.page]
            charges[saving.page] = saving.charge
        # Fill the pool to the last page that the reported charges allow.
        free = [page for page in range(pool.cache.max_pages) if page not in contents]
        new = free[: (pool.capacity - sum(charges.values())) // page_bytes]
        pool.allocate(ints(new))
        recent |= set(new)
        for page in new:
            for tile in backend.tiles(page):
                tile[:] = rng.integers(0, 256, len(tile), np.uint8)
            contents[page], charges[page] = [tile.copy() for tile in backend.tiles(page)], page_bytes
        assert pool.used == sum(charges.values())
        for page in contents if step % 5 == 0 else ():
            for tile, written in zip(backend.tiles(page), contents[page], strict=True):
                assert (tile == written[: len(tile)]).all()
    pool.release(ints(list(contents)))
    assert (pool.usage().kv_bytes_used, pool.usage().modes) == (0, {})
    pool.allocate(ints(range(pool.capacity // page_bytes)))
    with pytest.raises(RuntimeError, match="do not fit"):
        pool.allocate(ints([pool.cache.max_pages - 1]))


def test_usage_counts_bits_by_mode():
    pool, _ = make_pool(8, 4, np.random.default_rng(1))
    pool.allocate(ints([0, 1]))
    pool.age(ints([1]), 0)
    pool.collect(wait=True)
    modes = pool.usage().modes
    assert sum(mode.tiles for mode in modes.values()) == 2 * pool.cache.tiles
    assert modes["M3/float16"].bits_per_value == 16
    assert 8.5 <= modes["M0/affine/8"].bits_per_value <= 9


@pytest.mark.parametrize("tier", ["exact", "balanced"])
def test_the_arena_and_its_directory_fit_the_memory_given(tier):
    cache = size_cache(CacheLayout(3, 64, (TIERS[tier],) * 30), 100 << 20)
    assert cache.arena_bytes + cache.max_pages * cache.tiles * ENTRY_BYTES <= 100 << 20
    assert capacity(cache) > 0.94 * (100 << 20)
