"""One table of op cases, run against the reference by every fast back end. It needs no pytest.

A case is a function of `make(program, cache, limits) -> Backend` that raises AssertionError on a mismatch.
"""

import math
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from shardline.config.kv import TIERS, Policy
from shardline.config.modes import FLOAT32, Mode
from shardline.kernels.batch import PAGE_TOKENS, Batch, Limits, Sampling
from shardline.kernels.formats import FORMATS
from shardline.kernels.pages.codec import decode, encode
from shardline.kernels.pages.layout import KEYS, CacheLayout, project_rank, tile_bytes, tile_shape
from shardline.kernels.program import Attend, Buffer, Embed, Gather, Heads, Norm, Program, Project, Sample
from shardline.kernels.reference import ReferenceBackend, probabilities
from shardline.kernels.weights import Matrix, Planes

LIMITS = Limits(tokens=160, outputs=160, context=1024)
KEY_MODES = ["M2/sketch/4", "M4/project/4", "M4/project/7"]
VALUE_MODES = ["M1/lut/2", "M1/lut/3", "M1/lut/4"]
COMMON_MODES = [f"M0/{scheme}/{bits}" for scheme in ("affine", "symmetric") for bits in range(2, 9)]
COMMON_MODES += ["M3/float16", "M3/int8", "T3/turbo3/3"]
CASES = {}


def ints(values):
    return np.asarray(values, np.int32)


def floats(values):
    return np.asarray(values, np.float32)


