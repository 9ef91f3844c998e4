"""Real stages on the CPU back end, behind real sockets."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from data_plane import generate, routing, serving, tokens_of
from strict_stage import REVISION, request_for
from tiny_models import write_model

from shardline.config.engine import ModelSource
from shardline.config.kv import KvSettings
from shardline.kernels.batch import PAGE_TOKENS
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.stage import Stage, StageSpec
from shardline.workers.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192))


@contextmanager
def loaded(model, stages=1, tier="exact", memory=64 << 20):
    source = ModelSource(model)
    cuts = np.linspace(0, open_checkpoint(source).architecture.layer_count, stages + 1).astype(int).tolist()
    with ExitStack() as stack:
        specs = [
            StageSpec(source, ends, "cpu", 1, "stored", KvSettings(tier, memory), 8192)
            for ends in pairwise(cuts)
        ]
        yield stack.enter_context(serving([stack.enter_context(closing(Stage.load(spec))) for spec in specs]))


@contextmanager
def served(model, stages, pages=None, step_tokens=None):
    """A router with an empty cache, which may be told of a smaller pool or step than the stages have."""
    vocabulary = open_checkpoint(ModelSource(model)).architecture.vocabulary
    info = stages[0].info
    limits = replace(info.limits, tokens=step_tokens or info.limits.tokens)
    first = replace(stages[0], info=replace(info, limits=limits, max_pages=pages or info.max_pages))
    with routing([first, *stages[1:]], replace(REVISION, vocabulary=vocabulary)) as router:
        yield router


def random_prompt(length, seed):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def logprobs_of(events):
    return [entry for event in events for entry in event.logprobs]


def assert_agree(events, expected):
    """The same tokens and log-probabilities, within rounding, unless a near tie parts them."""
    pairs = zip(
        tokens_of(events), tokens_of(expected), logprobs_of(events), logprobs_of(expected), strict=True
    )
    for token, right_token, entry, right in pairs:
        assert entry.logprob == pytest.approx(right.logprob, abs=0.02)
        if token != right_token:
            assert token == right.top[1][0]
            break


@pytest.fixture(scope="module")
def story(smollm):
    text = " ".join(f"On day {day} the ship sailed {day * 7} miles further north." for day in range(1, 12))
    return request_for(load_tokenizer(ModelSource(smollm)).encode(text)[:125], 12, logprobs=2)


@pytest.fixture(scope="module")
def whole(smollm, story):
    """One stage of SmolLM2, and its reply to the story alone."""
    with loaded(smollm) as stages:
        with served(smollm, stages) as router:
            (events,) = generate(router, story)
        yield stages, events


@pytest.mark.parametrize("count", [2, 3])
def test_any_number_of_stages_gives_identical_tokens(smollm, story, whole, count):
    with loaded(smollm, count) as stages, served(smollm, stages) as router:
        assert tokens_of(*generate(router, story)) == tokens_of(whole[1])


def test_chunks_batches_and_prefix_hits_do_not_change_a_reply(smollm, story, whole):
    stages, expected = whole
    assert story.prompt[PAGE_TOKENS:] and not expected[0].cached_tokens
    with served(smollm, stages, step_tokens=37) as router:
        other = replace(story, prompt=story.prompt[9:30])
        assert_agree(generate(router, other, story)[1], expected)
        (again,) = generate(router, story)
        assert_agree(again, expected)
        assert again[0].cached_tokens == PAGE_TOKENS


def test_preemption_does_not_change_a_reply(smollm, story, whole):
    stages, expected = whole
    with served(smollm, stages, pages=4) as router, pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardline.cluster.routing.cache._HEADROOM_TOKENS", 0)
        for events in generate(router, story, replace(story, scope=b"other")):
            assert_agree(events, expected)
        assert router.stats().revisions[1].preemptions == 1


def test_prompt_logprobs_equal_those_of_the_reply_whatever_is_cached(tiny):
    request = request_for(random_prompt(150, 0), 150, logprobs=3)
    with loaded(tiny, 2) as stages, served(tiny, stages) as router:
        (reply,) = generate(router, request)
        ((scored,),) = generate(
            router, request_for([*request.prompt, *tokens_of(reply)], 0, prompt_logprobs=3)
        )
    assert (scored.finish, scored.tokens, len(scored.prompt_logprobs)) == ("length", (), 299)
    for entry, right in zip(scored.prompt_logprobs[149:], logprobs_of(reply), strict=True):
        assert entry.logprob == pytest.approx(right.logprob, abs=0.02) and len(entry.top) == 3


@pytest.mark.parametrize(("count", "tier"), [(1, "exact"), (2, "balanced")])
def test_64_streams_finish_in_a_pool_that_holds_a_quarter_of_them(tiny, count, tier):
    requests = [request_for(random_prompt(100, seed), 220, logprobs=2) for seed in range(64)]
    with loaded(tiny, count) as stages, served(tiny, stages) as router:
        (alone,) = generate(router, requests[-1])
        memory = 16 * 5 * max(stage.info.page_bytes for stage in stages)
    with loaded(tiny, count, tier, memory) as stages, served(tiny, stages) as router:
        replies = generate(router, *requests)
        stats = router.stats()
    assert all(len(tokens_of(events)) == 220 for events in replies)
    assert stats.replicas["a"].pages_held == 0
    if tier == "exact":
        assert stats.revisions[1].preemptions
        assert_agree(replies[-1], alone)


def test_a_prompt_larger_than_the_uncompressed_pool_runs(tiny):
    with loaded(tiny, tier="balanced", memory=1 << 20) as stages, served(tiny, stages) as router:
        length = 2 * stages[0].info.capacity // stages[0].info.page_bytes * PAGE_TOKENS
        assert len(tokens_of(*generate(router, request_for(random_prompt(length, 0))))) == 8
