"""KV cache settings: the built-in tiers, and explicit policies per layer range for keys or values."""

import math
from dataclasses import dataclass
from typing import Literal

from shardline.config.errors import SetupError
from shardline.config.modes import FLOAT16, FLOAT32, Mode, Scheme

Tier = Literal["exact", "strict", "balanced", "aggressive"]
Kind = Literal["keys", "values"]
KINDS: tuple[Kind, Kind] = ("keys", "values")

_ONLY_FOR: dict[Scheme, Kind] = {Scheme.SKETCH: "keys", Scheme.PROJECT: "keys", Scheme.LUT: "values"}


@dataclass(frozen=True)
class Policy:
    """How the keys, or the values, of one layer are stored. With no candidates they never age."""

    candidates: tuple[Mode, ...] = ()
    recent: Mode = FLOAT16
    max_error: float = math.inf  # keys: expected attention-score error; values: relative RMS error
    reach_exponent: float = 0.0  # how strongly errors are weighed by the head's attention to distant tokens
    max_outlier_fraction: float = math.inf
    max_abs: float = math.inf
    max_channel_range: float = math.inf


def _tier(key_error: float, value_error: float) -> tuple[Policy, Policy]:
    """Each tile takes the fewest bits that meet its budget. The budgets were tuned on SmolLM2."""

    def ladder(scheme: Scheme, max_error: float) -> Policy:
        modes = tuple(Mode(scheme, bits) for bits in (2, 3, 4, 5, 6, 8))
        return Policy(modes, max_error=max_error, reach_exponent=0.3)

    return ladder(Scheme.AFFINE, key_error), ladder(Scheme.SYMMETRIC, value_error)


TIERS: dict[Tier, tuple[Policy, Policy]] = {
    "exact": (Policy(), Policy()),
    "strict": _tier(0.08, 0.09),
    "balanced": _tier(0.27, 0.285),
    "aggressive": _tier(0.55, 0.61),
}


@dataclass(frozen=True)
class PolicyRule:
    """A policy as a user writes it. It replaces the tier's where it applies; later rules win."""

    candidates: tuple[str, ...] = ()
    layers: tuple[int, int] | None = None  # half-open; every layer if unset
    kind: Literal["keys", "values", "both"] = "both"
    recent: str = "M3/float16"
    max_error: float | None = None
    reach_exponent: float | None = None
    max_outlier_fraction: float | None = None
    max_abs: float | None = None
    max_channel_range: float | None = None

    def policy(self, key: str) -> Policy:
        """Parse the rule. `key` is its path in the user's file, for messages."""
        modes = tuple(self._mode(text, f"{key}.candidates[{i}]") for i, text in enumerate(self.candidates))
        recent = self._mode(self.recent, f"{key}.recent")
        if recent not in (FLOAT16, FLOAT32):
            raise SetupError(f"{key}.recent: pages are written as {FLOAT16} or {FLOAT32}, not {recent}")
        if FLOAT32 in modes and recent != FLOAT32:
            raise SetupError(
                f"{key}.candidates: a page never grows, so {FLOAT32} must be the recent mode too"
            )
        limits = {}
        for name in ("max_error", "reach_exponent", "max_outlier_fraction", "max_abs", "max_channel_range"):
            if (limit := getattr(self, name)) is not None:
                if not limit >= 0:
                    raise SetupError(f"{key}.{name}: must be 0 or more, not {limit}")
                limits[name] = limit
        return Policy(modes, recent, **limits)

    def _mode(self, text: str, key: str) -> Mode:
        try:
            mode = Mode.parse(text)
        except ValueError as error:
            raise SetupError(f"{key}: {error}") from None
        if (only := _ONLY_FOR.get(mode.scheme, self.kind)) != self.kind:
            raise SetupError(f"{key}: {mode} is for {only} only; give this rule `kind: {only}`")
        return mode


@dataclass(frozen=True)
class KvSettings:
    tier: Tier = "balanced"
    memory: int | None = None  # bytes per stage; sized from the device if unset
    window: int = 128  # a page ages once this many tokens follow it
    policies: tuple[PolicyRule, ...] = ()

    def resolve(self, layer_count: int) -> tuple[tuple[Policy, Policy], ...]:
        """The (keys, values) policies of every layer. Raises SetupError naming the key at fault."""
        if self.window < 0:
            raise SetupError(f"kv.window: must be 0 or more, not {self.window}")
        layers = [TIERS[self.tier]] * layer_count
        for index, rule in enumerate(self.policies):
            key = f"kv.policies[{index}]"
            policy = rule.policy(key)
            start, stop = rule.layers or (0, layer_count)
            if not 0 <= start < stop <= layer_count:
                raise SetupError(
                    f"{key}.layers: [{start}, {stop}] is not a range within the model's [0, {layer_count}]"
                )
            layers[start:stop] = [
                (keys if rule.kind == "values" else policy, values if rule.kind == "keys" else policy)
                for keys, values in layers[start:stop]
            ]
        return tuple(layers)
