import contextlib
import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardline.config.documents import MAX_BYTES
from shardline.config.engine import EngineSettings, ModelSource
from shardline.config.errors import SetupError
from shardline.config.kv import KvSettings, PolicyRule
from shardline.config.loader import load_kv, load_rollouts, locate_in_file, rollout_from_options
from shardline.config.rollout import Kv, KvRule, Rollout
from shardline.config.schema import rollout_schema

CONFIG = Path(__file__).parents[2] / "config"
EXAMPLES = sorted(set(CONFIG.glob("examples/*.yaml")) - {CONFIG / "examples/kv-policy.yaml"})
LEAST = "name: chat\nmodel: org/model\n"
FULL = """\
apiVersion: shardline/v1
kind: ModelRollout
name: chat
model: org/model
tokenizer: org/other
weights: q8_0
device: cpu
threads: 3
max_context: 4096
scheduling: fair
replicas: {min: 2, max: 4}
placement:
  - {node: 192.0.2.1, layers: [0, 4]}
  - {layers: [4, 9]}
kv:
  tier: strict
  memory: 512MiB
  window: 64
  policies:
    - {layers: [0, 2], kind: keys, candidates: [M0/affine/4], max_error: 0.1}
strategy:
  recreate: true
  steps:
    - {traffic: 10, hold: 1m30s}
  gates:
    max_error_rate: 0.02
    max_latency_ratio: null
    probe_text: |
      Ünïcode, and a second line:
      the end.
"""


def load(text):
    (rollout,) = load_rollouts("chat.yaml", text if isinstance(text, bytes) else text.encode())
    return rollout


def refusal(text):
    with pytest.raises(SetupError) as caught:
        load(text)
    return str(caught.value)


def test_only_name_and_model_are_required():
    assert load(LEAST).engine() == EngineSettings(ModelSource("org/model"))


def test_every_key_reaches_the_engine_or_the_strategy():
    rollout = load(FULL)
    rule = PolicyRule(("M0/affine/4",), (0, 2), "keys", max_error=0.1)
    assert rollout.engine("abc") == EngineSettings(
        ModelSource("org/model", "org/other", "abc"),
        stages=2,
        replicas=2,
        device="cpu",
        threads=3,
        weights="q8_0",
        kv=KvSettings("strict", 512 << 20, 64, (rule,)),
        max_context=4096,
        scheduling="fair",
    )
    assert [(pin.node, pin.layers) for pin in rollout.placement[0]] == [("192.0.2.1", (0, 4)), (None, (4, 9))]
    strategy = rollout.strategy
    assert [(step.traffic, step.hold) for step in strategy.steps] == [(10, 90)]
    assert (strategy.recreate, strategy.gates.max_latency_ratio) == (True, None)
    assert strategy.gates.probe_text == "Ünïcode, and a second line:\nthe end.\n"


def test_a_file_can_set_every_kv_setting():
    assert KvRule.model_fields.keys() == vars(PolicyRule()).keys()
    assert Kv.model_fields.keys() == vars(KvSettings()).keys()


def test_a_rollout_survives_json():
    rollout = load(FULL)
    assert Rollout.model_validate_json(rollout.model_dump_json()) == rollout
    assert load(rollout.model_dump_json()) == rollout


def test_only_replicas_and_strategy_can_change_within_a_revision():
    assert load(LEAST).same_revision(load(LEAST + "replicas: 3\nstrategy: {steps: []}"))
    assert not load(LEAST).same_revision(load(LEAST + "kv: exact"))


