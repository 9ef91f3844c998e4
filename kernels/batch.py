"""What changes from one forward pass to the next, and what comes out of one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

PAGE_TOKENS = 64
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """How each output picks its token. Arrays have one entry per output unless noted.

    In order: adjustments, mask, then the lowest best id if temperature is 0; else temperature, top-k,
    top-p (over what top-k left), min-p, and the first id at which the running share of what is kept exceeds
    `uniform`. Ties at a cut are all kept. Log-probabilities are the model's own, before any of this.
    """

    temperature: Floats
    top_k: Ints  # 0 keeps all
    top_p: Floats
    min_p: Floats
    uniform: Floats  # in [0, 1); the router derives it from seed, choice and position
    forced: Ints  # a token to score in place of sampling (prompt log-probabilities), or -1
    logprobs: Ints  # -1 for none, else the token's own and this many of the best
    # Sparse changes, output i's at [adjust_offsets[i], adjust_offsets[i + 1]), an id at most once in each:
    # logit = (logit / scale if logit > 0 else logit * scale) + shift
    adjust_offsets: Ints
    adjust_ids: Ints
    adjust_scale: Floats
    adjust_shift: Floats
    mask_rows: Ints  # the output's row of `masks`, or -1
    masks: NDArray[np.uint32]  # [masks, ceil(vocabulary / 32)]: bit id % 32 of word id // 32 allows id

    @classmethod
    def greedy(cls, count: int) -> "Sampling":
        zeros, none = np.zeros(count, np.float32), np.full(count, -1, np.int32)
        return cls(
            temperature=zeros,
            top_k=np.zeros(count, np.int32),
            top_p=np.ones(count, np.float32),
            min_p=zeros,
            uniform=zeros,
            forced=none,
            logprobs=none,
            adjust_offsets=np.zeros(count + 1, np.int32),
            adjust_ids=np.zeros(0, np.int32),
            adjust_scale=np.zeros(0, np.float32),
            adjust_shift=np.zeros(0, np.float32),
            mask_rows=none,
            masks=np.zeros((0, 0), np.uint32),
        )


@dataclass(frozen=True)
class Batch:
    """Chunks of several sequences. A chunk is a run of consecutive tokens; a decode is a chunk of one."""

    # Token ids. Where one stage both embeds and samples, -1 - i means "what output i of the batch just
    # before this one sampled", so a batch can be on its way before that result is known.
    # If that output failed, it stands for id 0.
    tokens: Ints
    offsets: Ints  # [chunks + 1] into tokens
    positions: Ints  # [chunks]: where each chunk starts in its sequence
    page_offsets: Ints  # [chunks + 1] into pages
    pages: Ints  # each chunk's page ids, from its sequence's first token through the chunk's last
    outputs: Ints  # ascending indices into tokens: whose logits are wanted. May be empty.
    sampling: Sampling
    keep_logits: bool = False  # return whole rows of unadjusted logits too


@dataclass(frozen=True)
class Samples:
    """One entry per output. Log-probabilities mean something only as far as they were asked for."""

    tokens: Ints  # -1 where the model broke down: a logit is NaN, or the largest is not finite
    logprobs: Floats  # [outputs]
    top_ids: Ints  # [outputs, the most that any output asked for], best first
    top_logprobs: Floats
    logits: Floats | None = None


@dataclass(frozen=True)
class Limits:
    """The largest batch that a back end sizes its buffers for."""

    tokens: int
    outputs: int  # also the most chunks
    context: int  # positions are below this
