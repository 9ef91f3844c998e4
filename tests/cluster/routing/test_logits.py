import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strict_stage import request_for

from shardline.cluster.routing.batching import uniforms
from shardline.cluster.routing.dry import DryTally, Repeats, dry_stats
from shardline.cluster.routing.logits import Adjustments
from shardline.cluster.tokens import Dry, DryStats, SamplingParams


def applied(adjustments, logits):
    logits = np.array(logits, np.float32)
    if changes := adjustments.changes():
        ids, scale, shift = changes
        assert len(set(ids.tolist())) == len(ids)
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / scale, logits[ids] * scale) + shift
    return logits


@pytest.mark.parametrize("at_once", [True, False])
def test_dry_reproduces_its_vectors(at_once):
    lines = Path(__file__).with_name("dry.jsonl").read_text().splitlines()
    assert len(lines) == 200
    for case in map(json.loads, lines):
        history, hits = case.pop("history"), case.pop("hits")
        repeats = Repeats(Dry(**case))
        for tokens in [history] if at_once else [[token] for token in history]:
            repeats.extend(tokens)
        found = sorted(repeats.hits().items())
        assert found == [(token, length) for token, length, _ in hits]
        assert [-repeats.penalty(length) for _, length in found] == pytest.approx([hit[2] for hit in hits])


def test_dry_caps_the_match_and_stays_finite_for_any_base():
    dry = Dry(0.8, base=1e300, include_prompt=True)
    assert Repeats(dry, [1, 2] * 200).hits() == {1: 51}
    logits = applied(Adjustments(request_for([1, 2] * 200, sampling=SamplingParams(0, dry=dry))), [0, 0, 0])
    assert np.isfinite(logits).all() and logits[1] < -1e20 and logits[2] == 0


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), max_size=4),
    st.integers(1, 150),
    st.sampled_from([1, 2, 60]),
    st.sampled_from([(), (2,)]),
)
def test_dry_matches_a_plain_search_on_long_loops(loops, window, allowed, breakers):
    repeats, history = Repeats(Dry(1.0, allowed_length=allowed, window=window, breakers=breakers)), []
    for loop in loops:
        repeats.extend(loop * 20)
        history = (history + loop * 20)[-window:]
        expected = {}
        for at, follower in enumerate(history[1:]):
            length = 0
            while length <= min(at, 50) and history[at - length] == history[-1 - length] not in breakers:
                length += 1
            if length >= allowed and follower not in breakers:
                expected[follower] = max(length, expected.get(follower, 0))
        assert repeats.hits() == expected


def test_dry_counts_the_prompt_only_if_asked():
    assert Repeats(Dry(0.8, allowed_length=2), [1, 2, 3, 1, 2]).hits() == {}
    assert Repeats(Dry(0.8, allowed_length=2, include_prompt=True), [1, 2, 3, 1, 2]).hits() == {3: 2}


def test_dry_statistics_are_the_same_however_the_reply_arrives():
    dry, reply = Dry(1.0, base=2.0, allowed_length=2), [5, 6, 7, 5, 6, 7, 5, 9]
    tally = DryTally(dry, ())
    tally.extend(reply[:6])
    tally.extend(reply[6:])
    assert tally.stats == dry_stats(dry, (), reply) == DryStats(3, 4, 4.0, 7.0, 5, 7)


tokens = st.lists(st.integers(0, 39), max_size=60)


@given(tokens.filter(bool), tokens, st.integers(0, 60), st.sampled_from([1.0, 1.3]))
def test_penalties_match_their_definitions_after_a_resume_too(prompt, reply, resumed, repetition):
    params = SamplingParams(
        0, logit_bias=((3, 2.5),), repetition_penalty=repetition, presence_penalty=0.5, frequency_penalty=0.25
    )
    adjustments = Adjustments(request_for(prompt, sampling=params, generated=tuple(reply[:resumed])))
    for token in reply[resumed:]:
        adjustments.extend((token,))
    logits = np.linspace(-4, 4, 40)
    expected = logits.copy()
    for token in {*prompt, *reply}:
        expected[token] *= 1 / repetition if logits[token] > 0 else repetition
    for token, times in Counter(reply).items():
        expected[token] -= 0.5 + 0.25 * times
    expected[3] += 2.5
    np.testing.assert_allclose(applied(adjustments, logits), expected, atol=1e-5)


def test_random_numbers_are_uniform_and_unrelated_along_a_stream():
    values = uniforms(np.zeros(100_000, np.uint64), range(100_000))
    assert values.min() >= 0 and values.max() < 1
    counts = np.histogram2d(values[::2], values[1::2], bins=10, range=[[0, 1], [0, 1]])[0]
    assert ((counts - 500) ** 2 / 500).sum() < 149  # chi-squared, 99 degrees of freedom, p = 0.001
