import random
from dataclasses import replace

import pytest
from strict_stage import (
    CONTEXT,
    REVISION,
    VOCABULARY,
    Simulation,
    expected_reply,
    prompt_of,
    request_for,
    strict_stages,
)

from shardline.cluster.routing import dispatch
from shardline.cluster.tokens import Fault, RequestError, SamplingParams


def two_replicas(**options):
    simulation = Simulation(strict_stages(**options))
    simulation.add_replica("b", strict_stages(**options))
    return simulation


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (request_for([]), "empty"),
        (request_for([1, VOCABULARY]), f"token id {VOCABULARY}"),
        (request_for([-1]), "token id -1"),
        (request_for([1], generated=(VOCABULARY,)), "generated"),
        (request_for([1] * (CONTEXT + 1)), f"{CONTEXT + 1} tokens, but the context holds {CONTEXT}"),
        (request_for([1] * CONTEXT), "no room for a reply"),
        (request_for([1], sampling=SamplingParams(0, logit_bias=((VOCABULARY, 1.0),))), "logit_bias"),
        (request_for([1], sampling=SamplingParams(0, temperature=float("nan"))), "temperature"),
        (request_for([1], sampling=SamplingParams(0, top_k=0.01)), "malformed"),
        (request_for([1.5]), "malformed"),
        (request_for([1], logprobs=21), "logprobs"),
    ],
)
def test_a_bad_request_alone_is_refused(bad, words):
    simulation = Simulation(strict_stages())
    refused, good = simulation.submit(bad), simulation.submit(request_for([1]))
    simulation.run()
    assert refused.error[0] == "invalid_argument" and words in refused.error[1]
    assert good.tokens == expected_reply(good.request)
    assert simulation.stats.errors == 0


def test_a_mask_that_allows_nothing_ends_its_request():
    simulation = Simulation(strict_stages())
    reply = simulation.submit(request_for([1], guided=True))
    simulation.allow(reply, [VOCABULARY + 1])
    simulation.run()
    assert "allows no token" in reply.error[1]


def test_a_reply_ends_at_the_end_of_the_context():
    simulation = Simulation(strict_stages(), revision=replace(REVISION, max_context=100))
    reply = simulation.submit(request_for(prompt_of(90), 1000))
    simulation.run()
    assert (len(reply.tokens), reply.finish) == (10, "length")


def test_a_resume_of_a_finished_reply_adds_nothing():
    simulation = Simulation(strict_stages())
    assert simulation.submit(request_for([1], 5, generated=(2, 3), stop_ids=(3,))).finish == "stop"
    assert simulation.submit(request_for([1], 2, generated=(2, 3))).finish == "length"


def test_a_full_queue_refuses_with_a_retry_hint_and_finishes_what_it_took():
    simulation = Simulation(strict_stages(pages=4), max_waiting=5)
    replies = [simulation.submit(request_for(prompt_of(150, seed))) for seed in range(8)]
    assert [reply.error[0] for reply in replies[5:]] == ["resource_exhausted"] * 3
    assert replies[-1].error[2] >= 1
    simulation.run()
    assert all(reply.finish for reply in replies[:5])
    assert (simulation.stats.requests, simulation.stats.rejected, simulation.stats.errors) == (5, 3, 0)


def test_requests_move_when_a_replica_fails_and_are_held_when_all_have():
    simulation = two_replicas()
    replies = [simulation.submit(request_for(prompt_of(100, seed), 40, logprobs=2)) for seed in range(6)]
    for name in "ab":
        for _ in range(10):
            simulation.tick()
        simulation.fail(name)
    simulation.run()
    assert (simulation.stats.waiting, simulation.stats.recoveries) == (6, 3 + 6)
    simulation.add_replica("c", strict_stages(2))
    simulation.run()
    for reply in replies:
        assert reply.tokens == expected_reply(reply.request)
        assert [len(note.logprob.top) for note in reply.notes] == [2] * 40


