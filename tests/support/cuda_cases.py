"""Cases for what only the CUDA back end has: graphs, split work, cuBLAS panels and 16-bit operands.

They are called like those of `op_cases`, and `make` also takes the back end's keywords. They need no pytest.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import op_cases
from op_cases import (
    LIMITS,
    assert_close,
    attend,
    attention_program,
    both,
    floats,
    ints,
    make_batch,
    make_cache,
    make_heads,
    plain_batch,
    random_matrix,
    random_norm,
    random_sampling,
    run,
    sampling_program,
    shown,
)

from shardline.config.kv import TIERS, Policy
from shardline.config.modes import FLOAT32, Mode
from shardline.kernels.batch import PAGE_TOKENS
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.program import Buffer, Program, Project
from shardline.kernels.reference import ReferenceBackend

CASES = {}


def projection(make, formats, counts, columns=512, rows=50, tuning=None, gated=False, in_place=False):
    rng = np.random.default_rng(20)
    matrices = tuple(random_matrix(rng, name, rows, columns) for name in formats)
    hidden = Buffer("hidden", columns)
    out = hidden if in_place else Buffer("out", rows * (1 if gated else len(formats)))
    bias = None if gated else floats(rng.standard_normal(out.width))
    op = Project(hidden, matrices, out, random_norm(rng, columns), bias, gated, accumulate=in_place)
    with both(
        partial(make, tuning=tuning or Tuning()), Program(shown([op], out), hidden, make_heads())
    ) as pair:
        for count in counts:
            found, expected = run(pair, plain_batch(count), floats(rng.standard_normal((count, columns))))
            assert_close(found.logits, expected.logits, 0.006)


_SMALL_PANELS = Tuning(own_rows=8, panel_rows=32)
CASES |= {
    "product-split-depth": partial(projection, formats=["Q4_K"], counts=(1, 5, 16, 5), columns=8448, rows=20),
    "product-rows-too-long-to-stay": partial(
        projection, formats=["Q4_0"], counts=(4,), columns=29_024, rows=9
    ),
    "product-many-blocks": partial(projection, formats=["Q4_0"], counts=(2, 9), columns=96, rows=3333),
    "product-large-buckets": partial(projection, formats=["Q4_0"], counts=(33, 64, 90, 128), columns=1056),
    "product-two-layouts": partial(projection, formats=["Q4_K", "Q6_K", "Q4_K"], counts=(1, 6, 140)),
    "product-four-layouts": partial(projection, formats=["Q4_K", "BF16", "Q8_0", "F32"], counts=(1, 6, 140)),
    "product-in-place": partial(projection, formats=["Q4_0"], counts=(1, 140), rows=512, in_place=True),
    "product-panels": partial(
        projection, formats=["F16", "Q4_0"], counts=(9,), rows=83, tuning=_SMALL_PANELS
    ),
    "product-gated-panels": partial(
        projection, formats=["Q4_0", "Q4_0"], counts=(3, 9), rows=83, tuning=_SMALL_PANELS, gated=True
    ),
    "product-bfloat-panels": partial(
        projection, formats=["BF16", "BF16"], counts=(9, 64, 140), rows=83, tuning=_SMALL_PANELS, gated=True
    ),
}


def replay_after_ageing(make):
    """A decode is repeated, and so replayed from its graph, after its pages are re-encoded and then moved."""
    rng, heads = np.random.default_rng(21), make_heads(6, 2, 64)
    program, cache = attention_program(heads), make_cache(heads, [TIERS["aggressive"]], 6)
    with both(make, program, cache) as (backend, reference):
        for start in 0, 100:
            attend((backend, reference), rng, program, [(start, 100, range(4))])
        decode, hidden = (
            make_batch([(200, 1, range(4))]),
            floats(rng.standard_normal((1, program.hidden.width))),
        )
        exact, _ = run((backend, reference), decode, hidden)

        entries = reference.directory[:3] & ~255 | backend.age(ints(range(3))).result().tags
        reference.write(0, backend.read(0, cache.arena_bytes))
        reference.assign(ints(range(3)), entries)
        aged, expected = run((backend, reference), decode, hidden)
        assert_close(aged.logits, expected.logits, 0.005)
        assert np.linalg.norm(aged.logits - exact.logits) > 0.02 * np.linalg.norm(exact.logits)

        source, target = entries[0, 0] >> 8, reference.directory[5, 0] >> 8
        backend.move(np.array([source]), np.array([target]), np.array([cache.page_bytes]))
        backend.write(int(source), np.full(cache.page_bytes, 255, np.uint8))
        backend.assign(ints([0]), entries[:1] + (target - source << 8))
        np.testing.assert_array_equal(backend.launch(decode, hidden).result().logits, aged.logits)


CASES["replay-after-ageing"] = replay_after_ageing


def far_context(make, position, window=None):
    """Decodes of unlike lengths, split over several blocks. The long one reuses two pages as its history."""
    rng, heads = np.random.default_rng(22), make_heads(3, 1, 64)
    program, cache = attention_program(heads, window=window), make_cache(heads, [TIERS["balanced"]], 6)
    limits = replace(LIMITS, context=position + PAGE_TOKENS)
    with both(lambda program, cache, _: make(program, cache, limits), program, cache) as backends:
        attend(backends, rng, program, [(0, 128, [0, 1])], scale=1.5)
        history = rng.integers(0, 2, position // PAGE_TOKENS).tolist()
        for step in range(3):
            attend(backends, rng, program, [(position + step, 1, [*history, 2]), (128 + step, 1, [0, 1, 3])])
        attend(backends, rng, program, [(position + 3, 20, [*history, 2])])
        end = int((backends[1].directory[2, 0] >> 8) + cache.recent_sizes[0])
        reach = [each.read(end - 64, 4).view(np.float32) for each in backends]
        np.testing.assert_allclose(*reach, rtol=0.01)


CASES["attention-long"] = partial(far_context, position=77 * PAGE_TOKENS)
CASES["attention-far-window"] = partial(far_context, position=20_480, window=700)
CASES["attention-head-256"] = partial(op_cases.attention, heads=make_heads(2, 1, 256))


def beyond_float16(make, policy, sizes):
    """`sizes` multiply the queries, keys and values."""
    rng, heads = np.random.default_rng(23), make_heads(6, 2, 64)
    program, cache = attention_program(heads), make_cache(heads, [(policy, policy)], 2)
    scale = np.repeat(sizes, np.array([6, 2, 2]) * 64)
    with both(make, program, cache) as backends:
        attend(backends, rng, program, [(0, 70, [0, 1])], scale)
        if policy.candidates:
            found, expected = (each.age(ints([0])).result() for each in backends)
            assert (found.tags == expected.tags).all() and (found.tags == policy.candidates[0].tag).all()
        attend(backends, rng, program, [(70, 1, [0, 1])], scale)


CASES["attention-large-queries"] = partial(beyond_float16, policy=Policy(), sizes=[3e4, 5e-5, 1e4])
CASES["attention-large-float32-pages"] = partial(
    beyond_float16, policy=Policy((Mode.parse("M0/affine/8"),), recent=FLOAT32), sizes=[3e-5, 3e4, 4e4]
)


def pending_steps(make):
    """A second step's settings and results must not overwrite those of one that has not been collected."""
    rng, count, vocabulary = np.random.default_rng(24), 12, 1003
    program, cache = sampling_program(vocabulary), make_cache(make_heads(), [TIERS["exact"]], 4)
    steps = []
    for _ in range(2):
        sampling = replace(random_sampling(rng, count, vocabulary), uniform=rng.random(count, np.float32))
        batch = make_batch([(0, 1, [0])] * count, sampling=sampling)
        steps.append((batch, floats(rng.standard_normal((count, vocabulary)) * 4)))
    with closing(make(program, cache, LIMITS)) as backend:
        pending = [backend.launch(*step) for step in steps]
        for work, step in zip(pending, steps, strict=True):
            expected = ReferenceBackend(program, cache, LIMITS).launch(*step).result()
            np.testing.assert_array_equal(work.result().tokens, expected.tokens)
            np.testing.assert_array_equal(work.result().logits, expected.logits)
            assert work.ready()


CASES["pending-steps"] = pending_steps
