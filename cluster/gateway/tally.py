"""What a gateway counts about one model. Plain numbers, since some are touched for every token."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Durations:
    """A histogram of seconds: one count per bound, and one for the rest."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += times
        self.total += seconds * times


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    resumed: int = 0
    finished: Counter[str] = field(default_factory=Counter)  # choices, by finish reason
    failed: Counter[str] = field(default_factory=Counter)  # requests, by fault or "cancelled"
    first_token: Durations = field(default_factory=Durations)
    token_gap: Durations = field(default_factory=Durations)
    latency: Durations = field(default_factory=Durations)
