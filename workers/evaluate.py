"""Scores a text through real stages, to show what a KV tier costs in accuracy and saves in bytes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from shardline.config.engine import Device, EngineSettings
from shardline.config.errors import SetupError
from shardline.config.kv import KINDS, KvSettings
from shardline.config.modes import Mode
from shardline.kernels.backend import Progress
from shardline.kernels.batch import PAGE_TOKENS, Batch, Floats, Sampling
from shardline.kernels.pages.planner import Reason
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.footprint import Footprint
from shardline.workers.pool import ENTRY_BYTES, Page, PagePool
from shardline.workers.stage import Stage, StageSpec
from shardline.workers.step import Step
from shardline.workers.tokenizer import load_tokenizer

_FEWEST_TOKENS = 4


@dataclass(frozen=True)
class LayerModes:
    """How many of a layer's aged keys or values took each mode, and had each reason to pass one over."""

    layer: int
    kind: str
    modes: dict[str, int]
    reasons: dict[str, int]


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    kl: float
    top1: float
    perplexity: float
    exact_perplexity: float
    aged_bits_per_value: float | None  # None if the text is too short for any page to age
    bits_per_value: float
    layers: list[LayerModes]


def aged_pages(tokens: int, window: int) -> range:
    """A sequence's pages that are past the recent window. The first stays exact: attention leans on it."""
    return range(1, max(1, (tokens - window) // PAGE_TOKENS))


def stream_logits(
    stage: Stage, tokens: Sequence[int], first: int = 0, window: int = KvSettings.window
) -> Iterator[Floats]:
    """The logits after each token from index `first` on, a page at a time, with ageing caught up after each.

    The stage holds the whole model and an empty pool. Page ids are page numbers.
    """

    def ints(values: Sequence[int] = ()) -> np.ndarray:
        return np.array(values, np.int32)

    for page, start in enumerate(range(0, len(tokens), PAGE_TOKENS)):
        chunk = tokens[start : start + PAGE_TOKENS]
        outputs = ints(range(max(first - start, 0), len(chunk)))
        batch = Batch(
            tokens=ints(chunk),
            offsets=ints([0, len(chunk)]),
            positions=ints([start]),
            page_offsets=ints([0, page + 1]),
            pages=ints(range(page + 1)),
            outputs=outputs,
            sampling=Sampling.greedy(len(outputs)),
            keep_logits=True,
        )
        samples = stage.submit(Step(0, 2 * page, ints(), ints(), ints([page]), batch)).result().samples
        due = aged_pages(start + len(chunk), window)[len(aged_pages(start, window)) :]
        stage.submit(
            Step(0, 2 * page + 1, ints(), ints(due if stage.info.ages else ()), ints(), None)
        ).result()
        if samples is not None and samples.logits is not None and len(outputs):
            yield samples.logits


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def evaluate(
    settings: EngineSettings, text: str, context: int, progress: Progress, device: Device, threads: int
) -> Evaluation:
    """Score the second half of the text's first `context` tokens under `settings.kv`, and under `exact`."""
    checkpoint = open_checkpoint(settings.source)
    architecture = checkpoint.architecture
    if not _FEWEST_TOKENS <= context <= architecture.max_context:
        raise SetupError(
            f"--context: {context} is not between {_FEWEST_TOKENS} and {architecture.max_context}"
        )
    tokens = load_tokenizer(checkpoint.source).encode(text)[:context]
    if len(tokens) < _FEWEST_TOKENS:
        raise SetupError(f"--text: {len(tokens)} tokens are too few to score")
    if max(tokens) >= architecture.vocabulary:
        raise SetupError(
            f"tokenizer: it gives id {max(tokens)}, but the model has {architecture.vocabulary} tokens"
        )

    def load(kv: KvSettings) -> Stage:
        layers = (0, architecture.layer_count)
        memory = Footprint.of(checkpoint, settings.weights, kv).kv_bytes(layers, len(tokens), aged=False)
        kv = replace(kv, memory=memory)
        return Stage.load(
            StageSpec(checkpoint.source, layers, device, threads, settings.weights, kv, len(tokens)), progress
        )

    # The two runs go side by side, so that only a page of logits is held at a time.
    first, window, rows = len(tokens) // 2 - 1, settings.kv.window, []
    with closing(load(settings.kv)) as stage, closing(load(KvSettings("exact"))) as exact:
        targets = np.array(tokens[first + 1 :])
        for pair in zip(
            *(stream_logits(each, tokens, first, window) for each in (stage, exact)), strict=True
        ):
            found, expected = (log_softmax(logits[: len(targets)]) for logits in pair)
            picked = np.arange(len(found)), targets[: len(found)]
            kl = (np.exp(expected) * (expected - found)).sum(axis=1)
            rows.append(
                [kl, found.argmax(axis=1) == expected.argmax(axis=1), found[picked], expected[picked]]
            )
            targets = targets[len(found) :]
            progress(f"Scored {len(tokens) - len(targets)} of {len(tokens)} tokens")
        kl, top1, logprob, exact_logprob = np.hstack(rows).astype(np.float64).mean(axis=1).tolist()
        aged = [stage.pool.pages[page] for page in aged_pages(len(tokens), window)]
        return Evaluation(
            tokens=len(tokens),
            kl=kl,
            top1=top1,
            perplexity=math.exp(-logprob),
            exact_perplexity=math.exp(-exact_logprob),
            aged_bits_per_value=_bits(stage.pool, aged, len(aged) * PAGE_TOKENS) if aged else None,
            bits_per_value=_bits(stage.pool, list(stage.pool.pages.values()), len(tokens)),
            layers=_layer_modes(stage.pool, aged),
        )


def _bits(pool: PagePool, pages: list[Page], tokens: int) -> float:
    size = sum(page.charge + pool.cache.tiles * ENTRY_BYTES for page in pages)
    return size * 8 / (tokens * pool.cache.tiles * pool.cache.head_size)


def _layer_modes(pool: PagePool, pages: list[Page]) -> list[LayerModes]:
    shape = (len(pages), len(pool.cache.policies), pool.cache.kv_heads, 2)
    tags = np.array([page.entries & 255 for page in pages]).reshape(shape)
    none = np.zeros(pool.cache.tiles, np.uint8)
    reasons = np.array([none if page.reasons is None else page.reasons for page in pages], int).reshape(shape)
    found = []
    for layer, kind in np.ndindex(shape[1], 2):
        modes = Counter(sorted(tags[:, layer, :, kind].ravel().tolist()))
        why = {
            str(r.name).lower(): int(np.count_nonzero(reasons[:, layer, :, kind] & r.value)) for r in Reason
        }
        by_name = {str(Mode.from_tag(tag)): count for tag, count in modes.items()}
        found.append(LayerModes(layer, KINDS[kind], by_name, {name: n for name, n in why.items() if n}))
    return found
