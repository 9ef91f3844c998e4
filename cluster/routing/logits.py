"""Logit changes that depend on the request or its history, as the sparse arrays that back ends apply."""

import numpy as np

from shardline.cluster.routing.dry import Repeats
from shardline.cluster.tokens import TokenRequest
from shardline.kernels.batch import Floats, Ints

Changes = tuple[Ints, Floats, Floats]  # ids, scale, shift


class Adjustments:
    """Bias, penalties and DRY for one sequence. Each token id has one slot, which a new token updates."""

    def __init__(self, request: TokenRequest) -> None:
        self._params = params = request.sampling
        dry = params.dry
        self._repeats = Repeats(dry, request.prompt) if dry and dry.multiplier else None
        self._penalises = bool(
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        self.needs_history = self._penalises or self._repeats is not None
        self._slots: dict[int, int] = {}
        self._replied: set[int] = set()
        self._ids = np.zeros(16, np.int32)
        self._scale = np.ones(16, np.float32)
        self._shift = np.zeros(16, np.float32)
        if params.repetition_penalty != 1:
            slots = [self._slot(token) for token in set(request.prompt)]
            self._scale[slots] = params.repetition_penalty
        for token, bias in params.logit_bias:
            slot = self._slot(token)
            self._shift[slot] += bias
        self.extend(request.generated)

    @classmethod
    def of(cls, request: TokenRequest) -> "Adjustments | None":
        adjustments = cls(request)
        return adjustments if adjustments.needs_history or request.sampling.logit_bias else None

    def extend(self, tokens: tuple[int, ...]) -> None:
        if self._repeats:
            self._repeats.extend(tokens)
        if self._penalises:
            params = self._params
            for token in tokens:
                slot = self._slot(token)
                presence = 0 if token in self._replied else params.presence_penalty
                self._scale[slot] = params.repetition_penalty
                self._shift[slot] -= params.frequency_penalty + presence
                self._replied.add(token)

    def changes(self) -> Changes | None:
        """For the next token. The arrays are good until `extend`."""
        hits = self._repeats.hits() if self._repeats else {}
        slots = [self._slot(token) for token in hits]
        count = len(self._slots)
        if not hits and not (count and (self._penalises or self._params.logit_bias)):
            return None
        shift = self._shift[:count]
        if self._repeats and hits:
            shift = shift.copy()
            shift[slots] -= [self._repeats.penalty(length) for length in hits.values()]
        return self._ids[:count], self._scale[:count], shift

    def _slot(self, token: int) -> int:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._ids):
            self._ids = np.pad(self._ids, (0, slot))
            self._scale = np.pad(self._scale, (0, slot), constant_values=1)
            self._shift = np.pad(self._shift, (0, slot))
        self._ids[slot] = token
        return slot
