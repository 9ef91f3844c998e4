import pytest

from shardline.config.errors import SetupError
from shardline.config.kv import TIERS, KvSettings, PolicyRule
from shardline.config.modes import FLOAT16, Mode


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m0/AFFINE/4", "M0/affine/4"),
        (" T3 / turbo3 / 3 ", "T3/turbo3/3"),
        ("M3", "M3/float16"),
        ("M3/affine/4/int8", "M3/int8"),
        ("M3/float32", "M3/float32"),
        ("M4/project/8", "M4/project/8"),
    ],
)
def test_modes_are_read_in_any_case_and_survive_their_tag(text, expected):
    assert str(Mode.from_tag(Mode.parse(text).tag)) == expected


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (PolicyRule(("M0/affine/9",)), r"candidates\[0\].*2, 3, 4"),
        (PolicyRule(("M0/affine/4", "M5/affine/4")), r"candidates\[1\].*M5"),
        (PolicyRule(("M0/affine/4/float16",)), r"candidates\[0\]"),
        (PolicyRule(("M3/float8",)), r"candidates\[0\].*M3/int8"),
        (PolicyRule(("",)), r"candidates\[0\]"),
        (PolicyRule(("M2/sketch/4",), kind="values"), r"candidates\[0\].*keys only"),
        (PolicyRule(("M1/lut/4",)), r"candidates\[0\].*values only"),
        (PolicyRule(("M3/float32",)), r"candidates.*never grows"),
        (PolicyRule(recent="M0/affine/8"), r"recent"),
        (PolicyRule(layers=(2, 5)), r"layers.*\[0, 4\]"),
        (PolicyRule(layers=(3, 3)), r"layers"),
        (PolicyRule(max_error=float("nan")), r"max_error"),
    ],
)
def test_a_bad_rule_is_refused_by_its_key(rule, message):
    with pytest.raises(SetupError, match=r"kv\.policies\[1\]\." + message):
        KvSettings(policies=(PolicyRule(), rule)).resolve(4)


def test_rules_replace_the_tier_only_where_they_apply():
    rules = PolicyRule(("M0/affine/8",), layers=(1, 3)), PolicyRule(layers=(2, 3), kind="keys")
    first, second, third, fourth = KvSettings("strict", policies=rules).resolve(4)
    assert first == fourth == TIERS["strict"]
    assert second[0].candidates == second[1].candidates == third[1].candidates == (Mode.parse("M0/affine/8"),)
    assert (third[0].candidates, third[0].recent) == ((), FLOAT16)
