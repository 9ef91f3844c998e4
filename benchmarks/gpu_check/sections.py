"""The sections of gpu-check. Each yields rows, and raises if what it is about to time is wrong."""

import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import cuda_cases
import numpy as np
import op_cases
from op_cases import assert_close, attention_program, both, floats, ints, make_batch, make_cache, run
from synthetic import Sizes, decoder, histories, matrix, page_ids

from shardline.config.kv import TIERS
from shardline.kernels.batch import Batch, Limits
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.device import Device, Gemm, Launch, Memory, upload
from shardline.kernels.cuda.schedule import Schedule
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.pages.layout import CacheLayout
from shardline.kernels.program import Buffer, Program, Project
from shardline.kernels.reference import ReferenceBackend

_ROTATED = 8  # matrices that take turns, so that none is served from the L2 cache


@dataclass(frozen=True)
class Row:
    name: str
    value: float | None = None
    unit: str = ""
    target: str = ""  # on an H100
    failure: str | None = None


@dataclass(frozen=True)
class Bench:
    device: Device
    sizes: Sizes
    tuning: Tuning

    def make(self, program: Program, cache: CacheLayout, limits: Limits, **options: object) -> CudaBackend:
        return CudaBackend(program, cache, limits, device=self.device, **{"tuning": self.tuning} | options)

    def seconds(self, work: Launch) -> float:
        """The median of three runs of `repeats` calls, after one call to warm up."""
        marker, repeats, times = self.device.allocate(16), self.sizes.repeats, []
        for count in (1, repeats, repeats, repeats) if repeats > 1 else (1,):
            started = time.perf_counter()
            for _ in range(count):
                work()
            self.device.read(marker, 1).result()
            times.append((time.perf_counter() - started) / count)
        return statistics.median(times[-3:])

    def bfloats(self, rows: int, columns: int) -> Memory:
        return upload(
            self.device, matrix(np.random.default_rng(0), "BF16", rows, columns).planes(0, rows).codes
        )

    @property
    def has_torch(self) -> bool:
        if self.device.xp is np or not find_spec("torch"):
            return False
        import torch

        return torch.cuda.is_available()


def cases(bench: Bench) -> Iterator[Row]:
    table = list((op_cases.CASES | cuda_cases.CASES).items())[:: bench.sizes.cases_every]
    passed = 0
    for name, case in table:
        try:
            case(partial(bench.make, warm=False))
            passed += 1
        except Exception as error:
            traceback.print_exc()
            yield Row(name, failure=" ".join(repr(error).split())[:200])
            bench.device.settle()  # raises if the GPU has faulted, since every later case would then fail too
    yield Row(f"op cases that match the reference, of {len(table)}", passed)


def model(bench: Bench) -> Iterator[Row]:
    """Two layers at full width: a prompt for cuBLAS, a mixed step, then decodes from graphs."""
    sizes, rng = replace(bench.sizes, layers=2), np.random.default_rng(0)
    a, b, c = range(3), [3], [4]
    steps = [
        [(0, 140, a)],
        [(140, 1, a), (0, 30, b), (0, 3, c)],
        [(141, 1, a), (30, 1, b), (3, 1, c)],
        [(142, 1, a)],
    ]
    for weights in "BF16", "Q4_K_M":
        with both(
            bench.make, decoder(sizes, weights), make_cache(sizes.heads, [TIERS["exact"]] * 2, 5)
        ) as pair:
            worst = 0.0
            for chunks in steps:
                ends = np.cumsum([count for _, count, _ in chunks])
                found, expected = run(
                    pair, make_batch(chunks, rng.integers(0, sizes.vocabulary, ends[-1]), ends - 1)
                )
                assert_close(found.logits, expected.logits, 0.03)
                worst = max(
                    worst, np.linalg.norm(found.logits - expected.logits) / np.linalg.norm(expected.logits)
                )
        yield Row(f"error of a random {weights} model's logits", 100 * float(worst), "%", "under 3")