def random_matrix(rng, format_name, rows, columns):
    """Random codes and factors over their whole range, scaled to keep a product's size near its input's."""
    layout = FORMATS[format_name].layout
    if layout.dense:
        values = floats(rng.standard_normal((rows, columns)) / math.sqrt(columns))
        bfloat = (values.view(np.uint32) >> 16).astype(np.uint16)
        parts = {"codes": bfloat if layout.dense == "bfloat16" else values.astype(layout.dense)}
    else:
        spans, groups = (rows, columns // layout.span), (rows, columns // layout.group)
        size = 1 / math.sqrt(columns) / (32 if layout.nested else 1)
        parts = {
            "codes": rng.integers(0, 1 << layout.bits, (rows, columns), np.uint8),
            "scale": (rng.uniform(-4, 4, spans) * size / (1 << layout.bits)).astype(np.float16),
        }
        if layout.affine:
            parts["minimum"] = (rng.uniform(-1, 1, spans) * size).astype(np.float16)
        if layout.nested:
            parts["sub_scale"] = rng.integers(*((0, 64) if layout.affine else (-128, 128)), groups, np.int8)
            if layout.affine:
                parts["sub_minimum"] = rng.integers(0, 64, groups, np.int8)

    def planes(start, stop):
        return Planes(**{name: part[start:stop] for name, part in parts.items()})

    return Matrix(format_name, layout, rows, columns, planes, 0.37 if format_name == "APR_Q8" else 1.0)


def random_norm(rng, width):
    return Norm(floats(rng.uniform(0.5, 1.5, width)), 1e-5)


def make_heads(queries=2, kv=1, size=32, gain=1.0):
    return Heads(queries, kv, size, floats(1e4 ** -np.linspace(0, 1, size // 2, endpoint=False)), gain)


def make_cache(heads, policies, pages):
    cache = CacheLayout(heads.kv, heads.size, tuple(policies))
    return replace(cache, arena_bytes=cache.page_bytes * pages, max_pages=pages)


def make_batch(chunks, tokens=None, outputs=None, sampling=None):
    """`chunks` are (position, token count, the sequence's page ids). Every token is an output by default."""
    offsets = np.cumsum([0] + [count for _, count, _ in chunks])
    pages = [list(ids)[: math.ceil((start + count) / PAGE_TOKENS)] for start, count, ids in chunks]
    outputs = ints(range(offsets[-1]) if outputs is None else outputs)
    return Batch(
        tokens=ints(np.zeros(offsets[-1]) if tokens is None else tokens),
        offsets=ints(offsets),
        positions=ints([start for start, _, _ in chunks]),
        page_offsets=ints(np.cumsum([0] + [len(ids) for ids in pages])),
        pages=ints([page for ids in pages for page in ids]),
        outputs=outputs,
        sampling=sampling or Sampling.greedy(len(outputs)),
        keep_logits=True,
    )


def plain_batch(count, **options):
    return make_batch([(0, count, range(4))], **options)


def shown(ops, buffer):
    """The ops, then what returns `buffer` as if it were logits."""
    logits = Buffer("shown", buffer.width, "outputs")
    return (*ops, Gather(buffer, logits), Sample(logits))


@contextmanager
def both(make, program, cache=None):
    """The back end under test and the reference, with NaN in every recent page and the pages out of order."""
    cache = cache or make_cache(program.heads, [TIERS["exact"]], 4)
    with closing(make(program, cache, LIMITS)) as backend:
        backends = backend, ReferenceBackend(program, cache, LIMITS)
        slots = np.random.default_rng(0).permutation(cache.max_pages)
        for each in backends:
            each.write(0, np.full(cache.arena_bytes, 255, np.uint8))
            each.assign(
                ints(range(cache.max_pages)), cache.recent_entries + (slots[:, None] * cache.page_bytes << 8)
            )
        yield backends


def run(backends, batch, hidden=None):
    return [each.launch(batch, None if hidden is None else hidden.copy()).result() for each in backends]


def assert_close(found, expected, tolerance=0.015):
    """Each row's error is small against that row, and so is each single value's."""
    assert found.shape == expected.shape, (found.shape, expected.shape)
    size = np.sqrt((expected.astype(np.float64) ** 2).mean(axis=-1, keepdims=True))
    error = np.abs(found - expected) / size
    assert np.sqrt((error**2).mean(axis=-1)).max() < tolerance, (
        f"row error {np.sqrt((error**2).mean(-1)).max()}"
    )
    assert error.max() < 8 * tolerance, f"largest error {error.max()}"


def product(make, format_name, counts=(1, 2, 3, 4, 7, 21, 133)):
    """Awkward heights and batch sizes, with a norm, a bias, and a second matrix that starts mid-panel."""
    rng = np.random.default_rng(1)
    columns = 768 if FORMATS[format_name].layout.nested else 160
    matrices = random_matrix(rng, format_name, 83, columns), random_matrix(rng, format_name, 34, columns)
    hidden, out = Buffer("hidden", columns), Buffer("out", 117)
    op = Project(hidden, matrices, out, random_norm(rng, columns), floats(rng.standard_normal(117)))
    with both(make, Program(shown([op], out), hidden, make_heads())) as backends:
        for count in counts:
            source = floats(rng.standard_normal((count, columns)) * rng.uniform(0.01, 50, (count, 1)))
            found, expected = run(backends, plain_batch(count), source)
            assert_close(found.logits, expected.logits)


def embedding(make, format_name):
    rng = np.random.default_rng(2)
    hidden = Buffer("hidden", 512)
    program = Program((Embed(random_matrix(rng, format_name, 77, 512), hidden),), hidden, make_heads())
    with both(make, program) as backends:
        assert_close(*run(backends, plain_batch(7, tokens=[0, 76, 15, 16, 33, 33, 64], outputs=[])), 1e-5)


for name in FORMATS:
    CASES[f"product-{name}"] = partial(product, format_name=name)
    CASES[f"embed-{name}"] = partial(embedding, format_name=name)


def mlp(make, formats, size=1.0):
    """A gated product feeding an accumulating one. `size` takes activations past float16's range."""
    rng = np.random.default_rng(3)
    hidden, inner = Buffer("hidden", 256), Buffer("inner", 512)
    gate, up, down = (
        random_matrix(rng, name, *shape)
        for name, shape in zip(formats, [(512, 256), (512, 256), (256, 512)], strict=True)
    )
    norm = Norm(random_norm(rng, 256).weight * np.float32(size), 1e-5)
    ops = (
        Project(hidden, (gate, up), inner, norm, gated=True),
        Project(inner, (down,), hidden, accumulate=True),
    )
    with both(make, Program(ops, hidden, make_heads())) as backends:
        for count in 1, 5, 40:
            source = floats(rng.standard_normal((count, 256)))
            source[count // 2] *= count < 40  # a row of zeros must not become NaN
            found, expected = run(backends, plain_batch(count, outputs=[]), source)
            live = source.any(axis=1)
            assert_close((found - source)[live], (expected - source)[live], 0.03)
            assert not found[~live].any()


CASES["mlp-one-format"] = partial(mlp, formats=["Q4_0"] * 3)
CASES["mlp-mixed-formats"] = partial(mlp, formats=["Q4_K", "F16", "Q6_K"])
CASES["mlp-large-activations"] = partial(mlp, formats=["BF16", "BF16", "Q8_0"], size=600.0)


def attention_program(heads, layer=0, **options):
    hidden = Buffer("hidden", (heads.queries + 2 * heads.kv) * heads.size)
    out = Buffer("out", heads.queries * heads.size)
    return Program(shown([Attend(hidden, layer, out, **options)], out), hidden, heads)


def attend(backends, rng, program, chunks, scale=1.0):
    batch = make_batch(chunks)
    hidden = floats(rng.standard_normal((len(batch.tokens), program.hidden.width)) * scale)
    found, expected = run(backends, batch, hidden)
    assert_close(found.logits, expected.logits, 0.01)


def attention(make, heads, policies=TIERS["exact"], normed=False, window=None):
    """Prompt chunks that start and end anywhere in a page, mixed with decodes, on a stage's second layer."""
    rng = np.random.default_rng(4)
    norms = {name: random_norm(rng, heads.size) for name in ("query_norm", "key_norm") if normed}
    program = attention_program(heads, 1, window=window, **norms)
    a, b, c = [5, 0, 7, 2], [6, 1], [3, 4]
    with both(make, program, make_cache(heads, [TIERS["exact"], policies], 8)) as backends:
        attend(backends, rng, program, [(0, 70, a), (0, 1, b), (0, 63, c)])
        attend(backends, rng, program, [(63, 1, c), (70, 123, a), (1, 2, b)])
        attend(backends, rng, program, [(193, 1, a), (64, 1, c), (3, 1, b)])
        attend(backends, rng, program, [(194, 1, a)])


CASES["attention-grouped"] = partial(attention, heads=make_heads(6, 2, 64))
CASES["attention-ungrouped"] = partial(attention, heads=make_heads(2, 2, 64), policies=TIERS["balanced"])
CASES["attention-head-128-normed"] = partial(attention, heads=make_heads(4, 1, 128, gain=1.14), normed=True)
CASES["attention-head-96-group-7"] = partial(attention, heads=make_heads(7, 1, 96))
CASES["attention-group-17"] = partial(attention, heads=make_heads(17, 1, 32))
CASES["attention-window"] = partial(attention, heads=make_heads(6, 2, 64), window=50)
CASES["attention-float32"] = partial(
    attention, heads=make_heads(6, 2, 64), policies=(Policy(recent=FLOAT32), Policy(recent=FLOAT32))
)


def mixed_modes(make, heads, pages=11):
    """Both back ends get the same bytes: shuffled pages whose tiles run through every mode."""
    rng = np.random.default_rng(5)
    program = attention_program(heads)
    rotations = np.linalg.qr(rng.standard_normal((1, heads.kv, heads.size, heads.size)))[0]
    bases = floats(rotations[:, :, : project_rank(heads.size)])
    cache = replace(make_cache(heads, [TIERS["exact"]], pages + 2), bases=bases)
    order = rng.permutation(pages + 2)
    with both(make, program, cache) as backends:
        entries = backends[1].directory.copy()
        for index, page in enumerate(order[:pages]):
            for tile in range(cache.tiles):
                kind = tile % 2
                names = COMMON_MODES + (KEY_MODES if kind == KEYS else VALUE_MODES)
                mode = Mode.parse(names[(index * heads.kv + tile // 2 + 7 * kind) % len(names)])
                values = floats(rng.standard_normal((1, *tile_shape(kind, heads.size))) + 0.3)
                data = encode(np, values, mode, kind, bases[:, tile // 2])[0]
                entries[page, tile] = entries[page, tile] & ~255 | mode.tag
                for each in backends:
                    each.write(int(entries[page, tile] >> 8), data)
        for each in backends:
            each.assign(ints(range(pages + 2)), entries)
        start = pages * PAGE_TOKENS
        for position, count in (start, 1), (start + 1, 37), (start + 38, 1):
            attend(backends, rng, program, [(position, count, order)], scale=1.5)


CASES["attention-mixed-modes"] = partial(mixed_modes, heads=make_heads(6, 2, 64))
CASES["attention-mixed-modes-128"] = partial(mixed_modes, heads=make_heads(2, 2, 128))


def ageing(make, policies, heads):
    """Pages are written, aged and moved. Both back ends must pick like modes, with like errors."""
    rng = np.random.default_rng(6)
    program, cache = attention_program(heads), make_cache(heads, [policies], 7)
    with both(make, program, cache) as backends:
        hidden = floats(rng.standard_normal((320, program.hidden.width)))
        hidden[:, : heads.queries * heads.size] *= np.repeat([0.3, 1, 4, 0.5, 3], PAGE_TOKENS)[:, None]
        for start, count in (0, 100), (100, 1), (101, 150), (251, 1), (252, 68):
            run(backends, make_batch([(start, count, range(5))]), hidden[start : start + count])
        entries = backends[1].directory.copy()
        for start in (entries[:5, ::2].ravel() >> 8) + tile_bytes(policies[KEYS].recent, KEYS, heads.size):
            statistics = [each.read(int(start), heads.size * 2 + 4).view(np.float32) for each in backends]
            np.testing.assert_allclose(*statistics, rtol=0.03)
        # An infinite value, and a constant row, in page 0's first tile.
        for each in backends:
            each.write(int(entries[0, 0] >> 8), np.float16([np.inf] + [2.5] * 127).view(np.uint8))
            each.write(int(entries[1, 0] >> 8), np.float16([2.5] * 128).view(np.uint8))

        def tile(backend, page, index, tag):
            mode = Mode.from_tag(int(tag))
            data = backend.read(int(entries[page, index] >> 8), tile_bytes(mode, index % 2, heads.size))
            return decode(np, data[None], mode, index % 2, heads.size)[0]

        recent = entries[0] & 255
        exact = {at: tile(backends[1], *at, recent[at[1]]) for at in np.ndindex(5, cache.tiles) if any(at)}
        found, expected = (each.age(ints(range(5))).result() for each in backends)
        assert found.tags[0, 0] == recent[0] and found.reasons[0, 0] == expected.reasons[0, 0]
        assert (expected.tags != recent).any()
        same = found.tags == expected.tags
        assert same.mean() > 0.9, (found.tags, expected.tags)  # a tile right on the budget may go either way
        assert (found.reasons == expected.reasons)[same].all()
        for at, values in exact.items():
            if same[at]:
                errors = [np.linalg.norm(tile(each, *at, found.tags[at]) - values) for each in backends]
                assert abs(errors[0] - errors[1]) <= 0.03 * errors[1] + 2e-3 * np.linalg.norm(values), errors

        # Move page 1 onto page 6's bytes; page 2 keeps the directory entries that ageing left.
        sizes = np.array(
            [tile_bytes(Mode.from_tag(t), i % 2, heads.size) for i, t in enumerate(found.tags[1].tolist())]
        )
        targets = (entries[6, 0] >> 8) + sizes.cumsum() - sizes
        backends[0].move(entries[1] >> 8, targets, sizes)
        backends[1].write(0, backends[0].read(0, cache.arena_bytes))
        backends[1].assign(ints([2]), entries[2:3] & ~255 | found.tags[2:3])
        for each in backends:
            each.write(int(entries[1, 0] >> 8), np.full(cache.page_bytes, 255, np.uint8))
            each.assign(ints([1]), (targets << 8 | found.tags[1])[None])
        attend(backends, rng, program, [(128, 1, [1, 2, 5])])


for name in "strict", "balanced", "aggressive":
    CASES[f"ageing-{name}"] = partial(ageing, policies=TIERS[name], heads=make_heads(6, 2, 64))
CASES["ageing-head-128"] = partial(ageing, policies=TIERS["balanced"], heads=make_heads(2, 2, 128))
CASES["ageing-rare-modes"] = partial(
    ageing,
    policies=(
        Policy((Mode.parse("M2/sketch/4"), Mode.parse("T3/turbo3/3"), Mode.parse("M3/int8")), max_error=0.3),
        Policy((Mode.parse("M1/lut/4"),)),
    ),
    heads=make_heads(6, 2, 64),
)


def sampling_program(vocabulary):
    hidden = Buffer("hidden", vocabulary)
    return Program(shown([], hidden), hidden, make_heads())


def random_sampling(rng, count, vocabulary):
    def pick(*options):
        return rng.choice(options, count)

    lengths = pick(0, 0, 1, 40)
    return Sampling(
        temperature=floats(pick(0, 1e-6, 0.3, 1, 1, 2)),
        top_k=ints(pick(0, 0, 1, 5, 50, vocabulary + 9)),
        top_p=floats(pick(1, 1, 0.9, 0.5, 1e-6)),
        min_p=floats(pick(0, 0, 0.05, 1)),
        uniform=floats(np.where(pick(0, 0, 0, 1), pick(0, 1 - 2**-24), rng.uniform(0, 0.999, count))),
        forced=ints(pick(-1, -1, -1, -1, vocabulary - 1)),
        logprobs=ints(pick(-1, 0, 3, 20)),
        adjust_offsets=ints(np.cumsum([0, *lengths])),
        adjust_ids=ints(np.concatenate([rng.choice(vocabulary, n, replace=False) for n in lengths])),
        adjust_scale=floats(rng.choice([1, 1.3], lengths.sum())),
        adjust_shift=floats(rng.choice([-2e10, -1, 0, 6], lengths.sum())),
        mask_rows=ints(pick(-1, -1, 0, 1)),
        masks=rng.integers(0, 2**32, (2, math.ceil(vocabulary / 32)), np.uint32),
    )


def sampling_settings(make, vocabulary, count):
    """Every row has its own settings. Its token must be what the exact distribution gives its draw."""
    rng = np.random.default_rng(7)
    logits = floats(rng.standard_normal((count, vocabulary)) * 3)
    logits[:, 5] = logits[:, 900] = logits.max(axis=1) + rng.choice([-9, 0.5], count)  # ties
    sampling = random_sampling(rng, count, vocabulary)
    with both(make, sampling_program(vocabulary)) as backends:
        found, expected = run(backends, plain_batch(count, sampling=sampling), logits)
    np.testing.assert_array_equal(found.logits, logits)
    for row, token in enumerate(found.tokens):
        if sampling.forced[row] >= 0:
            assert token == sampling.forced[row]
        else:
            p = probabilities(logits[row], sampling, row)
            assert (
                p[token] > 0
                and abs(p[:token].sum() + p[token] / 2 - sampling.uniform[row]) < p[token] / 2 + 1e-4
            )
        if (wanted := sampling.logprobs[row]) >= 0:
            assert abs(found.logprobs[row] - logits[row, token] + np.log(np.exp(logits[row]).sum())) < 1e-3
            np.testing.assert_array_equal(found.top_ids[row, :wanted], expected.top_ids[row, :wanted])
            np.testing.assert_allclose(
                found.top_logprobs[row, :wanted], expected.top_logprobs[row, :wanted], atol=1e-3
            )


def sampling_distribution(make, rounds=8):
    """A chi-squared test of seeded draws against probabilities worked out by hand."""
    rng = np.random.default_rng(8)
    count, ids = LIMITS.outputs, [3, 40, 41, 77, 99, 12]
    logits = np.full((count, 100), -3.0, np.float32)
    logits[:, ids] = np.log([8, 4, 2, 2, 1, 0.5]) / 2
    expected = np.array([8, 4, 2, 2]) / 16  # top-k leaves 17 parts, and 0.8 of those needs the tied pair
    seen = np.zeros(100)
    with closing(
        make(sampling_program(100), make_cache(make_heads(), [TIERS["exact"]], 4), LIMITS)
    ) as backend:
        for _ in range(rounds):
            sampling = replace(
                Sampling.greedy(count),
                temperature=floats([0.5] * count),
                top_k=ints([5] * count),
                top_p=floats([0.8] * count),
                uniform=rng.random(count, np.float32),
            )
            tokens = backend.launch(plain_batch(count, sampling=sampling), logits.copy()).result().tokens
            seen += np.bincount(tokens, minlength=100)
    assert seen[ids[:4]].sum() == rounds * count
    assert ((seen[ids[:4]] - seen.sum() * expected) ** 2 / (seen.sum() * expected)).sum() < 16.3  # p = 0.001


CASES["sampling-settings"] = partial(sampling_settings, vocabulary=1003, count=96)
CASES["sampling-large-vocabulary"] = partial(sampling_settings, vocabulary=49_157, count=6)
CASES["sampling-distribution"] = sampling_distribution


def lookahead(make):
    """A batch names what the one before it sampled, before that result is collected. Some have no output."""
    rng = np.random.default_rng(9)
    hidden = Buffer("hidden", 64)
    program = Program(shown([Embed(random_matrix(rng, "F32", 64, 64), hidden)], hidden), hidden, make_heads())
    with both(make, program) as backends:
        results = []
        for each in backends:
            first = each.launch(plain_batch(5, tokens=[1, 2, 3, 4, 5], outputs=[1, 4]), None)
            second = each.launch(plain_batch(3, tokens=[-2, 9, -1]), None)
            tokens = [*first.result().tokens, *second.result().tokens]
            results.append(tokens + list(each.launch(plain_batch(2, outputs=[]), None).result().tokens))
        assert results[0] == results[1] and len(results[0]) == 5


CASES["lookahead"] = lookahead


def breakdown(make):
    """A NaN yields no token, for its own row alone, and a batch that was already on its way still runs."""
    rng = np.random.default_rng(10)
    table = floats(rng.standard_normal((8, 64)))
    table[3, 40] = np.nan
    embedding = Matrix("table", FORMATS["F32"].layout, 8, 64, lambda start, stop: Planes(table[start:stop]))
    hidden, out = Buffer("hidden", 64), Buffer("out", 8)
    ops = Embed(embedding, hidden), Project(hidden, (random_matrix(rng, "Q4_0", 8, 64),), out)
    sampling = replace(Sampling.greedy(3), temperature=floats([0, 0, 1]), logprobs=ints([2, 2, 2]))
    with both(make, Program(shown(ops, out), hidden, make_heads())) as backends:
        found, expected = run(backends, plain_batch(3, tokens=[3, 0, 3], sampling=sampling))
        assert found.tokens.tolist() == expected.tokens.tolist() == [-1, expected.logits[1].argmax(), -1]
        found, _ = run(backends, plain_batch(1, tokens=[-1]))
        assert found.tokens[0] == expected.tokens[1]


CASES["breakdown"] = breakdown


def broken_logits(make):
    """Rows that are not finite, or have every token masked, give no token."""
    logits = np.zeros((5, 1003), np.float32)
    logits[0], logits[1], logits[2, 7], logits[3, :-1] = np.nan, -np.inf, np.inf, np.nan
    sampling = replace(
        Sampling.greedy(5),
        temperature=floats([1] * 5),
        top_k=ints([3] * 5),
        top_p=floats([0.5] * 5),
        logprobs=ints([20] * 5),
        mask_rows=ints([-1, -1, -1, -1, 0]),
        masks=np.zeros((1, 32), np.uint32),
    )
    with closing(
        make(sampling_program(1003), make_cache(make_heads(), [TIERS["exact"]], 4), LIMITS)
    ) as backend:
        samples = backend.launch(plain_batch(5, sampling=sampling), logits).result()
    assert samples.tokens.tolist() == [-1] * 5


CASES["sampling-broken-logits"] = broken_logits
