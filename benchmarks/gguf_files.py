"""SmolLM2 as GGUF files made by llama.cpp's own quantizer, kept in the user's cache folder.

python benchmarks/gguf_files.py HuggingFaceTB/SmolLM2-135M-Instruct Q4_K_M
"""

import ctypes
import json
import os
import sys
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open

TYPES = ("F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardline" / "gguf"
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def silence_llama_cpp() -> None:
    llama_cpp.llama_log_set(_SILENCE, None)


def gguf_file(model_id: str, type: str) -> Path:
    """One of the SmolLM2 models in one of llama.cpp's file types, made on first use."""
    path = CACHE / f"{model_id.replace('/', '--')}-{type}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        try:
            if type == "F16":
                _convert(model_id, partial)
            else:
                _quantize(gguf_file(model_id, "F16"), partial, type)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def _quantize(source: Path, target: Path, type: str) -> None:
    silence_llama_cpp()
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.pointer(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {type}")


def _convert(model_id: str, target: Path) -> None:
    folder = Path(snapshot_download(model_id, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    for key, name in _SIZES.items():
        writer.add_uint32(f"llama.{key}", config[name])
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    _add_tokenizer(writer, folder)

    half = config["hidden_size"] // config["num_attention_heads"] // 2
    adjacent_pairs = np.arange(2 * half).reshape(2, half).T.ravel()
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "numpy") as stored:
        for name in stored.offset_keys():
            tensor = stored.get_tensor(name).view(ml_dtypes.bfloat16)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensor = np.vstack(
                    [head[adjacent_pairs] for head in np.split(tensor, len(tensor) // half // 2)]
                )
            kind = np.float16 if tensor.ndim == 2 else np.float32
            writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", tensor.astype(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = {index: token for token, index in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(range(len(tokens)), gguf.TokenType.NORMAL)
    kinds |= {added["id"]: gguf.TokenType.CONTROL for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens[index] for index in kinds])
    writer.add_token_types(list(kinds.values()))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


if __name__ == "__main__":
    print(gguf_file(*sys.argv[1:]))
