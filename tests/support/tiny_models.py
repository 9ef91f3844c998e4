"""Small random-weight checkpoints, with a working byte-level tokenizer and a ChatML template.

    folder = write_model(tmp_path / "model", num_hidden_layers=4, seed=1)

Keywords override config.json. Ids 0 to 2 are <|endoftext|>, <|im_start|> and <|im_end|> (the end token), and
byte b is id 3 + b. Replies are noise that depends on the whole prompt; they may hold any token.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("l", "l"), ("ll", "o")]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 267,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def token_list():
    hidden = iter(range(256, 512))
    alphabet = [chr(b) if 32 < b < 127 or (b > 160 and b != 173) else chr(next(hidden)) for b in range(256)]
    return CONTROL_TOKENS + alphabet + [left + right for left, right in MERGES]


def tensor_shapes(config):
    hidden, mlp, heads = (config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    size = config.get("head_dim") or hidden // heads
    queries, kv = heads * size, config["num_key_value_heads"] * size
    attention = {"q": (queries, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, queries)}
    biased = "qkv" if config["model_type"] == "qwen2" else "qkvo" * config.get("attention_bias", False)
    layer = {
        "input_layernorm.weight": (hidden,),
        **{f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()},
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
        **{f"self_attn.{name}_proj.bias": attention[name][:1] for name in biased},
        **{f"self_attn.{name}_norm.weight": (size,) for name in "qk" * (config["model_type"] == "qwen3")},
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def random_tensors(config, seed=0):
    """Float32 tensors by Hugging Face name. RandomState's stream is the same in every NumPy version."""
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
        if len(shape) == 2:
            sharpness = 3 if "lm_head" in name or "embed" in name else 1.5 if "self_attn" in name else 1
            noise *= sharpness / np.sqrt(shape[1])
        else:
            noise = 0.2 * noise + ("norm" in name)
        tensors[name] = noise.astype(np.float32)
    return tensors


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {token: index for index, token in enumerate(token_list())}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": token, **flags} for i, token in enumerate(CONTROL_TOKENS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [" ".join(pair) for pair in MERGES]},
    }
    settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": chat_template}
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(
    folder, *, seed=0, dtype="F32", shards=1, chat_template=CHAT_TEMPLATE, tensors=None, **config
):
    """Write a safetensors checkpoint, and return its folder as a Path."""
    folder, config = Path(folder), CONFIG | config
    if config["rope_theta"] is None:
        del config["rope_theta"]
    write_tokenizer(folder, chat_template)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: t.astype(DTYPES[dtype]) for name, t in (tensors or random_tensors(config, seed)).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder
    files = {
        name: f"model-{position * shards // len(tensors) + 1:05}-of-{shards:05}.safetensors"
        for position, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
