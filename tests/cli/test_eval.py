"""`shardline eval`: its two forms of output, and policy files."""

import json
import re

import pytest
from command import refusal, shardline

POLICY = """\
policies:
  - {layers: [1, 2], kind: keys, candidates: [M0/affine/2, M0/affine/6], max_error: 0.000001}
  - {kind: values, candidates: T3/turbo3/3}
"""


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("Seven small boats left the harbour at dawn.\n" * 20)
    return path


def test_json_is_one_object_and_does_not_depend_on_how_the_text_was_saved(tiny, text):
    plain = json.loads(shardline("eval", tiny, "--text", text, "--context", 512, "--json").out)
    assert {"kl", "top1", "perplexity", "exact_perplexity", "bits_per_value"} <= plain.keys()
    assert plain["aged_bits_per_value"] < plain["bits_per_value"] < 16
    text.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(shardline("eval", tiny, "--text", text, "--context", 512, "--json").out) == plain


def test_each_layer_shows_the_modes_that_a_policy_chose_and_why(tiny, text, tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)
    options = ["--text", text, "--context", 512, "--kv", "exact", "--kv-policy", tmp_path / "policy.yaml"]
    shown = shardline("eval", tiny, *options).out
    assert re.search(r"0 +keys +M3/float16 100% *\n", shown)
    assert re.search(r"1 +keys +M3/float16 100% +over error budget 100%", shown)
    assert re.search(r"2 +values +T3/turbo3/3 100%", shown)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("{candidates: [M0/affine/9]}", r"policy.yaml:1: policies\[0\].candidates\[0\]: .* is not a mode"),
        ("{kind: values, candidates: [M4/project/4]}", r"candidates\[0\]: .* is for keys only"),
        ("{layers: [2, 9]}", r"policies\[0\].layers: \[2, 9\] is not a range within"),
    ],
)
def test_a_bad_policy_is_refused_by_its_key(tiny, text, tmp_path, rule, cause):
    (tmp_path / "policy.yaml").write_text(f"policies: [{rule}]")
    assert re.search(cause, refusal("eval", tiny, "--text", text, "--kv-policy", tmp_path / "policy.yaml"))


def test_a_text_that_cannot_be_scored_is_refused(tiny, text):
    assert "No such file" in refusal("eval", tiny, "--text", "absent.txt")
    text.write_bytes("café".encode("cp1252"))
    assert "save it as UTF-8" in refusal("eval", tiny, "--text", text)
    text.write_text("")
    assert "too few" in refusal("eval", tiny, "--text", text)