def ceilings(bench: Bench) -> Iterator[Row]:
    device, side = bench.device, bench.sizes.square
    source, target = bench.bfloats(8 * side, side), device.allocate(16 * side * side)

    def copy() -> None:
        with device.arrays():
            target.array[:] = source.array

    yield Row("copy bandwidth, read plus written", 2 * len(source.array) / bench.seconds(copy) / 1e9, "GB/s")
    product = device.gemm(Gemm(source, source + 2 * side * side, target, side, side, side, bfloat=True))
    yield Row("cuBLAS BF16 matrix rate", 2 * side**3 / bench.seconds(product) / 1e12, "TFLOP/s")


def products(bench: Bench) -> Iterator[Row]:
    """The MLP's up matrix. Each product waits for the one before, as in a model."""
    sizes, rng, counts = bench.sizes, np.random.default_rng(0), (1, 4, 16, 64)
    source, out = Buffer("hidden", sizes.hidden), Buffer("out", sizes.mlp)
    left, result = (
        bench.bfloats(max(counts), sizes.hidden),
        bench.device.allocate(max(counts) * sizes.mlp * 4),
    )
    rights = [bench.bfloats(sizes.mlp, sizes.hidden) for _ in range(_ROTATED)]
    cublas = {}
    for rows in counts:
        calls = [
            bench.device.gemm(Gemm(left, right, result, rows, sizes.mlp, sizes.hidden, True))
            for right in rights
        ]
        cublas[rows] = bench.seconds(partial(_call_all, calls)) / _ROTATED
        yield Row(f"cuBLAS BF16, {rows} rows", cublas[rows] * 1e6, "us")
    for name in "Q4_K", "Q4_0", "BF16":
        ops = tuple(
            Project(source, (matrix(rng, name, sizes.mlp, sizes.hidden),), out) for _ in range(_ROTATED)
        )
        cache = make_cache(sizes.heads, [TIERS["exact"]], 1)
        with closing(
            bench.make(Program(ops, source, sizes.heads), cache, op_cases.LIMITS, warm=False)
        ) as backend:
            for rows in counts:
                hidden = floats(rng.standard_normal((rows, sizes.hidden)))
                backend.launch(make_batch([(0, 1, [0])] * rows, outputs=[]), hidden).result()
                taken = (
                    bench.seconds(partial(_call_all, backend.plan(Schedule.decode_shape(rows, False))))
                    / _ROTATED
                )
                label = f"{name}, {rows} rows"
                yield Row(f"{label}: weights read", ops[0].matrices[0].nbytes / taken / 1e9, "GB/s")
                yield Row(
                    f"{label}: against cuBLAS BF16",
                    cublas[rows] / taken,
                    "x",
                    "2.5" * ("Q4" in name and rows <= 16),
                )
    if bench.has_torch:
        import peer

        for rows in counts:
            yield Row(f"PyTorch BF16, {rows} rows", peer.product_seconds(sizes, rows, _ROTATED) * 1e6, "us")


def attention(bench: Bench) -> Iterator[Row]:
    """One layer, with its page write."""
    heads, (streams, context) = bench.sizes.heads, bench.sizes.long
    program, limits = attention_program(heads), Limits(streams, streams, context)
    cache, fill = histories(heads, 1, streams, context)
    hidden = floats(np.random.default_rng(0).standard_normal((streams, program.hidden.width)))
    reference = ReferenceBackend(program, cache, limits)
    with closing(bench.make(program, cache, limits, warm=False)) as backend:
        fill(backend), fill(reference)
        found = backend.launch(replace(_decodes(streams, context), keep_logits=True), hidden).result()
        last = make_batch([(context - 1, 1, page_ids(streams - 1, context))])
        assert_close(found.logits[-1:], reference.launch(last, hidden[-1:]).result().logits, 0.01)
        shape = Schedule.decode_shape(bench.tuning.bucket(streams), True)
        taken = bench.seconds(bench.device.capture(backend.launches(shape, program.ops[:1]) * 4)) / 4
    label = f"decode attention, {streams} streams of {context:,}, balanced"
    yield Row(label, taken * 1e6, "us")
    yield Row("  pages read", cache.arena_bytes / taken / 1e9, "GB/s")
    if bench.has_torch:
        import peer

        yield Row(
            "  against PyTorch's BF16 flash attention",
            peer.attention_seconds(bench.sizes) / taken,
            "x",
            "2.5",
        )


