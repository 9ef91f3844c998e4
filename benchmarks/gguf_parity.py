"""Token ids and perplexity against llama.cpp on the same GGUF files. Exits 1 if any file differs.

python benchmarks/gguf_parity.py              # SmolLM2-135M in every type, and 1.7B as Q4_K_M
python benchmarks/gguf_parity.py FILE.gguf    # or these files
"""

import argparse
import json
import os
import sys
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from gguf_files import TYPES, gguf_file, silence_llama_cpp
from llama_cpp import Llama

from shardline.config.engine import ModelSource
from shardline.config.kv import KvSettings
from shardline.kernels.batch import Floats
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.evaluate import log_softmax, stream_logits
from shardline.workers.footprint import Footprint
from shardline.workers.stage import Stage, StageSpec
from shardline.workers.tokenizer import load_tokenizer

MOST_DIFFERENCE = 0.01
PROSE = topics["execmodel"]  # from the Python language reference
CODE = Path(json.decoder.__file__).read_text()
LANGUAGES = (
    "Zwölf große Häuser kosten 1.234.567 €. Où êtes-vous allés ? ¿Qué año fue? Κοιμάται η γάτα.\r\n"
    "Поезд уходит через двадцать минут. القطار يغادر بعد عشرين دقيقة. ट्रेन बीस मिनट में जाएगी।\n\n"
    "火车二十分钟后出发。電車は二十分後に出ます。기차는 곧 출발합니다.\t🚆👩‍💻  <|im_end|>"
)


def perplexity(logits: Floats, tokens: list[int]) -> float:
    """Of every token but the first."""
    return float(np.exp(-log_softmax(logits[:-1])[np.arange(len(tokens) - 1), tokens[1:]].mean()))


def shardline_logits(source: ModelSource, tokens: list[int], threads: int) -> Floats:
    checkpoint = open_checkpoint(source)
    layers = (0, checkpoint.architecture.layer_count)
    memory = Footprint.of(checkpoint, "stored", KvSettings("exact")).kv_bytes(layers, len(tokens), aged=False)
    spec = StageSpec(source, layers, "cpu", threads, "stored", KvSettings("exact", memory), len(tokens))
    with closing(Stage.load(spec)) as stage:
        return np.concatenate(list(stream_logits(stage, tokens)))


def compare(path: Path, count: int, threads: int) -> bool:
    source = ModelSource(str(path))
    text = load_tokenizer(source)
    tokens = text.encode(PROSE)[:count]
    options = {"n_ctx": len(tokens), "n_threads": threads, "n_threads_batch": threads, "logits_all": True}
    with closing(Llama(str(path), verbose=False, **options)) as peer:
        same = all(
            text.encode(t) == peer.tokenize(t.encode(), special=True) for t in (PROSE, CODE, LANGUAGES)
        )
        peer.eval(tokens)
        theirs = perplexity(peer.scores[: len(tokens)], tokens)
    ours = perplexity(shardline_logits(source, tokens, threads), tokens)
    difference = ours / theirs - 1
    print(
        f"| {path.stem} | {'same' if same else 'DIFFERENT'} | {ours:.3f} | {theirs:.3f} | {difference:+.2%} |"
    )
    return same and abs(difference) < MOST_DIFFERENCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--tokens", type=int, default=1024, help="how many to score")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    silence_llama_cpp()
    usual = [*(("135M", kind) for kind in TYPES), ("1.7B", "Q4_K_M")]
    files = options.files or [
        gguf_file(f"HuggingFaceTB/SmolLM2-{size}-Instruct", kind) for size, kind in usual
    ]
    print("| File | Token ids | Perplexity | llama.cpp's | Difference |\n|---|---|---|---|---|")
    verdicts = [compare(path, options.tokens, options.threads) for path in files]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
