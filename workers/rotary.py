"""Rotary frequencies, and the ways that models stretch them over a longer context."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardline.workers.fields import Fields

Frequencies = NDArray[np.float64]
_ORIGINAL = "original_max_position_embeddings"
_KNOWN = {
    *("rope_type", "type", "rope_theta", "factor", _ORIGINAL, "finetuned", "partial_rotary_factor"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "attn_factor"),
}


@dataclass(frozen=True)
class Rotary:
    frequencies: Frequencies
    max_context: int
    gain: float = 1.0


def read_rotary(config: Fields, head_size: int, max_context: int) -> Rotary:
    """From `rope_parameters`, or the older `rope_theta` and `rope_scaling`, which win as in transformers."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for fields in (config, rope):
        if fields.get("partial_rotary_factor", 1) != 1:
            raise fields.unsupported("partial_rotary_factor")
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise config.refuse(f"{kind!r} rope scaling is not supported; linear, llama3 and yarn are")
    for key in rope.values:
        if key in rope and key not in _KNOWN:
            raise rope.unsupported(key)
    theta = rope.positive("rope_theta", config.positive("rope_theta", 10_000))
    if theta <= 1:
        raise config.refuse(f"rope_theta must be more than 1, not {theta}")
    plain = theta ** (-np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return Rotary(plain, max_context)
    if kind == "linear":
        return Rotary(plain / rope.positive("factor"), max_context)
    original = config.count(_ORIGINAL, rope.count(_ORIGINAL, max_context))
    if kind == "llama3":
        return Rotary(_llama3(rope, plain, original), max_context)
    factor = rope.positive("factor", max_context / original)
    stretched = _blend(plain, factor, _yarn_shares(rope, theta, head_size, original))
    reach = min(int(original * factor), 2**31 - 1)
    return Rotary(stretched, max(max_context, reach), _yarn_gain(rope, factor))


def _blend(plain: Frequencies, factor: float, shares: Frequencies) -> Frequencies:
    """Slow each pair by `factor` as far as its share says, from not at all (0) to wholly (1)."""
    return plain * (1 - np.clip(shares, 0, 1) * (1 - 1 / factor))


def _llama3(rope: Fields, plain: Frequencies, original: int) -> Frequencies:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.refuse("high_freq_factor is less than low_freq_factor")
    turns = plain * original / math.tau
    return _blend(plain, rope.positive("factor"), (high - turns) / max(high - low, 1e-9))


def _yarn_shares(rope: Fields, theta: float, head_size: int, original: int) -> Frequencies:
    # The pairs that turn beta_fast and beta_slow times over the original context bound the ramp.
    first, last = (
        head_size / 2 * math.log(original / (math.tau * turns), theta)
        for turns in (rope.positive("beta_fast", 32), rope.positive("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return (np.arange(head_size // 2, dtype=np.float64) - float(first)) / float(last - first or 0.001)


def _yarn_gain(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope.positive("mscale")) / (1 + growth * rope.positive("mscale_all_dim"))
    # attn_factor is the YaRN authors' name for a multiplier. DeepSeek's Qwen3 cancels the gain with it.
    return rope.positive("attention_factor", gain * rope.positive("attn_factor", 1))
