"""KV tiers on a real model. `benchmarks/kv_tiers.py` measures them at full length."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tiny_models import write_model

from shardline.config.engine import EngineSettings, ModelSource
from shardline.config.errors import SetupError
from shardline.config.kv import KvSettings, PolicyRule
from shardline.workers.evaluate import evaluate

TEXT = topics["specialnames"]


def score(model, kv, context=768, text=TEXT):
    return evaluate(EngineSettings(ModelSource(str(model)), kv=kv), text, context, lambda _: None, "cpu", 2)


@pytest.fixture(scope="module")
def balanced(smollm):
    return score(smollm, KvSettings())


def test_balanced_is_close_to_exact_in_a_quarter_of_the_bits(balanced):
    assert 0 < balanced.kl <= 0.003 and balanced.top1 > 0.95
    assert 2.5 < balanced.aged_bits_per_value <= 4.5 < balanced.bits_per_value < 16
    assert balanced.perplexity == pytest.approx(balanced.exact_perplexity, rel=0.01)
    assert len(balanced.layers) == 60
    assert {sum(layer.modes.values()) for layer in balanced.layers} == {9 * 3}  # aged pages, KV heads


def test_outlier_key_channels_cost_neither_accuracy_nor_bits(smollm, balanced, tmp_path):
    folder = Path(hf_hub_download(smollm, "config.json")).parent
    for file in folder.glob("*.json"):
        shutil.copy(file, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith(("k_proj.weight", "q_proj.weight")):
            pairs = weight.reshape(-1, 32, weight.shape[1])
            pairs[:, [3, 17, 30]] *= ml_dtypes.bfloat16(64 if "k_proj" in name else 1 / 64)
    save_file(tensors, tmp_path / "model.safetensors")
    found = score(tmp_path, KvSettings())
    assert found.exact_perplexity == pytest.approx(balanced.exact_perplexity, rel=0.002)
    assert found.kl <= 0.003
    assert found.aged_bits_per_value == pytest.approx(balanced.aged_bits_per_value, abs=0.05)


def test_exact_never_re_encodes(tmp_path):
    found = score(write_model(tmp_path), KvSettings("exact"))
    assert (found.kl, found.top1) == (0, 1)
    assert {mode for layer in found.layers for mode in layer.modes} == {"M3/float16"}


def test_explicit_policies_reach_their_layers(tmp_path):
    rules = (
        PolicyRule(("M4/project/4",), layers=(0, 1), kind="keys"),
        PolicyRule(("M1/lut/3",), layers=(0, 2), kind="values"),
        PolicyRule(("M3/int8",), layers=(2, 3), recent="M3/float32"),
    )
    found = score(write_model(tmp_path), KvSettings("exact", policies=rules))
    modes = [mode for layer in found.layers for mode in layer.modes]
    assert modes == ["M4/project/4", "M1/lut/3", "M3/float16", "M1/lut/3", "M3/int8", "M3/int8"]
    assert 0 < found.kl < 10


@pytest.mark.parametrize(
    ("context", "text", "message"), [(10**6, "a" * 99, "--context"), (512, "a", "--text")]
)
def test_what_cannot_be_scored_is_refused(tmp_path, context, text, message):
    with pytest.raises(SetupError, match=message):
        score(write_model(tmp_path), KvSettings(), context, text)


def test_a_tokenizer_larger_than_the_model_is_refused(smollm, tmp_path):
    settings = EngineSettings(ModelSource(str(write_model(tmp_path)), tokenizer=smollm))
    with pytest.raises(SetupError, match="tokenizer"):
        evaluate(settings, TEXT, 256, lambda _: None, "cpu", 1)
