"""A request as the router sees it: its tokens, and how many of them are computed."""

import hashlib
import struct
from array import array
from collections.abc import Iterator
from typing import Literal

import numpy as np

from shardline.cluster.routing.budget import reusable
from shardline.cluster.routing.ledger import Page
from shardline.cluster.routing.logits import Adjustments
from shardline.cluster.routing.prefix_tree import Place
from shardline.cluster.tokens import Fault, Logprob, RequestError, TokenRequest
from shardline.kernels.batch import MAX_TOP_LOGPROBS, PAGE_TOKENS

# A job's sampling settings are packed once, so that a step's arrays are one join of bytes.
SETTINGS = np.dtype(
    [
        *(("stream", "<u8"), ("temperature", "<f4"), ("top_k", "<i4")),
        *(("top_p", "<f4"), ("min_p", "<f4"), ("logprobs", "<i4")),
    ]
)


def check_request(request: TokenRequest, vocabulary: int, context: int) -> None:
    """Refuse whatever could make a stage fail."""
    params, length = request.sampling, len(request.prompt)
    if not length:
        raise _invalid("the prompt is empty")
    if length + bool(request.max_tokens) > context or length + len(request.generated) > context:
        rest = ", which leaves no room for a reply" if length <= context else ""
        raise _invalid(f"the prompt has {length} tokens, but the context holds {context}{rest}")
    biased = [token for token, _ in params.logit_bias]
    for name, ids in (("prompt", request.prompt), ("generated", request.generated), ("logit_bias", biased)):
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < vocabulary:
                raise _invalid(f"{name}: token id {token} is not in the vocabulary of {vocabulary}")
    ranges = [
        ("max_tokens", request.max_tokens, 0, np.inf),
        ("temperature", params.temperature, 0, 1e30),
        ("top_p", params.top_p, 0, 1),
        ("min_p", params.min_p, 0, 1),
        ("repetition_penalty", params.repetition_penalty, 1e-30, 1e30),
        ("presence_penalty", params.presence_penalty, -1e30, 1e30),
        ("frequency_penalty", params.frequency_penalty, -1e30, 1e30),
        ("logprobs", request.logprobs or 0, 0, MAX_TOP_LOGPROBS),
        ("prompt_logprobs", request.prompt_logprobs or 0, 0, MAX_TOP_LOGPROBS),
        *(("logit_bias", bias, -1e30, 1e30) for _, bias in params.logit_bias),
    ]
    if dry := params.dry:
        ranges += [("dry_multiplier", dry.multiplier, 0, np.inf), ("dry_base", dry.base, 0, np.inf)]
        ranges.append(("dry_window", dry.window, 1, np.inf))
    for name, value, low, high in ranges:
        if not low <= value <= high:
            raise _invalid(f"{name}: {value} is not between {low} and {high}")


def _invalid(message: str) -> RequestError:
    return RequestError(Fault.INVALID_ARGUMENT, message)


class Job:
    """Scheduling closes the gap between `computed` and the tokens. Losing every page loses only time."""

    def __init__(self, request: TokenRequest, vocabulary: int, context: int, arrival: int) -> None:
        self.request = request
        self.arrival = arrival
        self.vocabulary = vocabulary
        self.tokens = array("i", request.prompt + request.generated)
        self.end = min(len(request.prompt) + request.max_tokens, context)  # the most tokens it will have
        self.stop_ids = frozenset(request.stop_ids)
        self.adjustments = Adjustments.of(request)
        self.looks_ahead = not (request.guided or (self.adjustments and self.adjustments.needs_history))
        self.mask: bytes | None = None  # of a guided request's next token
        self.settings = self._pack(request.logprobs)

        # Prompt positions from `scored` up to `to_score` still need the next token's log-probability.
        self.to_score = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        self.scored = 0
        self.scores: list[Logprob] = []
        self.score_settings = self._pack(request.prompt_logprobs) if self.to_score else b""

        self.computed = 0  # counts what is in flight, since stages run steps in order
        self.reached = 0  # the most it has ever had computed
        self.cached = 0  # prompt tokens it never had to compute
        self.fresh = len(self.tokens)  # tokens that its replica was expected to compute
        self.sampling = 0  # samples in flight
        self.output = 0  # the latest one's index in its batch
        self.last_step = -1
        self.pages: list[Page] = []
        self.page_ids = array("i")
        self.shared = 0  # leading pages that are in the prefix tree
        self.passed = 0  # leading pages that are behind its recent window
        self._contents: list[bytes] = []

        self.strikes = 0  # stages that failed with it in flight, since it last got past `struck_at`
        self.struck_at = 0
        self.finish: Literal["stop", "length"] | None = None
        if request.generated and request.generated[-1] in self.stop_ids:
            self.finish = "stop"
        elif len(self.tokens) >= self.end and not self.to_score:
            self.finish = "length"

    @property
    def goal(self) -> int:
        """How far it can be computed now. The last token waits if nothing may be sampled from it."""
        samples = len(self.tokens) < self.end and (self.mask is not None or not self.request.guided)
        return len(self.tokens) - (not samples)

    @property
    def reusable_pages(self) -> int:
        """How many leading pages it may take from others."""
        if self.scored < self.to_score:
            return self.scored // PAGE_TOKENS
        length = len(self.tokens)
        return reusable(length - length % PAGE_TOKENS, length) // PAGE_TOKENS

    def content(self, index: int) -> bytes:
        """The tokens of a full page."""
        while len(self._contents) <= index:
            start = len(self._contents) * PAGE_TOKENS
            self._contents.append(self.tokens[start : start + PAGE_TOKENS].tobytes())
        return self._contents[index]

    def reusable_contents(self) -> Iterator[bytes]:
        return map(self.content, range(self.reusable_pages))

    def next_place(self) -> Place:
        """Where in the prefix tree its first unshared page belongs."""
        return self.pages[self.shared - 1] if self.shared else self.request.scope, self.content(self.shared)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.sampling -= 1
        self.mask = None
        if token in self.stop_ids:
            self.finish = "stop"
        elif len(self.tokens) >= self.end:
            self.finish = "length"
        elif self.adjustments:
            self.adjustments.extend((token,))

    def allow(self, mask: bytes) -> None:
        size = -(-self.vocabulary // 32) * 4
        if len(mask) != size:
            raise _invalid(f"a token mask must have {size} bytes, not {len(mask)}")
        whole, bits = divmod(self.vocabulary, 8)
        if mask.count(0, 0, whole) == whole and not (bits and mask[whole] % (1 << bits)):
            raise _invalid("the grammar allows no token here")
        self.mask = mask

    def rewind(self) -> None:
        """Forget its pages and whatever was in flight."""
        self.reached = max(self.reached, self.computed)
        self.computed = self.sampling = self.shared = self.passed = 0
        self.scored = len(self.scores)
        self.pages, self.page_ids = [], array("i")

    def _pack(self, logprobs: int | None) -> bytes:
        params = self.request.sampling
        stream = hashlib.blake2b(f"{params.seed} {self.request.choice}".encode(), digest_size=8).digest()
        top_k = params.top_k if 0 < params.top_k < self.vocabulary else 0
        count = -1 if logprobs is None else min(logprobs, self.vocabulary)
        return stream + struct.pack("<fiffi", params.temperature, top_k, params.top_p, params.min_p, count)
