"""DRY: penalise the tokens that would extend a run which the history already holds."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from shardline.cluster.tokens import Dry, DryStats

MAX_MATCH = 51
MAX_PENALTY = 1e30  # finite in float32, with room for a division by the temperature


class Repeats:
    """How far back the end of the history agrees with itself, at every distance within the window.

    A new token lengthens each match by one or ends it, so it costs one vector pass whatever the history is.
    """

    def __init__(self, dry: Dry, prompt: Sequence[int] = ()) -> None:
        self._dry = dry
        self._breakers = frozenset(dry.breakers)
        self._count = 0
        self._history = np.zeros(0, np.int32)  # filled from the end, so that the newest token comes first
        self._matches = np.zeros(0, np.uint8)  # [distance - 1]
        if dry.include_prompt:
            self.extend(prompt)

    def extend(self, tokens: Sequence[int]) -> None:
        count = self._count + len(tokens)
        if count > len(self._history):
            self._history = np.pad(self._history, (count, 0))
            self._matches = np.pad(self._matches, (0, count))
        newest = len(self._history) - count
        self._history[newest : newest + len(tokens)] = tokens[::-1]
        self._count = count
        for back in reversed(
            range(min(len(tokens), MAX_MATCH))
        ):  # earlier tokens are in no match that counts
            token, start = tokens[-1 - back], newest + back + 1
            before = self._history[start : start + max(self._dry.window - 1, 0)]
            matches = self._matches[: len(before)]
            matches += matches < MAX_MATCH
            matches *= (before == token) & (token not in self._breakers)

    def hits(self) -> dict[int, int]:
        """The longest match of each token that is penalised as the next."""
        seen, allowed = min(self._count, self._dry.window), max(self._dry.allowed_length, 1)
        (places,) = (self._matches[:seen] >= allowed).nonzero()
        if not len(places):
            return {}
        lengths = np.minimum(self._matches[places], seen - 1 - places)  # a match ends with the window
        followers = self._history[len(self._history) - self._count + places].astype(np.int64)
        pairs = (
            divmod(pair, MAX_MATCH + 1) for pair in np.unique(followers * (MAX_MATCH + 1) + lengths).tolist()
        )
        return {token: length for token, length in pairs if length >= allowed and token not in self._breakers}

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