def test_held_requests_fail_once_told_that_no_replica_is_coming():
    simulation = Simulation()
    held = simulation.submit(request_for([1]))
    simulation.dispatcher.refuse(1, RequestError(Fault.UNAVAILABLE, "the model no longer fits"))
    later = simulation.submit(request_for([1]))
    assert held.error == later.error == ("unavailable", "the model no longer fits", None)
    simulation.add_replica("a", strict_stages())
    back = simulation.submit(request_for([1]))
    simulation.run()
    assert back.finish and (simulation.stats.requests, simulation.stats.errors) == (3, 2)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_request_that_keeps_killing_stages_fails_and_its_batch_mates_do_not(stages):
    pipeline = strict_stages(stages)
    pipeline[-1].poison = 0
    simulation = Simulation(pipeline)
    mates = [simulation.submit(request_for(prompt_of(50, seed), 12)) for seed in range(4)]
    killer = simulation.submit(request_for((*prompt_of(400), 0, 5)))
    mates.append(simulation.submit(request_for(prompt_of(400), 12)))
    simulation.run()
    assert killer.error[0] == "internal"
    assert all(mate.tokens == expected_reply(mate.request) for mate in mates)


def test_many_failures_with_progress_between_them_fail_no_request():
    simulation = Simulation(strict_stages())
    replies = [simulation.submit(request_for(prompt_of(50, seed), 200)) for seed in range(8)]
    rng = random.Random(0)
    for _ in range(50):
        for _ in range(rng.randint(1, 12)):
            simulation.tick()
        simulation.fail("a")
        simulation.add_replica("a", simulation.stages["a"])
    simulation.run()
    assert all(reply.tokens == expected_reply(reply.request) for reply in replies)


def test_a_draining_replica_finishes_its_requests_and_gets_no_more():
    simulation = two_replicas()
    first = simulation.submit(request_for(prompt_of(500), 30))
    simulation.tick()
    simulation.dispatcher.drain("a")
    simulation.submit(request_for(prompt_of(500), 30))
    simulation.tick()
    assert [replica.running for replica in simulation.dispatcher.stats().replicas.values()] == [1, 1]
    simulation.run()
    assert first.tokens == expected_reply(first.request)


def test_a_new_replica_takes_some_of_the_queue():
    simulation = Simulation(strict_stages(pages=4))
    for seed in range(9):
        simulation.submit(request_for(prompt_of(150, seed)))
    simulation.tick()
    simulation.add_replica("b", strict_stages(pages=4))
    assert simulation.dispatcher.stats().replicas["b"].waiting == 4


def run_chats(simulation, prompts, requests=120, at_once=4):
    """The prompt tokens computed with `at_once` requests going, each over one of a few long prompts."""
    rng = random.Random(0)
    for seed in range(requests):
        prompt = prompt_of(2048, rng.randrange(prompts)) + prompt_of(20, 100 + seed)
        simulation.submit(request_for(prompt, rng.randint(4, 24)))
        while sum(not reply.over for reply in simulation.replies) >= at_once:
            simulation.tick()
    simulation.run()
    return simulation.stats.prompt_tokens - simulation.stats.cached_tokens


def test_placement_by_prefix_computes_at_most_half_of_what_round_robin_does(monkeypatch):
    pages = 4 * 34  # four of the six prompts
    by_prefix = run_chats(two_replicas(pages=pages), prompts=6)
    monkeypatch.setattr(dispatch, "place", lambda job, loads: job.arrival % len(loads))
    round_robin = run_chats(two_replicas(pages=pages), prompts=6)
    print(f"prompt tokens computed: {by_prefix} by prefix, {round_robin} by round robin")
    assert by_prefix <= round_robin / 2


@pytest.mark.parametrize("at_once", [3, 16])
def test_one_hot_prefix_leaves_no_replica_idle(at_once):
    simulation = two_replicas()
    computed = run_chats(simulation, prompts=1, at_once=at_once)
    samples = [
        sum(len(step.batch.outputs) for step in stage.steps if step.batch)
        for (stage,) in simulation.stages.values()
    ]
    assert min(samples) > 0.35 * sum(samples)
    assert computed == 2 * 2048 + 120 * 20


def test_choices_of_one_request_go_to_one_replica():
    simulation = two_replicas()
    for choice in range(4):
        simulation.submit(request_for(prompt_of(2000), choice=choice))
    simulation.run()
    assert simulation.stats.cached_tokens == 3 * 1984


def test_gaps_between_tokens_are_counted_for_gates():
    simulation = Simulation(strict_stages())
    assert simulation.stats.gap_quantile(0.95) is None
    simulation.submit(request_for([1], 50))
    simulation.run()
    earlier = simulation.stats
    simulation.submit(request_for([1], 11))
    while simulation.tick():
        simulation.now += 0.09
    assert sum(simulation.stats.since(earlier).gaps) == 10
    assert simulation.stats.since(earlier).gap_quantile(0.5) == pytest.approx(0.1, rel=0.1)
    assert simulation.stats.gap_quantile(0.5) == pytest.approx(0.01, rel=0.1)
