"""The tiny models as GGUF, APR and flat files, and a way to run any model on one stage.

GGUF is written by the `gguf` package. APR and flat files are written from their formats' descriptions.
"""

import json
import struct
import zlib

import gguf
import numpy as np
from tiny_models import CHAT_TEMPLATE, CONTROL_TOKENS, DTYPES, MERGES, token_list

KINDS = gguf.GGMLQuantizationType
APR_TYPES = {"F32": 0, "F16": 1, "BF16": 30, "Q4_K": 12, "Q6_K": 14, "APR_Q4": 128, "APR_Q8": 129}


def interleaved(tensors, head_size):
    """With each head's rotary pairs made adjacent."""
    return {
        name: t.reshape(-1, 2, head_size // 2, *t.shape[1:]).swapaxes(1, 2).reshape(t.shape)
        if "self_attn.q_" in name or "self_attn.k_" in name
        else t
        for name, t in tensors.items()
    }


def tokenizer_keys():
    tokens = token_list()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in CONTROL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in MERGES],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_raw_gguf(path, architecture, keys, tensors=None, **options):
    """A tensor is a float array, or a pair of its bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_names(tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 16)
    return {names.get_name(name, try_suffixes=(".weight", ".bias")): t for name, t in tensors.items()}


def write_gguf(path, config, tensors, keys=None, extra=None, **options):
    """`keys` add to the architecture's metadata, and `extra` to its tensors."""
    family = config["model_type"].replace("mistral", "llama")
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config["rope_theta"],
    }
    metadata = {f"{family}.{key}": value for key, value in (own | (keys or {})).items()} | tokenizer_keys()
    stored = gguf_names(interleaved(tensors, config["head_dim"]) if family == "llama" else tensors)
    return write_raw_gguf(path, family, metadata, stored | (extra or {}), **options)


def apr_encode(tensor, kind):
    """The tensor's bytes, and the values that they stand for."""
    if kind == "APR_Q8":
        scale = np.float32(np.abs(tensor).max() / 127)
        codes = np.rint(tensor / scale).astype(np.int8)
        return scale.tobytes() + codes.tobytes(), codes * scale
    if kind == "APR_Q4":
        blocks = tensor.reshape(-1, 32)
        scales = (np.abs(blocks).max(axis=1, keepdims=True) / 7).astype(np.float16)
        codes = (np.rint(blocks / scales) + 8).astype(np.uint8)
        data = np.hstack([scales.view(np.uint8), codes[:, 0::2] | codes[:, 1::2] << 4])
        return data.tobytes(), ((codes.astype(np.float32) - 8) * scales).reshape(tensor.shape)
    stored = tensor.astype(DTYPES[kind])
    return stored.tobytes(), stored.astype(np.float32)


def seal_apr(data):
    """With the header's checksum made right."""
    return data[:40] + struct.pack("<I", zlib.crc32(data[:40] + data[44:64])) + data[44:]


def write_apr(path, config, tensors, kind="F32", flags=0, checksum=True, **metadata):
    """A tensor is a float array, or a triple of its type, shape and bytes."""
    metadata = {
        "architecture": config["model_type"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        **{key: config[key] for key in ("hidden_size", "head_dim", "vocab_size", "intermediate_size")},
        **{key: config[key] for key in ("max_position_embeddings", "rope_theta", "rms_norm_eps")},
        "rope_type": 2,
        "chat_template": CHAT_TEMPLATE,
        "tokenizer.vocabulary": token_list(),
        "tokenizer.merges": [" ".join(pair) for pair in MERGES],
    } | metadata
    index, data = b"", bytearray()
    for name, t in sorted(tensors.items()):
        own_kind, shape, raw = t if isinstance(t, tuple) else (kind, t.shape, apr_encode(t, kind)[0])
        layout = f"<H{len(name)}sBB{len(shape) + 2}Q"
        number = APR_TYPES.get(own_kind, own_kind)
        index += struct.pack(
            layout, len(name), name.encode(), number, len(shape), *shape, len(data), len(raw)
        )
        data += raw + bytes(-len(raw) % 64)
    text = json.dumps(metadata).encode()
    index += bytes(-(len(text) + len(index)) % 64)
    places = (64, len(text), 64 + len(text), 64 + len(text) + len(index))
    header = struct.pack("<4sBBHIQIQQ24x", b"APR\0", 2, 0, flags, len(tensors), *places)
    body = seal_apr(header) + text + index + data
    path.write_bytes(body + struct.pack("<I", zlib.crc32(body)) * checksum)
    return path


def write_flat(path, config, tensors):
    keys = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size"]
    keys += ["intermediate_size", "vocab_size", "max_position_embeddings", "rope_theta"]
    parts = ["input_layernorm", *(f"self_attn.{name}_proj" for name in "qkvo"), "post_attention_layernorm"]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    layers = (f"model.layers.{i}.{part}" for i in range(config["num_hidden_layers"]) for part in parts)
    tensors = interleaved(tensors, config["hidden_size"] // config["num_attention_heads"])
    with path.open("wb") as file:
        file.write(struct.pack("<7if", *(config[key] for key in keys)))
        for name in ("model.embed_tokens", *layers, "model.norm", "lm_head"):
            file.write(tensors.get(f"{name}.weight", tensors["model.embed_tokens.weight"]).tobytes())
    return path


def logits_of(model, tokens, device="reference", weights="stored"):
    """The logits after every token, with an exact cache."""
    # Imported here, so that the script that makes expected values runs where Shardline is not installed.
    from shardline.config.engine import ModelSource
    from shardline.config.kv import KvSettings
    from shardline.workers.checkpoints import open_checkpoint
    from shardline.workers.evaluate import stream_logits
    from shardline.workers.stage import Stage, StageSpec

    source = ModelSource(str(model))
    layers = (0, open_checkpoint(source).architecture.layer_count)
    kv = KvSettings("exact", memory=64 << 20)
    stage = Stage.load(StageSpec(source, layers, device, 2, weights, kv, len(tokens)))
    try:
        return np.concatenate(list(stream_logits(stage, tokens)))
    finally:
        stage.close()
