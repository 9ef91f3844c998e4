import json
from pathlib import Path

from shardline.cluster.routing import budget


def test_the_chunk_rules_reproduce_their_vectors():
    lines = Path(__file__).with_name("chunk_budget.jsonl").read_text().splitlines()
    assert len(lines) == 160
    for case in map(json.loads, lines):
        rule, result = getattr(budget, case.pop("rule")), case.pop("result")
        assert rule(**case) == result, (rule, case)


def test_the_budget_follows_measured_speed_down_to_a_floor():
    slow, fast = budget.Pace(), budget.Pace()
    slow.measure(256, 2.0)
    fast.measure(256, 0.01)
    assert (slow.budget(decoding=True), slow.budget(decoding=False)) == (128, 256)
    assert 2048 < fast.budget(decoding=True) < fast.budget(decoding=False)
    for _ in range(8):
        fast.measure(256, 2.0)
    assert fast.budget(decoding=True) == 128
