import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strict_stage import (
    CONTEXT,
    VOCABULARY,
    Simulation,
    expected_reply,
    prompt_of,
    request_for,
    score,
    strict_stages,
)

from shardline.cluster.tokens import Dry, SamplingParams
from shardline.kernels.batch import Limits

POLICIES = ["completion-first", "fair"]
AGED = (240, 280)  # bytes of a thousand


def chunks(step):
    return np.diff(step.batch.offsets).tolist() if step.batch else []


def assert_right(reply):
    expected = expected_reply(reply.request)
    assert reply.tokens == expected[: len(reply.tokens)]
    if not reply.cancelled:
        assert reply.finish and reply.tokens == expected, reply.error


def assert_conserved(simulation):
    for name, replica in simulation.dispatcher.replicas.items():
        ledger = replica.scheduler.cache.ledger
        assert ledger.pages_held == 0 and not any(ledger.held)
        assert all(page.key and not page.windows for page in ledger.pages.values())
        for stage, used in zip(simulation.stages[name], ledger.used, strict=True):
            if stage.epoch == replica.scheduler.epoch:
                assert stage.charges.keys() == ledger.pages.keys() and stage.used == used


@settings(max_examples=50)
@given(
    seed=st.integers(0, 2**32),
    stages=st.integers(1, 3),
    pages=st.integers(3, 24),
    aged=st.sampled_from([None, AGED, (150, 1000)]),
    window=st.sampled_from([0, 40, 128]),
    policy=st.sampled_from(POLICIES),
    limits=st.sampled_from([Limits(512, 64, CONTEXT), Limits(70, 3, CONTEXT)]),
)
def test_pages_are_conserved_and_every_request_ends(seed, stages, pages, aged, window, policy, limits):
    rng = random.Random(seed)
    pipeline = strict_stages(stages, pages=pages, aged_bytes=aged, limits=limits)
    simulation = Simulation(pipeline, window=window, policy=policy)
    masks_given = Counter()

    def tick(mask_chance):
        for reply in simulation.replies:
            owed = reply.request.guided and masks_given[reply.stream] == len(reply.tokens)
            if owed and rng.random() < mask_chance:
                masks_given[reply.stream] += 1
                simulation.allow(reply, range(VOCABULARY))
        return simulation.tick()

    for _ in range(20):
        prompt = prompt_of(rng.choice([0, 64, 128, 200, 500]), rng.randrange(2))
        prompt += prompt_of(rng.choice([0, 1, 30, 63, 64]) or int(not prompt), rng.randrange(3))
        request = request_for(
            prompt,
            rng.choice([0, 1, 2, 20, 90]),
            SamplingParams(0, 0.0, presence_penalty=rng.choice([0, 0, 0, 1])),
            stop_ids=tuple(range(rng.choice([0, 30]))),
            prompt_logprobs=rng.choice([None] * 5 + [1]),
            guided=rng.random() < 0.15,
        )
        simulation.submit(request)
        for _ in range(rng.choice([0, 0, 1, 3, 20])):
            tick(mask_chance=0.5)
        if rng.random() < 0.3:
            simulation.cancel(rng.choice(simulation.replies))
        if rng.random() < 0.04:
            simulation.fail("a")
            simulation.add_replica("a", pipeline, window, policy)
    assert any(not tick(mask_chance=1) for _ in range(50_000))
    for reply in simulation.replies:
        request = reply.request
        if reply.error:
            assert reply.error[0] == "resource_exhausted"
            assert len(request.prompt) + len(reply.tokens) > pages * 64
            continue
        assert_right(reply)
        if reply.notes and request.prompt_logprobs is not None:
            expected = [score(request.prompt[:i], request.prompt[i]) for i in range(1, len(request.prompt))]
            assert [entry.logprob for entry in reply.notes[0].prompt_logprobs] == expected
    assert_conserved(simulation)


