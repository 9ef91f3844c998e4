"""DRY: penalise the tokens that would extend a run which the history already holds."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from shardline.cluster.tokens import Dry, DryStats

MAX_MATCH = 51
MAX_PENALTY = 1e30  # finite in float32, with room for a division by the temperature


class Repeats:
    """How far back each earlier occurrence of the last token agrees with the end of the history.

    A match is one longer than the match that ended a token earlier, so a new token costs only as much as it
    has occurrences in the window.
    """

    def __init__(self, dry: Dry, prompt: Sequence[int] = ()) -> None:
        self._dry = dry
        self._breakers = frozenset(dry.breakers)
        self._history: list[int] = []
        self._places: dict[int, deque[int]] = {}
        self._matches: dict[int, int] = {}  # by the place of the earlier occurrence
        if dry.include_prompt:
            self.extend(prompt)

    def extend(self, tokens: Sequence[int]) -> None:
        unmatched = len(tokens) - MAX_MATCH  # tokens this far from the end start no match that counts
        for index, token in enumerate(tokens):
            here = len(self._history)
            self._history.append(token)
            if token in self._breakers:
                self._matches = {}
                continue
            places = self._places.setdefault(token, deque())
            while places and places[0] <= here - self._dry.window:
                places.popleft()
            before = self._matches
            self._matches = {} if index < unmatched else {at: before.get(at - 1, 0) + 1 for at in places}
            places.append(here)

    def hits(self) -> dict[int, int]:
        """The longest match of each token that is penalised as the next."""
        first = max(len(self._history) - self._dry.window, 0)
        allowed = self._dry.allowed_length
        found: dict[int, int] = {}
        for at, length in self._matches.items():
            if length >= allowed:
                length = min(length, at - first + 1, MAX_MATCH)
                token = self._history[at + 1]
                if length >= allowed and length > found.get(token, 0) and token not in self._breakers:
                    found[token] = length
        return found

    def penalty(self, length: int) -> float:
        dry = self._dry
        try:
            return min(dry.multiplier * math.pow(dry.base, length - dry.allowed_length), MAX_PENALTY)
        except OverflowError:
            return MAX_PENALTY


class DryTally:
    """Works out from a reply's tokens what DRY did to it, so the figures outlive any router."""

    def __init__(self, dry: Dry, prompt: Sequence[int]) -> None:
        self._repeats = Repeats(dry, prompt)
        self._position = 0
        self.stats = DryStats()

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if lengths := self._repeats.hits().values():
                old, penalty = self.stats, max(map(self._repeats.penalty, lengths))
                self.stats = DryStats(
                    fires=old.fires + 1,
                    max_match=max(old.max_match, *lengths),
                    max_penalty=max(old.max_penalty, penalty),
                    sum_penalty=old.sum_penalty + penalty,
                    first_position=old.first_position if old.fires else self._position,
                    last_position=self._position,
                )
            self._repeats.extend((token,))
            self._position += 1


def dry_stats(dry: Dry, prompt: Sequence[int], generated: Iterable[int]) -> DryStats:
    tally = DryTally(dry, prompt)
    tally.extend(generated)
    return tally.stats
