"""GGUF models, in one file or several."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from shardline.workers.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture, layer_tensor
from shardline.workers.checkpoints.files import Folder
from shardline.workers.checkpoints.gguf_header import Header, read_header
from shardline.workers.checkpoints.locate import GGUF_PART
from shardline.workers.checkpoints.tensors import Contents, Tensor, as_tensors_say, assemble, by_name
from shardline.workers.families import EXPERTS_REFUSAL, find_family, read_architecture
from shardline.workers.fields import Fields

_OUTER_NAMES = {"token_embd.weight": EMBEDDING, "output_norm.weight": FINAL_NORM, "output.weight": HEAD}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_REMARKS = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "attention.layer_norm_epsilon")


def standard_name(name: str) -> str:
    """The Hugging Face name for a GGUF one. Other names stay as they are."""
    if (found := re.fullmatch(r"blk\.([0-9]{1,6})\.(\w+)\.(weight|bias)", name)) and found[2] in _LAYER_NAMES:
        return layer_tensor(int(found[1]), f"{_LAYER_NAMES[found[2]]}.{found[3]}")
    return _OUTER_NAMES.get(name, name)


def part_names(name: str) -> list[str]:
    """Every file of the model that this file belongs to, in order."""
    if not (part := GGUF_PART.search(name)):
        return [name]
    return [GGUF_PART.sub(f"-{index + 1:05}-of-{part[2]}", name) for index in range(max(int(part[2]), 1))]


def read_gguf(folder: Folder, name: str) -> Contents:
    headers = _read_parts(folder, name)
    metadata = headers[0].metadata
    if (kind := metadata.text("general.type", "model")) != "model":
        raise metadata.refuse(f"this file is not a model: its type is {kind!r}")
    family_name = metadata.text("general.architecture")
    family = find_family(metadata, family_name)
    prefix = f"{family_name}."
    keys = {
        key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)
    }
    own = Fields(
        metadata.origin, {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in keys.items()}
    )
    if own.get("expert_count"):
        raise own.refuse(EXPERTS_REFUSAL)
    tensors = by_name((standard_name(t.name), t) for header in headers for t in header.tensors())
    if EMBEDDING not in tensors:
        raise metadata.refuse("tensor 'token_embd.weight' is missing")
    architecture = _architecture(own, family_name, vocabulary=tensors[EMBEDDING].shape[0])
    if divisors := tensors.pop("rope_freqs.weight", None):
        architecture = _slowed(architecture, divisors)
    return assemble(
        metadata.origin, as_tensors_say(architecture, tensors), tensors, family.gguf_adjacent_pairs
    )


def _read_parts(folder: Folder, name: str) -> list[Header]:
    headers = [read_header(folder.open(part)) for part in part_names(name)]
    for index, header in enumerate(headers):
        number, count = (
            header.metadata.typed(key, (int,), "a number", 0) for key in ("split.no", "split.count")
        )
        if count and (number, count) != (index, len(headers)):
            raise header.file.refuse(
                f"this is part {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, beside the other parts"
            )
    return headers


def _architecture(own: Fields, family: str, vocabulary: int) -> Architecture:
    """`own` is the metadata under the architecture's name. A key that is not understood is refused."""
    for key in ("block_count", "embedding_length", "feed_forward_length", "attention.head_count"):
        own.count(key)
    config: dict[str, Any] = {ours: own.get(key) for key, ours in _CONFIG_KEYS.items()}
    config |= {"model_type": family, "vocab_size": vocabulary, "sliding_window": None}
    scaling = {ours: own.get(key) for key, ours in _SCALING_KEYS.items() if own.get(key)}
    if scaling.setdefault("rope_type", "linear") != "none" and "factor" in scaling:
        config["rope_scaling"] = scaling
    architecture = read_architecture(Fields(own.origin, config))

    size = architecture.heads.size
    neutral = {"attention.value_length": size, "rope.dimension_count": size, "attention.causal": True}
    neutral |= {"expert_count": 0, "expert_used_count": 0, "pooling_type": 0, "rope.scaling.attn_factor": 1}
    neutral |= {"attention.sliding_window": 0, "rope.scaling.yarn_truncate": True}
    read = {*_CONFIG_KEYS, *_SCALING_KEYS, *_REMARKS}
    if family == "llama" and own.get("attention.sliding_window"):  # Mistral's files name this architecture
        windows = (own.count("attention.sliding_window"),) * architecture.layer_count
        architecture = replace(architecture, windows=windows)
        read.add("attention.sliding_window")
    for key, value in own.values.items():
        if key not in read and value != neutral.get(key):
            raise own.unsupported(key)
    return architecture


def _slowed(architecture: Architecture, divisors: Tensor) -> Architecture:
    """Llama 3's rope scaling comes as a divisor for each frequency."""
    heads = architecture.heads
    if divisors.shape != heads.frequencies.shape or (values := divisors.vector()).min() < 1e-6:
        raise divisors.refuse(f"must hold {heads.size // 2} positive numbers")
    return replace(architecture, heads=replace(heads, frequencies=heads.frequencies / values))