def test_a_prompt_of_exactly_two_pages_sent_twice_recomputes_its_tail():
    simulation = Simulation(strict_stages())
    for cached in (0, 64):
        reply = simulation.submit(request_for(prompt_of(128)))
        simulation.run()
        assert_right(reply)
        assert reply.notes[0].cached_tokens == cached
    assert len(simulation.scheduler.cache.ledger.pages) == 2


def test_prefixes_are_shared_only_within_a_scope():
    simulation = Simulation(strict_stages())
    replies = [simulation.submit(request_for(prompt_of(200), scope=scope)) for scope in (b"a", b"b", b"a")]
    simulation.run()
    assert [reply.notes[0].cached_tokens for reply in replies] == [0, 0, 192]


def test_the_prefix_unused_for_longest_is_evicted_first():
    simulation = Simulation(strict_stages(pages=7))
    cached = []
    for seed in (0, 1, 2, 0, 3, 0, 1):
        reply = simulation.submit(request_for(prompt_of(130, seed)))
        simulation.run()
        cached.append(reply.notes[0].cached_tokens)
    assert cached == [0, 0, 0, 128, 0, 128, 0]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("stages", [1, 2])
def test_chats_that_arrive_together_compute_their_system_prompt_once(policy, stages):
    simulation = Simulation(strict_stages(stages, pages=80), policy=policy)
    replies = [simulation.submit(request_for(prompt_of(1500) + prompt_of(20, i + 1), 1)) for i in range(16)]
    simulation.run()
    assert simulation.stats.computed_tokens == 1472 + 16 * 48
    assert simulation.stats.cached_tokens == 15 * 1472
    for reply in replies:
        assert_right(reply)


def test_a_follower_takes_over_when_the_request_it_waits_for_is_cancelled():
    simulation = Simulation(strict_stages())
    first, second = (simulation.submit(request_for(prompt_of(3000), choice=i)) for i in range(2))
    simulation.tick()
    simulation.cancel(first)
    simulation.run()
    assert_right(second)
    assert simulation.stats.computed_tokens < 3100


@pytest.mark.parametrize("policy", POLICIES)
def test_a_short_request_gets_a_token_within_three_steps_of_a_long_prompt(policy):
    (stage,) = pipeline = strict_stages()
    stage.token_seconds = 0.01
    simulation = Simulation(pipeline, policy=policy)
    simulation.submit(request_for(prompt_of(4096)))
    for _ in range(3):
        simulation.tick()
    assert [chunks(step) for step in stage.steps] == [[256]] * 3
    streams = []
    for seed in (1, 2):
        streams.append(simulation.submit(request_for(prompt_of(60, seed), 50)))
        for _ in range(2):  # a third would be the step that was running when it arrived
            simulation.tick()
        assert streams[-1].tokens
    before = len(streams[0].tokens)
    for _ in range(10):
        simulation.tick()
    assert len(streams[0].tokens) == before + 10
    assert all(sorted(chunks(step)) == [1, 1, 128] for step in stage.steps[-10:])


def test_completion_first_serves_the_oldest_prompt_and_fair_shares_the_step():
    sizes = {}
    for policy in POLICIES:
        simulation = Simulation(strict_stages(), policy=policy)
        for seed in range(4):
            simulation.submit(request_for(prompt_of(1000, seed)))
        simulation.tick()
        sizes[policy] = chunks(simulation.stages["a"][0].steps[0])
    assert sizes == {"completion-first": [256], "fair": [64] * 4}


def test_one_stage_decodes_in_one_batch_with_the_next_already_queued():
    simulation = Simulation(strict_stages())
    replies = [simulation.submit(request_for(prompt_of(5, seed), 100)) for seed in range(8)]
    for _ in range(50):
        simulation.tick()
        assert len(simulation.flights["a"]) == 1
    for step in simulation.stages["a"][0].steps[1:]:
        assert step.batch.tokens.tolist() == [-1 - i for i in range(8)]
    simulation.run()
    assert simulation.stats.computed_tokens == 8 * (5 + 99)
    for reply in replies:
        assert_right(reply)


