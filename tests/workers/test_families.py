import numpy as np
import pytest
from model_cases import EXPECTED, FAMILY_CASES, LLAMA3, ORIGINAL, POSITIONS, TOKENS, YARN
from model_files import logits_of, write_gguf
from tiny_models import CONFIG, random_tensors, write_model

from shardline.config.errors import SetupError
from shardline.workers.families import read_architecture
from shardline.workers.fields import Fields

TOLERANCE = 0.03  # the cache is float16; logits have a spread of about 3


def error(model, case):
    return np.abs(logits_of(model, TOKENS)[POSITIONS] - np.load(EXPECTED / "families.npz")[case]).max()


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_logits_match_transformers(tmp_path, case):
    assert error(write_model(tmp_path, **FAMILY_CASES[case]), case) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "without"),
    [
        ("llama-linear", "rope_scaling"),
        ("llama3", "rope_scaling"),
        ("qwen3-yarn", "rope_scaling"),
        ("mistral-window", "sliding_window"),
        ("qwen2-upper-window", "use_sliding_window"),
    ],
)
def test_the_cases_are_long_enough_for_their_features_to_matter(tmp_path, case, without):
    assert error(write_model(tmp_path, **FAMILY_CASES[case] | {without: None}), case) > 10 * TOLERANCE


def llama3_divisors(config):
    wavelengths = (
        2 * np.pi * config["rope_theta"] ** np.linspace(0, 1, config["head_dim"] // 2, endpoint=False)
    )
    kept = np.interp(LLAMA3[ORIGINAL] / wavelengths, [1, 4], [0, 1])
    return (1 / (kept + (1 - kept) / LLAMA3["factor"])).astype(np.float32)


GGUF_KEYS = {
    "llama2": {"attention.key_length": None, "attention.value_length": None, "attention.head_count_kv": None},
    "llama-linear": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
    "llama-biased": {},
    "llama3": {},
    "mistral": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0},
    "mistral-window": {"attention.sliding_window": 40},
    "qwen2": {},
    "qwen3": {},
    "qwen3-yarn": {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 128,
    },
}


def family_as_gguf(path, case):
    config = CONFIG | FAMILY_CASES[case]
    extra = {"rope_freqs.weight": llama3_divisors(config)} if case == "llama3" else {}
    return write_gguf(path, config, random_tensors(config), GGUF_KEYS[case], extra)


@pytest.mark.parametrize("case", GGUF_KEYS)
def test_logits_from_gguf_match_transformers(tmp_path, case):
    assert error(family_as_gguf(tmp_path / "model.gguf", case), case) < TOLERANCE


def architecture(**changes):
    return read_architecture(Fields("config.json", CONFIG | changes))


def test_yarn_extends_the_context():
    assert architecture(rope_scaling=YARN, max_position_embeddings=160).max_context == 512


def test_attn_factor_multiplies_the_gain_of_yarn():
    scaling = YARN | {"factor": 4.0, "attn_factor": 1 / (1 + 0.1 * np.log(4).item())}
    assert architecture(rope_scaling=scaling).heads.rotary_gain == pytest.approx(1)


def test_mistral_has_its_usual_window_unless_the_config_lifts_it():
    assert architecture(model_type="mistral").windows == (4096,) * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' architecture is not supported; llama, mistral"),
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "mixture-of-experts"),
        ({"model_type": "qwen3_moe"}, "mixture-of-experts"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' rope scaling"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a model that generates text"),
        ({"head_dim": 80}, "head size is 80"),
        ({"intermediate_size": 100}, "intermediate_size is 100; only multiples of 32"),
        ({"num_attention_heads": 3, "num_key_value_heads": 2}, "cannot share"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to"),
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, message):
    with pytest.raises(SetupError, match=f"^config.json: .*{message}"):
        architecture(**changes)
