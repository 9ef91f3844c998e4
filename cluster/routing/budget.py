"""How many prompt tokens a step takes, and which prompts get them."""

from collections.abc import Sequence

from shardline.kernels.batch import PAGE_TOKENS

LONG_CONTEXT = 2048


def order(pending: Sequence[bool], cursor: int) -> list[int]:
    """The pending rows, going round from the cursor."""
    rows = [(cursor + step) % len(pending) for step in range(len(pending))]
    return [row for row in rows if pending[row]]


def row_budget(budget_left: int, rows_left: int, completion_first: bool) -> int:
    return budget_left if completion_first else -(-budget_left // max(rows_left, 1))


def context_cap(
    consumed: int,
    rows: int,
    step_budget: int,
    interleaved_decode: bool,
    reused_prefix: bool,
    completion_first: bool,
) -> int | None:
    """The most a chunk may take, since it costs more as its context grows."""
    if completion_first or consumed < LONG_CONTEXT or (reused_prefix and not interleaved_decode):
        return None
    roomy = not interleaved_decode and rows * LONG_CONTEXT <= step_budget
    return LONG_CONTEXT if roomy else LONG_CONTEXT // 2


def reusable(cached: int, prompt: int, page: int | None = PAGE_TOKENS, replay: int = 0) -> int:
    """How many cached tokens a prompt can skip and still have logits to sample from."""
    cached = min(cached, prompt)
    if replay:
        return max(cached - replay, 0)
    if cached == prompt:
        return max(cached - page, 0) if page else 0
    return cached


class Pace:
    """Sizes a step's prompt budget from how long recent steps took, so one rule fits a CPU and a GPU.

    The floors win over the time targets: products of fewer rows would waste a slow device's time.
    """

    BESIDE_DECODES = (0.15, 128)  # (seconds, fewest tokens): bounds the gap between a stream's tokens
    ALONE = (0.4, 256)  # bounds the wait of a request that arrives meanwhile
    _FEWEST_TO_MEASURE = 32

    def __init__(self) -> None:
        self._token_seconds: float | None = None

    def measure(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens >= self._FEWEST_TO_MEASURE:
            each = max(seconds, 1e-6) / prompt_tokens
            self._token_seconds = (each + (self._token_seconds or each)) / 2

    def budget(self, decoding: bool) -> int:
        seconds, fewest = self.BESIDE_DECODES if decoding else self.ALONE
        if self._token_seconds is None:
            return self.ALONE[1]
        return max(fewest, int(seconds / self._token_seconds) // PAGE_TOKENS * PAGE_TOKENS)
