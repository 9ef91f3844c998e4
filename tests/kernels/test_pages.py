"""The page codecs and the planner. The vectors were computed by DotCache, whose rules the screen follows."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from op_cases import COMMON_MODES, KEY_MODES, VALUE_MODES, ints, make_cache, make_heads

from shardline.config.kv import TIERS, Policy
from shardline.config.modes import FLOAT16, FLOAT32, Mode
from shardline.kernels.host import HostPages
from shardline.kernels.pages.codec import decode, encode
from shardline.kernels.pages.layout import KEYS, VALUES, hadamard, project_rank, tile_bytes, tile_shape
from shardline.kernels.pages.planner import TYPICAL_REACH, PageStats, Reason, screen
from shardline.workers.evaluate import aged_pages

DOTCACHE_TIERS = {
    "strict": ((0.02, 4.5, 3.0), "M0/affine/4", "M1/lut/4 M0/affine/4"),
    "balanced": ((0.05, 6.0, 4.0), "M0/affine/2 M2/sketch/4 M0/affine/4", "M0/affine/3 M1/lut/4 M0/affine/4"),
    "aggressive": (
        (0.10, 8.0, 5.5),
        "M0/affine/2 M2/sketch/4 M0/affine/4",
        "M0/affine/2 M0/affine/3 M1/lut/4 M0/affine/4",
    ),
}


def vectors(name):
    return [json.loads(line) for line in (Path(__file__).parent / "vectors" / name).read_text().splitlines()]


def ladder(modes, **limits):
    return Policy(tuple(map(Mode.parse, modes.split())), **limits)


def test_statistics_match_the_vectors():
    for row in vectors("page_stats.jsonl"):
        stats = PageStats.of(np, np.float32([row.pop("page")]))
        assert {name: value[0] for name, value in vars(stats).items()} == pytest.approx(row, rel=1e-5)


def test_the_screen_matches_the_vectors():
    for row in vectors("page_screen.jsonl"):
        (outliers, size, width), keys, values = DOTCACHE_TIERS[row["tier"]]
        keys = keys.replace("M2/sketch", "M4/project") if row["prefer_project"] else keys
        limits = {"max_outlier_fraction": outliers, "max_abs": size, "max_channel_range": width}
        policy = ladder(keys if row["kind"] == "K" else values, **limits)
        stats = PageStats(
            None, *np.array([row["abs_max"], row["outlier_fraction"], row["channel_range_mean"]])
        )
        if 1 in aged_pages(128 + row["age"], window=128):
            passed_over = [bool(screen(policy, i, stats)) for i in range(len(policy.candidates))].index(False)
            assert policy.candidates[passed_over] == Mode.parse(row["mode"]), row
            assert passed_over == row["reason"].count("_stats"), row
        else:
            assert (policy.recent, "recent_window") == (Mode.parse(row["mode"]), row["reason"])


@pytest.mark.parametrize("size", [32, 96, 128])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(KEYS, name) for name in COMMON_MODES + KEY_MODES]
    + [(VALUES, name) for name in COMMON_MODES + VALUE_MODES],
)
def test_a_mode_is_about_as_exact_as_its_bits_allow(kind, name, size):
    rng, mode = np.random.default_rng(0), Mode.parse(name)
    tiles = rng.standard_normal((3, *tile_shape(kind, size)), np.float32)
    bases = np.broadcast_to(hadamard(size)[: project_rank(size)], (3, project_rank(size), size))
    if name in KEY_MODES:  # these hold keys of low rank, about any mean
        tiles = bases[:, :8].swapaxes(1, 2) @ tiles[:, :8] + tiles[:, :, :1] / 10
    data = encode(np, tiles, mode, kind, bases)
    error = np.linalg.norm(decode(np, data, mode, kind, size, bases) - tiles) / np.linalg.norm(tiles)
    assert 0 < error < 1.9 / 2 ** min(mode.bits, 11)
    assert data.shape[1] == tile_bytes(mode, kind, size) <= tile_bytes(FLOAT16, kind, size)


def test_two_bits_do_not_shrink_the_values():
    tiles, mode = (
        np.random.default_rng(1).standard_normal((4, 64, 64), np.float32),
        Mode.parse("M0/symmetric/2"),
    )
    decoded = decode(np, encode(np, tiles, mode, VALUES), mode, VALUES, 64)
    assert (decoded * tiles).sum() / (tiles * tiles).sum() == pytest.approx(1, abs=0.002)


def aged(policies, keys, values, query_power=1.0, reach=TYPICAL_REACH):
    """The mode and reasons that one page's keys, and then its values, get."""
    cache = make_cache(make_heads(1, 1, 64), [policies], 1)
    pages = HostPages(cache)
    pages.assign(ints([0]), cache.recent_entries[None])
    statistics = np.float32([*np.broadcast_to(query_power, 32), reach]) * 64
    key_data = encode(np, np.float32(keys)[None], policies[KEYS].recent, KEYS)[0]
    pages.write(0, np.concatenate([key_data, statistics.view(np.uint8)]))
    pages.write(
        int(cache.recent_sizes[0]), encode(np, np.float32(values)[None], policies[VALUES].recent, VALUES)[0]
    )
    choices = pages.age(ints([0])).result()
    assert (pages.directory & 255 == choices.tags).all()
    return [
        (Mode.from_tag(int(tag)), Reason(int(why)))
        for tag, why in zip(*choices.tags, *choices.reasons, strict=True)
    ]


NOISE = np.random.default_rng(2).standard_normal((64, 64))


def test_keys_get_more_bits_as_queries_grow_and_then_escape():
    found = [aged(TIERS["balanced"], NOISE, NOISE, power)[KEYS] for power in (0.1, 4, 100, 1e6)]
    assert [mode.bits for mode, _ in found] == [2, 4, 6, 16]
    assert [why for _, why in found] == [Reason(0)] + [Reason.OVER_ERROR_BUDGET] * 3


def test_a_head_that_looks_far_gets_more_bits():
    bits = [aged(TIERS["balanced"], NOISE, NOISE, reach=reach)[VALUES][0].bits for reach in (0, 0.002, 0.2)]
    assert bits == sorted(set(bits))


def test_large_key_channels_under_small_queries_cost_nothing():
    gain = np.where(np.arange(32) % 8 == 0, 64.0, 1.0)
    plain = aged(TIERS["balanced"], NOISE, NOISE)
    assert aged(TIERS["balanced"], NOISE * np.tile(gain, 2)[:, None], NOISE, 1 / gain**2) == plain


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e9])
@pytest.mark.parametrize(("keys", "values"), [("M0/affine/4", "M1/lut/4"), ("M2/sketch/4", "M3/float16")])
def test_values_out_of_range_escape_even_without_a_budget(bad, keys, values):
    tile = NOISE.copy()
    tile[3, 5] = bad
    policies = tuple(replace(ladder(modes), recent=FLOAT32) for modes in (keys, values))
    assert aged(policies, tile, tile) == [(FLOAT32, Reason.OUT_OF_RANGE)] * 2


def test_the_screen_records_why_it_passed_a_candidate_over():
    policy = ladder("M0/affine/2 M1/lut/4 M0/affine/5", max_abs=2.0, max_channel_range=1.0)
    found = aged((Policy(), policy), NOISE, NOISE)
    assert found == [
        (FLOAT16, Reason(0)),
        (Mode.parse("M0/affine/5"), Reason.LARGE_VALUES | Reason.WIDE_CHANNELS),
    ]