def serving(bench: Bench, weights: str, one_stream: str) -> Iterator[Row]:
    """A whole model. Decodes are driven as a stage is, two steps at a time, all at one length of context."""
    sizes, (streams, context) = bench.sizes, bench.sizes.short
    cache, fill = histories(sizes.heads, sizes.layers, streams, context)
    spare = page_ids(0, sizes.prompt)
    wider = replace(
        cache,
        arena_bytes=cache.arena_bytes + len(spare) * cache.page_bytes,
        max_pages=cache.max_pages + len(spare),
    )
    program, limits = decoder(sizes, weights), Limits(sizes.prompt, streams, max(sizes.prompt, context))
    bench.make(
        decoder(replace(sizes, layers=2), weights), replace(wider, arena_bytes=0), limits
    ).close()  # compiles
    started = time.perf_counter()
    with closing(bench.make(program, wider, limits)) as backend:
        backend.read(0, 1)
        yield Row(
            f"{weights}: warm start, weights in host memory", time.perf_counter() - started, "s", "under 10"
        )
        fill(backend)
        for count, target in (1, one_stream), (min(16, streams - 1), ""), (streams, "15,000"):
            label, batch = (
                f"{weights}: decode, {count} streams at {context:,} tokens",
                _decodes(count, context),
            )
            step = bench.seconds(_pipelined(backend, batch))
            plan = backend.plan(Schedule.decode_shape(bench.tuning.bucket(count), True))
            busy = bench.seconds(partial(_call_all, plan))
            yield Row(label, count / step, "tokens/s", target)
            yield Row("  time lost to the host between steps", 100 * max(0, 1 - busy / step), "%", "under 10")

        pages = ints(spare) + cache.max_pages
        starts = cache.arena_bytes + np.array(spare)[:, None] * cache.page_bytes
        backend.assign(pages, cache.recent_entries + (starts << 8))
        tokens = np.random.default_rng(0).integers(0, sizes.vocabulary, sizes.prompt)
        prompt = replace(
            make_batch([(0, sizes.prompt, pages)], tokens, [sizes.prompt - 1]), keep_logits=False
        )
        taken = bench.seconds(lambda: backend.launch(prompt, None).result())
        yield Row(f"{weights}: prompt of {sizes.prompt:,} tokens", sizes.prompt / taken, "tokens/s", "30,000")
        started = time.perf_counter()
        backend.age(pages).result()
        yield Row("  ageing its pages adds", 100 * (time.perf_counter() - started) / taken, "%", "under 5")


def pytorch(bench: Bench) -> Iterator[Row]:
    if not bench.has_torch:
        yield Row("skipped: PyTorch has no GPU here")
        return
    import peer

    sizes, (streams, context) = bench.sizes, bench.sizes.short
    model = peer.Decoder(sizes)
    yield Row(
        f"PyTorch BF16: prompt of {sizes.prompt:,} tokens", sizes.prompt / model.prompt_seconds(), "tokens/s"
    )
    for count in 1, streams:
        label = f"PyTorch BF16 from a graph: decode, {count} streams at {context:,} tokens"
        yield Row(label, count / model.decode_seconds(count, context), "tokens/s")


def _decodes(streams: int, context: int) -> Batch:
    return replace(
        make_batch([(context - 1, 1, page_ids(i, context)) for i in range(streams)]), keep_logits=False
    )


def _pipelined(backend: CudaBackend, batch: Batch) -> Launch:
    """Each call queues a step on the tokens that the last is still choosing, then collects the last."""
    pending, following = [backend.launch(batch, None)], replace(batch, tokens=-1 - batch.outputs)

    def step() -> None:
        pending.append(backend.launch(following, None))
        pending.pop(0).result()

    return step


def _call_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


SECTIONS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "cases": cases,
    "model": model,
    "ceilings": ceilings,
    "products": products,
    "attention": attention,
    "bf16": partial(serving, weights="BF16", one_stream="170"),
    "q4_k_m": partial(serving, weights="Q4_K_M", one_stream="400"),
    "pytorch": pytorch,
}