@pytest.mark.parametrize(
    "saved",
    [
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.encode("utf-16"),
        f"---\n# nothing\n---\n{FULL}---\n",
        FULL.replace("512MiB", "0.5 Gi").replace("1m30s", "90"),
        FULL.replace("traffic: 10", "traffic: 10%").replace("0.02", "2%"),
        FULL.replace("0.02", "2e-2").replace("q8_0", "Q8_0").replace("true", "yes"),
        FULL.replace("[M0/affine/4]", "M0/affine/4").replace("threads: 3", "threads: '3'"),
        FULL.replace("  tier: strict\n", "  <<: {tier: strict, window: 1}\n"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert load(saved) == load(FULL)


@pytest.mark.parametrize("name", ["no", "1.10", "2024-01-01", "010"])
def test_a_name_that_yaml_would_convert_stays_as_typed(name):
    assert load(f"name: {name}\nmodel: org/model").name == name


def test_each_document_is_a_model():
    data = f"{LEAST}---\nname: draft\nmodel: org/small\n".encode()
    assert [rollout.name for rollout in load_rollouts("two.yaml", data)] == ["chat", "draft"]


def test_a_relative_path_starts_at_the_files_folder(tmp_path):
    (tmp_path / "models/tiny").mkdir(parents=True)
    data = b"name: a\nmodel: models/tiny\ntokenizer: ../text"
    (rollout,) = load_rollouts(str(tmp_path / "a.yaml"), data)
    assert (rollout.model, rollout.tokenizer) == (
        str(tmp_path / "models/tiny"),
        str(tmp_path.parent / "text"),
    )
    data = b"name: a\nmodel: models/tiny:Q8_0\ntokenizer: org/repo:Q8_0"
    (rollout,) = load_rollouts(str(tmp_path / "a.yaml"), data)
    assert (rollout.model, rollout.tokenizer) == (str(tmp_path / "models/tiny:Q8_0"), "org/repo:Q8_0")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("replcas: 2", "3: replcas: unknown key; did you mean replicas?"),
        ("maxContext: 2", "3: maxContext: unknown key; did you mean max_context?"),
        ("kv-memory: 1Gi", "3: kv-memory: unknown key; did you mean memory under kv?"),
        ("kv:\n  stages: 2", "4: kv.stages: unknown key; did you mean stages at the top level?"),
        ("kv: {zzz: 1}", "3: kv.zzz: unknown key; the keys here are tier, memory, window, policies"),
        ("placement: [{nod: a}]", "3: placement[0].nod: unknown key; did you mean node?"),
        ("kv:\n  tier: exact\n  tier: strict", "5: kv.tier: is also given on line 4; keep one"),
        ("stages: yes", "3: stages: must be a whole number, not 'yes'"),
        ("stages: 1.5", "3: stages: must be a whole number, not '1.5'"),
        ("replicas: 0", "3: replicas: must be greater than or equal to 1, not '0'"),
        ("replicas: {min: 3, max: 2}", "3: replicas: min (3) is above max (2); swap them"),
        ("weights: q4", "3: weights: must be 'stored', 'q8_0' or 'q4_0', not 'q4'; did you mean q4_0?"),
        ("kv: {memory: lots}", "3: kv.memory: 'lots' is not a size; write one such as 512MiB or 1.5GB"),
        ("strategy: [a]", "3: strategy: must be a mapping of `key: value` lines, not a list"),
        (
            "strategy:\n  steps:\n  - traffic: 5\n    hold: soon",
            "6: strategy.steps[0].hold: 'soon' is not a duration; write one such as 30s, 5m or 1h30m",
        ),
        (
            "strategy: {gates: {max_loss_ratio: nan}}",
            "3: strategy.gates.max_loss_ratio: must be a finite number, not 'nan'",
        ),
        (
            "kv:\n  policies:\n  - candidates: [M2/sketch/4]",
            "5: kv.policies[0].candidates[0]: M2/sketch/4 is for keys only; give this rule `kind: keys`",
        ),
        ("stages: 3\nplacement: [{}, {}]", "4: placement: has 2 entries for 3 stages; give one for each"),
        (
            "placement: [{layers: [0, 4]}, {layers: [5, 9]}]",
            "3: placement: stage 1 starts at layer 5; start it at 4",
        ),
        ("---\n" + LEAST, "4: name: 'chat' is used twice; rename one"),
        (
            "tokenizer: !!python/object/apply:os.getcwd []",
            "3: tokenizer: the tag !!python/object/apply:os.getcwd is not allowed; remove it",
        ),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(lines, message):
    assert refusal(LEAST + lines) == f"chat.yaml:{message}"


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param("# only a comment", "holds no rollout", id="empty"),
        pytest.param("name: chat", "model: is required", id="no model"),
        pytest.param("kv:\n\ttier: exact", "indent with spaces", id="tabs"),
        pytest.param("name: café".encode("cp1252"), "save the file as UTF-8", id="not UTF-8"),
        pytest.param(LEAST + "#" * MAX_BYTES, "over the limit", id="large"),
        pytest.param(ALIAS_BOMB, "too many values", id="alias bomb"),
        pytest.param("a: &a {<<: *a}", "too many values", id="alias loop"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_that_is_no_rollout_is_refused(data, cause):
    assert cause in refusal(data)


@given(
    st.integers(0, len(FULL)), st.integers(0, 12), st.text("[]{}:,&*!|>'\"\\%#-?<. \n\t\0019aé", max_size=6)
)
def test_any_edit_gives_a_rollout_or_a_message(start, removed, inserted):
    with contextlib.suppress(SetupError):
        rollout = load(FULL[:start] + inserted + FULL[start + removed :])
        assert Rollout.model_validate_json(rollout.model_dump_json()) == rollout


def test_a_clusters_refusal_is_traced_to_its_document():
    data = f"{LEAST}---\nname: draft\nmodel: org/small\nstages: 9".encode()
    assert locate_in_file("f", data, "stages: too many (in draft)") == "f:6: stages: too many (in draft)"
    assert locate_in_file("f", data, "stages: too many") == "f: stages: too many"
    assert (
        locate_in_file("f", data, "model: revision 2 was rolled back") == "model: revision 2 was rolled back"
    )


def test_options_make_the_same_rollout_as_a_file():
    made = rollout_from_options("org/model", "chat", stages="2", threads=None, kv={"memory": "1Gi"})
    assert made == load(LEAST + "stages: 2\nkv: {memory: 1Gi}")
    with pytest.raises(SetupError, match=r"^--kv-memory: 'x' is not a size"):
        rollout_from_options("org/model", kv={"memory": "x"})


def test_the_default_name_is_the_id_or_the_last_part_of_the_path():
    assert [rollout_from_options(model).name for model in ("org/model", "./a/b.gguf")] == [
        "org/model",
        "b.gguf",
    ]


def test_a_policy_file_may_have_the_kv_line_or_not():
    text = (CONFIG / "examples/kv-policy.yaml").read_text()
    kv = load_kv("policy.yaml", text.encode())
    assert kv == load_kv("policy.yaml", yaml.dump({"kv": yaml.safe_load(text)}).encode())
    assert str(kv.settings().resolve(30)[1][0].candidates[0]) == "M0/affine/8"


def test_the_committed_schema_is_current():
    assert json.loads((CONFIG / "rollout.schema.json").read_text()) == json.loads(rollout_schema()), (
        "run `make schema`"
    )


@pytest.mark.parametrize("text", [FULL, *(path.read_text() for path in EXAMPLES)], ids=lambda _: "")
def test_the_loader_and_the_schema_accept_the_examples(text):
    documents = list(yaml.safe_load_all(text))
    assert len(load_rollouts("example.yaml", text.encode())) == len(documents)
    for document in documents:
        jsonschema.validate(document, json.loads(rollout_schema()))


@pytest.mark.parametrize("lines", ["replcas: 2", "kv: lossy", "replicas: {min: 1}", "stages: 0"])
def test_the_schema_flags_mistakes(lines):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(LEAST + lines), json.loads(rollout_schema()))
