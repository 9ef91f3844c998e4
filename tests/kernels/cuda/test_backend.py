"""The CUDA back end against the reference: emulated in both thread orders, and on a GPU if there is one."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import cuda_cases
import numpy as np
import op_cases
import pytest
from command import Command
from emulation import EmulatedGpu
from op_cases import LIMITS, both, make_batch, make_cache, run
from tiny_models import write_model

from shardline.client import Client
from shardline.config.engine import EngineSettings, ModelSource
from shardline.config.errors import SetupError
from shardline.config.kv import TIERS
from shardline.kernels.batch import Limits
from shardline.kernels.cuda import probe
from shardline.kernels.cuda.backend import CudaBackend, open_gpu
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.reference import ReferenceBackend
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.decoder import build_program
from shardline.workers.evaluate import evaluate

CASES = op_cases.CASES | cuda_cases.CASES
GPU_CHECK = [sys.executable, Path(__file__).parents[3] / "benchmarks" / "gpu_check"]
HAS_GPU = bool(probe.gpus())
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
needs_no_gpu = pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
# Blocks are shaped by the size of the GPU, so the two emulated ones also differ in that.
DEVICES = {
    "forwards": EmulatedGpu,
    "backwards": partial(EmulatedGpu, backwards=True, multiprocessors=132, shared_limit=227 << 10),
    "gpu": open_gpu,
}


@pytest.fixture(params=["forwards", "backwards", pytest.param("gpu", marks=needs_gpu)])
def make(request):
    return partial(CudaBackend, device=DEVICES[request.param](), warm=False)


def load(model, layers, weights="stored"):
    program = build_program(open_checkpoint(ModelSource(str(model))), layers, weights)
    return program, make_cache(program.heads, [TIERS["exact"]] * (layers[1] - layers[0]), 4)


def generate(make, model, splits, weights, count=12):
    """Greedy tokens of two prompts. One stage looks ahead; several pass hidden rows along."""
    stages = []
    for layers in splits:
        program, cache = load(model, layers, weights)
        stages.append(make(program, cache, LIMITS))
        stages[-1].assign(
            np.arange(4), cache.recent_entries + (np.arange(4)[:, None] * cache.page_bytes << 8)
        )

    def step(batch):
        hidden = None
        for stage in stages[:-1]:
            hidden = stage.launch(batch, hidden).result()
        return stages[-1].launch(batch, hidden)

    pending = [step(make_batch([(0, 60, [2, 0]), (0, 5, [1])], range(100, 165), [59, 64]))]
    for index in range(count):
        tokens = [-1, -2] if len(stages) == 1 else pending[-1].result().tokens
        pending.append(step(make_batch([(60 + index, 1, [2, 0]), (5 + index, 1, [1])], tokens)))
        pending[-2].result()
    for stage in stages:
        stage.close()
    return np.array([work.result().tokens for work in pending])


@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(make, case):
    CASES[case](make)


@pytest.mark.parametrize(
    ("config", "weights", "splits"),
    [
        ({"dtype": "F16", "tie_word_embeddings": True}, "stored", [(0, 3)]),
        ({"model_type": "qwen2"}, "q4_0", [(0, 3)]),
        ({"model_type": "qwen3"}, "q8_0", [(0, 1), (1, 3)]),
    ],
)
def test_a_tiny_model_generates_the_references_tokens(make, tmp_path, config, weights, splits):
    model = write_model(tmp_path, **config)
    expected = generate(ReferenceBackend, model, [(0, 3)], weights)
    np.testing.assert_array_equal(generate(make, model, splits, weights), expected)


def test_a_real_bfloat16_model_agrees_with_the_reference(smollm):
    """Its residual stream has values in the tens of thousands."""
    program, cache = load(smollm, (0, 30))
    tokens = np.random.default_rng(0).integers(200, 3000, 131)
    with both(
        partial(CudaBackend, device=DEVICES["gpu" if HAS_GPU else "forwards"]()), program, cache
    ) as pair:
        for start, count in (0, 130), (130, 1):
            batch = make_batch([(start, count, range(3))], tokens[start : start + count])
            found, expected = (x.logits - np.logaddexp.reduce(x.logits, 1)[:, None] for x in run(pair, batch))
            assert (np.exp(expected) * (expected - found)).sum(axis=1).mean() < 0.001


def test_a_stage_ages_and_scores_a_text_as_it_does_on_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr("shardline.kernels.cuda.backend.open_gpu", DEVICES["gpu" if HAS_GPU else "forwards"])
    settings = EngineSettings(ModelSource(str(write_model(tmp_path))), weights="q8_0")
    text = " ".join(str(number**2) for number in range(200))
    found, expected = (
        evaluate(settings, text, 640, lambda _: None, device, 1) for device in ("cuda", "reference")
    )
    assert found.exact_perplexity == pytest.approx(expected.exact_perplexity, rel=0.002)
    assert found.aged_bits_per_value == pytest.approx(expected.aged_bits_per_value, rel=0.02)
    assert found.kl == pytest.approx(expected.kl, rel=0.2)


def test_decodes_replay_graphs_that_were_captured_at_the_start(tmp_path):
    device = EmulatedGpu()

    def start(*stage):
        backend = CudaBackend(*stage, device=device)
        assert device.captures == 11 and device.launched.pop("gemm")
        return backend

    generate(start, write_model(tmp_path), [(0, 3)], "q4_0")
    assert (device.captures, device.launched["graph"], device.launched["gemm"]) == (11, 12, 0)


@pytest.mark.parametrize(("weights", "calls"), [("BF16", 1), ("F16", 1), ("Q4_0", 6)])
def test_only_weights_that_need_expanding_go_to_cublas_in_small_panels(weights, calls):
    device, tuning = EmulatedGpu(), Tuning(own_rows=8, panel_rows=32, panel_bytes=16 * 512 * 2)
    make = partial(CudaBackend, device=device, warm=False)
    cuda_cases.projection(make, [weights], counts=(9,), rows=83, tuning=tuning)
    assert device.launched["gemm"] == calls


def test_ageing_leaves_a_graph_valid():
    device = EmulatedGpu()
    cuda_cases.replay_after_ageing(partial(CudaBackend, device=device, warm=False))
    assert (device.captures, device.launched["graph"]) == (1, 3)


def test_a_batch_past_the_limits_is_refused(tmp_path):
    with closing(
        CudaBackend(*load(write_model(tmp_path), (0, 3)), Limits(8, 2, 64), device=EmulatedGpu())
    ) as backend:
        for batch in make_batch([(0, 9, [0])], outputs=[]), make_batch([(0, 1, [0])] * 3, outputs=[]):
            with pytest.raises(ValueError, match="limits"):
                backend.launch(batch, None)


def test_working_memory_is_within_its_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_RUNTIME_BYTES", 64 << 20)  # the emulation has no context, only partial sums
    model = write_model(
        tmp_path, hidden_size=256, intermediate_size=8192, num_hidden_layers=2, vocab_size=8000
    )
    (program, cache), limits, device = (
        load(model, (0, 2), "q4_0"),
        Limits(4096, 256, 8192),
        DEVICES["backwards"](),
    )
    sizes, allocate = [], device.allocate
    device.allocate = lambda size: sizes.append(size) or allocate(size)
    CudaBackend(program, replace(cache, arena_bytes=0), limits, device=device, warm=False)
    estimate = probe.working_bytes(limits, program.heads, 256, 8192, 8000)
    assert estimate / 2 < sum(sizes) < estimate


@needs_no_gpu
def test_without_a_gpu_the_back_end_and_gpu_check_say_so(tmp_path):
    with pytest.raises(SetupError, match="GPU"):
        CudaBackend(*load(write_model(tmp_path), (0, 3)), LIMITS)
    done = subprocess.run(GPU_CHECK, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("gpu-check: no ") and done.stderr.count("\n") == 1


def test_every_section_of_gpu_check_runs(tmp_path):
    done = subprocess.run(
        [*GPU_CHECK, "--emulate", "--json", tmp_path / "rows"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "rows").read_text())["rows"]
    assert len({row["section"] for row in rows}) == 8 and all(row["value"] is None for row in rows)


def test_gpu_check_sweeps_a_tile_size():
    def check(sweep):
        return subprocess.run(
            [*GPU_CHECK, "attention", "--emulate", "--sweep", sweep], capture_output=True, text=True
        )

    done = check("decode_splits=1,2")
    assert done.returncode == 0 and "attention decode_splits=2" in done.stdout
    assert "stages cannot be 1" in check("stages=1").stderr


@needs_gpu
def test_two_stages_sharing_the_gpu_answer_the_sdk(tmp_path):
    model, texts = write_model(tmp_path), []
    for stages in 1, 2:
        options = f"--name tiny --device cuda --stages {stages} --kv exact --kv-memory 64MiB"
        options += " --grpc-port 0 --http-port 0"
        with Command("serve", model, *options.split(), env={"CUDA_VISIBLE_DEVICES": "0"}) as command:
            with Client(command.expect(r"Serving gRPC on (\S+)")[1], api_key="", timeout=240) as client:
                reply = client.generate("Hello", model="tiny", temperature=0, max_tokens=24, ignore_eos=True)
                texts.append(reply.token_ids)
            command.process.terminate()
            assert command.finish() == 0
    assert texts[0] == texts[1] and len(texts[0]) == 24
