"""What the KV tiers cost in accuracy, on other text than they were tuned on.

python benchmarks/kv_tiers.py table      # `shardline eval` for each model, length, text and tier
python benchmarks/kv_tiers.py plot       # KL against bits, with llama.cpp's caches, to results/kv.png
python benchmarks/kv_tiers.py modes      # the modes that no tier uses
python benchmarks/kv_tiers.py outliers   # keys with huge channels, and with a huge bias
python benchmarks/kv_tiers.py passkey    # recall from ten depths of a 7,000-token prompt
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import peer
from gguf_files import gguf_file
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file, save_file
from served import SHARDLINE, served, smollm

from shardline.client import Client
from shardline.config.engine import EngineSettings, ModelSource
from shardline.config.kv import KvSettings, PolicyRule
from shardline.workers.evaluate import Evaluation, evaluate, log_softmax
from shardline.workers.tokenizer import load_tokenizer

TEXTS = {  # both come with Python
    "prose": "".join(topics[name] for name in ("execmodel", "objects", "types", "compound")),
    "code": Path(argparse.__file__).read_text(),
}
TIERS = "strict", "balanced", "aggressive"
THREADS = len(os.sched_getaffinity(0))


def score(model: object, kv: KvSettings) -> Evaluation:
    return evaluate(
        EngineSettings(ModelSource(str(model)), kv=kv), TEXTS["prose"], 2048, lambda _: None, "cpu", THREADS
    )


def cell(result: dict) -> str:
    return f"{result['kl']:.4f} at {result['aged_bits_per_value']:.2f}"


def table() -> None:
    print("| Model | Tokens | Text |", " | ".join(TIERS), "|\n" + "|---" * 6 + "|")
    for size, context in ("135M", 2048), ("360M", 2048), ("1.7B", 2048), ("135M", 8192), ("360M", 8192):
        for name, text in TEXTS.items():
            with tempfile.NamedTemporaryFile("w") as file:
                print(text, file=file, flush=True)
                command = [
                    SHARDLINE,
                    "eval",
                    smollm(size),
                    "--text",
                    file.name,
                    "--context",
                    str(context),
                    "--json",
                ]
                runs = [
                    subprocess.run([*command, "--kv", tier], capture_output=True, check=True)
                    for tier in TIERS
                ]
            print(
                f"| {size} | {context:,} | {name} |",
                " | ".join(cell(json.loads(run.stdout)) for run in runs),
                "|",
                flush=True,
            )


def plot() -> None:
    path = gguf_file(smollm("135M"), "F16")
    tokens = load_tokenizer(ModelSource(str(path))).encode(TEXTS["prose"])[:2048]

    def peer_logprobs(cache: str) -> np.ndarray:
        with peer.context(path, peer.Setting(True, cache), THREADS, len(tokens)) as llama:
            return log_softmax(
                np.array(llama.feed([(t, at, 0, 1023 <= at < 2047) for at, t in enumerate(tokens)]))
            )

    exact, results = peer_logprobs("f16"), {tier: score(path, KvSettings(tier)) for tier in TIERS}
    lines = {
        "Shardline (bits per aged value)": {
            tier: (r.aged_bits_per_value, r.kl) for tier, r in results.items()
        },
        "llama.cpp": {
            cache: (bits, (np.exp(exact) * (exact - peer_logprobs(cache))).sum(axis=1).mean())
            for cache, bits in (("q8_0", 8.5), ("q4_0", 4.5))
        },
    }
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for label, points in lines.items():
        axes.semilogy(*zip(*points.values(), strict=True), "o-", label=label)
        for name, (bits, kl) in points.items():
            axes.annotate(name, (bits, kl), xytext=(6, 4), textcoords="offset points")
            print(f"{label}, {name}: KL {kl:.5f} at {bits:.2f} bits")
    axes.set(xlabel="Bits per value", ylabel="KL from the float16 cache (nats)", xlim=(2.5, 9.2))
    axes.set_title("SmolLM2-135M, 2,048 tokens of prose")
    axes.margins(y=0.1)
    axes.legend()
    (out := Path(__file__).parent / "results").mkdir(exist_ok=True)
    figure.savefig(out / "kv.png", dpi=100)


def modes() -> None:
    both = ["M0/affine/4", "M0/symmetric/4", "T3/turbo3/3", "M3/int8"]
    for kind, names in ("keys", [*both, "M2/sketch/4", "M4/project/4"]), ("values", [*both, "M1/lut/4"]):
        for name in names:
            result = score(smollm("135M"), KvSettings("exact", policies=(PolicyRule((name,), kind=kind),)))
            bits = 2 * (result.aged_bits_per_value or 0) - 16  # the other kind stays at 16
            print(f"| {kind} | `{name}` | {bits:.1f} | {result.kl:.4f} |", flush=True)


def outliers() -> None:
    """Scaling a rotary pair's keys up and its queries down changes no output. A key bias does change them."""
    source = Path(hf_hub_download(smollm("135M"), "model.safetensors"))
    for change in "none", "scaled", "biased":
        tensors, config = load_file(source), json.loads(source.with_name("config.json").read_text())
        for name, weight in list(tensors.items()):
            kind = name.split(".")[-2]
            if change == "scaled" and kind in ("q_proj", "k_proj"):
                weight.reshape(-1, 32, weight.shape[1])[:, [3, 17, 30]] *= ml_dtypes.bfloat16(
                    64 if kind == "k_proj" else 1 / 64
                )
            if change == "biased" and kind in ("q_proj", "k_proj", "v_proj", "o_proj"):
                bias = np.zeros(len(weight), np.float32)
                bias[31::64] = 100 * (kind == "k_proj")  # on the slowest pair, as Qwen2.5 has it
                tensors[name.replace("weight", "bias")], config["attention_bias"] = bias, True
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(hf_hub_download(smollm("135M"), "tokenizer.json"), folder)
            Path(folder, "config.json").write_text(json.dumps(config))
            save_file(tensors, Path(folder, "model.safetensors"))
            result = score(folder, KvSettings())
        print(
            f"{change}: KL {cell(vars(result))} bits; exact perplexity {result.exact_perplexity:.2f}",
            flush=True,
        )


def passkey() -> None:
    model = gguf_file(smollm("360M"), "Q8_0")
    text = load_tokenizer(ModelSource(str(model)))
    filler, question = (
        text.encode(TEXTS["prose"])[:7000],
        text.encode("\n\nWhat is the pass key? The pass key is"),
    )
    for tier in "exact", "balanced":
        keys, recalled = random.Random(0), []
        with served(model, "--kv", tier) as server, Client(server.grpc) as client:
            for depth in range(350, 7000, 700):
                key = str(keys.randrange(10_000, 100_000))
                needle = text.encode(f"\n\nThe pass key is {key}. Remember it: {key} is the pass key.\n\n")
                prompt = filler[:depth] + needle + filler[depth:] + question
                recalled.append(key in client.generate(prompt, max_tokens=10, temperature=0).text)
        print(f"{tier}: {sum(recalled)} of {len(recalled)}", recalled, flush=True)


if __name__ == "__main__":
    sections = {section.__name__: section for section in (table, plot, modes, outliers, passkey)}
    for section in sys.argv[1:] or sections:
        sections[section]()
