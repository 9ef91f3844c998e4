"""Chooses each ageing tile's mode: the first candidate that passes the screen and meets the error budget.

The last candidate is excused from the screen, but not from the budget. A tile that no candidate suits stays
as it was written. This array code (`xp` is NumPy or CuPy) serves any policy; a back end may run the
*ladder* policies, which include the built-in tiers, in a kernel of its own.
"""

import math
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.config.kv import Policy
from shardline.config.modes import Scheme
from shardline.kernels.backend import Choices, Longs
from shardline.kernels.batch import PAGE_TOKENS
from shardline.kernels.pages.codec import Array, decode, encode
from shardline.kernels.pages.layout import KEYS, TILE_ALIGN, CacheLayout, statistics_bytes, tile_bytes

_UNIFORM = (Scheme.AFFINE, Scheme.SYMMETRIC)
# An error reaches the output in proportion to the attention paid to old tokens, which differs a thousandfold
# between heads. So it is multiplied by ((reach + REACH_FLOOR) / TYPICAL_REACH) ** reach_exponent. The floor
# protects a head that looks far only now and then.
TYPICAL_REACH = 0.002
REACH_FLOOR = 0.0002


class Reason(IntFlag):
    """Why candidates were passed over."""

    OUTLIERS = 1
    LARGE_VALUES = 2
    WIDE_CHANNELS = 4
    OVER_ERROR_BUDGET = 8
    OUT_OF_RANGE = 16  # a value or a scale is not finite


@dataclass(frozen=True)
class PageStats:
    rms: Array
    abs_max: Array
    outlier_fraction: Array
    channel_range_mean: Array

    @classmethod
    def of(cls, xp: Any, pages: Array) -> "PageStats":
        """From [n, tokens, channels]."""
        size = abs(pages)
        rms = xp.sqrt((pages * pages).mean(axis=(1, 2)))
        outliers = size >= xp.maximum(3 * rms, 6)[:, None, None]
        ranges = pages.max(axis=1) - pages.min(axis=1)
        return cls(rms, size.max(axis=(1, 2)), outliers.mean(axis=(1, 2)), ranges.mean(axis=1))


def is_ladder(policy: Policy) -> bool:
    """Whether a policy only climbs M0 widths from float16 until the error budget is met."""
    unscreened = policy.max_outlier_fraction == policy.max_abs == math.inf
    uniform = all(mode.scheme in _UNIFORM for mode in policy.candidates)
    return unscreened and uniform and policy.recent.scheme == Scheme.FLOAT16


def screen(policy: Policy, index: int, stats: PageStats) -> Array:
    """The Reason flags that rule out a policy's candidate for each page; 0 where it passes."""
    mode = policy.candidates[index]
    outliers, size, width = math.inf, math.inf, math.inf
    if index < len(policy.candidates) - 1:
        if mode.scheme in _UNIFORM and mode.bits < 4:
            outliers = policy.max_outlier_fraction * (1.25 if mode.bits == 3 else 1)
            size = policy.max_abs * (1.2 if mode.bits == 3 else 1)
        elif mode.scheme in (Scheme.LUT, Scheme.SKETCH, Scheme.PROJECT):
            outliers, width = policy.max_outlier_fraction, policy.max_channel_range
    return (
        (stats.outlier_fraction > outliers) * Reason.OUTLIERS.value
        | (stats.abs_max > size) * Reason.LARGE_VALUES.value
        | (stats.channel_range_mean > width) * Reason.WIDE_CHANNELS.value
    )


def tile_error(xp: Any, tiles: Array, decoded: Array, query_power: Array) -> Array:
    """For keys, the expected error of an attention score. For values (no `query_power`), relative error."""
    squared = ((tiles - decoded) ** 2).mean(axis=2)
    if query_power is not None:
        return xp.sqrt((query_power * squared).mean(axis=1))
    return xp.sqrt(squared.sum(axis=1) / xp.maximum((tiles * tiles).mean(axis=2).sum(axis=1), 1e-30))


def age_pages(
    xp: Any, arena: Array, entries: Longs, cache: CacheLayout, tiles: NDArray[np.intp] | None = None
) -> Choices:
    """Re-encode recent pages in place, or only `tiles` of each. `entries` are their directory rows.

    The caller writes the new tags to the directory.
    """
    tags, reasons = (entries & 255).astype(np.uint8), np.zeros(entries.shape, np.uint8)
    groups: dict[tuple[Policy, int], list[int]] = {}
    for tile in range(cache.tiles) if tiles is None else tiles.tolist():
        if cache.policy(tile).candidates:
            groups.setdefault((cache.policy(tile), tile % 2), []).append(tile)
    for group in groups.values():
        bases = None
        if cache.bases is not None:
            bases = xp.asarray(cache.bases.reshape(-1, *cache.bases.shape[2:])[np.array(group) // 2])
        for page, row in enumerate(entries):
            with np.errstate(all="ignore"):
                chosen = _age_tiles(xp, arena, row, np.array(group), cache, bases)
            tags[page, group], reasons[page, group] = (part.tolist() for part in chosen)
    return Choices(tags, reasons)


def _age_tiles(
    xp: Any, arena: Array, entries: Longs, group: NDArray[np.intp], cache: CacheLayout, bases: Array
) -> tuple[Array, Array]:
    """Age some of one page's tiles, all of one policy and kind."""
    policy, kind, offsets = cache.policy(group[0]), int(group[0] % 2), xp.asarray(entries[group] >> 8)
    size, lines = cache.head_size, arena.reshape(-1, TILE_ALIGN)

    def span(starts: Array, count: int) -> Array:
        return starts[:, None] // TILE_ALIGN + xp.arange(count // TILE_ALIGN)

    def read(starts: Array, count: int) -> Array:
        return lines[span(starts, count)].reshape(len(starts), count)

    recent_bytes = tile_bytes(policy.recent, kind, size)
    tiles = decode(xp, read(offsets, recent_bytes), policy.recent, kind, size)
    key_ends = (entries[group - kind] >> 8) + cache.recent_sizes[group - kind]
    sums = read(xp.asarray(key_ends - statistics_bytes(size)), statistics_bytes(size)).view(xp.float32)
    query_power = xp.tile(sums[:, : size // 2], (1, 2)) / PAGE_TOKENS if kind == KEYS else None
    reach = sums[:, size // 2] / PAGE_TOKENS
    stats = PageStats.of(xp, tiles.swapaxes(1, 2) if kind == KEYS else tiles)
    tags, reasons = xp.full(len(tiles), policy.recent.tag), xp.zeros(len(tiles), xp.int64)
    waiting = xp.ones(len(tiles), bool)
    for index, mode in enumerate(policy.candidates):
        data = encode(xp, tiles, mode, kind, bases)
        error = tile_error(xp, tiles, decode(xp, data, mode, kind, size, bases), query_power)
        error *= ((reach + REACH_FLOOR) / TYPICAL_REACH) ** policy.reach_exponent
        too_wrong = (error > policy.max_error) * Reason.OVER_ERROR_BUDGET.value
        faults = screen(policy, index, stats)
        faults = xp.where(faults, faults, xp.where(xp.isfinite(error), too_wrong, Reason.OUT_OF_RANGE.value))
        taken = waiting & (faults == 0)
        lines[span(offsets[taken], data.shape[1])] = data[taken].reshape(
            -1, data.shape[1] // TILE_ALIGN, TILE_ALIGN
        )
        tags[taken] = mode.tag
        reasons |= faults * waiting
        waiting &= ~taken
        if not waiting.any():
            break
    return tags, reasons
