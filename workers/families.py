"""Model families, each a small mapping from its config.json onto the one decoder.

Readers of other formats restate their metadata as such a config, so that it is checked in one place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.kernels.program import HEAD_MULTIPLE, MAX_HEAD_SIZE, Heads
from shardline.kernels.weights import COLUMN_MULTIPLE
from shardline.workers.architecture import Architecture
from shardline.workers.fields import Fields
from shardline.workers.rotary import read_rotary

MAX_LAYERS = 1024


def _no_layers(config: Fields, layer_count: int) -> range:
    return range(0)


def _every_layer(config: Fields, layer_count: int) -> range:
    return range(layer_count)


def _upper_layers(config: Fields, layer_count: int) -> range:
    first = config.typed("max_window_layers", (int,), "a whole number", 28)
    return range(first, layer_count) if config.flag("use_sliding_window") else range(0)


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any] = field(default_factory=dict)  # what transformers assumes of keys left out
    sliding: Callable[[Fields, int], range] = _no_layers  # which layers have the window, if there is one
    qkv_bias: bool = False
    qk_norm: bool = False
    gguf_adjacent_pairs: bool = False  # llama.cpp's converter interleaves the rotary pairs of q and k


_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096}
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, gguf_adjacent_pairs=True),
    "mistral": Family(
        {"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8},
        _every_layer,
        gguf_adjacent_pairs=True,
    ),
    "qwen2": Family(_QWEN, _upper_layers, qkv_bias=True),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _upper_layers, qk_norm=True),
}

EXPERTS_REFUSAL = "this is a mixture-of-experts model, and only dense models are supported"
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
# Keys that change a model's results in ways that the decoder lacks, with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    **dict.fromkeys(("mlp_bias", "rope_interleaved", "use_bidirectional_attention", "alibi"), (False,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("attention_multiplier", "attn_logit_softcapping", "final_logit_softcapping"), ()),
    **dict.fromkeys(("attention_chunk_size", "clip_qkv", "no_rope_layers", "llama_4_scaling"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "per_layer_config"), ({},)),
}


def find_family(config: Fields, name: str) -> Family:
    if "moe" in name or any(config.get(key) for key in _EXPERT_KEYS):
        raise config.refuse(EXPERTS_REFUSAL)
    if name not in FAMILIES:
        raise config.refuse(f"the {name[:60]!r} architecture is not supported; {', '.join(FAMILIES)} are")
    return FAMILIES[name]


def read_architecture(config: Fields) -> Architecture:
    name = config.text("model_type")
    family = find_family(config, name)
    _refuse_features(config)
    config = Fields(config.origin, family.defaults | dict(config.values))
    hidden, mlp = (_multiple(config, key, COLUMN_MULTIPLE) for key in ("hidden_size", "intermediate_size"))
    queries = config.count("num_attention_heads")
    kv = config.count("num_key_value_heads", queries)
    if queries % kv:
        raise config.refuse(f"{queries} attention heads cannot share {kv} key-value heads evenly")
    size = config.count("head_dim", max(hidden // queries, 1))
    if size % HEAD_MULTIPLE or size > MAX_HEAD_SIZE:
        raise config.refuse(
            f"the head size is {size}; multiples of {HEAD_MULTIPLE} up to {MAX_HEAD_SIZE} are supported"
        )
    rotary = read_rotary(config, size, config.count("max_position_embeddings", 2048))
    biased = config.flag("attention_bias") and not family.qkv_bias
    return Architecture(
        family=name,
        hidden=hidden,
        mlp=mlp,
        vocabulary=config.count("vocab_size"),
        max_context=rotary.max_context,
        heads=Heads(queries, kv, size, rotary.frequencies.astype(np.float32), rotary.gain),
        epsilon=config.positive("rms_norm_eps", 1e-6),
        windows=_windows(config, family),
        tied=config.flag("tie_word_embeddings"),
        qkv_bias=biased or family.qkv_bias,
        output_bias=biased,
        qk_norm=family.qk_norm,
    )


def _refuse_features(config: Fields) -> None:
    for key, neutral in _NEUTRAL.items():
        if key in config and config.get(key) not in neutral:
            raise config.unsupported(key)
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            method = config.section(key).text("quant_method", "another library")
            raise config.refuse(
                f"weights quantized with {method} are not supported; use a GGUF file, "
                "or the original weights with --weights q8_0 or q4_0"
            )
    if "AutoModelForCausalLM" in config.section("auto_map"):
        raise config.refuse("auto_map says that the model needs its own code, which is never run")
    classes = config.items("architectures", str)
    if classes and not any(name.endswith("ForCausalLM") for name in classes):
        raise config.refuse(f"{classes[0]} is not a model that generates text")


def _multiple(config: Fields, key: str, multiple: int) -> int:
    if (value := config.count(key)) % multiple:
        raise config.refuse(f"{key} is {value}; only multiples of {multiple} are supported")
    return value


def _windows(config: Fields, family: Family) -> tuple[int | None, ...]:
    layer_count = config.count("num_hidden_layers", most=MAX_LAYERS)
    sliding = family.sliding(config, layer_count)
    slides = [layer in sliding for layer in range(layer_count)]
    if kinds := config.items("layer_types", str):
        if len(kinds) != layer_count or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise config.unsupported("layer_types")
        slides = [kind == "sliding_attention" for kind in kinds]
    elif "sliding_window" not in config:
        return (None,) * layer_count
    return tuple(config.count("sliding_window") if slide else None for slide in slides)
