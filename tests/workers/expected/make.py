"""Record what other programs compute, for the tests to compare with.

python tests/workers/expected/make.py transformers    # needs torch, transformers, gguf and ml_dtypes
python tests/workers/expected/make.py llama.cpp       # needs llama-cpp-python, gguf and ml_dtypes
"""

import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))
import model_cases as cases
from tiny_models import write_model


def record_transformers(scratch):
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    def run(model, tokens):
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        with torch.no_grad():
            return loaded(torch.tensor([tokens])).logits[0]

    families = {
        name: run(write_model(scratch / name, **config), cases.TOKENS)[cases.POSITIONS].numpy()
        for name, config in cases.FAMILY_CASES.items()
    }
    np.savez_compressed(cases.EXPECTED / "families.npz", **families)

    # AutoTokenizer would swap this model's pre-tokenizer for GPT-2's. This class keeps tokenizer.json's.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(cases.SMOLLM)
    tokens = tokenizer.encode(topics["execmodel"])[:1000]  # from the Python language reference
    best = run(cases.SMOLLM, tokens).log_softmax(-1).topk(16)
    np.savez_compressed(
        cases.EXPECTED / "smollm.npz",
        tokens=np.array(tokens, np.uint16),
        best_ids=best.indices.numpy().astype(np.uint16),
        best_logprobs=best.values.numpy(),
    )
    write_ids("transformers_ids.json", {"smollm": [tokenizer.encode(text) for text in cases.TEXTS]})


def record_llama_cpp(scratch):
    from llama_cpp import Llama

    found = {}
    for kind in [*cases.WORD_PATTERNS, "sentencepiece"]:
        model = Llama(
            str(cases.write_vocabulary(scratch / f"{kind}.gguf", kind)), vocab_only=True, verbose=False
        )
        found[kind] = [model.tokenize(text.encode(), special=True) for text in cases.TEXTS]
        found[f"{kind} as text"] = [model.tokenize(cases.TEXTS[-1].encode(), special=False)]
    write_ids("llama_cpp_ids.json", found)


def write_ids(name, found):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(ids)}" for key, ids in found.items())
    (cases.EXPECTED / name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"transformers": record_transformers, "llama.cpp": record_llama_cpp}[sys.argv[1]](Path(folder))
