"""The models and texts whose results other programs recorded in tests/workers/expected/."""

from collections import Counter
from pathlib import Path

import numpy as np
from model_files import write_raw_gguf
from tiny_models import CONFIG, token_list

EXPECTED = Path(__file__).parents[1] / "workers" / "expected"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TOKENS = np.random.RandomState(0).randint(CONFIG["vocab_size"], size=300).tolist()
POSITIONS = [0, 1, 39, 40, 64, 150, 298, 299]  # of the logits that are recorded
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
FAMILY_CASES = {
    "llama2": {"num_key_value_heads": 2, "head_dim": 32},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-biased": {"attention_bias": True, "num_attention_heads": 4},
    "llama3": {"rope_scaling": LLAMA3, "rope_theta": 5e5, "head_dim": 128, "tie_word_embeddings": True},
    "llama3-current-spelling": {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "rope_theta": None},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "mistral-window": {"model_type": "mistral", "sliding_window": 40},
    "qwen2": {"model_type": "qwen2", "num_attention_heads": 7, "sliding_window": 40, "max_window_layers": 0},
    "qwen2-upper-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 2,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 6, "num_key_value_heads": 2},
    "qwen3-yarn": {"model_type": "qwen3", "rope_scaling": YARN, "max_position_embeddings": 512},
    "qwen3-current-spelling": {
        "model_type": "qwen3",
        "rope_theta": None,
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "truncate": False, "beta_fast": 8, "attention_factor": 1.3},
        "use_sliding_window": True,
        "sliding_window": 70,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}

TEXTS = [
    "Hello, world! It's 2026; we'LL pay $1234567.89 (or ½) for McDonald's iPhone.",
    "Größe, naïve façade, ¿cómo está? Привет, мир! مرحبا بالعالم हिन्दी भाषा",
    "日本語のテキスト、中文文本。한국어 문장 👩‍💻🙂",
    'def f(x):\r\n\tif x >= 100:\n        return {"a/b": [1,  22,   333]}  # ok...\n\n\n}/\n',
    "  leading, and" + " " * 21 + "trailing   ",
    "one<|im_end|>two <|im_end|> <think>three",
]
WORD_PATTERNS = ["gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "deepseek-coder"]


def write_vocabulary(path, kind):
    """A GGUF tokenizer whose tokens cross word boundaries, so that any wrong cut or merge order shows."""
    added = ["<unk>", "<s>", "</s>", "<|im_end|>", "<think>"]
    text, alphabet = "".join(TEXTS[:-1]), token_list()[3:259]
    if kind == "sentencepiece":
        text, singles = text.replace(" ", "▁"), [f"<0x{byte:02X}>" for byte in range(256)]
        text = "".join(
            character for character in text if ord(character) < 0x3000 and character not in "\r\n\t"
        )
    else:
        text, singles = "".join(alphabet[byte] for byte in text.encode()), alphabet
    counts = Counter(text[i : i + size] for size in range(1, 6) for i in range(len(text)))
    pieces = [piece for piece, _ in counts.most_common() if piece not in singles]
    keys = {
        "tokens": added + singles + pieces,
        "token_type": [2, 3, 3, 3, 4] + [6 if kind == "sentencepiece" else 1] * 256 + [1] * len(pieces),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    if kind == "sentencepiece":
        scores = [-1e9 if set(token) == {"▁"} else -float(i) for i, token in enumerate(keys["tokens"])]
        keys |= {"model": "llama", "scores": scores}
    else:
        merges = [f"{piece[:cut]} {piece[cut:]}" for piece in pieces for cut in range(1, min(len(piece), 3))]
        keys |= {"model": "gpt2", "pre": kind, "merges": merges}
    return write_raw_gguf(path, "llama", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