def test_rows_that_need_their_history_or_a_mask_do_not_split_the_batch():
    simulation = Simulation(strict_stages())
    simulation.submit(request_for(prompt_of(5, 1), 30))
    simulation.submit(request_for(prompt_of(5, 2), 30, SamplingParams(0, 0.0, dry=Dry(0.8))))
    guided = simulation.submit(request_for(prompt_of(5, 3), 30, guided=True))
    for token in range(30):
        simulation.allow(guided, [token])
        simulation.tick()
        simulation.now -= 0.01  # the mask comes back at once
        simulation.tick()
        simulation.now -= 0.01
    assert guided.tokens == list(range(30))
    assert [len(chunks(step)) for step in simulation.stages["a"][0].steps if step.batch] == [3] * 30


def test_a_late_mask_holds_up_no_other_stream():
    simulation = Simulation(strict_stages())
    guided = simulation.submit(request_for(prompt_of(129), 2, guided=True))
    other = simulation.submit(request_for(prompt_of(129), 30))
    simulation.run()
    assert_right(other)
    for token in (7, 8):
        assert not guided.over
        simulation.allow(guided, [token])
        simulation.run()
    assert guided.tokens == [7, 8] and guided.finish == "length"


@pytest.mark.parametrize("stages", [2, 3])
def test_decodes_are_spread_evenly_over_a_step_for_each_stage(stages):
    simulation = Simulation(strict_stages(stages))
    for seed in range(12):
        simulation.submit(request_for(prompt_of(5, seed), 100))
    for _ in range(40):
        simulation.tick()
    assert len(simulation.flights["a"]) == stages - 1
    assert all(chunks(step) == [1] * (12 // stages) for step in simulation.stages["a"][0].steps[5:])


def test_a_seeded_request_draws_the_same_numbers_however_it_is_run():
    request = request_for(prompt_of(70), 80, SamplingParams(seed=2**64 - 1))
    alone = Simulation(strict_stages())
    expected = alone.submit(request)
    alone.run()
    crowd = Simulation(strict_stages(2, pages=6))
    others = [crowd.submit(replace(request, choice=1)), crowd.submit(request_for(prompt_of(70), 80))]
    batched = crowd.submit(request)
    resumed = crowd.submit(replace(request, generated=tuple(expected.tokens[:30])))
    crowd.run()
    assert batched.tokens == expected.tokens != others[0].tokens
    assert resumed.tokens == expected.tokens[30:]
    assert_right(others[1])


def test_top_k_above_the_vocabulary_keeps_everything():
    simulation = Simulation(strict_stages())
    for top_k in (2**40, 5):
        simulation.submit(request_for([1], sampling=SamplingParams(0, top_k=top_k)))
    simulation.tick()
    assert simulation.stages["a"][0].steps[0].batch.sampling.top_k.tolist() == [0, 5]


def test_a_request_cancelled_in_the_queue_is_never_computed():
    simulation = Simulation(strict_stages(pages=6))
    simulation.submit(request_for(prompt_of(300), 10))
    queued = simulation.submit(request_for(prompt_of(300, 1), 10))
    simulation.tick()
    assert simulation.stats.waiting == 1
    simulation.cancel(queued)
    simulation.run()
    assert simulation.stats.computed_tokens == 309


def test_cancelling_while_preempted_or_in_flight_returns_every_page():
    simulation = Simulation(strict_stages(pages=8))
    replies = [simulation.submit(request_for(prompt_of(10, seed), 400)) for seed in range(2)]
    while not simulation.stats.preemptions:
        simulation.tick()
    assert simulation.flights["a"] and simulation.stats.waiting == 1
    for reply in replies:
        simulation.cancel(reply)
    simulation.run()
    assert_conserved(simulation)


def test_an_overfull_pool_does_not_thrash():
    simulation = Simulation(strict_stages(pages=80))
    replies = [simulation.submit(request_for(prompt_of(60, seed), 260)) for seed in range(64)]
    simulation.run()
    assert all(reply.finish == "length" for reply in replies)
    assert simulation.stats.preemptions > 0
    assert simulation.stats.computed_tokens < 1.35 * 64 * 320


def test_a_request_that_outgrows_the_pool_alone_says_so():
    simulation = Simulation(strict_stages(pages=4))
    too_long = simulation.submit(request_for(prompt_of(300)))
    simulation.run()
    assert "300 tokens do not fit in the KV pool" in too_long.error[1]
    assert simulation.stats.computed_tokens == 0
    grows = simulation.submit(request_for(prompt_of(200), 100))
    after = simulation.submit(request_for(prompt_of(100, 1)))
    simulation.run()
    assert grows.error[0] == "resource_exhausted" and grows.tokens == expected_reply(grows.request)[:57]
    assert_right(after)


def test_a_prompt_three_times_the_uncompressed_pool_runs_with_bounded_ageing_per_step():
    (stage,) = pipeline = strict_stages(pages=24, aged_bytes=AGED)
    simulation = Simulation(pipeline)
    reply = simulation.submit(request_for(prompt_of(72 * 64), 20))
    simulation.run()
    assert_right(reply)
    assert simulation.stats.computed_tokens == 72 * 64 + 19
    assert all(len(step.age) <= 2 + sum(chunks(step)) // 64 for step in stage.steps if step.batch)


def test_only_pages_outside_every_holders_window_age():
    (stage,) = pipeline = strict_stages(aged_bytes=AGED)
    simulation = Simulation(pipeline)
    simulation.submit(request_for(prompt_of(1000)[:330], guided=True))  # stays at position 329
    simulation.run()
    simulation.submit(request_for(prompt_of(1000), 1))
    simulation.run()
    pages = [step for step in stage.steps if step.batch][-1].batch.pages.tolist()
    assert [i for i, page in enumerate(pages) if page in stage.aged] == [1, 2, *range(5, 13)]
    simulation.cancel(simulation.replies[0])
    simulation.run()
    assert [i for i, page in enumerate(pages) if page in stage.aged] == list(range(1, 13))


def test_a_reply_that_repeats_an_aged_one_keeps_its_own_recent_window():
    (stage,) = pipeline = strict_stages(aged_bytes=AGED)
    simulation = Simulation(pipeline)
    for _ in range(2):
        simulation.submit(request_for(prompt_of(10), 500))
        while simulation.tick():
            if batch := stage.steps[-1].batch:
                assert not stage.aged & set(batch.pages[-3:].tolist())
    assert len(stage.charges) == 7


def test_saved_bytes_admit_more_long_requests():
    admitted = {}
    for aged in (None, AGED):
        simulation = Simulation(strict_stages(pages=2 * 128, aged_bytes=aged, limits=Limits(4096, 64, 8192)))
        simulation.stages["a"][0].token_seconds = 1e-4
        for seed in range(9):
            simulation.submit(request_for(prompt_of(8190, seed), 2, guided=True))
        simulation.run()
        admitted[aged] = sum(job.computed == 8189 for job in simulation.scheduler.running)
        assert simulation.stats.preemptions == 0
    assert admitted == {None: 2, AGED: 7}


def test_a_short_request_passes_one_that_does_not_fit_but_cannot_starve_it():
    simulation = Simulation(strict_stages(pages=20))
    simulation.submit(request_for(prompt_of(100), 10))
    large = simulation.submit(request_for(prompt_of(1200, 1), 10))
    for seed in range(2, 200):
        simulation.submit(request_for(prompt_of(20, seed), 4))
        simulation.tick()
    assert simulation.replies[2].finish and large.finish
