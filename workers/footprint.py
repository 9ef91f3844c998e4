"""How much memory a run of layers needs, worked out from a checkpoint's headers alone."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from shardline.config.engine import Weights
from shardline.config.kv import KvSettings, Policy
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.cuda import probe
from shardline.kernels.pages.layout import CacheLayout, tile_bytes
from shardline.workers.architecture import Architecture
from shardline.workers.checkpoints import Checkpoint
from shardline.workers.decoder import WeightSizes, weight_sizes
from shardline.workers.pool import memory_for

Layers = tuple[int, int]


def step_limits(device: str, context: int) -> Limits:
    return Limits(4096, 256, context) if device == "cuda" else Limits(512, 256, context)


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    sizes: WeightSizes
    policies: tuple[tuple[Policy, Policy], ...]
    window: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, weights: Weights, kv: KvSettings) -> "Footprint":
        model = checkpoint.architecture
        return cls(model, weight_sizes(checkpoint, weights), kv.resolve(model.layer_count), kv.window)

    def weight_bytes(self, layers: Layers) -> int:
        return self.sizes.of(layers)

    def work(self, layers: Layers) -> int:
        """The weight bytes that each token reads, which leaves out the embedding."""
        return sum(self.sizes.layers[slice(*layers)]) + self._samples(layers) * self.sizes.head

    def working_bytes(self, layers: Layers, device: str) -> int:
        """A bound on a step's activations, with room for the back end's own copies of them."""
        model, limits = self.architecture, step_limits(device, self.architecture.max_context)
        vocabulary = self._samples(layers) * model.vocabulary
        if device == "cuda":
            return probe.working_bytes(limits, model.heads, model.hidden, model.mlp, vocabulary)
        row = model.hidden + model.mlp + 2 * (model.heads.queries + model.heads.kv) * model.heads.size
        return 3 * 4 * (limits.tokens * row + limits.outputs * vocabulary)

    def kv_bytes(self, layers: Layers, tokens: int, aged: bool = True) -> int:
        """The pool that holds one sequence. If `aged`, old pages count at a typical size for their policy."""
        heads = self.architecture.heads
        cache = CacheLayout(heads.kv, heads.size, self.policies[slice(*layers)])
        pages = math.ceil(tokens / PAGE_TOKENS)
        # The first page, the window, and the page being written are never aged.
        recent = min(pages, 2 + math.ceil(self.window / PAGE_TOKENS)) if aged and cache.ages else pages
        typical = sum(
            tile_bytes((policy.candidates or [policy.recent])[len(policy.candidates) // 3], kind, heads.size)
            for pair in cache.policies
            for kind, policy in enumerate(pair)
        )
        return memory_for(cache, recent * cache.page_bytes + (pages - recent) * typical * heads.kv)

    def tokens(self, layers: Layers, memory: int) -> int:
        """About how long a sequence a pool of this size holds."""
        fitting = bisect_right(
            range(1, 1 << 30), memory, key=lambda n: self.kv_bytes(layers, n * PAGE_TOKENS)
        )
        return fitting * PAGE_TOKENS

    def _samples(self, layers: Layers) -> bool:
        return layers[1] == self.architecture.layer_count
